"""Binding the user's arrays to layers: checked once, kept in their own dtype, converted a batch at a time."""

import math
import sys
import warnings
import zlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from energyql import memory, ops
from energyql.energy.state import State, repeat_rows
from energyql.errors import DataError, suggest
from energyql.io import cells as streams
from energyql.io.cells import Cells, Streamed, chunks, take
from energyql.io.columns import from_table
from energyql.io.readers import read_data
from energyql.io.table import Table, coded
from energyql.io.values import Column, checked
from energyql.language.expr import show
from energyql.language.spec import Layer, Spec

Masks = dict[str, Tensor]

_CHUNK_CELLS = 2**22
_DIGESTED_ROWS = 32


@dataclass(frozen=True)
class Dataset:
    columns: dict[str, Column]
    # The rows in use, and their weights, which average 1.
    index: Tensor
    weights: Tensor | None = None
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

    def _index_on(self, device: torch.device) -> Tensor:
        if device not in self._moved:
            self._moved[device] = self.index.to(device)
        return self._moved[device]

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
        """Of some rows, to tell one data set from another of the same size."""
        rows = self.index[:: max(1, len(self) // _DIGESTED_ROWS)]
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
        try:
            given = torch.as_tensor(np.array(weights, dtype=np.float64))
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
        return replace(self, weights=given / given.max()).subset(given.nonzero()[:, 0])

    def batch(
        self, base: State, positions: Tensor | None = None, generator: torch.Generator | None = None
    ) -> tuple[State, Masks]:
        """Those rows as a state, and where their cells are missing. With a generator, probabilities are drawn."""
        rows = self.index if positions is None else self._index_on(positions.device)[positions]
        values, masks = {}, {}
        for name, column in self.columns.items():
            layer = column.layer
            value = take(column.cells, rows).to(base.like).reshape(len(rows), *layer.shape)
            if column.has_missing and (mask := column.missing(value)).any():
                masks[name], value = mask, value.masked_fill(mask, column.filler)
            values[name] = unit_values(value, column, generator)
        return base.with_rows(values, len(rows)), masks

    def spans(self, spec: Spec) -> tuple[Tensor, ...]:
        """Runs of rows that are small enough to hold at once."""
        features = sum(layer.feature.size for layer in spec.layers.values())
        return torch.split(torch.arange(len(self)), max(1, _CHUNK_CELLS // features))

    def batches(self, base: State, generator: torch.Generator | None = None) -> Iterator[tuple[State, Masks]]:
        return (self.batch(base, positions, generator) for positions in self.spans(base.energy.spec))


def unit_values(cells: Tensor, column: Column, generator: torch.Generator | None = None) -> Tensor:
    """Cells in the data's scale as values of the layer's unit. With a generator, probabilities are drawn."""
    value = cells if (column.scale, column.shift) == (1, 0) else cells * column.scale + column.shift
    if column.fractional and generator:
        value = (ops.uniform(value, generator) < value).to(value.dtype)
    return value.long() if column.layer.categorical else 2 * value - 1 if column.layer.unit == "spin" else value


def _as_array(value: Any, layer: Layer) -> np.ndarray:
    try:
        array = np.asarray(value)
        if array.dtype.kind in "USO" and layer.labels and any(isinstance(cell, str | bytes) for cell in array.flat):
            return _from_labels(array, layer)
        if array.dtype.kind in "cmM":
            raise TypeError
        return array if array.dtype.kind in "biuf" else array.astype(np.float64)
    except (TypeError, ValueError) as error:
        if isinstance(error, DataError):
            raise
        raise DataError(
            f"the data for layer '{layer.name}' is not an array of numbers with rows of one length"
        ) from None


def _from_labels(array: np.ndarray, layer: Layer) -> np.ndarray:
    text = np.where(np.equal(array, None), "", array) if array.dtype == object else array  # type: ignore[call-overload]
    words, index = np.unique(text.astype(str), return_inverse=True)

    def where(number: int) -> str:
        return f"layer '{layer.name}', row {np.argwhere(np.atleast_1d(index.reshape(array.shape)) == number)[0, 0]}"

    return coded(words.tolist(), layer.labels, where)[index].reshape(array.shape)


def _as_cells(value: Any, layer: Layer, single: bool) -> Cells:
    """[rows, units], in the user's own memory wherever torch can view it."""
    if isinstance(value, Tensor) and value.layout != torch.strided and value.dim() == 2:
        from scipy.sparse import coo_array

        stored = value.detach().cpu().to_sparse_coo().coalesce()
        value = coo_array((stored.values().numpy(), stored.indices().numpy()), value.shape)
    # Nothing can be a SciPy matrix unless that is already imported.
    if "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(value):
        _count_rows(value.shape, layer, False)
        return streams.sparse(value, math.nan if layer.presence else 0.0)
    if isinstance(value, Tensor):
        dense = value.to_dense().to(torch.uint8 if value.dtype == torch.bool else value.dtype)
        return dense.reshape(_count_rows(value.shape, layer, single), layer.size)
    array = _as_array(value, layer)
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


def _fits(shape: tuple[int, ...], layer: Layer) -> bool:
    """Whether one row of that shape is the layer's: flat, or in its shape but for axes of size 1."""
    own, given = ([n for n in axes if n != 1] for axes in (layer.shape, shape))
    return math.prod(shape) == layer.size and (len(given) <= 1 or len(own) <= 1 or given == own)


def _count_rows(shape: tuple[int, ...], layer: Layer, single: bool) -> int:
    if shape and not shape[0]:
        raise DataError(f"the data for layer '{layer.name}' has no rows")
    if shape and _fits(shape[1:], layer):
        return shape[0]
    if single and _fits(shape, layer):
        return 1
    if layer.categorical and len(shape) > 1 and shape[-1] == layer.width and _fits(shape[1:-1], layer):
        fix = "pass the categories as integers, not one-hot"
    elif _fits(shape, layer):
        fix = "for one example, add an axis of rows: data[None]"
    elif len(shape) == 2 and shape[0] == layer.size:
        fix = "if the examples are its columns, transpose it"
    else:
        fix = "change the data or the layer's shape"
    needs = f"[rows, {', '.join(map(str, layer.shape))}]" + (
        f" or [rows, {layer.size}]" if len(layer.shape) > 1 else ""
    )
    raise DataError(f"layer '{layer.name}' needs data of shape {needs}, not {show(shape)}; {fix}")


def _only_layer(data: Any, spec: Spec) -> str:
    """The layer that a bare array is for."""
    observed = spec.observed
    if len(observed) > 1:
        shape = tuple(getattr(data, "shape", None) or np.shape(data))
        fitting = [name for name in observed if _fits(shape[1:], spec.layers[name])]
        observed = tuple(fitting) if len(fitting) == 1 else observed
    if len(observed) != 1:
        example = ", ".join(f'"{name}": ...' for name in observed or spec.modelled)
        raise DataError(f"say which layer the data is for, with a dict such as {{{example}}}")
    return observed[0]


def by_layer(data: Any, spec: Spec, complete: bool = False) -> dict[str, Any]:
    """With `complete`, a table must have every column that the model names."""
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
            parts = [_as_array(found.pop(name) if name in own else math.nan, one).reshape(-1) for name in layer.columns]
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


def bind(
    data: Any, base: State, *, single: bool = False, optional: Collection[str] = (), complete: bool = False
) -> Dataset:
    """Check data against the model. With `single`, a layer may be one example, which then goes with every row."""
    spec = base.energy.spec
    data = by_layer(data, spec, complete)
    if not data and not single:
        raise DataError("no data was given")
    columns = {}
    for name, value in data.items():
        if name not in spec.layers:
            raise DataError(f"the model has no layer '{name}'{suggest(name, spec.layers)}")
        layer = spec.layers[name]
        columns[name] = checked(_as_cells(value, layer, single), layer, base.like.dtype)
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
        columns[layer.total] = checked(sums[:, None], spec.layers[layer.total], torch.float64)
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
