"""What each column of a table holds, as far as a starter model needs to know."""

import collections
import functools
import re
from typing import NamedTuple

import numpy as np

from energyql.errors import DataError
from energyql.io import spelling
from energyql.io.spelling import key
from energyql.io.table import Table

_MOST_LABELS = 100
# Whole numbers with this few values name things, such as years or classes.
_FEW_VALUES = 3
_IDENTIFIER = re.compile(r"(?i)(^|[\W_])(id|uuid|key|index)($|[\W_])|(?-i:[a-z]I[dD]$)")
_PROSE = re.compile(r"(?i)comment|remark|description|^notes?$")
_DATE = re.compile(r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}")
_NUMBER_IN_FRONT = re.compile(r"^[-+]?[\d.,]+")
# Digits that stand for no amount: with a zero or a plus in front, or more of them than a float keeps.
_CODE = re.compile(r"0\d+|\+\d{7,}|-?\d{16,}")


class Kind(NamedTuple):
    """A column holds labels, or numbers if there are none, unless there is a reason to leave it out."""

    labels: tuple[str, ...] = ()
    left_out: str = ""


def _of_numbers(name: str, values: np.ndarray) -> Kind:
    values = values[~np.isnan(values)]
    distinct = np.unique(values)
    whole = not (values % 1).any()
    if len(distinct) < 2:
        return Kind(left_out="one value" if len(distinct) else "empty")
    counter = len(values) > 10 and np.mean(np.diff(values) == 1) > 0.8
    if whole and (counter or (_IDENTIFIER.search(name) and 2 * len(distinct) > len(values))):
        return Kind(left_out="an identifier")
    few = whole and len(distinct) <= _FEW_VALUES and len(values) >= 4 * len(distinct)
    return Kind(tuple(str(int(value)) for value in distinct) if few else ())


def _of_labels(name: str, labels: tuple[str, ...], counts: list[int]) -> Kind:
    if len(labels) < 2:
        return Kind(left_out="one value" if labels else "empty")
    if all(map(_DATE.match, labels)):
        return Kind(left_out="dates")
    many = len(labels) > min(_MOST_LABELS, max(5, sum(counts) / 3)) or len(labels) == sum(counts) > 2
    wordy = np.mean([len(label.split()) for label in labels]) >= 4
    if _PROSE.search(name) or (wordy and (many or (len(labels) > 7 and min(counts) == 1))):
        return Kind(left_out="free text")
    if many and len({_NUMBER_IN_FRONT.sub("1", label) for label in labels}) == 1 and " " in labels[0]:
        return Kind(left_out="numbers with a unit in each cell; move the unit to the header")
    return Kind(left_out="an identifier, or too many labels") if many else Kind(labels)


def _resembles(word: str, labels: list[str]) -> bool:
    """Whether a word that could mark a missing cell is shaped like the labels: NA beside EU, or Na beside Cl."""
    if not word.isalpha() or not labels or all(key(label) in spelling.TRUTHS for label in labels):
        return False
    acronyms = word == "NA" and all(re.fullmatch(r"[A-Z]{2,5}", label) for label in labels)
    short = len(word) == 2 and 2 * sum(label.isalpha() and len(label) <= 5 for label in labels) > len(labels)
    twins = [label for label in labels if len(label) == 2 and label.isalpha()]
    return acronyms or (short and any(list(map(str.isupper, x)) == list(map(str.isupper, word)) for x in twins))


def _case_matters(cells: list[str]) -> bool:
    """As in the genotypes AA, Aa and aa. Longer words in two cases are one label, typed by two people."""
    groups = collections.Counter(key(cell) for cell in cells if len(cell) <= 2 and cell.isalpha())
    return any(count > 2 or (count == len(cells) == 2) for word, count in groups.items() if word not in spelling.TRUTHS)


class Survey:
    def __init__(self, table: Table) -> None:
        self.table = table
        # For each column of numbers: its values.
        self.numbers: dict[int, np.ndarray] = {}
        self.troubles: dict[int, DataError] = {}
        for place in range(len(table.names)):
            try:
                if table.kind(place) not in "bmM" and not self._holds_codes(place):
                    self.numbers[place] = table.numbers(place)
            except DataError as trouble:
                self.troubles[place] = trouble

    def _holds_codes(self, place: int) -> bool:
        if self.table.is_numeric(place):
            return self.table.kind(place) in "iu" and bool((abs(self.table.numbers(place)) > 2**53).any())
        cells = self.table.frame.iloc[:, place].dropna().astype(str)
        if not cells.str.fullmatch(_CODE.pattern).any():
            return False
        # Short numbers with zeros in front, as in 07 and 120, are only padded.
        lengths = set(cells[cells.str.fullmatch(r"[-+]?\d+")].str.len())
        return len(lengths) == 1 or min(lengths) > 3

    def _counts(self, place: int) -> collections.Counter[str]:
        """Of each of the column's cells, with nulls as empty ones."""
        index, cells = self.table.distinct(place)
        counts: collections.Counter[str] = collections.Counter()
        for cell, count in zip(["", *cells], np.bincount(index + 1, minlength=len(cells) + 1).tolist(), strict=True):
            counts[" ".join(cell.split())] += count
        return +counts

    def _gaps_among_numbers(self, place: int) -> collections.Counter[str]:
        cells = self.table.frame.iloc[:, place][np.isnan(self.numbers[place])]
        return collections.Counter(cell.strip() if isinstance(cell, str) else "" for cell in cells.tolist())

    @functools.cached_property
    def _markers(self) -> set[str]:
        """What marks the missing cells among the table's numbers, and so probably among its labels too."""
        return {key(cell) for place in self.numbers for cell in self._gaps_among_numbers(place)}

    def _is_label(self, cell: str, place: int, counts: collections.Counter[str]) -> bool:
        """A word such as NA is a label if it looks like one, and the table has another way to say missing."""
        if not spelling.is_missing(cell):
            return True
        if cell == "NA" and self.table.text and place in self.table.text.literal_na:
            return True
        others = [other for other in counts if not spelling.is_missing(other)]
        return ("" in counts or key(cell) not in self._markers) and _resembles(cell, others)

    def kind(self, place: int) -> Kind:
        name = self.table.names[place]
        if not name or place not in self.table.own:
            return Kind(left_out="an index")
        if self.table.kind(place) in "mM":
            return Kind(left_out="dates")
        if place in self.numbers:
            for row in np.flatnonzero(abs(self.numbers[place]) > np.finfo(np.float32).max)[:1].tolist():
                raise DataError(f"{self.table.where(place, row)} is infinite or too large; leave a missing cell empty")
            return _of_numbers(name, self.numbers[place])
        counts = self._counts(place)
        cells = [cell for cell, _ in counts.most_common() if self._is_label(cell, place, counts)]
        same = str if _case_matters(cells) else key
        # Each label is spelled as most of its cells are.
        spellings: dict[str, str] = {}
        totals: collections.Counter[str] = collections.Counter()
        for cell in cells:
            spellings.setdefault(same(cell), cell)
            totals[same(cell)] += counts[cell]
        labels = tuple(spellings[word] for word in sorted(spellings))
        numeric = [bool(spelling.amount(label)) and not _DATE.match(label) for label in labels]
        doubtful = "could" in str(self.troubles.get(place)) and all(numeric)
        if place in self.troubles and (doubtful or (len(labels) > 2 * _FEW_VALUES and np.mean(numeric) > 0.8)):
            raise self.troubles[place]
        return _of_labels(name, labels, list(totals.values()))

    def missing(self, place: int, kind: Kind) -> collections.Counter[str]:
        """How many cells of each spelling are read as missing."""
        if place in self.numbers:
            return self._gaps_among_numbers(place)
        labels = set(map(key, kind.labels))
        return collections.Counter({cell: n for cell, n in self._counts(place).items() if key(cell) not in labels})

    def respelled(self, place: int, kind: Kind) -> list[str]:
        """The cells that are read as a label which is spelled otherwise."""
        labels = set() if place in self.numbers else set(map(key, kind.labels))
        return (
            [cell for cell in self._counts(place) if key(cell) in labels and cell not in kind.labels] if labels else []
        )
