"""Reading tables of text as people and their tools save them. Every cell comes back as text."""

import csv
import io
import itertools
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from energyql.errors import DataError
from energyql.extras import require
from energyql.io import headers, spelling
from energyql.io.headers import Row
from energyql.io.table import Table
from energyql.io.text_tables import as_table

# In order of preference: a comma is also a decimal mark.
_SEPARATORS = "\t;|,"
_QUOTED = r'"(?:[^"\\\r\n]|\\.)*"'


class _Dialect(NamedTuple):
    separator: str
    quoted: bool = True
    # R writes a quote inside quotes as \", where others double it.
    escape: str | None = None

    def rows(self, lines: Iterable[str], strict: bool = False) -> Any:
        quoting: Any = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        return csv.reader(lines, delimiter=self.separator, quoting=quoting, escapechar=self.escape, strict=strict)


def _lines(text: str) -> Iterator[str]:
    return (line[0] for line in re.finditer(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", text))


def _first_lines(text: str) -> list[str]:
    return list(itertools.islice(_lines(text), headers.SURVEYED_ROWS))


def _spaces_as_tabs(text: str) -> str:
    """For columns that runs of spaces separate, as `savetxt` and R's `write.table` have them."""
    text = re.sub(r"(?m)^[ \t]+|[ \t]+(?=\r|$)", "", text)
    if '"' not in text:
        return re.sub(r"[ \t]+", "\t", text)
    return re.sub(rf"({_QUOTED})|[ \t]+", lambda found: found[1] or "\t", text)


def _is_one_column(lines: list[str]) -> bool:
    """A name above numbers such as 1,5 or 1 200 would pass for a title above two columns."""
    name, *cells = (line.strip() for line in lines if line.strip())
    if name.startswith(("#", '"')) or not set(name).isdisjoint(_SEPARATORS):
        return False
    # As many words in the first line as in every other are columns that spaces separate.
    if " " in name and all(len(cell.split()) == len(name.split()) for cell in cells):
        return False
    return all(map(_is_one_number, cells))


def _is_one_number(cell: str) -> bool:
    found = spelling.amount(cell)
    try:
        return spelling.is_no_number(cell) if found is None else not math.isnan(found.value("."))
    except ValueError:
        return False


def _separator(lines: list[str]) -> str:
    """The one that gives the most rows of one width; a space stands for any run of them."""
    if _is_one_column(lines):
        return "\t"
    counts: dict[str, int] = {}
    for separator, quoted in itertools.product(_SEPARATORS, (True, False)):
        width, count = headers.usual_width(list(_Dialect(separator, quoted).rows(lines)))
        # Without quotes, a comma inside quoted text would count.
        if width > 1 and (quoted or separator == "\t"):
            counts[separator] = max(count, counts.get(separator, 0))
    best = max(counts, key=counts.__getitem__, default="\t")
    spaced = list(_Dialect("\t").rows(map(_spaces_as_tabs, lines)))
    width, count = headers.usual_width(spaced)
    # Words alone may be one column of labels, such as New York.
    telling = any(spelling.amount(cell) for row in spaced for cell in row) or '" "' in "".join(lines)
    return " " if width > 1 and count > 2 * counts.get(best, 0) and 2 * count > len(spaced) and telling else best


def _follows(text: str, dialect: _Dialect) -> bool:
    """Whether each quote that opens a cell also ends it."""
    reader = dialect.rows(io.StringIO(text, newline=""), strict=True)
    try:
        records = len(list(map(len, reader)))
    except csv.Error:
        return False
    if records == reader.line_num:
        return True
    # Line breaks in quotes. If each line is a whole row as it stands, they were stray quotes, such as inch marks.
    widths = {line.count(dialect.separator) for line in _lines(text) if line.strip() and not line.startswith("#")}
    return len(widths) > 1 or widths == {0}


def _with_quoting(text: str, separator: str) -> tuple[str, _Dialect]:
    """How the text uses quotes, if at all. Spaces around a quoted cell, as people type them, are taken out."""
    if '"' not in text:
        return text, _Dialect(separator)
    edge = re.escape(separator)
    tight = re.sub(rf'(?m)(^|{edge}) *("(?:[^"\r\n]|"")*") *(?={edge}|\r|$)', r"\1\2", text) if ' "' in text else text
    for dialect in (_Dialect(separator), _Dialect(separator, escape="\\")):
        if _follows(tight, dialect):
            return tight, dialect
    return text, _Dialect(separator, quoted=False)


def _parsed(body: str, dialect: _Dialect, width: int, lines_above: int) -> tuple[Any, np.ndarray]:
    """An Arrow table of text in which a bare NA is null, and each row's line."""
    arrow, reader = require("pyarrow", "reading a table"), require("pyarrow.csv", "reading a table")
    skipped, ragged = [], []

    def irregular(row: Any) -> str:
        if row.text.strip(f' "{dialect.separator}') and not row.text.startswith("#"):
            ragged.append(f"line {lines_above + row.number} has {row.actual_columns} cells, not {width}")
            return "error"
        skipped.append(row.number - 1)
        return "skip"

    names = [str(place) for place in range(width)]
    parsing = reader.ParseOptions(
        delimiter=dialect.separator,
        quote_char='"' if dialect.quoted else False,
        escape_char=dialect.escape or False,
        newlines_in_values=True,
        ignore_empty_lines=False,
        invalid_row_handler=irregular,
    )
    converting = reader.ConvertOptions(
        column_types=dict.fromkeys(names, arrow.string()),
        null_values=["NA"],
        strings_can_be_null=True,
        quoted_strings_can_be_null=False,
    )
    try:
        options = reader.ReadOptions(column_names=names, use_threads=False, block_size=2**24)
        table = reader.read_csv(io.BytesIO(f"{body}\n".encode()), options, parsing, converting)
    except arrow.ArrowInvalid as error:
        raise DataError(ragged[0] if ragged else str(error)) from None
    return table, lines_above + 1 + np.delete(np.arange(len(table) + len(skipped)), skipped)


def _marked_lines(text: str, dialect: _Dialect) -> list[int]:
    """Those that hold nothing but separators or empty quotes."""
    if not re.search(rf'[\r\n]["{re.escape(dialect.separator)}]+(?![^\r\n])', text):
        return []
    rows = enumerate(dialect.rows(io.StringIO(text, newline="")), 1)
    return [number for number, row in rows if row and not any(row)]


def read_delimited(text: str) -> Table:
    require("pandas", "reading a table")
    opening = _first_lines(text)
    if not any(line.strip(f" \r\n{_SEPARATORS}") for line in opening):
        raise DataError("it is empty")
    try:
        separator = _separator(opening)
        text, dialect = _with_quoting(*((_spaces_as_tabs(text), "\t") if separator == " " else (text, separator)))
        lines = _first_lines(text)
        reader = dialect.rows(lines)
        # A row in quotes may take several lines.
        rows: list[Row] = []
        lines_read = [0]
        for row in reader:
            rows.append(row)
            lines_read.append(reader.line_num)
    except csv.Error as error:
        raise DataError(str(error)) from None
    width = headers.usual_width(rows)[0]
    header, first = headers.find_start(rows, width)
    above = lines_read[first]
    cells, numbers = _parsed(text[sum(map(len, lines[:above])) :], dialect, width, above)
    return as_table(cells, header, numbers, separator, _marked_lines(text, dialect))
