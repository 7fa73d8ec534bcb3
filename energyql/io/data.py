"""A data set: the user's arrays in their own dtype, converted a batch at a time."""

import math
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from energyql import memory, ops
from energyql.energy.state import State
from energyql.errors import DataError
from energyql.io.arrays import unmasked
from energyql.io.cells import Streamed, chunks, take
from energyql.io.values import Column
from energyql.language.expr import show
from energyql.language.spec import Spec

Masks = dict[str, Tensor]

_CHUNK_CELLS = 2**22
_SAMPLED_ROWS = 32
# Counts become repeated rows up to about this many. Beyond, each copy stands for several.
_MOST_COPIES = 2**20
# Above this, a rounding error could make any ratio of weights look whole.
_MOST_COUNT_BEHIND = 10**5


@dataclass(frozen=True)
class Dataset:
    columns: dict[str, Column]
    # The rows in use, and their weights, which average 1.
    index: Tensor
    weights: Tensor | None = None
    # Whether weighted rows list half or more of all states. They are then a distribution, and none can be spared.
    is_distribution: bool = False
    _moved: dict[Any, Tensor] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.index)

    @property
    def has_missing(self) -> bool:
        return any(column.has_missing for column in self.columns.values())

    @property
    def has_unknowns(self) -> bool:
        """Missing cells that must be summed over, as dropped ones need not."""
        dropped = {column.marks.layer.name for column in self.columns.values() if column.marks}
        return any(column.has_missing for name, column in self.columns.items() if name not in dropped)

    def hints(self) -> dict[str, Tensor]:
        """What a model that trains on it should remember: whether rows that could be states or levels are states."""
        readings = {name: column.reading for name, column in self.columns.items()}
        return {f"states/{name}": torch.tensor(found.as_states) for name, found in readings.items() if found.settles}

    def _on(self, device: torch.device, name: str, value: Tensor) -> Tensor:
        if (name, device) not in self._moved:
            self._moved[name, device] = value.to(device)
        return self._moved[name, device]

    def weights_at(self, positions: Tensor) -> Tensor:
        """On the positions' device, so that no update waits for a copy."""
        assert self.weights is not None
        return self._on(positions.device, "weights", self.weights)[positions]

    def resident(self, like: Tensor) -> "Dataset":
        """With its arrays on that device, if they take little of it, so that no update waits for a copy."""
        dense = {name: column.cells for name, column in self.columns.items() if isinstance(column.cells, Tensor)}
        if like.is_cpu or memory.shortage(
            4 * sum(cells.nbytes for cells in dense.values()) // like.element_size(), like
        ):
            return self
        moved = {name: replace(self.columns[name], cells=cells.to(like.device)) for name, cells in dense.items()}
        return replace(self, columns=self.columns | moved)

    def digest(self) -> int:
        """Of every cell and weight, whatever dtype they came in, and of how they are read."""
        found = 0
        for part in self._contents():
            found = zlib.crc32(np.ascontiguousarray(part, np.float64).data, found)
        return found

    def _contents(self) -> Iterator[Any]:
        yield self.index.numpy()
        yield [] if self.weights is None else self.weights.numpy()
        for _, column in sorted(self.columns.items()):
            yield [column.scale, column.shift]
            if isinstance(column.cells, Streamed) and (matrix := column.cells.matrix) is not None:
                yield from (matrix.indptr, matrix.indices, matrix.data)
            elif not column.marks:
                # NaN has many bit patterns, and no cell is infinite.
                yield from (x.cpu().double().nan_to_num(math.inf).numpy() for x in chunks(column.cells, _CHUNK_CELLS))

    def sampled_digest(self) -> int:
        """Of a few rows. It is all that a checkpoint of format version 1 has to know its data by."""
        rows = self.index[:: max(1, len(self) // _SAMPLED_ROWS)]
        parts = (
            take(self.columns[name].cells, rows).detach().cpu().float().nan_to_num() for name in sorted(self.columns)
        )
        return zlib.crc32(b"".join(part.numpy().tobytes() for part in parts))

    def subset(self, positions: Tensor) -> "Dataset":
        weights = None if self.weights is None else self.weights[positions] / self.weights[positions].mean()
        return Dataset(self.columns, self.index[positions], weights)

    def without(self, names: Collection[str]) -> "Dataset":
        return replace(self, columns={name: column for name, column in self.columns.items() if name not in names})

    def weighted(self, weights: Any) -> "Dataset":
        """Whole numbers count rows. Other weights say how much a row matters beside the rest."""
        try:
            weights = unmasked(weights)
            given = (
                weights.detach().cpu().double()
                if isinstance(weights, Tensor)
                else torch.tensor(np.array(weights, float))
            )
        except (TypeError, ValueError):
            raise DataError("weights must be numbers, one for each row") from None
        if given.shape != (len(self),):
            raise DataError(f"weights has shape {show(given.shape)}, but the data has {len(self)} rows")
        for row in (~(given.isfinite() & (given >= 0))).nonzero()[:1, 0].tolist():
            raise DataError(
                f"the weight of row {row} is {float(given[row]):g}; weights must be finite and not negative"
            )
        if not given.any():
            raise DataError("all weights are zero")
        given = _counts_behind(given)
        if given.frac().any():
            used = replace(self, weights=given / given.max()).subset(given.nonzero()[:, 0])
            states = sum(
                column.layer.size * math.log(column.layer.states or math.inf) for column in self.columns.values()
            )
            return replace(used, is_distribution=math.log(2 * len(used)) >= states)
        # Copies, and not weights, so that rows held out of a common pattern leave others of it to train on.
        copies = (given / max(1.0, float((given / _MOST_COPIES).sum()))).ceil()
        positions = torch.repeat_interleave(copies.long())
        shares = None if torch.equal(copies, given) else given / copies.clamp(min=1) / given.max()
        return replace(self, weights=shares).subset(positions)

    def batch(
        self, base: State, positions: Tensor | None = None, generator: torch.Generator | None = None
    ) -> tuple[State, Masks]:
        """Those rows as a state, and where their cells are missing. With a generator, probabilities are drawn."""
        rows = self.index if positions is None else self._on(positions.device, "index", self.index)[positions]
        values, masks = {}, {}
        for name, column in self.columns.items():
            layer = column.layer
            value = take(column.cells, rows).to(base.like).reshape(len(rows), *layer.shape)
            if column.has_missing and (mask := column.missing(value)).any():
                masks[name], value = mask, value.masked_fill(mask, column.filler)
            values[name] = unit_values(value, column, generator)
        return base.with_rows(values, len(rows)), masks

    def spans(self, spec: Spec, copies: int = 1) -> tuple[Tensor, ...]:
        """Runs of rows that are small enough to hold at once, in that many copies."""
        features = copies * sum(layer.feature.size for layer in spec.layers.values())
        return torch.split(torch.arange(len(self)), max(1, _CHUNK_CELLS // features))

    def batches(self, base: State) -> Iterator[tuple[State, Masks]]:
        return (self.batch(base, positions) for positions in self.spans(base.energy.spec))


def _are_whole(values: Tensor) -> bool:
    return torch.allclose(values, values.round(), rtol=1e-6, atol=0)


def _counts_behind(weights: Tensor) -> Tensor:
    """The counts, if the weights are counts over their total; else the weights."""
    counts = weights / weights[weights > 0].min()
    if abs(float(weights.sum()) - 1) > 1e-4 or counts.max() > _MOST_COUNT_BEHIND or not _are_whole(counts):
        return weights
    # Sequence weights, one over a count each, may have been scaled to sum to one as well.
    return weights if _are_whole(counts.max() / counts[counts > 0]) else counts.round()


def unit_values(cells: Tensor, column: Column, generator: torch.Generator | None = None) -> Tensor:
    """Cells in the data's scale as values of the layer's unit. With a generator, probabilities are drawn."""
    value = cells if (column.scale, column.shift) == (1, 0) else cells * column.scale + column.shift
    if column.fractional and generator:
        value = (ops.uniform(value, generator) < value).to(value.dtype)
    return value.long() if column.layer.categorical else 2 * value - 1 if column.layer.unit == "spin" else value
