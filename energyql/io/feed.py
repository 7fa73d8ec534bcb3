"""The data as compiled kernels read it: one array of bytes or of floats, with the layers side by side."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from energyql.io.cells import take
from energyql.io.data import Dataset
from energyql.io.values import Column
from energyql.language import expr
from energyql.language.expr import Expr
from energyql.planning import symbolic

_GATHERED_CELLS = 2**20


def read(column: Column, cells: Expr, drawn: bool) -> Expr:
    """As `unit_values`, but giving features."""
    if column.marks:
        # Nothing is less than NaN, and a missing category may also be -1.
        mark = cells if column.marks.layer.categorical else symbolic.minus(cells, cells)
        return symbolic.special("less", cells.shape, expr.const(-0.5), mark)
    if column.has_missing:
        cells = symbolic.special("known", cells.shape, cells, expr.const(column.filler))
    value = symbolic.plus(expr.scale(cells, column.scale), expr.const(column.shift))
    value = symbolic.chance(value, cells) if column.fractional and drawn else value
    value = symbolic.minus(expr.scale(value, 2), symbolic.ONE) if column.layer.unit == "spin" else value
    return symbolic.feature_of(column.layer, value)


def reading(data: Dataset) -> tuple[Any, ...]:
    """All that `read` depends on."""
    return tuple(
        (name, column.scale, column.shift, column.fractional, column.has_missing, column.filler, bool(column.marks))
        for name, column in data.columns.items()
    )


class Feed:
    def __init__(self, data: Dataset) -> None:
        sources = {name: (column.marks or column).cells for name, column in data.columns.items()}
        distinct = {id(cells): cells for cells in sources.values()}
        self.cells = list(distinct.values())
        *starts, self.width = accumulate((cells.shape[1] for cells in self.cells), initial=0)
        self.starts = {name: starts[list(distinct).index(id(cells))] for name, cells in sources.items()}

    @property
    def direct(self) -> Tensor | None:
        """The user's own array, if a kernel can read it as it is."""
        first, *others = self.cells
        if others or not isinstance(first, Tensor):
            return None
        return first if first.dtype in (torch.uint8, torch.float32) and first.is_cpu and first.is_contiguous() else None

    def _tables(self, index: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        if (own := self.direct) is not None:
            yield slice(0, len(index)), own.detach(), index
            return
        count = max(1, _GATHERED_CELLS // (index.shape[1] * self.width))
        for start in range(0, len(index), count):
            rows = index[start : start + count]
            table = torch.cat([take(cells, rows.flatten()).detach().cpu().float() for cells in self.cells], 1)
            yield slice(start, start + count), table, torch.arange(rows.numel()).view_as(rows)

    def runs(self, index: Tensor) -> Iterator[tuple[slice, Any, Any, Any]]:
        """Runs of batches, each with its cells as bytes or as floats, and their rows. Data is never copied whole."""
        for span, table, rows in self._tables(index):
            small = table.numpy() if table.dtype == torch.uint8 else np.empty((0, 0), np.uint8)
            yield span, small, np.empty((0, 0), np.float32) if len(small) else table.numpy(), rows.numpy()
