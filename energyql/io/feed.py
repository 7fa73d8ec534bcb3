"""The data as compiled kernels read it: the user's own arrays, or else a few gathered rows at a time."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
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


def feed(data: Dataset, targets: Mapping[str, int], index: Tensor) -> Iterator[tuple[slice, Any, Any]]:
    """Runs of the batches in `index`, each with those layers' tables and its rows in them. Data is never copied whole.

    A run's tables last until the next is asked for.
    """
    from energyql.ops import tables

    cells = [(column.marks or column).cells for column in map(data.columns.__getitem__, targets)]
    direct = [own for own in cells if isinstance(own, Tensor) and tables.readable(own)]
    if len(direct) == len(cells):
        yield slice(0, len(index)), tables.described(direct, targets.values()), index.numpy()
        return
    distinct = {id(own): own for own in cells}
    count = max(1, _GATHERED_CELLS // (index.shape[1] * sum(own.shape[1] for own in distinct.values())))
    for start in range(0, len(index), count):
        rows = index[start : start + count]
        taken = {key: take(own, rows.flatten()).cpu().float().contiguous() for key, own in distinct.items()}
        found = tables.described((taken[id(own)] for own in cells), targets.values())
        yield slice(start, start + count), found, np.arange(rows.numel()).reshape(rows.shape)
