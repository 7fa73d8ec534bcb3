"""From the cells of a file or a sheet to a table, without what only lays it out."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from energyql.errors import DataError
from energyql.extras import require
from energyql.io import spelling
from energyql.io.headers import Row
from energyql.io.table import Table, Text

_TOTALS = ("total", "totals", "grand total", "sum", "all", "gesamt", "summe")


def _refuse_totals(table: Table) -> None:
    """A last row that adds up the others would be learned as a huge outlier."""
    word = next(filter(None, table.frame.iloc[-1]), "")
    if spelling.key(word).rstrip(":") not in _TOTALS or (table.frame.to_numpy() == word).sum() > 1:
        return
    for place in range(len(table.names)):
        with contextlib.suppress(DataError):
            *others, last = table.numbers(place)
            if len(others) > 1 and last and np.isclose(np.nansum(others), last, rtol=1e-3):
                break
    else:
        return
    assert table.text
    raise DataError(f"line {table.text.lines[-1]} holds the totals of the rows above it; delete it")


def _rows_of_data(columns: list[Any], blank: np.ndarray, names: Row | None) -> np.ndarray:
    """False at empty rows, and where files that were joined repeat their header."""
    compute = require("pyarrow.compute", "reading a table")
    kept = np.asarray(~blank.all(0))
    if names and len(names) > 1 and not all(map(spelling.amount, filter(None, names))):
        repeats = kept.copy()
        for column, name in zip(columns, names, strict=True):
            if repeats.any():
                repeats &= compute.equal(column, name).to_numpy()
        kept &= ~repeats
    return kept


def as_table(
    cells: Any, header: Row | None, lines: np.ndarray, separator: str = ",", marked: Sequence[int] = ()
) -> Table:
    """From an Arrow table of the text below the header, in which null stands for NA without quotes.

    `marked` has the lines that are empty but for separators or quotes, as pandas writes a row of missing cells.
    """
    arrow, compute = require("pyarrow", "reading a table"), require("pyarrow.compute", "reading a table")
    written = [column.fill_null("NA") if column.null_count else column for column in cells.columns]
    stripped = list(map(compute.utf8_trim_whitespace, written))
    blank = np.array([compute.binary_length(column).to_numpy() == 0 for column in stripped])
    names = [name.strip() for name in header] if header else list(map(str, range(len(written))))
    rows = _rows_of_data(stripped, blank, names if header else None)
    hollow = np.isin(lines, marked) & blank.all(0)
    if len(written) == 1:
        # No spreadsheet spaces rows out with a pair of quotes.
        rows |= hollow
    if not rows.any():
        raise DataError("it has a header but no rows")
    used = np.asarray(~blank.all(1))
    # Columns without a header are known by their places, so only the empty ones at the end can go.
    used = used | np.array(list(map(bool, names))) if header else np.logical_or.accumulate(used[::-1])[::-1]
    places = np.flatnonzero(used).tolist()
    names[0] = names[0].removeprefix("# ")

    # Where a bare NA marks the missing cells, as in R's files, one in quotes is a label.
    has_bare_na = any(column.null_count for column in cells.columns)
    literal = [place for place in places if has_bare_na and compute.any(compute.equal(cells[place], "NA")).as_py()]
    for place in literal:
        stripped[place] = compute.utf8_trim_whitespace(cells[place].fill_null(""))

    def kept(columns: list[Any]) -> Any:
        return arrow.table([columns[place] for place in places], list(map(str, places))).filter(rows)

    own_header = header and [header[place] for place in places]
    text = Text(
        kept(written),
        own_header,
        lines[rows],
        separator,
        list(map(places.index, literal)),
        lines[hollow & ~rows].tolist(),
    )
    table = Table(kept(stripped).to_pandas().set_axis([names[place] for place in places], axis=1), text)
    _refuse_totals(table)
    return table
