"""Free energies and posterior means over a whole data set, a batch at a time."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from energyql import memory
from energyql.energy.expressions import evaluate
from energyql.energy.state import State, align, row_sum
from energyql.energy.target import Conditional, Target, conditioned
from energyql.errors import EnergyQLError
from energyql.evaluation import exact
from energyql.evaluation.exact import Masks
from energyql.evaluation.posterior import Means, posterior_means
from energyql.evaluation.sparse import Sparse, stored
from energyql.evaluation.tiled import tiled_means
from energyql.io import scales
from energyql.io.cells import Streamed, take
from energyql.io.data import Dataset
from energyql.planning import families

# log2 of the work up to which a free energy is summed exactly; it has no estimate to fall back on.
_FREE_ENERGY_WORK = 35
_SPARSE_ROWS = 2048

# For each layer: the rows and the flat units of some cells.
Chosen = Mapping[str, tuple[Tensor, Tensor]]


def _dropped(state: State, masks: Masks) -> list[str]:
    return [name for name in masks if state.energy.spec.layers[name].presence]


def free_energy(base: State, data: Dataset) -> Tensor:
    parts, sparse = [], families.bipartite(base.energy.spec)
    if sparse and sparse.hidden.name not in data.columns and sparse.visible.name in data.columns:
        model, batches = Sparse(sparse, base), torch.arange(len(data)).split(_SPARSE_ROWS)
        return torch.cat([model.free_energy(stored(data, sparse.visible.name, rows, base.like)) for rows in batches])
    for state, masks in data.batches(base):
        result = state.like.new_zeros(state.rows)
        for index, part, missing in exact.by_pattern(state, masks):
            target, full = conditioned(part, missing)
            plan = exact.affordable(target, len(data), _FREE_ENERGY_WORK)
            if plan is None:
                why = exact.why_not_exact(part, missing)
                raise EnergyQLError(f"the free energy cannot be summed exactly: {why}; log_likelihood estimates it")
            result = result.index_put((index,), -exact.summed_out(target, full, plan)[0].to(result.dtype))
        # Dropped cells were summed as if each stood alone.
        for unit in map(state.unit, _dropped(state, masks)):
            result = result + row_sum(unit.log_normaliser(unit.natural()) * masks[unit.layer.name])
        parts.append(result)
    return torch.cat(parts)


def restored(state: State, masks: Masks, pick: Callable[[Conditional], Tensor]) -> dict[str, Tensor]:
    """Each dropped cell as the rest of its row would set it, were the cell put back."""
    found = {}
    for name in _dropped(state, masks):
        gate = state.energy.spec.layers[name].presence or ""
        whole = state.replace({gate: torch.ones_like(state[gate])})
        layout = state.energy.structure.layout([name])
        if not layout.summable(name):
            raise EnergyQLError(f"the dropped cells of '{name}' cannot be predicted: {layout.scheme(name).reason}")
        found[name] = pick(Target(layout, {name: masks[name]}).conditional(whole, name))
    return found


def _at_means(state: State, means: Means) -> State:
    units = {name: state.unit(name) for name in means}
    return state.probe({n: mean if units[n].layer.categorical else units[n].feature(mean) for n, mean in means.items()})


class Posterior:
    def __init__(
        self, base: State, data: Dataset, method: str | None, generator: torch.Generator | None, corrections: Means
    ) -> None:
        self.base, self.data, self.spec = base, data, base.energy.spec
        self.options = method, len(data), generator, corrections
        self.left_out = [n for n in self.spec.modelled if n not in data.columns or data.columns[n].has_missing]
        sparse = families.bipartite(self.spec)
        self.sparse = (
            sparse if sparse and data.columns.keys() == {sparse.visible.name, sparse.visible.presence} else None
        )

    def _general(self, rows: Tensor, asked: Sequence[str]) -> Means:
        state, masks = self.data.batch(self.base, rows)
        readouts = {name: self.spec.readouts[name] for name in asked if name in self.spec.readouts}
        dropped = {name: masks[name] for name in _dropped(state, masks)}
        read = {layer for readout in readouts.values() for layer in readout.layers}
        wanted = [n for n in self.spec.modelled if n in asked or (n in self.left_out and (n in read or dropped))]
        means = posterior_means(state, masks, wanted, *self.options) if wanted else {}
        filled = restored(_at_means(state, means), dropped, Conditional.mean) if dropped else {}
        means |= {name: state.unit(name).value(mean) for name, mean in filled.items()}
        state = _at_means(state, means) if readouts else state
        return means | {name: evaluate(x, state).expand(state.rows, *x.shape) for name, x in readouts.items()}

    def _from_stored(self, rows: Tensor, asked: Sequence[str], cells: tuple[Tensor, Tensor] | None) -> Means:
        """The visible layer comes whole, or with `cells` as one mean for each."""
        assert self.sparse
        (layer, hidden, _), model = self.sparse, Sparse(self.sparse, self.base)
        have = stored(self.data, layer.name, rows, self.base.like)
        unit = model.unit_at(have.units)
        posterior = model.posterior(have, unit)
        means = {hidden.name: model.hidden.value(model.hidden.mean(posterior))}
        if layer.name in asked:
            every = torch.arange(len(rows) * layer.size * (cells is None), device=have.rows.device)
            own, units = cells or (every // layer.size, every % layer.size)
            mean = model.predicted(posterior, own, units)
            if len(have.rows):
                places, sought = have.rows * layer.size + have.units, own * layer.size + units
                nearest = torch.searchsorted(places, sought).clamp(max=len(places) - 1)
                known = (unit.feature(have.values) if layer.categorical else have.values)[nearest, 0]
                mean = torch.where(align(places[nearest] == sought, mean), known, mean)
            means[layer.name] = mean if cells else mean.view(len(rows), *layer.feature_shape)
        return means

    def whole(self, asked: Sequence[str]) -> Means:
        sizes = [(self.spec.readouts.get(name) or self.spec.layers[name].feature).size for name in asked]
        memory.check("the means", 2 * len(self.data) * sum(sizes), self.base.like, "ask for some layers= or cells=")
        method, _, _, corrections = self.options
        streamed = self.sparse and isinstance(self.data.columns[self.sparse.visible.name].cells, Streamed)
        if not streamed and (means := tiled_means(self.base, self.data, asked, method, corrections)):
            return means
        sparse = self.sparse and self.spec.readouts.keys().isdisjoint(asked)
        if self.sparse and sparse and self.sparse.visible.name not in asked:
            batches = torch.arange(len(self.data)).split(_SPARSE_ROWS)
        else:
            batches = self.data.spans(self.spec)
        parts = [self._from_stored(rows, asked, None) if sparse else self._general(rows, asked) for rows in batches]
        return {name: torch.cat([part[name] for part in parts]) for name in asked}

    def at(self, chosen: Chosen) -> Means:
        """Only the rows that hold those cells are computed, and only a batch of them is ever in memory."""
        found = {}
        for name, (rows, units) in chosen.items():
            layer, (rows, order) = self.spec.layers[name], rows.sort(stable=True)
            units, (distinct, own) = (
                units[order].to(self.base.like.device),
                rows.unique_consecutive(return_inverse=True),
            )
            direct = self.sparse is not None and layer is self.sparse.visible
            size, parts = _SPARSE_ROWS if direct else len(self.data.spans(self.spec)[0]), []
            edges = torch.searchsorted(own, torch.arange(0, len(distinct) + size, size)).tolist()
            for number, batch in enumerate(distinct.split(size) if len(rows) else ()):
                span = slice(edges[number], edges[number + 1])
                cells = (own[span] - number * size).to(units.device), units[span]
                if direct:
                    parts.append(self._from_stored(batch, [name], cells)[name])
                else:
                    means = self._from_stored(batch, [name], None) if self.sparse else self._general(batch, [name])
                    parts.append(means[name].flatten(1, len(layer.shape))[cells])
            empty = self.base.like.new_empty(0, *layer.feature_shape[len(layer.shape) :])
            found[name] = torch.cat([empty, *parts])[order.argsort()]
        return found


def present_cells(data: Dataset) -> dict[str, np.ndarray]:
    """[rows, units] for each layer of the data: its cells in the data's scale, with NaN where they are missing."""
    found = {}
    for name, column in data.columns.items():
        cells = take(column.cells if column.given is None else column.given, data.index).detach().cpu()
        values = cells.double().masked_fill(column.missing(cells), math.nan) if column.has_missing else cells
        found[name] = scales.as_range(values, column.layer).numpy() if column.reading.as_states else values.numpy()
    return found
