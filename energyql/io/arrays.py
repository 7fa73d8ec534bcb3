"""From a user's array, tensor, list or sparse matrix to one layer's cells."""

import math
import sys
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from energyql.errors import DataError
from energyql.io import cells as streams
from energyql.io.cells import Cells
from energyql.io.spelling import coded, numbered_labels
from energyql.language.expr import show
from energyql.language.spec import Layer
from energyql.torch_modes import trackable


def _has_mask(value: Any) -> bool:
    # A masked array that was taken apart is a list of masked rows.
    parts = value if isinstance(value, list | tuple) else [value]
    return any(isinstance(part, np.ma.MaskedArray) for part in parts)


def unmasked(value: Any) -> Any:
    """Masked cells of a NumPy array or of a torch tensor become missing ones. Anything else is left as it is."""
    if isinstance(value, Tensor) and hasattr(value, "get_mask"):
        # torch marks the cells that are there, and NumPy those that are not.
        cells = value.get_data().to_dense()  # type: ignore[attr-defined]
        return torch.where(
            value.get_mask().to_dense(), cells if cells.is_floating_point() else cells.double(), math.nan
        )
    if not _has_mask(value):
        return value
    masked = np.ma.array(value)
    if not np.ma.is_masked(masked):
        return masked.data
    if masked.dtype.kind in "biuf":
        return np.where(masked.mask, np.nan, masked.data)
    return np.where(masked.mask, np.array(None), masked.data.astype(object))


def holds_booleans(value: Any) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, bool) or str(getattr(value, "dtype", "")).lower() in ("bool", "boolean", "torch.bool")


def _spells_labels(value: Any, array: np.ndarray, layer: Layer) -> bool:
    """Text does. Numbers are positions among the labels, as `sample` returns them, except in a table's column."""
    if array.dtype.kind in "USO" and any(isinstance(cell, str | bytes) for cell in array.flat):
        return True
    numbers = numbered_labels(layer.labels)
    if not isinstance(value, int | float):
        return bool(numbers) and type(value).__module__.startswith(("pandas", "polars", "pyarrow"))
    if numbers.get(value, value) != value and value in range(layer.width):
        meanings = (
            f'the label "{layer.labels[numbers[value]]}", or position {value}, which is "{layer.labels[int(value)]}"'
        )
        raise DataError(f"for layer '{layer.name}', {value} could be {meanings}; give the label as text")
    return value in numbers


def as_array(value: Any, layer: Layer) -> np.ndarray:
    try:
        value = unmasked(value)
        array = np.asarray(value.detach().cpu() if isinstance(value, Tensor) else value)
        if array.dtype == object and "pandas" in sys.modules:
            array = np.where(sys.modules["pandas"].isna(array), np.array(None), array)
        if layer.labels and _spells_labels(value, array, layer):
            return _from_labels(array, layer)
        if array.dtype.kind in "cmM":
            raise TypeError
        return array if array.dtype.kind in "biuf" else array.astype(np.float64)
    except DataError:
        raise
    except (TypeError, ValueError):
        raise DataError(
            f"the data for layer '{layer.name}' is not an array of numbers with rows of one length"
        ) from None


def _from_labels(array: np.ndarray, layer: Layer) -> np.ndarray:
    text = np.where(np.equal(array, None), "", array) if array.dtype == object else array  # type: ignore[call-overload]
    words, index = np.unique(text.astype(str), return_inverse=True)

    def where(number: int) -> str:
        return f"layer '{layer.name}', row {np.argwhere(np.atleast_1d(index.reshape(array.shape)) == number)[0, 0]}"

    return coded(words.tolist(), layer.labels, where)[index].reshape(array.shape)


def as_cells(value: Any, layer: Layer, single: bool) -> Cells:
    """[rows, units], in the user's own memory wherever torch can view it."""
    value = unmasked(value)
    if isinstance(value, Tensor) and value.layout != torch.strided and value.dim() == 2:
        from scipy.sparse import coo_array

        stored = value.detach().cpu().to_sparse_coo().coalesce()
        value = coo_array((stored.values().numpy(), stored.indices().numpy()), value.shape)
    # Nothing can be a SciPy matrix unless that is already imported.
    if "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(value):
        _count_rows(value.shape, layer, False)
        return streams.sparse(value, math.nan if layer.presence else 0.0)
    if isinstance(value, Tensor):
        dense = trackable(value).to_dense().to(torch.uint8 if value.dtype == torch.bool else value.dtype)
        return dense.reshape(_count_rows(value.shape, layer, single), layer.size)
    array = as_array(value, layer)
    rows = _count_rows(array.shape, layer, single)
    if (array.dtype.kind == "u" and array.itemsize > 1) or not array.dtype.isnative or array.itemsize > 8:
        return streams.converted(array if rows > 1 else array.reshape(1, -1))
    if isinstance(value, np.memmap) and not array.flags.c_contiguous and rows > 1:
        return streams.converted(array)
    with warnings.catch_warnings():
        # Memory-mapped files are read-only, and nothing here writes to data.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        viewed = np.asarray(array.view(np.uint8) if array.dtype == bool else array, order="C")
        return torch.from_numpy(viewed).reshape(rows, layer.size)


def fits(shape: tuple[int, ...], layer: Layer) -> bool:
    """Whether one row of that shape is the layer's: flat, or in its shape but for axes of size 1."""
    own, given = ([n for n in axes if n != 1] for axes in (layer.shape, shape))
    return math.prod(shape) == layer.size and (len(given) <= 1 or len(own) <= 1 or given == own)


def _count_rows(shape: tuple[int, ...], layer: Layer, single: bool) -> int:
    if shape and not shape[0]:
        raise DataError(f"the data for layer '{layer.name}' has no rows")
    if shape and fits(shape[1:], layer):
        return shape[0]
    if single and fits(shape, layer):
        return 1
    if layer.categorical and len(shape) > 1 and shape[-1] == layer.width and fits(shape[1:-1], layer):
        fix = "pass the categories as integers, not one-hot"
    elif fits(shape, layer):
        fix = "for one example, add an axis of rows: data[None]"
    elif len(shape) == 2 and shape[0] == layer.size:
        fix = "if the examples are its columns, transpose it"
    else:
        fix = "change the data or the layer's shape"
    needs = f"[rows, {', '.join(map(str, layer.shape))}]" + (
        f" or [rows, {layer.size}]" if len(layer.shape) > 1 else ""
    )
    raise DataError(f"layer '{layer.name}' needs data of shape {needs}, not {show(shape)}; {fix}")
