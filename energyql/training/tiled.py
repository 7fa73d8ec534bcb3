"""Whole updates on a tape: both phases, the gradient and the step.

It reads and leaves the same store as `Objective`, which is its reference.
"""

import math
from collections.abc import Callable
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from energyql.energy.expressions import evaluate
from energyql.energy.target import conditioned
from energyql.io.feed import feed
from energyql.language.expr import Array, Expr
from energyql.ops import totals
from energyql.ops.assembler import LANES
from energyql.ops.gait import AT_REST, Gait
from energyql.ops.instructions import INPUT
from energyql.planning import symbolic
from energyql.sampling.hamiltonian import Hamiltonian
from energyql.sampling.tuned import from_cells, to_cells
from energyql.training import chains, replay
from energyql.training.objective import Objective
from energyql.training.optimiser import EPSILON, MOMENTUM, SECOND_MOMENTUM, effective_rates
from energyql.training.recipe import Recipe, recipe_for
from energyql.training.task import Knobs


def on_tape(reference: Objective, method: str) -> "Tiled | None":
    recipe = recipe_for(reference.task, method, reference.optimiser.centred_layers)
    return recipe and Tiled(reference, recipe)


def _whole_lanes(count: int) -> int:
    return -(-count // LANES) * LANES


class Tiled:
    """All that it learns lies in one vector: parameters, corrections, and then centres. Constants follow."""

    def __init__(self, reference: Objective, recipe: Recipe) -> None:
        self.reference, self.recipe, self.task, program = reference, recipe, reference.task, recipe.program
        task, optimiser = self.task, reference.optimiser
        self.moments = ("first", "second")[: 1 + (task.optimizer == "adam")]
        self.stepped = {name: task.params[name].shape for name in task.learning}
        self.stepped |= {f"recognition/{name}": task.params[name].shape for name in recipe.corrections}
        centres = {f"centre/{name}": task.energy.spec.layers[name].feature_shape for name in optimiser.centred_layers}
        self.shapes, self.spans, self.size = {**self.stepped, **centres}, dict[str, slice](), 0
        for part in (self.stepped, centres):
            ends = np.cumsum([self.size, *map(math.prod, part.values())], dtype=np.int64).tolist()
            self.spans |= {name: slice(*span) for name, span in zip(part, pairwise(ends), strict=True)}
            # Centring reads whole lanes, past the end of a vector.
            self.averages, self.size = self.size, _whole_lanes(ends[-1] + LANES)
        self.constants, self.supplied = list[Tensor](), dict[str, slice]()
        self.inputs = np.array([(at.address, at.size, self._positions(x)[0], 0) for x, at in program.inputs], INPUT)
        weights = [*map(self._positions, program.weights), self._positions(symbolic.ZERO)]
        self.packing = np.concatenate(weights).astype(np.uint32)[program.packing]
        self.theta = torch.cat([task.like.new_zeros(self.size), *self.constants])
        self.limits = np.array([0, 0, -np.inf, np.inf], np.float32)[:, None].repeat(self.size, 1)
        for name, (side, limit) in optimiser.limits.items():
            self.limits[2 + (side == "max"), self.spans[name]] = limit.flatten()
        self.work = task.like.new_zeros(3, self.size)
        self._gather()

    def _positions(self, x: Expr) -> Array:
        """Of its elements, in the vector."""
        if (found := totals.places(x)) and found[0] in self.spans:
            return self.spans[found[0]].start + found[1].reshape(-1)  # type: ignore[no-any-return]
        start = self.size + sum(map(len, self.constants))
        if x.op == "given":
            start = self.supplied.setdefault(x.data, slice(start, start + x.size)).start
        with torch.no_grad():
            value = self.task.like.new_zeros(x.size) if x.op == "given" else evaluate(x, self.task.base())
        self.constants.append(value.flatten())
        return start + np.arange(x.size)

    def _gather(self) -> None:
        """Lay out, for each parameter, the places where its gradient adds up. One place that stays zero pads them."""
        program, owners, places = self.recipe.program, [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        for x, index, address in program.totals:
            owners.append(self._positions(x)[index[index >= 0]])
            places.append(address + np.flatnonzero(index >= 0))
        owner, place = np.concatenate(owners), np.concatenate(places)
        order, counts = np.argsort(owner, kind="stable"), np.bincount(owner, minlength=self.size)
        self.totals = np.array(
            [min((address for *_, address in program.totals), default=program.memory), program.memory + LANES]
        )
        self.gathering = np.full((max(1, counts.max()), self.size), program.memory, np.uint32)
        self.gathering[np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner[order]], owner[order]] = place[order]

    def cost(self, knobs: Knobs) -> float:
        start, slope, sweep, end, once = self.recipe.program.work
        tiles = -(-self.task.batch_size // LANES)
        own = 5 + (tiles * (start + knobs.steps * (slope + sweep) + end) + once + 8 * self.size) / 10_000
        return own + self.reference.cost(knobs) / chains.TENDED_EVERY * bool(self.recipe.places.size)

    def _centred(self) -> Array:
        optimiser, rows = self.reference.optimiser, []
        for name, *ends in optimiser.centred:
            names = [*(optimiser.biases[end] for end in ends), *(f"centre/{end}" for end in ends)]
            vectors = [self.spans[vector] for vector in names]
            sizes = [span.stop - span.start for span in vectors[:2]]
            rows.append([self.spans[name].start, *sizes, *(span.start for span in vectors)])
        return np.array(rows, np.int64).reshape(-1, 7)

    def _learning(self, knobs: Knobs) -> Any:
        from energyql.ops.rounds import NO_LEARNING, Learning

        task, scaled, scales = self.task, [], np.ones(self.size, np.float32)
        for name in task.learning:
            span, param, (layer, _, short) = self.spans[name], task.energy.spec.params[name], name.rpartition(".")
            self.limits[:2, span] = [[param.l1], [param.l2 + knobs.decay * task.decayed(name)]]
            # As `Unit.natural_scales`.
            source, power = {"mean": (f"{layer}.log_scale", 2), "bias": (f"{layer}.log_gain", 1)}.get(short, ("", 0))
            if source in self.spans:
                scaled.append((span.start, self.spans[source].start, span.stop - span.start, power))
            elif source in task.params:
                scales[span] = (task.params[source].detach().flatten() * power / 2).exp()
        moments, ascent = self.work[:2].numpy(), self.work[2].numpy()
        tables = self.limits, np.array(scaled, np.int64).reshape(-1, 4), scales, self._centred(), ascent, self.averages
        constants = task.optimizer == "adam", MOMENTUM[task.optimizer], SECOND_MOMENTUM, EPSILON
        return Learning(self.gathering, self.totals, self.packing, moments, *tables, NO_LEARNING.rates, *constants)

    def _pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Each tensor of the model and the store, with its place here."""
        task, pairs = self.task, []
        for name, span in self.spans.items():
            place = self.theta[span].view(self.shapes[name])
            pairs.append((task.params[name] if name in task.params else task.stored(name, place), place))
            for row, key in enumerate(self.moments if name in self.stepped else ()):
                pairs.append((task.stored(f"{key}/{name}", place), self.work[row, span].view_as(place)))
        return pairs

    def _supply(self, knobs: Knobs, first: int) -> Gait:
        """Write the given constants. Returns the gait that the reference last adapted."""
        task, gait, values = self.task, AT_REST, {**self.recipe.values, "'levels": self.task.levels}
        if isinstance(task.levels, dict):
            values |= {f"'level/{name}": level for name, level in task.levels.items()}
        if self.recipe.places.size:
            inputs = task.data.without(task.energy.spec.modelled)
            blank = inputs.batch(task.base(), torch.arange(1))[0] if inputs.columns else task.base()
            key = "model" if knobs.method == "pcd" and inputs.columns else "chains"
            sweep = chains.stored_sweep(task, key, *conditioned(blank, {}))
            (kernel,), (aux,) = sweep.kernels, sweep.aux
            assert isinstance(kernel, Hamiltonian)
            gait, factor = kernel.stride(aux, knobs.steps), aux["factor"]
            dense = self.supplied["factor"].stop - self.supplied["factor"].start > factor.numel()
            values["factor"] = factor.diag_embed() if dense else factor
        if "'centres" in self.supplied:
            # They change only where the reference tends the chains, wherever else a call may begin.
            random = np.random.default_rng([task.key, first // chains.TENDED_EVERY])
            rows = task.data.batch(task.base(), torch.from_numpy(random.integers(len(task.data), size=replay.CENTRES)))
            values |= replay.proposal(rows[0], self.reference.layout.sliding)
        for name, span in self.supplied.items():
            self.theta[span] = torch.as_tensor(values[name]).flatten()
        return gait

    def _chains(self, knobs: Knobs, batches: Tensor) -> tuple[Tensor, Tensor, Callable[[], None]]:
        """As `chains.laid_out`, for shared chains too."""
        task, names = self.task, [x.data for x in self.recipe.stored[:-1]]
        if knobs.method == "cd" or not names:
            return task.like.new_empty(0, 0), batches, lambda: None
        if task.energy.spec.named("input"):
            inputs = task.data.without(task.energy.spec.modelled).batch(task.base(), batches[0, :1])[0]
            return chains.laid_out(task, "model", *conditioned(inputs, {}), names, batches)
        target, state = chains.recalled(task, "chains", task.chains)
        table = torch.nn.functional.pad(to_cells(state, names), (0, 1), value=1)

        def put_back() -> None:
            chains.remember(task, "chains", target, state.replace(from_cells(table[:, :-1].clone(), names, state)))

        return table, torch.arange(state.rows).repeat(len(batches), 1), put_back

    def advance(self, knobs: Knobs, batches: Tensor, rates: list[float], first: int) -> None:
        """Chains that follow a gradient need tending now and then, which the reference does."""
        sliding = self.recipe.places.size
        for tended, run in groupby(range(len(rates)), lambda number: sliding and chains.tended(first + number)):
            span = slice((numbers := list(run))[0], numbers[-1] + 1)
            (self.reference.advance if tended else self._advance)(knobs, batches[span], rates[span], first + span.start)

    @torch.no_grad()
    def _advance(self, knobs: Knobs, batches: Tensor, rates: list[float], first: int) -> None:
        from energyql.ops import rounds, tables, threads
        from energyql.ops.tape import Tape

        task, (program, route, places, cells, stored, weight, *_) = self.task, self.recipe
        route, gait = route._replace(steps=knobs.steps), self._supply(knobs, first)
        outside, inside = zip(*self._pairs(), strict=True)
        torch._foreach_copy_(inside, outside)
        tape = Tape(program.code, program.tables, threads.empty(len(self.packing)), self.inputs, self.theta.numpy())
        learning, schedule = self._learning(knobs), np.array(effective_rates(task, first, rates), np.float32)
        (table, chain_index, put_back), weights = self._chains(knobs, batches), task.batch_weights(batches).numpy()
        sizes, targets = [x.size for x in stored], {name: program.places[x] for name, x in cells.items()}
        parts = table.split(sizes, 1) if len(table) else ()
        rows = rounds.NO_ROWS._replace(
            weight_at=program.places[weight],
            chains=table.numpy(),
            chain_tables=tables.described(parts, [program.places[x] for x in stored[: len(parts)]]),
            out=np.empty((batches.shape[1], sum(sizes[:-1])), np.float32),
        )
        work = sum(program.work) + (knobs.steps - 1) * sum(program.work[1:3])
        for span, own, index in feed(task.data, targets, task.data.index[batches]):
            some = rows._replace(tables=own, index=index, weight=weights[span], chain_index=chain_index[span].numpy())
            part, turn = learning._replace(rates=schedule[span]), first + span.start
            rounds.rounds(tape, route, some, program.memory + LANES, work, task.key, turn, part, places, gait)
        put_back()
        torch._foreach_copy_(outside, inside)
