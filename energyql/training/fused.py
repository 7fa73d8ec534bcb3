"""Updates on the tuned path, for binary, spin and categorical layers under plain dense weights.

It reads and leaves the same store as `Objective`, so a run can move between the two.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from energyql import ops
from energyql.energy.expressions import evaluate
from energyql.energy.target import conditioned
from energyql.evaluation.variational import ITERATIONS
from energyql.planning.depth import upward_order
from energyql.planning.plan import REFINING
from energyql.planning.terms import Bias
from energyql.sampling.tuned import from_cells, low_value, to_cells
from energyql.training import chains
from energyql.training.optimiser import EPSILON, MOMENTUM, SECOND_MOMENTUM, Optimiser, effective_rates, plain_matrix
from energyql.training.task import Knobs, Task

METHODS = ("pcd", "cd")


def fusable(task: Task) -> bool:
    spec, structure, optimiser = task.energy.spec, task.energy.structure, Optimiser(task)
    matrices = [plain_matrix(term) for term in structure.terms if not isinstance(term, Bias)]
    if not matrices or None in matrices or not ops.tuned(task.like.device, task.like.dtype):
        return False
    weights = {matrix.name for matrix in matrices if matrix}
    lateral = [matrix for matrix in matrices if matrix and matrix.a == matrix.b]
    fields = [name for term in structure.terms if isinstance(term, Bias) for name in term.field.params]
    biases = set(optimiser.biases.values())
    return (
        all(layer.switch and layer.role != "input" for layer in spec.layers.values())
        and not (spec.penalties or spec.kernels or task.predict or task.data.has_missing)
        and set(task.learning) <= weights ^ biases
        and all(fields.count(name) == (spec.params[name].layer is None) for name in biases)
        and weights.isdisjoint(fields)
        and not any(spec.params[name].l1 or spec.params[name].l2 for name in biases)
        # A self-coupling is kept symmetrised, so its parameter can have no other use.
        and all(spec.layers[m.a].role == "visible" and [n and n.name for n in matrices].count(m.name) == 1 for m in lateral)
        and len({m.a for m in lateral}) == len(lateral)
        and len({(m.name, spec.layers[m.a].feature_shape, spec.layers[m.b].feature_shape) for m in matrices if m}) == len(weights)
        and (task.positive in ("mean_field", "refined") or not any(structure.layout(spec.named("hidden")).neighbours.values()))
    )


class Fused:
    def __init__(self, task: Task) -> None:
        from energyql.ops import update
        from energyql.ops.network import Edge, Network, Shape

        self.task, spec, structure, optimiser = task, task.energy.spec, task.energy.structure, Optimiser(task)
        self.biases, layout, posterior = optimiser.biases, structure.layout(spec.modelled), structure.layout(spec.named("hidden"))
        self.names = [name for block in layout.blocks for name in block.layers]
        self.summed, number = len(layout.summed), self.names.index
        self.layers = [spec.layers[name] for name in self.names]
        # The gradient skips the zeros of a matrix's first end, so that should be one that is drawn, not averaged.
        self.flipped: dict[str, bool] = {}
        uses = []
        for matrix in filter(None, map(plain_matrix, structure.terms)):
            flipped = self.flipped.setdefault(matrix.name, matrix.a in layout.summed)
            a, b = (matrix.b, matrix.a) if flipped else (matrix.a, matrix.b)
            uses.append((number(a), number(b), list(self.flipped).index(matrix.name), matrix in optimiser.centred))
        shapes = [Shape(layer.size, layer.width, low_value(layer)) for layer in self.layers]
        self.network = Network(shapes, [Edge(*use[:3]) for use in uses])
        self.uses, self.upward = np.array(uses, update.USE), [number(name) for name in upward_order(posterior)]
        coupled = any(posterior.neighbours.values())
        self.rounds, self.sweeps = ITERATIONS * (coupled and task.positive == "mean_field"), REFINING * (coupled and task.positive == "refined")
        self.sources = np.array([(-1, 1, 0, 1)] * len(self.names), update.SOURCE)
        known = set(task.data.columns)
        for name in upward_order(posterior):
            self.sources[number(name)]["boost"] = len(layout.neighbours[name]) / max(1, len(layout.neighbours[name] & known))
            known.add(name)
        self.cells = self._table()
        self.buffers: dict[tuple[int, int], tuple[Any, Any]] = {}

    def _table(self) -> tuple[Any, Any]:
        """The data as one array, of bytes if it can be. It is copied only if it must be."""
        columns = self.task.data.columns
        distinct = list({id(column.cells): column.cells for column in columns.values()}.values())
        starts = dict(zip(map(id, distinct), np.cumsum([0, *(cells.shape[1] for cells in distinct)]), strict=False))
        for name, column in columns.items():
            self.sources[self.names.index(name)] = starts[id(column.cells)], column.scale, column.shift, 1
        small = all(cells.dtype == torch.uint8 for cells in distinct)
        if len(distinct) == 1:
            table = distinct[0].detach().to("cpu", torch.uint8 if small else torch.float32).contiguous()
        else:
            table = torch.empty(len(distinct[0]), sum(c.shape[1] for c in distinct), dtype=torch.uint8 if small else torch.float32)
            for cells in distinct:
                table[:, starts[id(cells)] : starts[id(cells)] + cells.shape[1]] = cells.detach()
        return (table.numpy(), np.empty((0, 0), np.float32)) if small else (np.empty((0, 0), np.uint8), table.numpy())

    def _matrix(self, name: str, value: Tensor) -> Tensor:
        """A parameter-shaped tensor as the network holds it. Writing to the result writes to the tensor."""
        edge = next(edge for edge in self.network.edges if edge.matrix == list(self.flipped).index(name))
        sizes = self.layers[edge.a].feature.size, self.layers[edge.b].feature.size
        return value.view(sizes[::-1]).T if self.flipped[name] else value.view(sizes)

    def _stored(self, key: str, like: Tensor) -> Tensor:
        if key not in self.task.store:
            self.task.store[key] = torch.zeros_like(like)
        return self.task.store[key]

    @torch.no_grad()
    def advance(self, knobs: Knobs, batches: Tensor, rates: list[float], first: int) -> None:
        from energyql.ops import threads, update

        task, network, base, restart = self.task, self.network, self.task.base(), knobs.method == "cd"
        moments = ("first", "second")[: 1 + (task.optimizer == "adam")]
        count = batches.shape[1] if restart else task.chains
        target, state = conditioned(base.with_rows({}, count), {}) if restart else chains.recalled(task, "chains", count)
        couplings = [term for term in target.layout.terms if not isinstance(term, Bias)]
        fields = [target.natural(state, name, skip=couplings)[0] for name in self.names]
        learned = update.Learned(
            network.table(fields)[0],
            network.table([float(name in self.biases) for name in self.names])[0],
            network.table([1.0] * len(self.names))[0],
            network.table([self._stored(f"centre/{n}", f[0])[None] for n, f in zip(self.names, fields, strict=True)])[0],
            threads.zeros(2, network.features),
            threads.zeros(len(moments), len(network.net.weights)),
            to_cells(state, self.names).numpy(),
        )
        # Each pair is a tensor of the store and its place in the network's tables.
        vectors = [(task.store[f"centre/{n}"], learned.centre[network.span(i)]) for i, n in enumerate(self.names)]
        for layer, name in self.biases.items():
            for row, key in enumerate(moments):
                place = learned.bias_moments[row, network.span(self.names.index(layer))]
                vectors.append((self._stored(f"{key}/{name}", base.params[name]), place))
                place[:] = vectors[-1][0].view(-1).numpy()
        matrices, before = np.zeros(len(self.flipped), update.MATRIX), {}
        for number, name in enumerate(self.flipped):
            param, edge = task.energy.spec.params[name], next(e for e in network.edges if e.matrix == number)
            offsets = network.offset(number), network.offset(number, mirrored=True)
            matrices[number] = edge.a, edge.b, *offsets, name in task.learning, param.l1, param.l2 + knobs.decay
            before[name] = self._matrix(name, base.params[name])
            if edge.a == edge.b:
                before[name] = evaluate(next(t.weight for t in couplings if name in t.weight.params), base)[0]
            network.pack(number, before[name])
            for buffer, key in zip(learned.weight_moments, moments, strict=True):
                network.pack(number, self._matrix(name, self._stored(f"{key}/{name}", base.params[name])), buffer)

        rows = batches.shape[1] + count
        pieces = threads.pieces((rows + count * knobs.steps) * (network.features + len(network.net.weights) / 100))
        if (rows, pieces) not in self.buffers:
            self.buffers = {(rows, pieces): (network.work(rows), update.scratch_for(network.net, network.features, rows, pieces))}
        work, scratch = self.buffers[rows, pieces]
        weight = torch.ones(batches.shape) if task.data.weights is None else task.data.weights[batches].float()
        weight = (weight / weight.mean(1, keepdim=True)).float().numpy()
        data = update.Data(*self.cells, task.data.index[batches].numpy(), weight, np.array(effective_rates(task, first, rates)))
        recipe = update.Recipe(
            *(matrices, self.uses, self.sources, np.array(self.upward, np.int64), self.rounds, self.sweeps, self.summed, knobs.steps),
            *(restart, task.optimizer == "adam", MOMENTUM[task.optimizer], SECOND_MOMENTUM, EPSILON),
        )
        if "key" not in task.store:
            task.store["key"] = torch.tensor(ops.new_key(task.generator))
        with threads.pool(pieces) as shared:
            update.train(network.net, work, recipe, data, learned, scratch, int(task.store["key"]), first, shared)

        for tensor, place in vectors:
            tensor.view(-1).copy_(torch.from_numpy(place))
        for layer, name in self.biases.items():
            number = self.names.index(layer)
            after = torch.from_numpy(learned.bias[network.span(number)]).view_as(base.params[name])
            # Other, fixed fields may share the layer's bias.
            task.params[name].copy_(after - (fields[number].view_as(after) - base.params[name]))
        for number, name in enumerate(self.flipped):
            if name in task.learning:
                own, after = self._matrix(name, task.params[name]), network.unpack(number, before[name].shape)
                own.copy_(after + (own - before[name]) if matrices[number]["mirror"] < 0 else after)
                for buffer, key in zip(learned.weight_moments, moments, strict=True):
                    self._matrix(name, task.store[f"{key}/{name}"]).copy_(network.unpack(number, own.shape, buffer))
        if not restart:
            chains.remember(task, "chains", target, state.replace(from_cells(torch.from_numpy(learned.chains), self.names, state)))
