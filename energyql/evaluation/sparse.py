"""A layer with `missing=drop` under one hidden layer, in time that grows with the cells that rows have."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from energyql.energy.expressions import evaluate
from energyql.energy.state import State, row_sum
from energyql.energy.units import Natural, Unit
from energyql.energy.units.discrete import Discrete
from energyql.io.cells import Streamed, take
from energyql.io.data import Dataset, unit_values
from energyql.planning.families import Bipartite

# Numbers gathered at once, so that they stay in cache.
_CHUNK = 2**19
_MOST_LISTED = 64
# Above this share of all cells, one dense product is quicker than a gather for each.
_DENSE = 0.02


class Stored(NamedTuple):
    """The cells that some rows have, in order of row. `values` is [cells, 1]."""

    rows: Tensor
    units: Tensor
    values: Tensor
    height: int

    def where(self, chosen: Tensor) -> "Stored":
        return Stored(self.rows[chosen], self.units[chosen], self.values[chosen], self.height)

    def by_row(self, values: Tensor) -> Tensor:
        return values.new_zeros(self.height).index_add(0, self.rows, row_sum(values))


def stored(
    data: Dataset, name: str, positions: Tensor, like: Tensor, generator: torch.Generator | None = None
) -> Stored:
    column, index = data.columns[name], data.index[positions.cpu()]
    if isinstance(column.cells, Streamed) and column.cells.matrix is not None:
        part = column.cells.matrix[index.numpy()]
        rows = torch.from_numpy(np.repeat(np.arange(len(index)), np.diff(part.indptr)))
        units, cells = torch.from_numpy(part.indices.astype(np.int64)), torch.from_numpy(part.data.astype(np.float64))
    else:
        dense = take(column.cells, index)
        rows, units = (~column.missing(dense)).nonzero().T
        cells = dense[rows, units]
    found = Stored(rows.to(like.device), units.to(like.device), cells.to(like)[:, None], len(index))
    found = found.where(~column.missing(found.values[:, 0]))
    return found._replace(values=unit_values(found.values, column, generator))


class Sparse:
    def __init__(self, parts: Bipartite, base: State) -> None:
        self.visible, self.hidden, self.width = (
            base.unit(parts.visible.name),
            base.unit(parts.hidden.name),
            parts.visible.width,
        )
        weight = evaluate(parts.coupling.weight, base)[0]
        self.weight = weight if parts.coupling.ends[0] == parts.visible.name else weight.T.contiguous()

    def unit_at(self, units: Tensor) -> Unit:
        """The visible unit with one row for each cell."""
        own, lead = self.visible, 1 + self.visible.layer.kind.two_sided
        flat = {key: value.flatten(lead, lead + len(own.layer.shape) - 1)[0] for key, value in own.params.items()}
        params = {
            k: value.index_select(lead - 1, units).movedim(lead - 1, 0).unsqueeze(lead) for k, value in flat.items()
        }
        return type(own)(replace(own.layer, shape=(1,)), params, own.like)

    def posterior(self, cells: Stored, unit: Unit) -> Natural:
        """The hidden layer's natural parameters in each row."""
        starts = torch.searchsorted(cells.rows, torch.arange(cells.height, device=cells.rows.device))
        if unit.layer.categorical:
            index, weights = cells.units * self.width + cells.values[:, 0], None
        else:
            index, weights = cells.units, unit.feature(cells.values)[:, 0]
        field = functional.embedding_bag(index, self.weight, starts, mode="sum", per_sample_weights=weights)
        return self.hidden.tilt(self.hidden.natural(), field.view(cells.height, *self.hidden.layer.feature_shape))

    def free_energy(self, cells: Stored) -> Tensor:
        unit = self.unit_at(cells.units)
        own = cells.by_row(unit.log_weight(unit.natural(), unit.feature(cells.values)))
        return -own - row_sum(self.hidden.log_normaliser(self.posterior(cells, unit)))

    def _pieces(self, rows: Tensor, units: Tensor) -> zip:  # type: ignore[type-arg]
        size = max(1, _CHUNK // (self.width * self.weight.shape[1]))
        return zip(rows.split(size), units.split(size), strict=True)

    def given(self, hidden: Tensor, rows: Tensor, units: Tensor, unit: Unit) -> Natural:
        """Those cells' natural parameters, given each row's hidden features."""
        table, hidden = self.weight.view(-1, self.width, self.weight.shape[1]), hidden.flatten(1)
        if len(rows) > _DENSE * len(hidden) * len(table):
            field = (hidden @ self.weight.T).view(-1, self.width).index_select(0, rows * len(table) + units)
        else:
            field = torch.cat([(table[some] * hidden[own, None]).sum(2) for own, some in self._pieces(rows, units)])
        return unit.tilt(unit.natural(), field.view(len(rows), *unit.layer.feature_shape))

    def predicted(self, posterior: Natural, rows: Tensor, units: Tensor) -> Tensor:
        """The mean of each of those cells, were it added to its row. Exact for units with a few states."""
        unit, layer = self.unit_at(units), self.visible.layer
        if not isinstance(unit, Discrete) or not 0 < (layer.states or 0) <= _MOST_LISTED:
            return unit.value(unit.mean(self.given(self.hidden.mean(posterior), rows, units, unit)))[:, 0]
        values = unit.from_index(torch.arange(layer.states or 0, device=rows.device))[:, None]
        features, table = unit.feature(values), self.weight.view(-1, self.width, self.weight.shape[1])
        logits = torch.cat([unit.log_weight(unit.natural(), feature[None]) for feature in features], 1)
        gains = []
        for own, some in self._pieces(rows, units):
            fields = (features.flatten(1) @ table[some]).view(-1, *self.hidden.layer.feature_shape)
            natural = tuple(eta if len(eta) == 1 else eta[own].repeat_interleave(len(values), 0) for eta in posterior)
            gains.append(
                row_sum(self.hidden.log_normaliser(self.hidden.tilt(natural, fields))).view(len(own), len(values))
            )
        chances = (logits + torch.cat(gains)).softmax(1)
        return chances if layer.categorical else chances @ values[:, 0]
