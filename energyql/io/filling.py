"""Putting guesses into the missing cells of a user's column, in its own form, and touching no other cell."""

import re
from decimal import Decimal
from typing import Any

import numpy as np

from energyql.io import columns, scales, spelling
from energyql.io.table import Table
from energyql.language.spec import Layer

# Cells whose digits a float would not keep: zeros in front, or more than it holds.
_CODE = r"[-+]?(0\d+|\d{16,})"


def typed_labels(labels: tuple[str, ...]) -> np.ndarray:
    """Labels that only spell whole numbers or truth values, as those."""
    if set(labels) == {"False", "True"}:
        return np.array([label == "True" for label in labels])
    whole = all(re.fullmatch(r"0|-?[1-9][0-9]{0,16}", label) for label in labels)
    return np.array([int(label) for label in labels]) if whole else np.array(labels, object)


def in_data_scale(states: np.ndarray, layer: Layer) -> np.ndarray:
    """A unit's values or means as cells of the data. A two-state unit gets its likelier state, unless it is grey."""
    low, high = scales.unit_ends(layer) or (0, 0)
    if layer.unit in ("binary", "spin") and not scales.is_grey(layer):
        no, yes = layer.range or (low, high)
        states = np.where(states > (low + high) / 2, yes, no)
    elif layer.range and high > low:
        # Far from zero, the levels need more digits than the states did.
        coarse = layer.range[0] == 0 and states.dtype == np.float32
        return np.asarray(np.interp(states, (low, high), layer.range), np.float32 if coarse else np.float64)
    return states.astype(np.int64) if layer.kind.discrete and not (states % 1).any() else states


def _widened(values: np.ndarray) -> np.ndarray:
    """Widening float32 by its bits would add digits that mean nothing."""
    return values.astype(str).astype(np.float64) if values.dtype == np.float32 else values


def with_guesses(present: np.ndarray, guesses: np.ndarray, layer: Layer) -> np.ndarray:
    """An array's cells, with a guess wherever one is NaN."""
    missing = np.isnan(present)
    cells = present.copy()
    cells[missing] = _widened(guesses[missing])
    return cells.astype(np.int64) if layer.kind.discrete and not (cells % 1).any() else cells


class Gaps:
    """One modelled column of a table, and a guess for each row: a label's position, or a number in the data's scale."""

    def __init__(self, table: Table, place: int, layer: Layer, guesses: np.ndarray | None) -> None:
        self.table = table
        self.place = place
        self.layer = layer
        self.original = table.frame.iloc[:, place]
        self.cells = columns.cells_of(table, place, layer)
        self.missing = np.isnan(self.cells) | ((self.cells == -1) & layer.categorical)
        self.open = self.missing & (guesses is not None)
        self.guesses = _widened((self.cells if guesses is None else guesses)[self.open])

    def _spelled(self, new_values: list[Any]) -> list[Any]:
        """A guess of a state that the column already has is spelled as most of those cells are."""
        if not self.layer.states or scales.is_grey(self.layer):
            return new_values
        present = self.table.pandas.DataFrame({"state": self.cells, "cell": self.original.to_numpy(object)})
        known = dict(present[~self.missing].value_counts(ascending=True).index)
        return [known.get(guess, new) for guess, new in zip(self.guesses.tolist(), new_values, strict=True)]

    def _new_text(self) -> list[str]:
        if self.layer.labels:
            return [self.layer.labels[code] for code in self.guesses.astype(int)]
        amounts = {cell: spelling.amount(cell) for cell in self.original[~self.missing].astype(str).unique()[:1000]}
        mark = "," if (spelling.decimal_marks(amounts.values()) or self.table.decimal_marks) == {","} else "."
        # The column's currency or per cent sign, in its place.
        signed = (cell for cell, found in amounts.items() if found and found.unit and not found.negative)
        before, after = re.split(r"[.,]?\d(?:.*\d)?", next(signed, "0"))
        texts = []
        for guess in self.guesses.tolist():
            digits = str(abs(guess)).removesuffix(".0")
            # One more digit keeps the mark from passing for a thousands separator.
            digits += "0" if re.fullmatch(spelling.EITHER_WAY, digits) else ""
            texts.append("-" * (guess < 0) + before + digits.replace(".", mark) + after)
        return texts

    def as_text(self, written: Any) -> Any:
        """That column of text, with the guesses in it."""
        filled = written.copy()
        if self.open.any():
            filled[self.open] = self._spelled(self._new_text())
        return filled

    def _from_file(self) -> Any:
        """A file's text as labels or numbers, unless that would lose something."""
        pandas = self.table.pandas
        values = np.where(self.missing, np.nan, self.cells)
        values[self.open] = self.guesses
        if self.layer.labels:
            labels = pandas.Series(typed_labels(self.layer.labels)[np.nan_to_num(values).astype(int)])
            return labels.mask(np.isnan(values))
        worded = self.original.str.lower().isin(list(spelling.TRUTHS)).any()
        if worded or self.original.str.fullmatch(_CODE).any():
            return self.as_text(self.original)
        whole = not (np.isnan(values) | (values % 1 != 0) | (abs(values) > 2**53)).any()
        return pandas.Series(values.astype(np.int64) if whole else values)

    def _new_values(self) -> list[Any]:
        present = self.original[~self.missing]
        example = present.iloc[0] if len(present) else None
        if isinstance(example, str):
            return self._spelled(self._new_text())
        if self.layer.labels:
            return self._spelled(typed_labels(self.layer.labels)[self.guesses.astype(int)].tolist())
        if isinstance(example, Decimal):
            return [Decimal(guess).quantize(example) for guess in self.guesses.tolist()]
        if isinstance(example, bool | np.bool_):
            return list(self.guesses > (self.layer.range or (0,))[0])
        if self.original.dtype.kind not in "iu":
            return self._spelled(self.guesses.tolist())
        # A column of integers stays one, as floats would lose the last digits of long ones.
        limits = np.iinfo(getattr(self.original.dtype, "numpy_dtype", self.original.dtype))
        return self._spelled([min(limits.max, max(limits.min, round(guess))) for guess in self.guesses.tolist()])

    def as_values(self) -> Any:
        """A pandas series, in the column's own dtype wherever that can hold the guesses."""
        if self.table.text:
            return self._from_file()
        if not self.open.any():
            return self.original
        filled = self.original.astype(object)
        filled[self.open] = self._new_values()
        dtype = self.original.dtype
        if dtype.name == "category":
            added = filled[~filled.isin(dtype.categories)].unique().tolist()
            dtype = self.original.cat.add_categories(added).dtype
        try:
            return filled.astype(dtype)
        except (TypeError, ValueError):
            # A column with no cell at all has whatever dtype pandas gave it.
            return filled.infer_objects()
