"""How people and their tools spell names, labels, numbers and missing cells."""

import functools
import math
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from energyql.errors import DataError, suggest

# The cells of a wide table repeat from column to column.
_REMEMBERED = 4096
_MISSING = ("", "na", "n/a", "n.a.", "nan", "null", "?", "#n/a", "<na>", "\\n")
# Among numbers these are missing too; among labels they may mean something.
_NO_NUMBER = (*_MISSING, "none", "-", "--", "–", "—", ".", "missing", "#div/0!", "#value!", "#num!")
TRUTHS = {"true": 1, "false": 0, "yes": 1, "no": 0, "y": 1, "n": 0, "t": 1, "f": 0}

_CURRENCY = r"(?:[a-z]{0,2}\$|[¢£¤¥\u20a0-\u20c0]|chf|eur|gbp|usd)"
_AMOUNT = re.compile(
    rf"(?P<sign>[-+]?) ?(?P<before>{_CURRENCY}?) ?(?P<inner_sign>[-+]?)"
    rf"(?P<digits>[.,]?\d[\d.,]*(?:e[-+]?\d+)?|inf(?:inity)?) ?(?P<after>%|{_CURRENCY}|)"
)
# Digits that show which mark is the decimal one: it has other than three digits after it, or other than one to three
# before it, or the other mark groups thousands beyond doubt.
_SHOWS = r"(\d*{0}(\d{{1,2}}|\d{{4,}})|(0|\d{{4,}})?{0}\d+|[\d{1}]+{1}\d{{3}}({0}\d+|{1}\d{{3}}))(e[-+]?\d+)?"
_DECIMAL = {",": re.compile(_SHOWS.format(",", r"\.")), ".": re.compile(_SHOWS.format(r"\.", ","))}
# Digits in which the one mark could be a decimal mark or a thousands separator.
EITHER_WAY = r"[1-9]\d{0,2}[.,]\d{3}"


@functools.lru_cache(_REMEMBERED)
def key(text: str) -> str:
    """What two spellings of one name or label share. The quote that keeps a cell from being a formula is dropped."""
    word = " ".join(unicodedata.normalize("NFKC", text).casefold().replace("_", " ").split())
    word = re.sub(r"^('(?=[-=+@])|# )", "", word)
    return re.sub(r"^([-+]?\d+)[.,]0*$", r"\1", word)


def is_missing(cell: str) -> bool:
    """Among labels."""
    return key(cell) in _MISSING


def is_no_number(cell: str) -> bool:
    """Whether it marks a missing cell among numbers."""
    return key(cell) in _NO_NUMBER


class Amount(NamedTuple):
    """A number as it was written, before it is known which mark is the decimal one."""

    negative: bool
    digits: str
    # A currency or a per cent sign, or nothing.
    unit: str

    @property
    def marks(self) -> set[str]:
        """The decimal mark that it shows, if it shows one."""
        shown = {mark for mark, shows in _DECIMAL.items() if shows.fullmatch(self.digits)}
        # No one writes dollars or pounds to three places after a comma.
        return shown or ({"."} if self.unit in ("$", "£") and "," in self.digits else set())

    def value(self, marks: Collection[str]) -> float:
        """`marks` are the decimal marks that the cells around it show. Raises ValueError with the reason."""
        marks = self.marks or set(marks)
        if len(marks) != 1 and re.fullmatch(EITHER_WAY, self.digits):
            raise ValueError("could have a decimal mark or a thousands separator; save the file without separators")
        mark, group = (",", ".") if marks == {","} else (".", ",")
        whole, point, rest = self.digits.partition(mark)
        # Groups of three, or of two before the last as in India.
        grouped = re.fullmatch(rf"\d{{1,3}}(\{group}\d{{2,3}})*\{group}\d{{3}}", whole)
        if (group in whole and not grouped) or group in rest or mark in rest:
            raise ValueError("is not a number")
        size = float(whole.replace(group, "") + "." * bool(point) + rest)
        return -size if self.negative else size


@functools.lru_cache(_REMEMBERED)
def amount(cell: str) -> Amount | None:
    """None if the cell is not written like a number."""
    word = " ".join(unicodedata.normalize("NFKC", cell).lower().replace("−", "-").split()).removeprefix("'")
    word = re.sub(r"(?<=\d)[ '’](?=\d{3}(?!\d))", "", word)
    # Accountants put a negative amount in brackets.
    word = re.sub(r"^\((.*)\)$", r"-\1", word)
    found = _AMOUNT.fullmatch(word)
    if not found or (found["sign"] and found["inner_sign"]) or (found["before"] and found["after"]):
        return None
    return Amount("-" in (found["sign"], found["inner_sign"]), found["digits"], found["before"] or found["after"])


def decimal_marks(amounts: Iterable[Amount | None]) -> set[str]:
    return {mark for found in amounts if found for mark in found.marks}


def _plain_number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def numbered_labels(labels: Sequence[str]) -> dict[float, int]:
    """If the labels spell different numbers, each number's position; else nothing."""
    found = {_plain_number(label): code for code, label in enumerate(labels)}
    return found if len(found) == len(labels) and not any(map(math.isnan, found)) else {}


def label_codes(cells: Sequence[str], labels: Sequence[str]) -> np.ndarray:
    """Each cell's position among the labels, or NaN. The exact spelling counts first."""
    keys = [key(label) for label in labels]
    exact = {label: code for code, label in enumerate(labels)}
    loose = {word: code for code, word in enumerate(keys) if keys.count(word) == 1}
    return np.array([exact.get(cell, loose.get(key(cell), math.nan)) for cell in cells], float)


def coded(cells: Sequence[str], labels: Sequence[str], where: Callable[[int], str]) -> np.ndarray:
    """The position of each among the labels, and then a NaN for the index -1. `where` names a cell from its number."""
    codes = label_codes(cells, labels)
    for number in np.flatnonzero(np.isnan(codes)).tolist():
        if not is_missing(cells[number]):
            raise DataError(f"{where(number)}: unknown label '{cells[number]}'{suggest(cells[number], labels)}")
    return np.append(codes, np.nan)
