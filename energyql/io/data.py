"""Binding the user's arrays to layers: checked once, kept in their own dtype, converted a batch at a time."""

import math
import os
import warnings
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from energyql import ops
from energyql.energy.state import State, repeat_rows
from energyql.errors import DataError, suggest
from energyql.io.readers import read_data
from energyql.io.values import Column, checked
from energyql.language.expr import show
from energyql.language.spec import Layer, Spec

Masks = dict[str, Tensor]

_CHUNK_CELLS = 2**22


@dataclass(frozen=True)
class Dataset:
    columns: dict[str, Column]
    # The rows in use, and their weights, which average 1.
    index: Tensor
    weights: Tensor | None = None

    def __len__(self) -> int:
        return len(self.index)

    @property
    def has_missing(self) -> bool:
        return any(column.has_missing for column in self.columns.values())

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
        rows = self.index if positions is None else self.index[positions]
        values, masks = {}, {}
        for name, column in self.columns.items():
            layer, cells = column.layer, column.cells
            cells = cells.expand(len(rows), -1) if len(cells) == 1 else cells.index_select(0, rows.to(cells.device))
            value = cells.to(base.like).reshape(len(rows), *layer.shape)
            if column.has_missing and (mask := column.missing(value)).any():
                masks[name], value = mask, value.masked_fill(mask, column.filler)
            if (column.scale, column.shift) != (1, 0):
                value = value * column.scale + column.shift
            if layer.unit in ("binary", "spin"):
                value = (
                    (ops.uniform(value, generator) < value).to(value.dtype)
                    if column.fractional and generator
                    else value
                )
                value = 2 * value - 1 if layer.unit == "spin" else value
            values[name] = value.long() if layer.categorical else value
        return base.with_rows(values, len(rows)), masks

    def batches(self, base: State, generator: torch.Generator | None = None) -> Iterator[tuple[State, Masks]]:
        features = sum(layer.feature.size for layer in base.energy.spec.layers.values())
        for positions in torch.arange(len(self)).split(max(1, _CHUNK_CELLS // features)):
            yield self.batch(base, positions, generator)


def _as_tensor(value: Any, layer: Layer) -> Tensor:
    if isinstance(value, Tensor):
        return (value.to_dense() if value.layout != torch.strided else value).to(
            torch.uint8 if value.dtype == torch.bool else value.dtype
        )
    try:
        array = np.asarray(value)
        if array.dtype.kind in "US" and layer.labels:
            return _from_labels(array.astype(str), layer)
        if array.dtype.kind in "cmM":
            raise TypeError
        if (
            array.dtype.kind not in "biuf"
            or (array.dtype.kind == "u" and array.itemsize > 1)
            or not array.dtype.isnative
        ):
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        if isinstance(error, DataError):
            raise
        raise DataError(
            f"the data for layer '{layer.name}' is not an array of numbers with rows of one length"
        ) from None
    with warnings.catch_warnings():
        # Memory-mapped files are read-only, and nothing here writes to data.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(np.asarray(array.view(np.uint8) if array.dtype == bool else array, order="C"))


def _from_labels(array: np.ndarray, layer: Layer) -> Tensor:
    words, index = np.unique(array, return_inverse=True)
    for word in set(words.tolist()).difference(layer.labels):
        row = int(np.argwhere(np.atleast_1d(array) == word)[0, 0])
        raise DataError(f"layer '{layer.name}', row {row}: unknown label '{word}'{suggest(word, layer.labels)}")
    return torch.tensor([layer.labels.index(word) for word in words.tolist()])[index.reshape(-1)].reshape(array.shape)


def _fits(shape: tuple[int, ...], layer: Layer) -> bool:
    """Whether one row of that shape is the layer's: flat, or in its shape but for axes of size 1."""
    own, given = ([n for n in axes if n != 1] for axes in (layer.shape, shape))
    return math.prod(shape) == layer.size and (len(given) <= 1 or len(own) <= 1 or given == own)


def _as_rows(value: Tensor, layer: Layer, single: bool) -> Tensor:
    if value.dim() and not len(value):
        raise DataError(f"the data for layer '{layer.name}' has no rows")
    if value.dim() and _fits(value.shape[1:], layer):
        return value.reshape(len(value), layer.size)
    if single and _fits(value.shape, layer):
        return value.reshape(1, layer.size)
    if layer.categorical and value.dim() > 1 and value.shape[-1] == layer.width and _fits(value.shape[1:-1], layer):
        fix = "pass the categories as integers, not one-hot"
    elif _fits(value.shape, layer):
        fix = "for one example, add an axis of rows: data[None]"
    elif value.dim() == 2 and len(value) == layer.size:
        fix = "if the examples are its columns, transpose it"
    else:
        fix = "change the data or the layer's shape"
    needs = f"[rows, {', '.join(map(str, layer.shape))}]" + (
        f" or [rows, {layer.size}]" if len(layer.shape) > 1 else ""
    )
    raise DataError(f"layer '{layer.name}' needs data of shape {needs}, not {show(value.shape)}; {fix}")


def _only_layer(data: Any, spec: Spec) -> str:
    """The layer that a bare array is for."""
    observed = spec.named("visible", "input")
    if len(observed) > 1:
        shape = tuple(getattr(data, "shape", None) or np.shape(data))
        fitting = [name for name in observed if _fits(shape[1:], spec.layers[name])]
        observed = tuple(fitting) if len(fitting) == 1 else observed
    if len(observed) != 1:
        example = ", ".join(f'"{name}": ...' for name in observed or spec.modelled)
        raise DataError(f"say which layer the data is for, with a dict such as {{{example}}}")
    return observed[0]


def by_layer(data: Any, spec: Spec) -> dict[str, Any]:
    if isinstance(data, str | os.PathLike):
        data = read_data(data, spec.layers)
    return {} if data is None else dict(data) if isinstance(data, Mapping) else {_only_layer(data, spec): data}


def bind(data: Any, base: State, *, single: bool = False, optional: Collection[str] = ()) -> Dataset:
    """Check data against the model. With `single`, a layer may be one example, which then goes with every row."""
    spec = base.energy.spec
    data = by_layer(data, spec)
    if not data and not single:
        raise DataError("no data was given")
    columns = {}
    for name, value in data.items():
        if name not in spec.layers:
            raise DataError(f"the model has no layer '{name}'{suggest(name, spec.layers)}")
        layer = spec.layers[name]
        columns[name] = checked(_as_rows(_as_tensor(value, layer), layer, single), layer, base.like.dtype)
    counts = {name: len(column.cells) for name, column in columns.items()}
    rows = max(counts.values(), default=1)
    if any(count != rows and not (single and count == 1) for count in counts.values()):
        raise DataError(
            f"the layers have different numbers of rows: {', '.join(f'{n} has {c}' for n, c in counts.items())}"
        )
    for layer in spec.layers.values():
        if layer.total is not None:
            _check_total(layer, columns, spec, rows)
    for name in spec.named("input"):
        if name not in columns and (levels := base.energy.hints.get(f"levels/{name}")) is not None:
            # The data themselves are what the least noise leaves.
            columns[name] = Column(spec.layers[name], levels.min().reshape(1, 1))
        if name not in columns and name not in optional:
            raise DataError(f"the model is conditional on the input layer '{name}'; give its values too")
    return Dataset(columns, torch.arange(rows))


def _check_total(layer: Layer, columns: dict[str, Column], spec: Spec, rows: int) -> None:
    """A multinomial's counts must sum to its total. A total that is an input and is left out becomes that sum."""
    own = columns.get(layer.name)
    chunks = own.cells.detach().split(max(1, _CHUNK_CELLS // layer.size)) if own else ()
    sums = torch.cat([chunk.double().nansum(1) for chunk in chunks]) if own else None
    if isinstance(layer.total, str) and layer.total not in columns and own and sums is not None:
        if own.has_missing:
            raise DataError(f"layer '{layer.name}' has missing cells, so its total '{layer.total}' must be given")
        columns[layer.total] = checked(sums[:, None], spec.layers[layer.total], torch.float64)
    if isinstance(layer.total, str) and layer.total not in columns:
        return
    total = columns[layer.total].cells.double()[:, 0] if isinstance(layer.total, str) else torch.tensor([layer.total])
    for row in ((total < 0) | (total % 1 != 0)).nonzero()[:1, 0].tolist():
        raise DataError(f"layer '{layer.total}', row {row}: a total must be a whole number and not negative")
    if own and sums is not None:
        total, sums = (x if len(x) == rows else repeat_rows(x, rows) for x in (total.to(sums), sums))
        wrong = (sums > total) | ((sums < total) & ~own.cells.isnan().any(1) if own.has_missing else sums < total)
        for row in wrong.nonzero()[:1, 0].tolist():
            fix = "for rows of any length, declare input n: real and write multinomial(n)"
            raise DataError(
                f"layer '{layer.name}', row {row}: the counts sum to {sums[row]:g}, not {total[row]:g}; {fix}"
            )
