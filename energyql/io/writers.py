"""Writing samples and posteriors as arrays, tables, sequences or a grid of pictures."""

import contextlib
import functools
import json
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image
from torch import Tensor

from energyql.errors import EnergyQLError
from energyql.extras import require
from energyql.io import alignments, pictures, scales, spelling
from energyql.io.files import PathLike, check_writable, protect_inputs, write_atomically
from energyql.io.results import Layers
from energyql.language.expr import show
from energyql.language.spec import Spec

_TABLES = (".csv", ".tsv", ".parquet")
# A spreadsheet takes text that starts so for a formula.
_FORMULA = re.compile(r"\s*[-=+@]|[\t\r]")
# The formulas among them that can do anything: with a function, a link to a program or to another sheet, or an `=`.
_ACTIVE_FORMULA = re.compile(r"\s*(=|[-+@].*([^\W\d_][\w.]*\s*\(|[|!=]))", re.DOTALL)


def check_output(path: PathLike, spec: Spec) -> None:
    """Refuse before the work is done."""
    suffix, layer = Path(path).suffix.lower(), pictures.pictured(spec)
    if suffix not in (".png", ".npz", *_TABLES, *alignments.FASTA_SUFFIXES):
        raise EnergyQLError(
            f"cannot write '{path}': the output must end in .png or .npz, .csv, .tsv, .parquet or .fasta"
        )
    if suffix == ".png" and len([n for n in layer.shape if n != 1]) > 1 and not pictures.picture_shape(layer):
        raise EnergyQLError(f"layer '{layer.name}', of shape {show(layer.shape)}, is not a picture; write a .npz")
    check_writable(path, 1)
    if suffix in alignments.FASTA_SUFFIXES:
        alignments.alphabet_of(layer)
    for module in ("pandas", "pyarrow") if suffix in _TABLES else ():
        require(module, "writing a table")


def write_layers(path: PathLike, layers: Mapping[str, Tensor], spec: Spec) -> None:
    result = layers if isinstance(layers, Layers) else Layers(layers, spec)
    protect_inputs(path, [result.source])
    check_output(path, spec)
    suffix, layer = Path(path).suffix.lower(), pictures.pictured(spec)
    if suffix == ".npz":
        write_atomically(path, functools.partial(_write_archive, layers))
    elif suffix == ".parquet":
        write_atomically(path, functools.partial(_write_parquet, result))
    elif suffix in _TABLES:
        write_atomically(path, functools.partial(_write_text, result, suffix))
    elif layer.name not in layers:
        raise EnergyQLError(f"cannot write '{path}': there is nothing of layer '{layer.name}' to show; write a .npz")
    elif suffix == ".png":
        image = Image.fromarray(pictures.grid(result.states(layer.name).astype(np.float64), layer))
        write_atomically(path, lambda stream: image.save(stream, "PNG"))
    else:
        sequences = alignments.decode(result.states(layer.name), alignments.alphabet_of(layer))
        text = alignments.as_fasta(sequences, result.alignment)
        write_atomically(path, lambda stream: stream.write(text.encode()))


def _inert(cell: Any, risky: re.Pattern[str]) -> Any:
    """A quote in front keeps a spreadsheet from running text as a formula."""
    return f"'{cell}" if isinstance(cell, str) and risky.match(cell) and not spelling.amount(cell) else cell


def _inert_column(column: Any, risky: re.Pattern[str]) -> Any:
    if column.dtype.kind in "biufmM":
        return column
    cells = column.to_numpy(object, copy=True)
    text = column.astype(str).str
    suspects = np.flatnonzero(text.match(_FORMULA.pattern, na=False) & ~text.fullmatch(r"-[\d.]+", na=False))
    cells[suspects] = [_inert(cell, risky) for cell in cells[suspects]]
    return type(column)(cells, column.index, object)


def _as_written(result: Layers) -> tuple[Any, list[str] | None]:
    """The table of a file with its gaps filled and any columns added, and its header."""
    assert result.table and result.table.text
    text, added = result.table.text, result.added_columns()
    cells = text.cells.to_pandas()
    for gaps in result.gaps():
        cells.isetitem(gaps.place, gaps.as_text(cells.iloc[:, gaps.place]))
    header = [*(text.header or result.table.names), *added] if added else text.header
    cells = result.table.pandas.concat([cells, result.table.pandas.DataFrame(added)], axis=1) if added else cells
    # A row with no cell at all may be a record too, so the rows after it must not move up.
    lines = np.union1d(text.lines, text.hollow_lines)
    return (cells.astype(object).set_axis(text.lines).reindex(lines) if len(text.hollow_lines) else cells), header


def _with_index(frame: Any) -> tuple[Any, list[str]]:
    """An index that is more than the rows' numbers comes first, as pandas writes it."""
    index = frame.index
    if index.names == [None] and index.equals(require("pandas", "writing a table").RangeIndex(len(frame))):
        return frame, list(map(str, frame.columns))
    names = ["" if name is None else str(name) for name in (*index.names, *frame.columns)]
    return frame.reset_index(allow_duplicates=True), names


def _write_text(result: Layers, suffix: str, stream: BinaryIO) -> None:
    text = result.table.text if result.table else None
    cells, header = _as_written(result) if text else _with_index(result.to_frame())
    separator = "\t" if suffix == ".tsv" else text.separator if text and text.separator in ";|" else ","
    # A cell that comes from a file goes back as it was, such as -, @name or +44 20 7946, unless it could do harm.
    risky = _ACTIVE_FORMULA if text else _FORMULA
    cells = cells.set_axis(range(cells.shape[1]), axis=1).apply(_inert_column, risky=risky)
    names = [_inert(name, risky) for name in header] if header else False
    cells.to_csv(stream, sep=separator, header=names, index=False, lineterminator="\r\n")


def _write_parquet(result: Layers, stream: BinaryIO) -> None:
    arrow, parquet = require("pyarrow", "writing Parquet"), require("pyarrow.parquet", "writing Parquet")
    if result.table is None or result.table.arrow is None:
        try:
            result.to_frame().to_parquet(stream)
        except (ValueError, arrow.ArrowException) as error:
            raise EnergyQLError(f"Parquet cannot hold this table: {error}; write a .csv") from None
        return
    # Columns with nothing to fill never pass through pandas, so keep their types exactly.
    table = result.table.arrow
    for gaps in result.gaps():
        if gaps.open.any():
            place = table.column_names.index(str(gaps.original.name))
            filled = arrow.array(gaps.as_values())
            # A column of nulls has no type of its own, and a guess may need more digits than a decimal has.
            with contextlib.suppress(arrow.ArrowInvalid, arrow.ArrowNotImplementedError):
                filled = filled.cast(table.field(place).type)
            table = table.set_column(place, table.field(place).with_type(filled.type), filled)
    for name, cells in result.added_columns().items():
        table = table.append_column(name, arrow.array(cells))
    parquet.write_table(table, stream)


def _write_archive(layers: Mapping[str, Tensor], stream: BinaryIO) -> None:
    # np.savez takes arrays as keywords, so it could not write a layer named `file`.
    with zipfile.ZipFile(stream, "w") as archive:
        for name, value in layers.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, value.detach().cpu().numpy(), allow_pickle=False)
        # NumPy passes over the comment. It tells our reader which arrays are not in their layer's range.
        if states := [name for name, value in layers.items() if scales.is_result(value)]:
            archive.comment = scales.STATES_COMMENT + json.dumps(states).encode()
