"""Whole updates on a tape: both phases, the gradient and the step, for any model whose sweeps a tape can take.

It reads and leaves the same store as `Objective`, which is its reference.
"""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from energyql import ops
from energyql.energy.expressions import evaluate
from energyql.energy.proper import Properness
from energyql.energy.target import conditioned
from energyql.io.values import Column
from energyql.language import expr
from energyql.language.expr import REARRANGING, Array, Expr, ShapeError
from energyql.ops.assembler import LANES
from energyql.ops.instructions import INPUT
from energyql.ops.program import Program, assemble
from energyql.ops.rewrites import in_pairs, weight_of
from energyql.planning import symbolic
from energyql.planning.derivative import adjoints, in_order, rebuilt, substituted
from energyql.planning.layout import Layout
from energyql.planning.plan import LISTED_IN_TRAINING
from energyql.planning.symbolic import GIVEN, STATE, minus, plus, times
from energyql.sampling.tiled import can_tile, invariants, moves
from energyql.training import chains
from energyql.training.feed import Feed
from energyql.training.optimiser import EPSILON, MOMENTUM, SECOND_MOMENTUM, Optimiser, effective_rates
from energyql.training.task import Knobs, Task

# A learned parameter that is no product's weight is copied to every lane, so it must be small.
_LARGEST_SPREAD = 2**17


def _places(x: Expr) -> tuple[str, Array] | None:
    """If `x` only rearranges a parameter: its name, and where in it each element lies."""
    if x.op == "param":
        return x.data, expr.positions(x)
    inner = _places(x.args[0]) if x.op in REARRANGING else None
    return inner and (inner[0], expr.rearranged(x, inner[1][..., None])[..., 0])


def _exposed(roots: Sequence[Expr], learning: Collection[str]) -> list[Expr]:
    """With products in pairs, and learned parameters computed with on the tape wherever they are not a weight."""
    paired, new, leaves = dict[Expr, Expr](), dict[Expr, Expr](), dict[str, Expr]()
    for x in in_order(roots, lambda x: bool(x.args)):
        paired[x] = in_pairs(rebuilt(x, [paired.get(arg, arg) for arg in x.args]))
    roots = [paired.get(root, root) for root in roots]
    for x in in_order(roots, lambda x: not x.params.isdisjoint(learning)):
        if x.op == "param":
            new[x] = leaves.setdefault(x.data, replace(x, layers=frozenset([GIVEN])))
            continue
        weight = weight_of(x)
        kept = weight if weight is not None and _places(x.args[weight]) else None
        new[x] = rebuilt(x, [arg if position == kept else new.get(arg, arg) for position, arg in enumerate(x.args)])
    return [new.get(root, root) for root in roots]


def _totals(loss: Expr, learning: Collection[str]) -> list[Expr]:
    """What adds up the loss's gradient in each learned parameter."""

    def inside(x: Expr) -> bool:
        return bool(x.layers) and not x.params.isdisjoint(learning) and x.op not in ("detach", "less")

    found = []
    for x, gradient in adjoints(loss, inside).items() if inside(loss) else ():
        weight = weight_of(x)
        if x.op == "param" or (weight is not None and not x.args[weight].params.isdisjoint(learning)):
            # The node that it belongs to makes it move, even where the gradient is a constant.
            found.append(symbolic.special("total" if x.op == "param" else "outer", (), gradient, x))
    return found


class _Phase(NamedTuple):
    free_energy: Expr
    # With the summed layers at their means.
    features: dict[str, Expr]


def _phase(layout: Layout, terms: symbolic.Terms, features: Mapping[str, Expr]) -> _Phase:
    parts, means = [terms.energy(features, layout.summed)], dict(features)
    for layer in map(layout.spec.layers.__getitem__, layout.modelled):
        natural = symbolic.own_natural(layer)
        if layer.name in layout.summed:
            natural = symbolic.tilt(natural, terms.field(layer, features))
            weight, means[layer.name] = symbolic.log_normaliser(layer, natural), symbolic.mean(layer, natural)
        else:
            weight = symbolic.log_weight(layer, natural, features[layer.name])
        parts.append(expr.apply("neg", expr.reduce("sum", weight)))
    return _Phase(plus(*parts), means)


def _read(column: Column, cells: Expr) -> Expr:
    """As `unit_values`, but giving features."""
    value = plus(expr.scale(cells, column.scale), expr.const(column.shift))
    value = symbolic.chance(value, cells) if column.fractional else value
    value = minus(expr.scale(value, 2), symbolic.ONE) if column.layer.unit == "spin" else value
    return symbolic.feature_of(column.layer, value)


class _Recipe(NamedTuple):
    program: Program
    route: Any
    # The leaves that the kernel writes: each observed layer's cells, the stored chains, and each row's weight.
    cells: dict[str, Expr]
    stored: list[Expr]
    weight: Expr


def _recipe(task: Task, restart: bool) -> _Recipe | None:
    from energyql.ops.rounds import Route

    spec, structure = task.energy.spec, task.energy.structure
    layout, terms = structure.layout(spec.modelled), symbolic.Terms(spec, structure.terms, spec.layers)
    kept = [spec.layers[name] for name in layout.free if name not in layout.summed]
    cells = {name: symbolic.given(name, *column.layer.shape) for name, column in task.data.columns.items()}
    data = {name: _read(column, cells[name]) for name, column in task.data.columns.items()}
    stored, weight = [symbolic.given(n.name, *n.shape) for n in kept] + [symbolic.given("'seen")], symbolic.given("'weight")
    old = [expr.leaf("feature", STATE, layer.feature_shape) for layer in kept]
    first = [
        data[n.name] if restart else symbolic.choice(stored[-1], symbolic.feature_of(n, x), data[n.name])
        for n, x in zip(kept, stored, strict=False)
    ]
    inputs = {name: data[name] for name in spec.named("input")}
    features = inputs | {layer.name: x for layer, x in zip(kept, old, strict=True)}
    for layer in (spec.layers[name] for block in layout.blocks for name in block.layers):
        natural = symbolic.tilt(symbolic.own_natural(layer), terms.field(layer, features))
        features[layer.name] = symbolic.draw(layer, natural, old[0])
    last = [symbolic.special("detach", n.shape, symbolic.value_of(n, x)) for n, x in zip(kept, old, strict=True)]
    positive = _phase(structure.layout(spec.named("hidden")), terms, data)
    negative = _phase(layout, terms, inputs | {n.name: symbolic.feature_of(n, x) for n, x in zip(kept, last, strict=True)})
    loss, fixed = minus(positive.free_energy, negative.free_energy), symbolic.ZERO
    for penalty in spec.penalties:
        summand = expr.reduce("sum", penalty.summand)
        for phase in [positive, negative][: 1 + penalty.on_chains] if summand.layers else ():
            leaves = {("feature", name): x for name, x in phase.features.items()}
            leaves |= {("value", name): symbolic.value_of(spec.layers[name], x) for name, x in phase.features.items()}
            loss = plus(loss, *substituted([summand], leaves))
        # Every lane adds the same gradient.
        fixed = fixed if summand.layers else plus(fixed, expr.scale(summand, (1 + penalty.on_chains) / LANES))
    count = len(kept)
    loss, fixed, *rest = _exposed([times(loss, weight), fixed, *first, *(features[n.name] for n in kept), *last], task.learning)
    first, new, last = rest[:count], rest[count : 2 * count], rest[2 * count :]
    segments = [first + invariants(new), new, last + _totals(loss, task.learning), _totals(fixed, task.learning)]
    program = assemble(segments, [*cells.values(), *stored, weight, *old], {STATE, GIVEN})
    learned = [x for x, _ in program.inputs if not x.params.isdisjoint(task.learning)] if program else []
    if program is None or any(x.op != "param" or x.size > _LARGEST_SPREAD for x in learned):
        return None
    carried = moves(program, first, old), moves(program, new, old), moves(program, last)
    start, sweep, end, _ = program.ends
    return _Recipe(program, Route(start, sweep, end, 0, *carried, -1, -1), cells, stored, weight)


def _suits(task: Task, method: str) -> bool:
    spec, structure = task.energy.spec, task.energy.structure
    layout, hidden = structure.layout(spec.modelled), set(spec.named("hidden"))
    plan = layout.elimination()
    # Where a small exact sum can replace the chains, the reference takes it.
    exact = plan and (not plan.enumerated or (spec.named("input") and plan.log_states <= LISTED_IN_TRAINING))
    return (
        ops.tuned(task.like.device, task.like.dtype)
        and (method == "cd" or (method == "pcd" and not exact))
        and (method == "cd" or bool(spec.named("input")) or task.chains == task.batch_size)
        and can_tile(layout)
        and not structure.parents
        and {*structure.layout(hidden).summed} == hidden <= {*layout.summed} != {*layout.free}
        and not (task.predict or task.smoothing or task.data.has_missing or task.group.size > 1)
        # Shared chains would be weighed like the rows beside them.
        and (task.data.weights is None or not task.weighs_batches or method == "cd")
        and not Properness(task.energy).at_risk
    )


def tiled_stepper(task: Task, method: str) -> "Tiled | None":
    if not _suits(task, method) or (optimiser := Optimiser(task)).centred:
        return None
    derived = task.energy.structure.layout(task.energy.spec.modelled).derived
    key = "updates", method, *task.learning, *((n, c.scale, c.shift, c.fractional) for n, c in task.data.columns.items())
    if key not in derived:
        derived[key] = None
        with contextlib.suppress(ShapeError):
            derived[key] = _recipe(task, method == "cd")
    return derived[key] and Tiled(task, derived[key], optimiser)  # type: ignore[no-any-return]


class Tiled:
    def __init__(self, task: Task, recipe: _Recipe, optimiser: Optimiser) -> None:
        self.task, self.recipe, self.feed, program = task, recipe, Feed(task), recipe.program
        self.moments = ("first", "second")[: 1 + (task.optimizer == "adam")]
        ends = np.cumsum([0, *(task.params[name].numel() for name in task.learning)])
        self.spans = {name: slice(*span) for name, span in zip(task.learning, zip(ends, ends[1:], strict=False), strict=True)}
        self.size, self.constants = -(-int(ends[-1]) // LANES) * LANES, list[Tensor]()
        inputs = [(buffer.address, buffer.size, self._positions(x)[0], 0) for x, buffer in program.inputs]
        self.inputs = np.array(inputs, INPUT)
        weights = [*map(self._positions, program.weights), self._positions(symbolic.ZERO)]
        self.packing = np.concatenate(weights).astype(np.uint32)[program.packing]
        self.limits = np.array([0, 0, -np.inf, np.inf], np.float32)[:, None].repeat(self.size, 1)
        for name, (side, limit) in optimiser.limits.items():
            self.limits[2 + (side == "max"), self.spans[name]] = limit.flatten()
        self._gather()

    def _positions(self, x: Expr) -> Array:
        """Of its elements, among the learned parameters or the constants that follow them."""
        if (found := _places(x)) and found[0] in self.spans:
            return self.spans[found[0]].start + found[1].reshape(-1)  # type: ignore[no-any-return]
        with torch.no_grad():
            self.constants.append(evaluate(x, self.task.base()).flatten())
        return np.arange(-x.size, 0) + self.size + sum(map(len, self.constants))

    def _gather(self) -> None:
        """Lay out, for each parameter, the places where its gradient adds up. One place that stays zero pads them."""
        program, owners, places = self.recipe.program, [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        for owner, index, address in program.totals:
            owners.append(self._positions(owner)[index[index >= 0]])
            places.append(address + np.flatnonzero(index >= 0))
        owner, place = np.concatenate(owners), np.concatenate(places)
        order, counts = np.argsort(owner, kind="stable"), np.bincount(owner, minlength=self.size)
        self.totals = np.array([min((address for *_, address in program.totals), default=program.memory), program.memory + LANES])
        self.gathering = np.full((max(1, counts.max()), self.size), program.memory, np.uint32)
        self.gathering[np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner[order]], owner[order]] = place[order]

    def cost(self, knobs: Knobs) -> float:
        start, sweep, end, once = self.recipe.program.work
        return 5 + (-(-self.task.batch_size // LANES) * (start + knobs.steps * sweep + end) + once + 8 * self.size) / 10_000

    def _learning(self, knobs: Knobs, rates: list[float]) -> Any:
        from energyql.ops.rounds import Learning

        task, scaled, scales = self.task, [], np.ones(self.size, np.float32)
        moments = np.zeros((2, self.size), np.float32)
        for name, span in self.spans.items():
            param, (layer, _, short) = task.energy.spec.params[name], name.rpartition(".")
            self.limits[:2, span] = [[param.l1], [param.l2 + knobs.decay * task.decayed(name)]]
            for row, key in enumerate(self.moments):
                moments[row, span] = task.stored(f"{key}/{name}", task.params[name]).flatten()
            # As `Unit.natural_scales`.
            source, power = {"mean": (f"{layer}.log_scale", 2), "bias": (f"{layer}.log_gain", 1)}.get(short, ("", 0))
            if source in self.spans:
                scaled.append((span.start, self.spans[source].start, span.stop - span.start, power))
            elif source in task.params:
                scales[span] = (task.params[source].detach().flatten() * power / 2).exp()
        tables = self.limits, np.array(scaled, np.int64).reshape(-1, 4), scales, np.array(rates, np.float32)
        constants = task.optimizer == "adam", MOMENTUM[task.optimizer], SECOND_MOMENTUM, EPSILON
        return Learning(self.gathering, self.totals, self.packing, moments, *tables, *constants)

    def _chains(self, knobs: Knobs, batches: Tensor) -> tuple[Tensor, Tensor, Any]:
        """A table of chains, each row's place in it, and what stores it afterwards."""
        task, layers = self.task, [self.task.energy.spec.layers[x.data] for x in self.recipe.stored[:-1]]

        def split(table: Tensor) -> dict[str, Tensor]:
            parts = zip(layers, table[:, :-1].split([layer.size for layer in layers], 1), strict=True)
            return {n.name: (x.long() if n.categorical else x.clone()).reshape(-1, *n.shape) for n, x in parts}

        def joined(values: Mapping[str, Tensor], seen: Tensor) -> Tensor:
            return torch.cat([*(values[layer.name].flatten(1).float() for layer in layers), seen.float()[:, None]], 1)

        if knobs.method == "cd":
            return torch.empty(0, 0), batches, lambda table: None
        if not task.energy.spec.named("input"):
            target, state = chains.recalled(task, "chains", task.chains)
            index, table = torch.arange(state.rows).repeat(len(batches), 1), joined(state, torch.ones(state.rows))
            return table, index, lambda table: chains.remember(task, "chains", target, state.replace(split(table)))
        rows, index = batches.unique(return_inverse=True)
        target, blank = conditioned(task.data.without(task.energy.spec.modelled).batch(task.base(), rows[:1])[0], {})
        seen, tables = chains.row_tables(task, "model", target, blank)

        def put_back(table: Tensor) -> None:
            seen[rows] = True
            for name, value in split(table).items():
                tables[name][rows] = value.to(tables[name].dtype)

        return joined({name: table[rows] for name, table in tables.items()}, seen[rows]), index, put_back

    @torch.no_grad()
    def advance(self, knobs: Knobs, batches: Tensor, rates: list[float], first: int) -> None:
        from energyql.ops import rounds, threads
        from energyql.ops.tape import Tape

        task, (program, route, cells, stored, weight) = self.task, self.recipe
        learned = [task.params[name].detach().flatten() for name in self.spans]
        theta = torch.cat([*learned, torch.zeros(self.size - sum(map(len, learned))), *self.constants]).numpy()
        tape = Tape(program.code, program.tables, threads.empty(len(self.packing)), self.inputs, theta)
        learning = self._learning(knobs, [rate for rate, _ in effective_rates(task, first, rates)])
        (table, chain_index, put_back), weights = self._chains(knobs, batches), task.batch_weights(batches).numpy()
        starts = np.cumsum([0, *(x.size for x in stored)])
        rows = rounds.NO_ROWS._replace(
            columns=np.array([(self.feed.starts[name], program.places[x], x.size) for name, x in cells.items()], rounds.MOVE),
            weight_at=program.places[weight],
            chains=table.numpy(),
            chain_columns=np.array([(at, program.places[x], x.size) for at, x in zip(starts, stored, strict=False)], rounds.MOVE),
            out=np.empty((batches.shape[1], starts[-2]), np.float32),
        )
        work, route = program.work[0] + knobs.steps * program.work[1] + program.work[2], route._replace(steps=knobs.steps)
        for span, small, real, index in self.feed.runs(batches):
            some = rows._replace(small=small, real=real, index=index, weight=weights[span], chain_index=chain_index[span].numpy())
            part = learning._replace(rates=learning.rates[span])
            rounds.rounds(tape, route, some, part, program.memory + LANES, work, self.feed.key, first + span.start)
        put_back(table)
        for name, span in self.spans.items():
            task.params[name].view(-1).copy_(torch.from_numpy(theta[span]))
            for row, key in enumerate(self.moments):
                task.store[f"{key}/{name}"].view(-1).copy_(torch.from_numpy(learning.moments[row, span]))
