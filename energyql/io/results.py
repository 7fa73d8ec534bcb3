"""What `sample` and `infer` return, and turning it back into the user's table."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from energyql.errors import EnergyQLError
from energyql.extras import require
from energyql.io import columns
from energyql.io.table import Table
from energyql.language.spec import Layer, Spec


def _typed(labels: tuple[str, ...]) -> np.ndarray:
    """Labels that only spell whole numbers or truth values, as those."""
    if set(labels) == {"False", "True"}:
        return np.array([label == "True" for label in labels])
    whole = all(
        label.removeprefix("-").isdecimal() and str(int(label)) == label and len(label) < 18 for label in labels
    )
    return np.array([int(label) for label in labels]) if whole else np.array(labels, object)


def _in_data_units(values: np.ndarray, layer: Layer, decided: bool) -> np.ndarray:
    """With `decided`, a two-state unit gets its likelier state."""
    low, high = layer.bounds or {"binary": (0, 1), "spin": (-1, 1)}.get(layer.unit, (0, 0))
    if layer.labels:
        return _typed(layer.labels)[values]  # type: ignore[no-any-return]
    if layer.range and high > low:
        return np.asarray(np.interp(values, (low, high), layer.range), np.result_type(values, np.float32))
    if layer.unit in ("binary", "spin") and decided:
        return np.where(values > (low + high) / 2, 1, int(low))
    return values.astype(np.int64) if layer.kind.discrete and not (values % 1).any() else values


class Layers(dict[str, Tensor]):
    """Layer name to tensor."""

    def __init__(
        self,
        values: Mapping[str, Tensor],
        spec: Spec,
        data: Any = None,
        asked: Collection[str] | None = (),
        order: Sequence[str] = (),
    ) -> None:
        """`data` is what was inferred from: a table, or a function that gives its whole layers.

        `asked` has the layers that were named, and is None if only some cells were. `order` has the columns as the
        training data had them.
        """
        super().__init__(values)
        self._spec, self._data, self._asked, self._order = spec, data, asked, order

    def __reduce__(self) -> Any:
        # A saved copy holds the tensors, and neither the model nor the data.
        return dict, (dict(self),)

    def states(self, name: str) -> np.ndarray:
        """[rows, units]. Probabilities of categories become the likeliest category."""
        value, layer = self[name].detach().cpu(), self._spec.layers.get(name)
        value = value.argmax(-1) if layer and layer.categorical and value.is_floating_point() else value
        return value.reshape(len(value), -1).numpy()

    def _columns(self, name: str) -> dict[str, np.ndarray]:
        values, layer = self.states(name), self._spec.layers.get(name)
        if layer is None or (layer.role == "hidden" and self[name].is_floating_point()):
            values = self[name].detach().cpu().reshape(len(values), -1).numpy()
            return {f"{name}_{unit}" if values.shape[1] > 1 else name: cells for unit, cells in enumerate(values.T)}
        return dict(zip(columns.column_names(layer), _in_data_units(values, layer, True).T, strict=True))

    def _filled(self, table: Table, place: int, layer: Layer, guess: np.ndarray | None) -> Any:
        """A column with its observed cells as they were, and the guess in the others."""
        original, cells = table.frame.iloc[:, place], columns.cells_of(table, place, layer)
        missing = np.isnan(cells) | (cells == -1) & layer.categorical
        if table.lines is None and (guess is None or not missing.any()):
            return original.array
        known = _in_data_units(np.nan_to_num(cells).astype(int), layer, False) if layer.labels else cells
        if guess is not None and guess.dtype == np.float32:
            # Widening float32 would add digits that mean nothing.
            guess, short = guess.astype(np.float64), guess[missing].astype(str)
            guess[missing] = short
        if layer.unit == "binary" and not layer.range and not table.is_numeric(place) and guess is not None:
            # Yes and no go back as they were spelled.
            spelled = dict(zip(cells[~missing], original[~missing], strict=True))
            known, guess = original.to_numpy(object), np.array([spelled.get(cell, cell) for cell in guess], object)
        filled = table.pandas.Series(
            np.where(missing, np.nan if guess is None else guess, known) if missing.any() else known
        )
        filled = filled.infer_objects()
        if filled.dtype.kind == "f" and not (filled.isna() | (filled % 1 != 0) | (filled.abs() > 2**53)).any():
            filled = filled if original.dtype.kind == "f" and not layer.labels else filled.astype(np.int64)
        return filled.astype("category").array if original.dtype.name == "category" else filled.array

    def to_frame(self, probabilities: bool = False) -> Any:
        """A pandas frame with the table's columns, labels and observed cells, and the likeliest label where one was
        missing. Hidden layers are in it if they were asked for by name, or if there is nothing else to show.

        With `probabilities`, each inferred categorical column is followed by one for each of its labels.
        """
        pandas, spec, table = require("pandas", "to_frame"), self._spec, self._data
        if self._asked is None:
            raise EnergyQLError("chosen cells make no table; call infer without cells=")
        shown = [name for name in self if name in spec.observed or name in self._asked]
        if isinstance(table, Table):
            places, found = (
                columns.places(table, spec, False),
                [table.frame.iloc[:, p].array for p in range(len(table.names))],
            )
            names, index = list(table.frame.columns), table.frame.index
        else:
            places, found, names, index = {}, [], [], None
            shown = shown or list(self)
        more: dict[str, Any] = {}
        for name in dict.fromkeys([*(n for n in spec.layers if n in places or n in shown), *shown]):
            guesses = self._columns(name) if name in self else dict.fromkeys(columns.column_names(spec.layers[name]))
            for (column, guess), place in zip(guesses.items(), places.get(name, [None] * len(guesses)), strict=True):
                if place is not None:
                    found[place] = self._filled(table, place, spec.layers[name], guess)
                elif guess is not None:
                    more[column] = guess
            if probabilities and name in self and name in spec.observed and spec.layers[name].categorical:
                labels = spec.layers[name].labels or range(spec.layers[name].width)
                titles = [f"P({column}={label})" for column in guesses for label in labels]
                more |= dict(zip(titles, self[name].detach().cpu().flatten(1).numpy().T, strict=False))
        if callable(table):
            more = {name: cells for name, cells in Layers(table(), spec).to_frame().items() if name not in more} | more
        more = {name: more[name] for name in self._order if name in more} | more
        frame = pandas.DataFrame(dict(enumerate([*found, *more.values()])), index=index)
        return frame.set_axis([*names, *more], axis=1)
