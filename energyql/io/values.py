"""Checking that a layer's cells are values of its unit."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from energyql.errors import DataError
from energyql.io import scales
from energyql.io.cells import Cells, Streamed, chunks, mapped
from energyql.language.spec import Layer

_CHUNK_CELLS = 2**20
# Cells that span fewer than this many of float32's steps are too coarse in it to learn from.
_FEWEST_STEPS = 1024
# Cells within this many steps of their own dtype are one value and its rounding errors.
_ROUNDING_STEPS = 8
_AS_LEVELS = scales.Reading(False)


class Origin(NamedTuple):
    """What is known of where a layer's data came from, which says what scale it is in."""

    # What the user or the dtype states, if either does.
    as_states: bool | None = None
    # Whether a model returned it.
    is_result: bool = False
    # As in `scales.Evidence`.
    in_training: bool | None = None
    is_training: bool = False


@dataclass(frozen=True)
class Column:
    layer: Layer
    # [rows, units], as the user gave them.
    cells: Cells
    # A cell times scale plus shift is the unit's value; for binary and spin units, the probability of a 1.
    scale: float = 1.0
    shift: float = 0.0
    fractional: bool = False
    has_missing: bool = False
    # A valid cell, to stand where one is missing.
    filler: float = 0.0
    # Under `missing=drop`, for the layer that is 1 where a cell is present: the column that has those cells.
    marks: "Column | None" = None
    reading: scales.Reading = _AS_LEVELS
    # The user's cells, if `cells` has them already mapped to the unit's scale.
    given: Cells | None = None

    def missing(self, cells: Tensor) -> Tensor:
        return _missing(cells, self.layer)


def _missing(cells: Tensor, layer: Layer) -> Tensor:
    return cells.isnan() | (cells == -1) if layer.categorical else cells.isnan()


@dataclass
class _Survey:
    low: float = math.inf
    high: float = -math.inf
    whole: bool = True
    has_zero: bool = False
    has_missing: bool = False


def _survey(cells: Cells, layer: Layer) -> _Survey:
    found = _Survey()
    if isinstance(cells, Streamed) and cells.matrix is not None:
        # The stored cells, and one for all the others.
        absent = [math.nan if layer.presence else 0.0] * (cells.matrix.nnz < math.prod(cells.shape))
        cells = torch.from_numpy(np.append(cells.matrix.data, absent))[:, None]
    for chunk in chunks(cells, _CHUNK_CELLS):
        low, high = map(float, chunk.aminmax())
        if math.isnan(low):
            # The least cell stands in for the missing ones, which is quicker than picking out the others.
            found.has_missing, low = True, float(chunk.nan_to_num(math.inf, math.inf, -math.inf).min())
            if low == math.inf and chunk.isnan().all():
                continue
            chunk = chunk.nan_to_num(low, math.inf, -math.inf)
            high = float(chunk.max())
        if layer.categorical and low < 0:
            present = chunk[~_missing(chunk, layer)]
            found.has_missing |= present.numel() < chunk.numel()
            if not present.numel():
                continue
            chunk, (low, high) = present, map(float, present.aminmax())
        found.low, found.high = min(found.low, low), max(found.high, high)
        if layer.kind.discrete and found.whole and chunk.is_floating_point():
            found.whole = not any(map(float, chunk.frac().aminmax()))
        found.has_zero |= layer.unit == "spin" and not chunk.all()
    return found


def _support(layer: Layer) -> tuple[float, float, str]:
    """The least and greatest value of the unit, and how to say that."""
    if layer.unit in ("binary", "spin"):
        return (0, 1, "0 to 1") if layer.unit == "binary" else (-1, 1, "-1 or +1")
    if layer.states:
        return 0, layer.states - 1, f"whole numbers from 0 to {layer.states - 1}"
    if layer.unit in ("poisson", "multinomial"):
        return 0, math.inf, "whole numbers from 0 up"
    if layer.bounds:
        return *layer.bounds, f"{layer.bounds[0]:g} to {layer.bounds[1]:g}"
    return (0, math.inf, "0 and above") if layer.unit == "rectified" else (-math.inf, math.inf, "finite numbers")


def _fix(layer: Layer, found: _Survey) -> str:
    if math.isinf(found.low) or math.isinf(found.high):
        return "mark a missing cell with NaN"
    least, most = scales.unit_ends(layer) or (math.inf, -math.inf)
    if layer.range and least <= found.low and found.high <= most:
        return "if these are the unit's own values, pass eq.as_states(data), or booleans"
    if layer.unit in ("binary", "spin") or layer.bounds:
        top = 255 if found.low >= 0 and 16 < found.high <= 255 else found.high
        spins = ", or use spin units" if layer.unit == "binary" and (found.low, found.high) == (-1, 1) else ""
        return f"give the data's scale on the layer: with range=[{min(found.low, 0):g}, {top:g}]{spins}"
    if layer.states and found.whole and found.low >= 0:
        shift = "number the categories from 0, or " if layer.categorical and found.low > 0 else ""
        return f"{shift}declare {layer.unit}({found.high + layer.categorical:g})"
    return "use gaussian units for real values"


def _numbered(cells: Cells) -> Iterator[tuple[int, Tensor]]:
    """Runs of rows in float64, each with the number of its first."""
    first = 0
    for chunk in chunks(cells, _CHUNK_CELLS):
        yield first, chunk.double()
        first += len(chunk)


def _reading(cells: Cells, layer: Layer, found: _Survey, only_states: bool, origin: Origin) -> scales.Reading:
    if not scales.has_two_scales(layer):
        return _AS_LEVELS
    least, most, _ = _support(layer)
    inside = least <= found.low and found.high <= most
    # A result that was rescaled in place is one no longer.
    stated = True if origin.is_result and inside else origin.as_states
    if stated is not None:
        return scales.Reading(stated, settles=inside and found.low < found.high)
    evidence = scales.Evidence(found.low, found.high, only_states, origin.in_training, origin.is_training)
    return scales.reading_of(cells, layer, evidence)


def _name_wrong_cell(cells: Cells, layer: Layer, low: float, high: float, whole: bool, signs: bool, why: str) -> None:
    """Raise for the first cell that lies outside those ends, or is not `whole`, or is not one of the `signs`."""
    for first, chunk in _numbered(cells):
        wrong = (chunk < low) | (chunk > high)
        wrong |= chunk.abs() != 1 if signs else (chunk.frac() != 0) & whole
        for row, unit in (wrong & ~_missing(chunk, layer)).nonzero()[:1].tolist():
            cell = f"layer '{layer.name}', row {first + row}, "
            cell += f"column '{layer.columns[unit]}'" if layer.columns else f"cell {unit}"
            raise DataError(f"{cell} is {chunk[row, unit]:g}, but the layer takes {why}")


def _shifted_first(column: Column) -> Column:
    """A range that lies far from zero is mapped in float64, before the cells are rounded to the model's dtype."""
    cells = mapped(column.cells, lambda rows: rows.double() * column.scale + column.shift)
    return replace(
        column,
        cells=cells,
        given=column.cells,
        scale=1.0,
        shift=0.0,
        filler=column.filler * column.scale + column.shift,
    )


@torch.no_grad()
def checked(cells: Cells, layer: Layer, dtype: torch.dtype, origin: Origin) -> Column:
    if isinstance(cells, Tensor) and cells.is_complex():
        raise DataError(f"the data for layer '{layer.name}' is complex; units take real values")
    found = _survey(cells, layer)
    least, most, words = _support(layer)
    two_state = layer.unit in ("binary", "spin")
    only_states = two_state and found.whole and found.low >= least and found.high <= most and not found.has_zero
    reading = _reading(cells, layer, found, only_states, origin)
    low, high = least, most
    if layer.range and not reading.as_states:
        low, high = layer.range
        words = f"{low:g} to {high:g}, its range"

    largest = torch.finfo(dtype).max
    lowest, highest = max(low, -largest), min(high, largest)
    if layer.range and max(-low, high) < torch.finfo(torch.float32).max:
        # In float32, an end such as 0.3 is rounded to just outside itself.
        lowest, highest = min(lowest, float(np.float32(low))), max(highest, float(np.float32(high)))
    whole = (layer.states is not None and not two_state) or layer.unit in ("poisson", "multinomial")
    signs = layer.unit == "spin" and not layer.range and not only_states
    if found.low < lowest or found.high > highest or (whole and not found.whole) or signs:
        _name_wrong_cell(cells, layer, lowest, highest, whole, signs, f"{words}; {_fix(layer, found)}")
    if found.has_missing and layer.role == "input":
        row = next(first + int(r) for first, part in _numbered(cells) for r in _missing(part, layer).any(1).nonzero())
        raise DataError(
            f"layer '{layer.name}', row {row}: an input cannot be missing; make the layer visible to model it"
        )

    start, end = (0, 1) if two_state else layer.bounds or (0, 0)
    scale = (end - start) / (high - low) if end > start else 1.0
    column = Column(
        layer,
        cells,
        scale=scale,
        shift=start - low * scale if end > start else 0.0,
        fractional=two_state and not (only_states and (low, high) == (least, most)),
        has_missing=found.has_missing,
        filler=low if two_state else min(max(0, low), high),
        reading=reading,
    )
    return _shifted_first(column) if abs(column.shift) > _FEWEST_STEPS * (end - start) else column


@torch.no_grad()
def needs_float64(column: Column) -> bool:
    """Whether some unit's values lie so far from zero, for their spread, that float32 would round the spread away."""
    if column.layer.kind.discrete or column.marks or scales.has_two_scales(column.layer):
        return False
    cells = column.cells
    if isinstance(cells, Streamed) and cells.matrix is not None:
        cells = torch.from_numpy(np.append(cells.matrix.data, math.nan if column.layer.presence else 0))[:, None]
    lows, highs = [], []
    for chunk in chunks(cells, _CHUNK_CELLS):
        lows.append((chunk.nan_to_num(math.inf) if column.has_missing else chunk).amin(0).double())
        highs.append((chunk.nan_to_num(-math.inf) if column.has_missing else chunk).amax(0).double())
    high = torch.stack(highs).amax(0)
    span = (high - torch.stack(lows).amin(0)) / high.abs()
    rounding = _ROUNDING_STEPS * torch.finfo(chunk.dtype if chunk.is_floating_point() else torch.float64).eps
    return bool(((span > rounding) & (span < _FEWEST_STEPS * torch.finfo(torch.float32).eps)).any())
