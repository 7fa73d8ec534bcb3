"""Reading a sheet of an Excel workbook as the text that saving it as CSV would give, but with every digit."""

import datetime
import re
import warnings
import zipfile
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np

from energyql.errors import DataError, suggest
from energyql.extras import require
from energyql.io import headers, spelling
from energyql.io.table import Table
from energyql.io.text_tables import as_table

SUFFIXES = (".xlsx", ".xlsm")


def _text(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    # Quoted and escaped parts of a format are only decoration.
    style = re.sub(r'"[^"]*"|\\.', "", cell.number_format)
    if "%" in style:
        return f"{(100 * Decimal(str(value))).normalize():f}%"
    # A format such as 00000 is how a sheet keeps the zeros in front of a code.
    return str(value).zfill(len(style)) if isinstance(value, int) and not style.strip("0") else str(value)


def _rows(sheet: Any) -> list[headers.Row]:
    # Some programs state a wrong size for their sheets.
    sheet.reset_dimensions()
    return [[_text(cell) for cell in row] for row in sheet.iter_rows()]


def _is_notes(rows: list[headers.Row]) -> bool:
    """Lines of words, and no table."""
    return all(headers.filled(row) <= 1 and not any(map(spelling.amount, row)) for row in rows)


def _chosen(book: Any, path: Path, name: str) -> list[headers.Row]:
    if name:
        if name not in book.sheetnames:
            raise DataError(f"it has no sheet '{name}'{suggest(name, book.sheetnames)}")
        return _rows(book[name])
    sheets = {sheet.title: _rows(sheet) for sheet in book.worksheets if sheet.sheet_state == "visible"}
    used = [title for title, rows in sheets.items() if any(map(headers.filled, rows))]
    # A sheet of notes beside the data is no rival to it.
    used = [title for title in used if not _is_notes(sheets[title])] or used
    if len(used) > 1:
        raise DataError(f"it has the sheets {', '.join(used)}; pick one, as in {path}:{used[0]}")
    return sheets[used[0]] if used else []


def read_sheet(path: Path, name: str) -> Table:
    """The sheet of that name, or else the only one that holds a table."""
    arrow, openpyxl = require("pyarrow", "reading a table"), require("openpyxl", "reading an Excel workbook")
    try:
        # It warns of styles and extensions that it drops, none of which is data.
        with path.open("rb") as stream, warnings.catch_warnings(action="ignore", category=UserWarning):
            rows = _chosen(openpyxl.load_workbook(stream, read_only=True, data_only=True), path, name)
    except (zipfile.BadZipFile, KeyError, SyntaxError):
        raise DataError("it is damaged, or is not an Excel workbook") from None
    if not any(map(headers.filled, rows)):
        raise DataError("it is empty")
    width = max(map(len, rows))
    rows = [row + [""] * (width - len(row)) for row in rows]
    header, first = headers.find_start(rows[: headers.SURVEYED_ROWS], width)
    cells = arrow.table({str(n): arrow.array([row[n] for row in rows[first:]], arrow.string()) for n in range(width)})
    return as_table(cells, header, np.arange(first, len(rows)) + 1)
