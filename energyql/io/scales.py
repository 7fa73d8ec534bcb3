"""A layer with `range=` has two scales: the range's levels, such as 0 to 255, and its unit's states, such as 0 and 1.

Data are levels. But samples and binarised test sets are states, and a 1 could be either. This file tells them apart,
and refuses what it cannot tell. "States" here takes in probabilities, and the values of a bounded real unit.
"""

import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from energyql.errors import DataError
from energyql.io.cells import Cells, chunks, take
from energyql.language.spec import Layer

# A range from 0 to at least this many times the unit's top is one of grey levels, in which a state is all but black.
_GREY_LEVELS = 16
# So many rows, none with a level above 1, are a binarised data set. Fewer may be dark pictures.
_DATA_SET_ROWS = 8
_BINARISED_ONES = 16
_CHUNK_CELLS = 2**20
# Starts the comment of a .npz file that we wrote. A JSON list of the arrays that hold states follows.
STATES_COMMENT = b"energyql states: "

# The memory of tensors that a model returned. Their slices and NumPy views share it.
_RESULTS: "weakref.WeakSet[Any]" = weakref.WeakSet()


@dataclass(frozen=True)
class Declared:
    """Data with its scale stated."""

    values: Any
    as_states: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(getattr(self.values, "shape", None) or np.shape(self.values))

    @property
    def dtype(self) -> Any:
        return getattr(self.values, "dtype", None)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype, copy=copy)


def as_states(values: Any) -> Declared:
    """For a layer with a range: read these as the unit's own values, such as 0 and 1, or as their probabilities."""
    return Declared(values, True)


def as_levels(values: Any) -> Declared:
    """For a layer with a range: read these in that range, however small they are."""
    return Declared(values, False)


def unit_ends(layer: Layer) -> tuple[float, float] | None:
    """What the ends of a range map to. Other units only check their range."""
    return layer.bounds or {"binary": (0.0, 1.0), "spin": (-1.0, 1.0)}.get(layer.unit)


def has_two_scales(layer: Layer) -> bool:
    return layer.range is not None and unit_ends(layer) not in (None, layer.range)


def _ends(layer: Layer) -> tuple[tuple[float, float], tuple[float, float]]:
    """Of the unit, and of the range."""
    ends = unit_ends(layer)
    assert ends and layer.range
    return ends, layer.range


def is_grey(layer: Layer) -> bool:
    """Whether its range is one of grey levels."""
    if not has_two_scales(layer):
        return False
    ends, (low, high) = _ends(layer)
    return low == 0 and high >= _GREY_LEVELS * max(map(abs, ends))


def _clashing_states(layer: Layer) -> list[float]:
    """The states that are levels too, and mean something else as levels."""
    ends, (low, high) = _ends(layer)
    return [state for state, level in zip(ends, (low, high), strict=True) if low <= state <= high and state != level]


def is_coded(layer: Layer) -> bool:
    """Whether its states cannot be told from its levels, as with answers coded 1 and 2. It is then drawn as levels."""
    if not has_two_scales(layer) or is_grey(layer):
        return False
    (least, most), (low, high) = _ends(layer)
    return max(least, low) < min(most, high) if layer.bounds else bool(_clashing_states(layer))


def _mapped(values: Tensor, source: tuple[float, float], target: tuple[float, float]) -> Tensor:
    """Ends go exactly to ends."""
    share = ((values - source[0]) / (source[1] - source[0])).clamp(0, 1)
    return torch.lerp(share.new_tensor(target[0]), share.new_tensor(target[1]), share)


def as_range(states: Tensor, layer: Layer) -> Tensor:
    """States as levels, in float64."""
    return _mapped(states.double(), *_ends(layer))


def mark_as_result(value: Tensor) -> None:
    """Remember that it holds states, so that it can go back in."""
    _RESULTS.add(value.untyped_storage())


def is_result(value: Any) -> bool:
    while isinstance(value, np.ndarray):
        value = value.base
    return isinstance(value, Tensor) and value.layout == torch.strided and value.untyped_storage() in _RESULTS


def drawn_for_users(states: Tensor, layer: Layer) -> Tensor:
    """Draws in a form that means the same when it comes back as data."""
    if is_coded(layer):
        return as_range(states, layer).to(states.dtype)
    if has_two_scales(layer):
        mark_as_result(states)
    return states


def drawn_as_states(drawn: Tensor, layer: Layer) -> Tensor:
    """The reverse of `drawn_for_users`. Means, which are never levels, stay as they are."""
    if not is_coded(layer) or is_result(drawn):
        return drawn
    ends, levels = _ends(layer)
    states = _mapped(drawn, levels, ends)
    return states if layer.bounds else states.round()


class Evidence(NamedTuple):
    """What is known of one layer's data, beside its cells."""

    # The least and the greatest cell, and whether every cell is one of two states.
    low: float
    high: float
    only_states: bool
    # Whether rows that could be either were states in training, if it had such rows.
    in_training: bool | None
    # Whether this is the training data, which is a whole data set however short it is.
    is_training: bool


class Reading(NamedTuple):
    as_states: bool
    # Whether some rows could have been read the other way, so that this reading is one to remember.
    settles: bool = False


def _first_ambiguous_row(cells: Cells, layer: Layer) -> int | None:
    """One that alone could pass for states, and would then mean something else."""
    (least, most), (low, _) = _ends(layer)
    first = 0
    for chunk in chunks(cells, _CHUNK_CELLS):
        chunk = chunk.nan_to_num(least) if chunk.is_floating_point() else chunk
        # Most rows of most data have a level above every state.
        rows = (chunk.amax(1).double() <= most).nonzero()[:, 0]
        dark = chunk[rows].double()
        for row in rows[(dark >= least).all(1) & ((dark >= low) & (dark != least)).any(1)][:1].tolist():
            return first + int(row)
        first += len(chunk)
    return None


def _ambiguous(layer: Layer, what: str) -> DataError:
    (least, most), (low, high) = _ends(layer)
    return DataError(
        f"layer '{layer.name}' has range=[{low:g}, {high:g}], but {what}, so they could be levels in that range or the "
        f"unit's own values from {least:g} to {most:g}. If they are the unit's own, scale them to the range, or pass "
        "eq.as_states(data) or booleans. If they are levels, pass eq.as_levels(data)"
    )


def _levels(cells: Cells, layer: Layer, evidence: Evidence) -> Reading:
    """For data that cannot be states as a whole."""
    if not (evidence.is_training or evidence.in_training):
        return Reading(False)
    row = _first_ambiguous_row(cells, layer)
    if row is not None and not evidence.is_training:
        raise _ambiguous(layer, f"row {row} holds only such values as training read as states, among rows of levels")
    return Reading(False, settles=row is not None)


def _looks_binarised(cells: Cells) -> bool:
    """For a few rows of only states. Pictures come as integers, and thresholding them gives floats with many ones."""
    rows = take(cells, torch.arange(len(cells)))
    return rows.is_floating_point() and int((rows == 1).sum()) >= _BINARISED_ONES


def _either(cells: Cells, layer: Layer, evidence: Evidence) -> Reading:
    """For data that could be states or levels, and would mean different things."""
    if evidence.in_training:
        return Reading(True, settles=True)
    levels_in_training = evidence.in_training is not None
    few = len(cells) < _DATA_SET_ROWS and not evidence.is_training
    if not is_grey(layer):
        # In a narrow range such rows are nothing odd, though a whole data set of them is.
        if levels_in_training or few:
            return Reading(False, settles=True)
    elif levels_in_training:
        if few and not _looks_binarised(cells):
            return Reading(False, settles=True)
    elif evidence.only_states and (not few or _looks_binarised(cells)):
        return Reading(True, settles=True)
    raise _ambiguous(layer, f"its data lie between {evidence.low:g} and {evidence.high:g}")


def reading_of(cells: Cells, layer: Layer, evidence: Evidence) -> Reading:
    """For a layer with two scales, and data whose scale was not stated."""
    (_, most), (low, high) = _ends(layer)
    present = {evidence.low, evidence.high}
    clashing = set() if layer.bounds else set(_clashing_states(layer))
    if not clashing.isdisjoint((low, high)):
        # A state is one of the codes, as 1 is of 1 and 2. It can then only be that code.
        return Reading(False)
    if not (clashing or is_grey(layer)):
        return Reading(evidence.only_states)
    if evidence.low > evidence.high or present == {low}:
        return Reading(False)
    if evidence.only_states:
        return _either(cells, layer, evidence) if present & clashing else Reading(True)
    if is_grey(layer) and low <= evidence.low and evidence.high <= most:
        return _either(cells, layer, evidence)
    return _levels(cells, layer, evidence)
