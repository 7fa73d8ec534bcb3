"""A user's table, and reading its columns as numbers or as labels however they were typed."""

import functools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from energyql.errors import DataError
from energyql.extras import require
from energyql.io import spelling
from energyql.io.spelling import Amount, key

# The cells of each column that are searched for its decimal mark, on behalf of another column.
_SURVEYED_CELLS = 500


@dataclass(frozen=True)
class Text:
    """How a table of text lay in its file, which is what it takes to write it back unchanged."""

    # An Arrow table with every cell as it was written, and the header, if there was one.
    cells: Any
    header: list[str] | None
    # Each row's line in the file.
    lines: np.ndarray
    separator: str = ","
    # The columns in which NA was in quotes, while a bare NA marked the missing cells of the file.
    literal_na: Collection[int] = ()
    # The lines that hold separators and no cell.
    hollow_lines: Sequence[int] = ()


def is_frame(data: Any) -> bool:
    library = type(data).__module__.partition(".")[0]
    return hasattr(data, "columns") and (library in ("pandas", "polars", "pyarrow") or hasattr(data, "iloc"))


def _from_arrow(table: Any) -> Any:
    """pandas would turn integers with nulls into floats, which lose the last digits of long ones."""
    arrow = require("pyarrow", "a table")
    frame = table.to_pandas(integer_object_nulls=True)
    for field, column in zip(table.schema, table.columns, strict=True):
        if arrow.types.is_integer(field.type) and column.null_count and list(frame).count(field.name) == 1:
            frame[field.name] = frame[field.name].astype(str(field.type).title().replace("Uint", "UInt"))
    return frame


class Table:
    def __init__(self, frame: Any, text: Text | None = None) -> None:
        """From a pandas or polars frame, or an Arrow table."""
        self.pandas = require("pandas", "a table")
        self.text = text
        # Kept so that the columns which pandas has no exact type for can be written back as they were.
        self.arrow = None
        if not hasattr(frame, "iloc"):
            require("pyarrow", "a polars frame")
            frame = frame.collect() if hasattr(frame, "collect") else frame
            self.arrow = frame.to_arrow() if hasattr(frame, "to_arrow") else frame
            frame = _from_arrow(self.arrow)
        # The places of the user's columns. Named levels of the index follow them, as a model may ask for one.
        self.own = range(frame.shape[1])
        levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
        self.frame = frame = self.pandas.concat([frame, frame.index.to_frame()[levels]], axis=1) if levels else frame
        # pandas calls a column with no name `Unnamed: 0` when it reads its own index back.
        self.names = [re.sub(r"^Unnamed: \d+$", "", str(name)) for name in frame.columns]

    def __len__(self) -> int:
        return len(self.frame)

    @functools.cached_property
    def _places(self) -> dict[str, list[int]]:
        places: dict[str, list[int]] = {}
        for place, name in enumerate(map(str, self.frame.columns)):
            places.setdefault(f"={name}", []).append(place)
            places.setdefault(f"~{key(name)}", []).append(place)
        return places

    def find(self, name: str) -> int | None:
        places = self._places.get(f"={name}") or self._places.get(f"~{key(name)}", [])
        if len(places) > 1:
            raise DataError(f"the table has {len(places)} columns named '{name}'; rename all but one")
        return places[0] if places else None

    def where(self, place: int, row: int) -> str:
        return f"column '{self.names[place]}', row {row}" + (f" (line {self.text.lines[row]})" if self.text else "")

    def kind(self, place: int) -> str:
        """Of the column's dtype, in NumPy's letters."""
        return str(self.frame.iloc[:, place].dtype.kind)

    def is_numeric(self, place: int) -> bool:
        return self.kind(place) in "biuf"

    def distinct(self, place: int) -> tuple[np.ndarray, list[str]]:
        """Each row's index into the column's different cells, which is -1 where it is null; and those cells."""
        column = self.frame.iloc[:, place]
        try:
            index, cells = self.pandas.factorize(column)
        except TypeError:
            # Lists and dicts cannot be hashed.
            index, cells = self.pandas.factorize(column.map(str, na_action="ignore"))
        return index, [str(cell) for cell in cells]

    @functools.cached_property
    def decimal_marks(self) -> set[str]:
        """Those that the table's columns of numbers show."""
        marks: set[str] = set()
        for place in range(len(self.names)):
            cells = [] if self.is_numeric(place) else self.distinct(place)[1]
            marked = [cell for cell in cells if "." in cell or "," in cell][:_SURVEYED_CELLS]
            amounts = [spelling.amount(cell) for cell in marked]
            marks |= spelling.decimal_marks(amounts) if all(amounts) else set()
        return marks

    def _marks_for(self, amounts: list[Amount]) -> set[str]:
        """What decides a number such as 1.200: its column, else the table, else the look of the file."""
        doubtful = [found for found in amounts if re.fullmatch(spelling.EITHER_WAY, found.digits)]
        if marks := spelling.decimal_marks(amounts) or (self.decimal_marks if doubtful else {"."}):
            return marks
        # No program writes both 980 and 1.200 with a decimal point, and semicolons go with decimal commas.
        padded = len(doubtful) < len(amounts) and any(found.digits.endswith("0") for found in doubtful)
        foreign = any("," in found.digits or found.unit not in ("", "%") for found in doubtful)
        return set() if padded or foreign or (self.text and self.text.separator == ";") else {"."}

    def _plain_numbers(self, place: int) -> np.ndarray | None:
        """The quick way, for a file's column that needs no thought."""
        arrow, compute = require("pyarrow", "a table"), require("pyarrow.compute", "a table")
        cells = arrow.array(self.frame.iloc[:, place])
        usual_gaps = compute.is_in(cells, arrow.array(["", "NA", "?"], cells.type))
        try:
            values = compute.if_else(usual_gaps, arrow.scalar(None, cells.type), cells).cast(arrow.float64())
        except arrow.ArrowInvalid:
            return None
        dotted = cells.filter(compute.match_substring(cells, "."))
        # A few cells nearly always show that the dot is a decimal point.
        for some in (dotted[:_SURVEYED_CELLS], dotted):
            if not compute.all(compute.match_substring_regex(some, f"^[-+]?{spelling.EITHER_WAY}$")).as_py():
                return np.asarray(values.to_numpy(zero_copy_only=False))
        return None

    def numbers(self, place: int, truths: tuple[float, float] | None = None) -> np.ndarray:
        """In float64, with NaN where a cell is missing. `truths` are the numbers for no and yes, if they may occur."""
        if self.is_numeric(place):
            values = np.asarray(self.frame.iloc[:, place].to_numpy(np.float64, na_value=np.nan))
            return np.interp(values, (0, 1), truths) if truths and self.kind(place) == "b" else values
        if self.text and (plain := self._plain_numbers(place)) is not None:
            return plain
        index, cells = self.distinct(place)
        amounts = [spelling.amount(cell) for cell in cells]
        present = [found for found in amounts if found]
        marks = self._marks_for(present)
        unit = next((found.unit for found in present if found.unit), "")
        values = np.full(len(cells) + 1, np.nan)
        for number, (cell, found) in enumerate(zip(cells, amounts, strict=True)):
            try:
                values[number] = _amount_in(found, unit, marks) if found else _word_as_number(cell, truths)
            except ValueError as error:
                raise DataError(f"{self.where(place, int((index == number).argmax()))}: '{cell}' {error}") from None
        return values[index]  # type: ignore[no-any-return]

    def codes(self, place: int, labels: Sequence[str]) -> np.ndarray:
        """Each cell's position among the labels, with NaN where it is missing."""
        index, cells = self.distinct(place)
        try:
            codes = spelling.coded(cells, labels, lambda number: self.where(place, int((index == number).argmax())))
        except DataError:
            if (by_value := self._codes_by_value(place, labels)) is None:
                raise
            return by_value
        return codes[index]  # type: ignore[no-any-return]

    def _codes_by_value(self, place: int, labels: Sequence[str]) -> np.ndarray | None:
        """Labels that are numbers match however those are written: 01, 1.0e+00 or $1."""
        known = spelling.numbered_labels(labels)
        try:
            values = self.pandas.Series(self.numbers(place))
        except DataError:
            return None
        codes = values.map(known)
        return np.asarray(codes, float) if known and codes.isna().equals(values.isna()) else None


def _amount_in(found: Amount, unit: str, marks: set[str]) -> float:
    """The number before the column's sign, so 12% is 12."""
    value = found.value(marks)
    if found.unit not in ("", unit):
        raise ValueError(f"is not in {unit}, as other cells of the column are")
    if unit == "%" and not found.unit and 0 < abs(value) < 1:
        raise ValueError("could be a share or a percentage, as other cells of the column have a % sign")
    return value


def _word_as_number(cell: str, truths: tuple[float, float] | None) -> float:
    if truths and key(cell) in spelling.TRUTHS:
        return truths[spelling.TRUTHS[key(cell)]]
    if not spelling.is_no_number(cell):
        raise ValueError("is not a number")
    return np.nan
