"""Finding, in the first rows of a file or a sheet, where a table begins and whether it has a header."""

import collections
import itertools
import re
from typing import NamedTuple

import numpy as np

from energyql.errors import DataError
from energyql.io import spelling

Row = list[str]

SURVEYED_ROWS = 200
# Fewer rows say too little of what a column's numbers are like.
_FEWEST_TO_COMPARE = 5
# A row of data is hardly ever 0, 1, 2, 3, ... by chance.
_SURELY_COUNTING = 4


class Start(NamedTuple):
    # As it was written, with one name for each column; or None.
    header: Row | None
    # The position of the first row of data.
    first: int


def filled(row: Row) -> int:
    return sum(bool(cell.strip()) for cell in row)


def is_comment(row: Row) -> bool:
    """A row such as `#1,5.3` is data."""
    first = row[0].lstrip() if row else ""
    return first.startswith("#") and (first.split()[0] == "#" or not any(map(spelling.amount, row[1:])))


def usual_width(rows: list[Row]) -> tuple[int, int]:
    """The commonest number of cells in a row, and how many rows have it."""
    full = [row for row in rows if filled(row)]
    widths = collections.Counter(map(len, [row for row in full if not is_comment(row)] or full))
    return max(widths.items(), key=lambda pair: pair[::-1], default=(1, 0))


def _value(cell: str) -> float:
    """Near enough to compare, and NaN for what is no number."""
    found = spelling.amount(cell)
    try:
        return found.value(".") if found else np.nan
    except ValueError:
        return np.nan


def _numbers_name_columns(names: Row, columns: list[Row], beside_a_name: bool) -> bool:
    """Whether numbers above columns of numbers are their names: pandas' 0, 1, 2, or years, or wavelengths."""
    values = np.array([_value(name) for name in names])
    bodies = [np.array([value for value in map(_value, column) if not np.isnan(value)]) for column in columns]
    steps = np.diff(values)
    if names == [str(number) for number in range(len(names))]:
        unlike = any(value not in body or (body % 1).any() for value, body in zip(values, bodies, strict=True))
        if not (unlike or beside_a_name or len(names) >= _SURELY_COUNTING):
            raise DataError(f"its first row, {', '.join(names)}, could be a header or data; add a header of names")
        return True
    if beside_a_name and len(names) > 1 and all(name.isdecimal() for name in names) and (steps == 1).all():
        return True
    far = [
        len(body) >= _FEWEST_TO_COMPARE and abs(value - np.median(body)) > 2 * np.ptp(body) > 0
        for value, body in zip(values, bodies, strict=True)
    ]
    in_order = (steps > 0).all() or (steps < 0).all()
    return bool(in_order and (beside_a_name or len(names) > 1) and np.mean(far) > 0.5)


def _stands_out(cell: str, column: Row) -> bool:
    """Whether a word is unlike those below it, which all come again, or all have a digit."""
    if len(column) < _FEWEST_TO_COMPARE or cell in column:
        return False
    numbered = [bool(re.search(r"\d", word)) for word in (cell, *column)]
    return min(collections.Counter(column).values()) > 1 or (all(numbered[1:]) and not numbered[0])


def _is_header(row: Row, below: list[Row]) -> bool:
    """A row of data is like the rows below it: numbers above numbers, and labels that come again."""
    names: Row = []
    numbers: list[Row] = []
    recurring: list[bool] = []
    odd_one_out = False
    gaps = 0
    for place, cell in enumerate(map(str.strip, row)):
        column = [other[place].strip() for other in below if not spelling.is_no_number(other[place])]
        numeric = 2 * sum(bool(spelling.amount(other)) for other in column) > len(column)
        if spelling.amount(cell) and (numeric or not column):
            names.append(cell)
            numbers.append(column)
        elif numeric and not spelling.is_no_number(cell):
            return True
        elif not spelling.is_no_number(cell):
            recurring.append(cell in column)
            odd_one_out |= _stands_out(cell, column)
        elif numeric and place:
            gaps += 1
    # Beside numbers, one label that comes again is proof enough. Among words alone, a name may be a label by chance.
    if any(recurring) and (names or 2 * sum(recurring) > len(recurring)):
        return False
    if gaps and not names:
        # It names no column of numbers, and has missing cells there.
        return False
    is_index = not row[0].strip() and names == [str(number) for number in range(len(row) - 1)]
    # Numbers that name columns, such as doses, come in order.
    in_order = len(names) > 1 and bool((np.diff(list(map(_value, names))) > 0).all())
    return not names or is_index or (odd_one_out and in_order) or _numbers_name_columns(names, numbers, bool(recurring))


def _is_title(row: Row, below: list[Row], most: int) -> bool:
    """A spreadsheet pads a title to the table's width. It fills few cells, from the left, and none is like data."""
    places = [place for place, cell in enumerate(row) if cell.strip()]
    above_an_index = len(places) == most - 1 > 0 and places[0] == 1
    recurs = any(row[place] == other[place] for place in places for other in below)
    sparse = 2 * len(places) <= most and places[0] < max(1, len(row) - 1)
    return sparse and not (above_an_index or recurs or any(map(spelling.amount, row)))


def _header_above(row: Row, body: list[Row], line: int) -> Row | None:
    """A header that is not shaped like the rows: a comment, as NumPy writes it, or one name short, as R does."""
    width = len(body[0])
    if is_comment(row):
        names = row[1:] if row[0].strip() == "#" and len(row) > width else row
        return names if len(names) == width else None
    used = max(place + 1 for other in body for place, cell in enumerate(other) if cell.strip())
    if filled(row) == used and all(cell.strip() for cell in row[:used]):
        # A separator at the end of the header alone, or of the rows alone.
        return row[:used] + [""] * (width - used)
    row_names = [other[0].strip() for other in body]
    if filled(row) == len(row) == width - 1 and len(set(row_names)) == len(row_names):
        counted = row_names == [str(number + 1) for number in range(len(body))]
        worded = not any(map(spelling.amount, row_names))
        if counted or (worded and " " not in row[0]) or (width > 2 and all(re.fullmatch(r"\d+", x) for x in row_names)):
            return ["", *row]
    if filled(row) > max(2, width / 2):
        raise DataError(f"line {line} looks like a header of {len(row)} names, but the rows have {width} cells")
    return None


def find_start(rows: list[Row], width: int) -> Start:
    regular = [number for number, row in enumerate(rows) if len(row) == width and filled(row)]
    regular = list(itertools.dropwhile(lambda number: is_comment(rows[number]), regular)) or regular
    most = max(filled(rows[number]) for number in regular)
    while _is_title(rows[regular[0]], [rows[number] for number in regular[1:]], most):
        regular.pop(0)
    first, *below = regular
    # Files that were joined repeat their header.
    if _is_header(rows[first], [rows[number] for number in below if rows[number] != rows[first]]):
        repeats = sum(rows[number] == rows[first] for number in below)
        if not repeats or any(spelling.amount(cell) for number in below for cell in rows[number]):
            return Start(rows[first], first + 1)
    above = [number for number in range(first) if filled(rows[number])]
    body = [rows[number] for number in regular]
    return Start(_header_above(rows[above[-1]], body, above[-1] + 1) if above else None, first)
