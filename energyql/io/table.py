"""A user's table, and reading its columns as numbers or as labels however they were typed."""

import functools
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from energyql.errors import DataError, suggest
from energyql.extras import require

_MISSING = ("", "na", "n/a", "n.a.", "nan", "null", "?", "#n/a", "<na>")
# Among numbers these are missing too; among labels they may mean something.
_NO_NUMBER = (*_MISSING, "none", "-", "--", ".", "missing")
_TRUTH = {"true": 1, "false": 0, "yes": 1, "no": 0, "y": 1, "n": 0, "t": 1, "f": 0}
# Numbers that show which mark is the decimal one, and those that could be read either way.
_SHOWS = r"[-+]?(\d*{0}(\d{{1,2}}|\d{{4,}})|(0|\d{{4,}})?{0}\d+|[\d{1}]+{1}\d{{3}}({0}\d+|{1}\d{{3}}))(e[-+]?\d+)?"
_DECIMAL = {",": re.compile(_SHOWS.format(",", r"\.")), ".": re.compile(_SHOWS.format(r"\.", ","))}
_SURVEYED_ROWS = 500


def key(text: Any) -> str:
    """What two spellings of one name or label share. The quote that keeps a cell from being a formula is dropped."""
    word = " ".join(unicodedata.normalize("NFKC", str(text)).casefold().replace("_", " ").split())
    word = word[1:] if re.match(r"'[-=+@]", word) else word
    return re.sub(r"^([-+]?\d+)[.,]0*$", r"\1", word)


def is_frame(data: Any) -> bool:
    library = type(data).__module__.partition(".")[0]
    return hasattr(data, "columns") and (library in ("pandas", "polars", "pyarrow") or hasattr(data, "iloc"))


class Table:
    def __init__(self, frame: Any, lines: np.ndarray | None = None) -> None:
        """`lines` has each row's place in its file."""
        self.pandas = require("pandas", "a table")
        if not hasattr(frame, "iloc"):
            require("pyarrow", "a polars frame")
            frame = (frame.collect() if hasattr(frame, "collect") else frame).to_pandas()
        self.frame, self.lines, self.names = frame, lines, [str(name) for name in frame.columns]

    def __len__(self) -> int:
        return len(self.frame)

    @functools.cached_property
    def _places(self) -> dict[str, list[int]]:
        places: dict[str, list[int]] = {}
        for place, name in enumerate(self.names):
            places.setdefault(f"={name}", []).append(place)
            places.setdefault(f"~{key(name)}", []).append(place)
        return places

    def find(self, name: str) -> int | None:
        places = self._places.get(f"={name}") or self._places.get(f"~{key(name)}", [])
        if len(places) > 1:
            raise DataError(f"the table has {len(places)} columns named '{name}'; rename all but one")
        return places[0] if places else None

    def where(self, place: int, row: int) -> str:
        return f"column '{self.names[place]}', row {row}" + ("" if self.lines is None else f" (line {self.lines[row]})")

    def is_numeric(self, place: int) -> bool:
        return bool(self.frame.dtypes.iloc[place].kind in "biuf")

    def distinct(self, place: int) -> tuple[np.ndarray, list[str]]:
        """Each row's index into the column's different cells, which is -1 where it is null; and those cells."""
        index, cells = self.pandas.factorize(self.frame.iloc[:, place])
        return index, [str(cell) for cell in cells]

    @functools.cached_property
    def _marks(self) -> set[str]:
        """The decimal marks that the table's first rows are seen to use."""
        texts = [place for place in range(len(self.names)) if not self.is_numeric(place)]
        cells = {cell for cell in self.frame.iloc[:_SURVEYED_ROWS, texts].to_numpy().flat if isinstance(cell, str)}
        return {mark for mark, shows in _DECIMAL.items() if any(map(shows.fullmatch, cells))}

    def numbers(self, place: int, truths: bool = False) -> np.ndarray:
        """In float64, with NaN where a cell is missing. With `truths`, yes and no are 1 and 0."""
        column = self.frame.iloc[:, place]
        if self.is_numeric(place):
            return np.asarray(column.to_numpy(np.float64, na_value=np.nan))
        if self.lines is not None and "," not in self._marks:
            try:
                plain = column.mask(column.isin(["", "NA", "?"])).astype("float64[pyarrow]")
                return np.asarray(plain.to_numpy(np.float64, na_value=np.nan))
            except ValueError:
                pass
        index, cells = self.distinct(place)
        words = [
            re.sub(r"(?<=\d)[ '’](?=\d{3})", "", " ".join(cell.lower().split())).replace("−", "-") for cell in cells
        ]
        marks = {mark for mark, shows in _DECIMAL.items() if any(map(shows.fullmatch, words))} or self._marks
        values = np.full(len(words) + 1, np.nan)
        for number, word in enumerate(words):
            try:
                values[number] = _TRUTH[word] if truths and word in _TRUTH else _number(word, marks)
            except ValueError as error:
                raise DataError(
                    f"{self.where(place, int((index == number).argmax()))}: '{cells[number]}' {error}"
                ) from None
        return values[index]  # type: ignore[no-any-return]

    def codes(self, place: int, labels: Sequence[str]) -> np.ndarray:
        """Each cell's position among the labels, with NaN where it is missing."""
        index, cells = self.distinct(place)
        return coded(cells, labels, lambda number: self.where(place, int((index == number).argmax())))[index]  # type: ignore[no-any-return]


def is_missing(cell: str) -> bool:
    return key(cell) in _MISSING


def coded(cells: Sequence[str], labels: Sequence[str], where: Any) -> np.ndarray:
    """The position of each among the labels, and then a NaN for the index -1. `where` names a cell from its number."""
    loose = [key(label) for label in labels]
    known = {word: code for code, word in enumerate(loose) if loose.count(word) == 1}
    codes = np.full(len(cells) + 1, np.nan)
    for number, cell in enumerate(cells):
        if cell in labels or key(cell) in known:
            codes[number] = labels.index(cell) if cell in labels else known[key(cell)]
        elif not is_missing(cell):
            raise DataError(f"{where(number)}: unknown label '{cell}'{suggest(cell, labels)}")
    return codes


def _number(word: str, marks: set[str]) -> float:
    if word in _NO_NUMBER:
        return np.nan
    own = [mark for mark, shows in _DECIMAL.items() if shows.fullmatch(word)] or list(marks)
    if len(own) != 1 and re.fullmatch(r"[-+]?\d{1,3},\d{3}" if not own else r"[-+]?\d{1,3}[.,]\d{3}", word):
        raise ValueError("could have a decimal mark or a thousands separator; save the file without separators")
    mark, group = (",", ".") if own == [","] else (".", ",")
    whole, _, rest = word.partition(mark)
    try:
        if "_" in word or (group in whole and not re.fullmatch(rf"[-+]?\d{{1,3}}(\{group}\d{{3}})+", whole)):
            raise ValueError
        return float(whole.replace(group, "") + "." * (mark in word) + rest)
    except ValueError:
        raise ValueError("is not a number") from None
