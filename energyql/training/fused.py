"""Updates on the tuned path, for binary, spin and categorical layers under plain dense weights.

It reads and leaves the same store as `Objective`, so a run can move between the two.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from energyql import ops
from energyql.energy.expressions import evaluate
from energyql.energy.state import State
from energyql.energy.target import conditioned
from energyql.evaluation.variational import ITERATIONS
from energyql.io.feed import feed
from energyql.language.spec import Coupling
from energyql.planning.depth import heard, upward_order
from energyql.planning.plan import REFINING
from energyql.planning.terms import Bias
from energyql.sampling.tuned import from_cells, low_value, to_cells
from energyql.training import chains
from energyql.training.optimiser import (
    EPSILON,
    MOMENTUM,
    SECOND_MOMENTUM,
    effective_rates,
    plain_matrix,
    unit_biases,
)
from energyql.training.task import Knobs, Task

METHODS = ("pcd", "cd")


def fusable(task: Task) -> bool:
    spec, structure = task.energy.spec, task.energy.structure
    couplings = [term for term in structure.terms if not isinstance(term, Bias)]
    matrices = list(filter(None, map(plain_matrix, couplings)))
    if not matrices or len(matrices) < len(couplings) or not ops.tuned(task.like.device, task.like.dtype):
        return False
    weights, biases = [matrix.name for matrix in matrices], set(unit_biases(task).values())
    fields = [name for term in structure.terms if isinstance(term, Bias) for name in term.field.params]
    lateral = [matrix for matrix in matrices if matrix.a == matrix.b]
    shapes = {(name, spec.layers[a].feature_shape, spec.layers[b].feature_shape) for name, a, b in matrices}
    coupled = any(structure.layout(spec.named("hidden")).neighbours.values())
    return (
        all(layer.switch and layer.role != "input" for layer in spec.layers.values())
        and not (spec.penalties or spec.kernels or task.predict or task.data.has_missing or task.group.size > 1)
        and not any(spec.params[name].l1 or spec.params[name].l2 for name in biases)
        and (task.positive in ("mean_field", "refined", "sampled") or not coupled)
        # Each learned parameter is one layer's bias and nothing else, or a matrix of one shape.
        and set(task.learning) <= biases.symmetric_difference(weights)
        and all(fields.count(name) == (spec.params[name].layer is None) for name in biases)
        and set(weights).isdisjoint(fields)
        and len(shapes) == len(set(weights))
        and all(spec.layers[matrix.a].role == "visible" or task.positive == "sampled" for matrix in lateral)
        # A self-coupling is kept symmetrised, so its parameter can have no other use.
        and all(weights.count(matrix.name) == 1 for matrix in lateral)
        and len({matrix.a for matrix in lateral}) == len(lateral)
    )


class Fused:
    def __init__(self, task: Task) -> None:
        from energyql.ops import phases, update
        from energyql.ops.network import Edge, Network, Shape

        self.task, spec, structure = task, task.energy.spec, task.energy.structure
        layout, posterior = structure.layout(spec.modelled), structure.layout(spec.named("hidden"))
        self.biases, self.moments = unit_biases(task), ("first", "second")[: 1 + (task.optimizer == "adam")]
        self.couplings = [term for term in structure.terms if isinstance(term, Coupling)]
        self.names = [name for block in layout.blocks for name in block.layers]
        self.layers, number = [spec.layers[name] for name in self.names], self.names.index
        # The gradient skips the zeros of a matrix's first end, so that should be one that is drawn, not averaged.
        self.flipped: dict[str, bool] = {}
        uses = []
        for name, a, b in filter(None, map(plain_matrix, self.couplings)):
            first, second = (b, a) if self.flipped.setdefault(name, a in layout.summed) else (a, b)
            centred = name in task.learning and a in self.biases and b in self.biases
            uses.append((number(first), number(second), list(self.flipped).index(name), centred))
        edges = [Edge(*use[:3]) for use in uses]
        self.edges = {name: next(e for e in edges if e.matrix == i) for i, name in enumerate(self.flipped)}
        self.network = Network([Shape(layer.size, layer.width, low_value(layer)) for layer in self.layers], edges)

        sources, known = np.array([(-1, 1, 0, 1)] * len(self.names), phases.SOURCE), set(task.data.columns)
        for name in upward_order(posterior):
            sources[number(name)]["boost"] = heard(posterior, name, known)[1]
            known.add(name)
        cells = [id(column.cells) for column in task.data.columns.values()]
        for name, column in task.data.columns.items():
            sources[number(name)] = cells.index(id(column.cells)), column.scale, column.shift, 1
        coupled = any(posterior.neighbours.values())
        self.keeps_rows = task.positive == "sampled"
        swept = [name for block in posterior.blocks for name in block.layers]
        self.recipe = phases.Recipe(
            matrices=np.zeros(len(self.edges), update.MATRIX),
            uses=np.array(uses, update.USE),
            sources=sources,
            upward=np.array(
                [number(name) for name in (swept if self.keeps_rows else upward_order(posterior))], np.int64
            ),
            averaged=len(posterior.summed),
            rounds=ITERATIONS * (coupled and task.positive == "mean_field"),
            sweeps=REFINING * (coupled and task.positive == "refined"),
            summed=len(layout.summed),
            steps=1,
            restart=False,
            adam=task.optimizer == "adam",
            momentum=MOMENTUM[task.optimizer],
            second_momentum=SECOND_MOMENTUM,
            epsilon=EPSILON,
        )
        self.buffers: dict[tuple[int, int], tuple[Any, Any]] = {}

    def _matrix(self, name: str, value: Tensor) -> Tensor:
        """A parameter-shaped tensor as the network holds it. Writing to the result writes to the tensor."""
        sizes = [self.layers[end].feature.size for end in self.edges[name][:2]]
        return value.view(sizes[::-1]).T if self.flipped[name] else value.view(sizes)

    def _weight(self, name: str, base: State) -> Tensor:
        if self.edges[name].a != self.edges[name].b:
            return self._matrix(name, base.params[name])
        return evaluate(next(term.weight for term in self.couplings if name in term.weight.params), base)[0]

    def _vectors(self, learned: Any, fields: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """The store's centres and bias moments, each with its place in the network's tables."""
        pairs = []
        for number, layer in enumerate(self.names):
            span = self.network.span(number)
            pairs.append((self.task.stored(f"centre/{layer}", fields[number][0]), learned.centre[span]))
            for row, key in enumerate(self.moments if layer in self.biases else ()):
                moment = self.task.stored(f"{key}/{self.biases[layer]}", self.task.params[self.biases[layer]])
                pairs.append((moment, learned.bias_moments[row, span]))
        return [(tensor.view(-1), torch.from_numpy(place)) for tensor, place in pairs]

    def _load(self, state: State, fields: list[Tensor], decay: float) -> Any:
        from energyql.ops import phases, threads

        task, network = self.task, self.network
        learned = phases.Learned(
            bias=network.table(fields)[0],
            learns=network.table([float(name in self.biases) for name in self.names])[0],
            exists=network.table([1.0] * len(self.names))[0],
            centre=threads.zeros(network.features),
            bias_moments=threads.zeros(2, network.features),
            weight_moments=threads.zeros(len(self.moments), len(network.net.weights)),
            chains=to_cells(state, self.names).numpy(),
        )
        for tensor, place in self._vectors(learned, fields):
            place.copy_(tensor)
        for name, (a, b, number) in self.edges.items():
            param, offsets = task.energy.spec.params[name], (network.offset(number), network.offset(number, True))
            self.recipe.matrices[number] = a, b, *offsets, name in task.learning, param.l1, param.l2 + decay
            network.pack(number, self._weight(name, state))
            for buffer, key in zip(learned.weight_moments, self.moments, strict=True):
                network.pack(number, self._matrix(name, task.stored(f"{key}/{name}", task.params[name])), buffer)
        return learned

    def _store(self, learned: Any, fields: list[Tensor]) -> None:
        task, network = self.task, self.network
        for tensor, place in self._vectors(learned, fields):
            tensor.copy_(place)
        for layer, name in self.biases.items():
            number, own = self.names.index(layer), task.params[name]
            # Other, fixed fields may share the layer's bias.
            others = fields[number].view_as(own) - own
            own.copy_(torch.from_numpy(learned.bias[network.span(number)]).view_as(own) - others)
        for name, (*_, number) in self.edges.items():
            if name in task.learning:
                own = self._matrix(name, task.params[name])
                own.copy_(network.unpack(number, own.shape))
                for buffer, key in zip(learned.weight_moments, self.moments, strict=True):
                    self._matrix(name, task.store[f"{key}/{name}"]).copy_(network.unpack(number, own.shape, buffer))

    def _own_chains(self, batches: Tensor) -> tuple[Tensor, Tensor, Callable[[], None]]:
        if not self.keeps_rows:
            return torch.empty(0, 0, dtype=torch.float32), batches, lambda: None
        row = self.task.data.batch(self.task.base(), batches[0, :1])[0]
        return chains.laid_out(self.task, "posterior", *conditioned(row, {}), self.names, batches)

    def cost(self, knobs: Knobs) -> float:
        features, products = self.task.energy.structure.layout(self.names).size
        return 10 + self.task.rows_swept(knobs) * (features / 2500 + products / 250_000)

    @torch.no_grad()
    def advance(self, knobs: Knobs, batches: Tensor, rates: list[float], first: int) -> None:
        from energyql.ops import phases, threads, update

        task, network, restart = self.task, self.network, knobs.method == "cd"
        if restart:
            target, state = conditioned(task.base().with_rows({}, batches.shape[1]), {})
        else:
            target, state = chains.recalled(task, "chains", task.chains)
        fields = [target.natural(state, name, skip=self.couplings)[0] for name in self.names]
        learned, rows = self._load(state, fields, knobs.decay), batches.shape[1] + state.rows
        pieces = threads.pieces((rows + state.rows * knobs.steps) * network.row_work)
        if (rows, pieces) not in self.buffers:
            self.buffers = {(rows, pieces): (network.work(rows), update.scratch_for(network, rows, pieces))}
        work, scratch = self.buffers[rows, pieces]
        weights, schedule = task.batch_weights(batches).numpy(), np.array(effective_rates(task, first, rates))
        recipe = self.recipe._replace(steps=knobs.steps, restart=restart)
        (own, places, put_back), key = self._own_chains(batches), task.key
        for span, tables, index in feed(task.data, dict.fromkeys(task.data.columns, 0), task.data.index[batches]):
            data = phases.Data(tables, index, weights[span], schedule[span], own.numpy(), places[span].numpy())
            with threads.pool(pieces, often=True) as shared:
                update.train(network.net, work, recipe, data, learned, scratch, key, first + span.start, shared)
        put_back()
        self._store(learned, fields)
        if not restart:
            ends = from_cells(torch.from_numpy(learned.chains), self.names, state)
            chains.remember(task, "chains", target, state.replace(ends))
