"""Binding the user's data to a model's layers, and checking it once."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from energyql.energy.state import State, repeat_rows
from energyql.errors import DataError, suggest
from energyql.io import scales
from energyql.io.arrays import as_array, as_cells, fits, holds_booleans
from energyql.io.cells import Cells, Streamed, chunks, take
from energyql.io.columns import from_table
from energyql.io.data import Dataset
from energyql.io.readers import read_data
from energyql.io.table import Table
from energyql.io.values import Column, Origin, checked
from energyql.language.spec import Layer, Spec

_CHUNK_CELLS = 2**22


def _only_layer(data: Any, spec: Spec) -> str:
    """The layer that a bare array is for."""
    observed = spec.observed
    if len(observed) > 1:
        shape = tuple(getattr(data, "shape", None) or np.shape(data))
        fitting = [name for name in observed if fits(shape[1:], spec.layers[name])]
        observed = tuple(fitting) if len(fitting) == 1 else observed
    if len(observed) != 1:
        example = ", ".join(f'"{name}": ...' for name in observed or spec.modelled)
        raise DataError(f"say which layer the data is for, with a dict such as {{{example}}}")
    return observed[0]


def by_layer(data: Any, spec: Spec, complete: bool = False) -> dict[str, Any]:
    """With `complete`, a table must have every column that the model names."""
    if isinstance(data, scales.Declared):
        stated = by_layer(data.values, spec, complete)
        return {
            name: replace(data, values=x.values if isinstance(x, scales.Declared) else x) for name, x in stated.items()
        }
    data = read_data(data, spec)
    if isinstance(data, Table):
        return from_table(data, spec, complete)
    if not isinstance(data, Mapping):
        return {} if data is None else {_only_layer(data, spec): data}
    # A key may also be one of a layer's columns.
    found = dict(data)
    for layer in spec.layers.values():
        if layer.name not in data and (
            own := [name for name in layer.columns if name in data and name not in spec.layers]
        ):
            one = replace(layer, shape=(1,))
            parts = [as_array(found.pop(name) if name in own else math.nan, one).reshape(-1) for name in layer.columns]
            found[layer.name] = np.stack(np.broadcast_arrays(*parts), 1)
    return found


def _presence(layer: Layer, own: Column | None, spec: Spec) -> Column:
    """1 at the cells that each row has. A layer that is left out altogether has them all."""
    gate = spec.layers[layer.presence or ""]
    if own is None or not own.has_missing:
        return Column(gate, torch.ones(1, layer.size))
    shape = len(own.cells), layer.size
    cells = Streamed(shape, lambda rows: ~own.missing(take(own.cells, torch.from_numpy(rows))))
    return Column(gate, cells, marks=own)


def _column(value: Any, layer: Layer, base: State, single: bool, origin: Origin) -> Column:
    if isinstance(value, scales.Declared):
        origin = origin._replace(as_states=value.as_states)
        value = value.values
    elif scales.has_two_scales(layer):
        origin = origin._replace(as_states=holds_booleans(value) or None, is_result=scales.is_result(value))
    return checked(as_cells(value, layer, single), layer, base.like.dtype, origin)


def bind(
    data: Any,
    base: State,
    *,
    single: bool = False,
    optional: Collection[str] = (),
    training: bool = False,
    validating: Dataset | None = None,
) -> Dataset:
    """Check data against the model. With `single`, a layer may be one example, which then goes with every row.

    The data of a fit is for `training`, or is held out for `validating` the training on another set.
    """
    spec = base.energy.spec
    data = by_layer(data, spec, complete=training or validating is not None)
    if not data and not single:
        raise DataError("no data was given")
    hints = base.energy.hints | (validating.hints() if validating else {})
    columns = {}
    for name, value in data.items():
        if name not in spec.layers:
            raise DataError(f"the model has no layer '{name}'{suggest(name, spec.layers)}")
        known = hints.get(f"states/{name}")
        origin = Origin(in_training=None if known is None else bool(known), is_training=training)
        columns[name] = _column(value, spec.layers[name], base, single, origin)
    counts = {name: len(column.cells) for name, column in columns.items()}
    rows = max(counts.values(), default=1)
    if any(count != rows and not (single and count == 1) for count in counts.values()):
        raise DataError(
            f"the layers have different numbers of rows: {', '.join(f'{n} has {c}' for n, c in counts.items())}"
        )
    for layer in spec.layers.values():
        if layer.total is not None:
            _check_total(layer, columns, spec, rows)
        if layer.presence and layer.presence not in columns:
            columns[layer.presence] = _presence(layer, columns.get(layer.name), spec)
    for name in spec.named("input"):
        if name not in columns and (levels := base.energy.hints.get(f"levels/{name}")) is not None:
            # The data themselves are what the least noise leaves.
            columns[name] = Column(spec.layers[name], levels.min().reshape(1, 1))
        if name not in columns and name not in optional:
            raise DataError(f"the model is conditional on the input layer '{name}'; give its values too")
    return Dataset(columns, torch.arange(rows))


def _row_sums(cells: Cells) -> Tensor:
    if isinstance(cells, Streamed) and cells.matrix is not None and not np.isnan(cells.matrix.data).any():
        return torch.from_numpy(np.asarray(cells.matrix.sum(1, dtype=np.float64)).reshape(-1))
    parts = chunks(cells, _CHUNK_CELLS)
    return torch.cat([(part.double() if part.is_floating_point() else part).nansum(1).double() for part in parts])


def _check_total(layer: Layer, columns: dict[str, Column], spec: Spec, rows: int) -> None:
    """A multinomial's counts must sum to its total. A total that is an input and is left out becomes that sum."""
    own = columns.get(layer.name)
    sums = _row_sums(own.cells) if own else None
    if isinstance(layer.total, str) and layer.total not in columns and own and sums is not None:
        if own.has_missing:
            raise DataError(f"layer '{layer.name}' has missing cells, so its total '{layer.total}' must be given")
        columns[layer.total] = checked(sums[:, None], spec.layers[layer.total], torch.float64, Origin())
    if isinstance(layer.total, str) and layer.total not in columns:
        return
    total = _row_sums(columns[layer.total].cells) if isinstance(layer.total, str) else torch.tensor([layer.total])
    for row in ((total < 0) | (total % 1 != 0)).nonzero()[:1, 0].tolist():
        raise DataError(f"layer '{layer.total}', row {row}: a total must be a whole number and not negative")
    if own and sums is not None:
        total, sums = (x if len(x) == rows else repeat_rows(x, rows) for x in (total.to(sums), sums))
        gaps = own.has_missing and torch.cat([chunk.isnan().any(1) for chunk in chunks(own.cells, _CHUNK_CELLS)])
        wrong = (sums > total) | ((sums < total) & ~torch.as_tensor(gaps))
        for row in wrong.nonzero()[:1, 0].tolist():
            fix = "for rows of any length, declare input n: real and write multinomial(n)"
            raise DataError(
                f"layer '{layer.name}', row {row}: the counts sum to {sums[row]:g}, not {total[row]:g}; {fix}"
            )
