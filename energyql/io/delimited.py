"""Reading CSV and TSV files as people save them. Every cell comes back as text."""

import collections
import csv
import itertools
import re
from pathlib import Path
from typing import Any

import numpy as np

from energyql.errors import DataError
from energyql.extras import require

# In order of preference: a comma is also a decimal mark.
_SEPARATORS = "\t;|,"
_SURVEYED_LINES = 200
_NUMBER = re.compile(r"\s*[-+]?[\d.,]*\d(e[-+]?\d+)?\s*", re.IGNORECASE)


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _layout(lines: list[str]) -> tuple[str, list[list[str]], int]:
    """The separator that gives the most rows of one width, the rows, and that width."""
    options = []
    for separator in _SEPARATORS:
        rows = list(csv.reader(lines, delimiter=separator))
        widths = collections.Counter(len(row) for row in rows if _filled(row))
        width, count = max(widths.items(), key=lambda pair: pair[::-1], default=(1, 0))
        options.append((count * (width > 1), separator, rows, width))
    count, separator, rows, width = max(options, key=lambda option: option[0])
    first, *rest = (row for row in rows if _filled(row))
    # One column of decimal commas would pass for a title above two columns of whole numbers.
    commas = (separator, len(first)) == (",", 1) and all(re.fullmatch(r"-?\d+(,\d+)?", ",".join(row)) for row in rest)
    return (
        ("\t", list(csv.reader(lines, delimiter="\t")), 1)
        if commas and count
        else (separator if count else ",", rows, width)
    )


def _header(rows: list[list[str]], width: int) -> int:
    """The first row that is filled like a header; those above it are titles."""
    most = max(_filled(row) for row in rows if len(row) == width)
    for number, row in enumerate(rows):
        if len(row) == width and (2 * _filled(row) > most or (_filled(row) == most - 1 > 0 and not row[0].strip())):
            return number
    return 0


def read_delimited(path: Path) -> tuple[Any, np.ndarray]:
    """A pandas frame of text, and each row's line in the file. A file with no header gets the columns 0, 1, ..."""
    require("pandas", "reading a table")
    arrow, reader = require("pyarrow", "reading a table"), require("pyarrow.csv", "reading a table")
    with path.open(encoding="utf-8-sig", newline="") as stream:
        lines = list(itertools.islice(stream, _SURVEYED_LINES))
    if not any(line.strip(f" \r\n{_SEPARATORS}") for line in lines):
        raise DataError(f"'{path}' is empty")
    try:
        separator, rows, width = _layout(lines)
    except csv.Error as error:
        raise DataError(f"cannot read '{path}': {error}") from None
    start, skipped, ragged = _header(rows, width), [], []

    def irregular(row: Any) -> str:
        harmless = row.number <= start or not row.text.strip(f' "{separator}')
        skipped.append(row.number - 1)
        ragged.extend([] if harmless else [row])
        return "skip" if harmless else "error"

    keys = [str(number) for number in range(width)]
    try:
        table = reader.read_csv(
            path,
            reader.ReadOptions(column_names=keys, use_threads=False, block_size=2**24),
            reader.ParseOptions(
                delimiter=separator, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=irregular
            ),
            reader.ConvertOptions(column_types=dict.fromkeys(keys, arrow.string())),
        )
    except arrow.ArrowInvalid as error:
        cause = f"line {ragged[0].number} has {ragged[0].actual_columns} cells, not {width}" if ragged else error
        raise DataError(f"cannot read '{path}': {cause}") from None
    frame = table.to_pandas().apply(lambda column: column.str.strip())
    numbers, blank = np.delete(np.arange(len(frame) + len(skipped)), skipped), frame == ""
    names = frame.iloc[int(np.searchsorted(numbers, start))].tolist()
    named = names == keys or not all(_NUMBER.fullmatch(name) or name in ("", "NA", "?") for name in names)
    kept = (numbers >= start + named) & ~blank.all(axis=1).to_numpy()
    if not kept.any():
        raise DataError(f"'{path}' has a header but no rows")
    frame.columns = names if named else keys
    return frame.loc[kept, ~blank[numbers >= start].all().to_numpy()].reset_index(drop=True), numbers[kept] + 1
