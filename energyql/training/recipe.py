"""A whole update as a program for a tape, for the models and methods that one can take."""

import contextlib
from typing import Any, NamedTuple

from energyql import ops
from energyql.energy.proper import Properness
from energyql.evaluation.variational import ITERATIONS
from energyql.io.feed import read, reading
from energyql.language import expr
from energyql.language.expr import Expr, ShapeError
from energyql.language.spec import Layer
from energyql.ops import totals
from energyql.ops.assembler import LANES
from energyql.ops.program import Program, assemble
from energyql.planning import symbolic
from energyql.planning.derivative import gradient, substituted
from energyql.planning.layout import Layout
from energyql.planning.plan import LISTED_IN_TRAINING, REFINING
from energyql.planning.symbolic import GIVEN, STATE, detach, given, minus, plus, times
from energyql.planning.written import Features, Phase, Writer, can_list, held
from energyql.sampling import taped
from energyql.sampling.metric import LARGEST_DENSE
from energyql.sampling.tiled import can_tile, counts_are_few, invariants, moves
from energyql.training import replay, wake_sleep
from energyql.training.task import Task

# A learned parameter that is no product's weight is copied to every lane, so it must be small.
_LARGEST_SPREAD = 2**17
# A sweep computes every field again for each colour.
_MOST_COLOURS = 8


class Recipe(NamedTuple):
    program: Program
    route: Any
    # Of the position, if the chains follow a gradient.
    places: Any
    # The leaves that the kernel writes: each observed layer's cells, the stored chains, and each row's weight.
    cells: dict[str, Expr]
    stored: list[Expr]
    weight: Expr
    # Of other given leaves.
    values: dict[str, Any]
    # The corrections of the upward pass that it learns, beside the parameters.
    corrections: list[str]


class _Chains(NamedTuple):
    """Expressions for what the chains start from, for one step from their `old` state, and for where they end."""

    first: list[Expr]
    old: list[Expr]
    step: list[Expr]
    features: Features


def _gibbs(writer: Writer, layout: Layout, inputs: Features, start: Features) -> _Chains:
    old = {name: expr.leaf("feature", STATE, x.shape) for name, x in start.items()}
    new = writer.swept(layout, inputs | old, next(iter(old.values())))
    return _Chains([*start.values()], [*old.values()], [new[name] for name in old], old)


def _hamiltonian(writer: Writer, layout: Layout, inputs: Features, start: Features, centres: int) -> _Chains:
    """The step is the gradient and the potential, at a position that is zero where a trajectory starts.

    With `centres` to aim near, a jump comes first.
    """
    layers = [layout.spec.layers[name] for name in layout.sliding]

    def potential(point: Expr) -> Expr:
        features, stretches = taped.charted(layers, point)
        return plus(writer.phase(layout, inputs | features, layout.summed).free_energy, *stretches)

    origin = symbolic.flat(taped.uncharted(layer, start[layer.name]) for layer in layers)
    origin = detach(replay.written_jump(origin, centres, potential) if centres else origin)
    position = expr.leaf("feature", STATE, origin.shape)
    during, after = (taped.displaced(origin, position, 1 < origin.size <= LARGEST_DENSE) for _ in range(2))
    total = potential(during)
    return _Chains(
        [], [position], [detach(gradient(total, STATE, origin.shape)), total], taped.charted(layers, after)[0]
    )


class _Update:
    def __init__(self, task: Task, method: str) -> None:
        self.task, self.method, self.spec, structure = task, method, task.energy.spec, task.energy.structure
        self.writer = Writer(structure)
        self.layout, self.posterior = structure.layout(self.spec.modelled), structure.layout(self.spec.named("hidden"))
        self.cells = {name: given(name, *column.layer.shape) for name, column in task.data.columns.items()}
        self.data = {name: read(column, self.cells[name], True) for name, column in task.data.columns.items()}
        self.weight, self.share = given("'weight"), task.generative if task.predict else 1.0
        chained = self.share and method != "denoising"
        self.kept = [self.spec.layers[n] for n in self.layout.free if chained and n not in self.layout.summed]
        self.stored = [given(layer.name, *layer.shape) for layer in self.kept] + [given("'seen")]

    def _positive(self) -> Phase:
        writer, layout, kind = self.writer, self.posterior, self.task.positive
        if {*layout.summed} == {*layout.free}:
            return writer.phase(layout, self.data, layout.summed)
        if kind == "up_down" and all(self.spec.layers[name].switch for name in self.layout.barren):
            return writer.wake(layout, self.data, self.weight)
        if kind == "refined" and can_tile(layout):
            return writer.refined(layout, self.data, REFINING, self.weight)
        if kind == "mean_field" and can_tile(layout) and all(self.spec.layers[name].switch for name in layout.free):
            return writer.phase(layout, writer.mean_field(layout, self.data, ITERATIONS), ())
        raise ShapeError("a tape has no such positive phase")

    def _start(self, layer: Layer, stored: Expr) -> Expr:
        if self.method == "pcd" and not self.spec.named("input"):
            return symbolic.feature_of(layer, stored)
        if layer.name not in self.data:
            raise ShapeError("a tape starts new chains only at the data")
        if self.method == "cd":
            return self.data[layer.name]
        return symbolic.choice(self.stored[-1], symbolic.feature_of(layer, stored), self.data[layer.name])

    def _denoising(self) -> Expr:
        task, names = self.task, self.spec.named("visible")
        if isinstance(task.levels, dict):
            deviations = {name: given(f"'level/{name}", *self.data[name].shape) for name in names}
        else:
            level = symbolic.one_of(given("'levels", len(task.levels)), self.weight)
            if task.noise:
                self.data[task.noise] = symbolic.feature_of(self.spec.layers[task.noise], expr.reshape(level, [1]))
            deviations = dict.fromkeys(names, level)
        return self.writer.denoising(self.posterior, self.data, deviations)

    def _penalties(self, phases: list[Phase]) -> tuple[Expr, Expr]:
        """Those on each row, and those on parameters alone."""
        each, fixed = symbolic.ZERO, symbolic.ZERO
        for penalty in self.spec.penalties:
            summand, some = expr.reduce("sum", penalty.summand), phases[: 1 + penalty.on_chains]
            for phase in some if summand.layers else ():
                values = {name: symbolic.value_of(self.spec.layers[name], x) for name, x in phase.features.items()}
                leaves = {("feature", name): x for name, x in phase.features.items()}
                each = plus(each, *substituted([summand], leaves | {("value", n): x for n, x in values.items()}))
            # Every lane adds the same gradient.
            fixed = fixed if summand.layers else plus(fixed, expr.scale(summand, len(some) / LANES))
        return each, fixed

    def _loss(self) -> tuple[Expr, list[Phase], _Chains]:
        task, writer, layout, chains = self.task, self.writer, self.layout, _Chains([], [], [], {})
        # It draws the level, which the positive phase reads.
        loss = self._denoising() if self.method == "denoising" else symbolic.ZERO
        phases = [positive := self._positive()]
        if self.kept:
            inputs = {name: self.data[name] for name in self.spec.named("input")}
            start = {n.name: self._start(n, stored) for n, stored in zip(self.kept, self.stored, strict=False)}
            if layout.sliding:
                jumps = self.method == "pcd" and layout.jumps
                chains = _hamiltonian(writer, layout, inputs, start, replay.CENTRES * jumps)
            else:
                chains = _gibbs(writer, layout, inputs, start)
            ends = inputs | {layer.name: held(layer, chains.features[layer.name]) for layer in self.kept}
            dream = writer.dream(layout, ends, chains.old[0]) if layout.barren else ends
            phases.append(writer.phase(layout, dream, layout.summed))
            loss = expr.scale(minus(positive.free_energy, phases[1].free_energy), self.share)
            loss = plus(loss, writer.sleep(self.posterior, dream)) if task.positive == "up_down" else loss
        if task.predict:
            unlabelled = writer.listed(self.posterior, self.data, task.predict)[0]
            loss = plus(loss, expr.scale(minus(positive.free_energy, unlabelled), 1 - self.share))
        return loss, phases, chains

    def recipe(self, centred: list[str]) -> Recipe | None:
        from energyql.ops.leapfrog import Places
        from energyql.ops.rounds import NOWHERE, STILL

        (loss, phases, chains), sliding = self._loss(), bool(self.kept and self.layout.sliding)
        corrections = wake_sleep.corrected(self.posterior) if self.task.positive == "up_down" and self.kept else []
        learning = [*self.task.learning, *(f"recognition/{name}" for name in corrections)]
        each, fixed = self._penalties(phases)
        groups = [
            [times(plus(loss, each), self.weight), fixed],
            chains.first,
            chains.step,
            [detach(symbolic.value_of(layer, chains.features[layer.name])) for layer in self.kept],
            [expr.scale(times(phases[0].features[name], self.weight), -1) for name in centred],
        ]
        found = iter(totals.exposed([x for group in groups for x in group], learning))
        (loss, fixed), first, step, last, means = ([next(found) for _ in group] for group in groups)
        sums = totals.gradients(loss, learning)
        sums += [totals.total(mean, f"centre/{name}") for name, mean in zip(centred, means, strict=True)]
        # A trajectory needs the potential only at its ends, so that is a segment of its own.
        segments = [first + invariants(step), step[:1] * sliding, step, last + sums, totals.gradients(fixed, learning)]
        program = assemble(segments, [*self.cells.values(), *self.stored, self.weight, *chains.old], {STATE, GIVEN})
        learned = [x for x, _ in program.inputs if not x.params.isdisjoint(learning)] if program else []
        if program is None or any(x.op != "param" or x.size > _LARGEST_SPREAD for x in learned):
            return None
        start, slope, sweep, end, _ = program.ends
        route = STILL._replace(start=start, sweep=sweep, end=end, results=moves(program, last))
        places = NOWHERE
        if sliding:
            position, force, potential = (program.places[x] for x in (*chains.old, *step))
            places = Places(position, force, potential, start, slope, sweep, 0, chains.old[0].size)
        else:
            route = route._replace(first=moves(program, first, chains.old), again=moves(program, step, chains.old))
        return Recipe(program, route, places, self.cells, self.stored, self.weight, self.writer.values, corrections)


def _has_chains_for(task: Task, method: str) -> bool:
    spec = task.energy.spec
    layout, inputs = task.energy.structure.layout(spec.modelled), bool(spec.named("input"))
    plan, kernels = layout.elimination(), {block.kernel for block in layout.blocks[bool(layout.collapsed) :]}
    # Where a small exact sum can replace the chains, the reference takes it.
    exact = plan and (not plan.enumerated or (inputs and plan.log_states <= LISTED_IN_TRAINING))
    gliding = len(kernels) == 1 and layout.sliding and kernels.isdisjoint(task.energy.plugins)
    cells = {name: column.cells for name, column in task.data.columns.items()}
    return (
        (method == "cd" or (method == "pcd" and not (exact or task.buffer)))
        and (method == "cd" or inputs or task.chains == task.batch_size)
        and bool(gliding or (can_tile(layout, True, _MOST_COLOURS) and counts_are_few(layout, cells)))
        and {*layout.summed} != {*layout.free}
        # Shared chains would be weighed like the rows beside them.
        and (task.whole.weights is None or not task.weighs_batches or method == "cd")
    )


def _suits(task: Task, method: str) -> bool:
    spec, structure = task.energy.spec, task.energy.structure
    labels, posterior = task.predict, structure.layout(spec.named("hidden"))
    closed = {*posterior.summed} == {*posterior.free} and (not posterior.free or can_tile(posterior))
    return (
        ops.tuned(task.like.device, task.like.dtype)
        and ((closed and not labels) if method == "denoising" else _has_chains_for(task, method))
        and (not labels or (closed and can_list(spec, labels)))
        and not (task.smoothing or task.data.has_unknowns or task.group.size > 1)
        and not Properness(task.energy).at_risk
    )


def recipe_for(task: Task, method: str, centred: list[str]) -> Recipe | None:
    """It also totals the mean features of the `centred` layers."""
    if not _suits(task, method):
        return None
    derived = task.energy.structure.layout(task.energy.spec.modelled).derived
    levels = None if isinstance(task.levels, dict) else len(task.levels)
    choices = method, task.positive, task.generative, task.noise, levels
    key = "updates", choices, tuple(task.learning), tuple(task.predict), reading(task.data)
    if key not in derived:
        derived[key] = None
        with contextlib.suppress(ShapeError):
            derived[key] = _Update(task, method).recipe(centred)
    found: Recipe | None = derived[key]
    return found
