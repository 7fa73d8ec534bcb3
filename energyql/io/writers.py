"""Writing samples and posteriors as arrays, tables, sequences or a grid of pictures."""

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
from energyql.io import alignments, pictures
from energyql.io.files import PathLike, check_writable, write_atomically
from energyql.io.results import Layers
from energyql.language.expr import show
from energyql.language.spec import Spec

_TABLES = (".csv", ".tsv", ".parquet")


def check_output(path: PathLike, spec: Spec) -> None:
    """Refuse before the work is done."""
    suffix, layer = Path(path).suffix.lower(), pictures.pictured(spec)
    if suffix not in (".png", ".npz", *_TABLES, *alignments.SUFFIXES):
        raise EnergyQLError(
            f"cannot write '{path}': the output must end in .png or .npz, .csv, .tsv, .parquet or .fasta"
        )
    if suffix == ".png" and len([n for n in layer.shape if n != 1]) > 1 and not pictures.picture_shape(layer):
        raise EnergyQLError(f"layer '{layer.name}', of shape {show(layer.shape)}, is not a picture; write a .npz")
    check_writable(path, 1)
    if suffix in alignments.SUFFIXES:
        alignments.alphabet_of(layer)
    for module in ("pandas", "pyarrow") if suffix in _TABLES else ():
        require(module, "writing a table")


def write_layers(path: PathLike, layers: Mapping[str, Tensor], spec: Spec) -> None:
    check_output(path, spec)
    suffix, layer = Path(path).suffix.lower(), pictures.pictured(spec)
    result = layers if isinstance(layers, Layers) else Layers(layers, spec)
    if suffix == ".npz":
        arrays = {name: value.detach().cpu().numpy() for name, value in layers.items()}
        write_atomically(path, lambda stream: _write_archive(stream, arrays))
    elif suffix in _TABLES:
        frame = result.to_frame()
        write_atomically(
            path, frame.to_parquet if suffix == ".parquet" else lambda out: _write_text(out, frame, suffix)
        )
    elif layer.name not in layers:
        raise EnergyQLError(f"cannot write '{path}': there is nothing of layer '{layer.name}' to show; write a .npz")
    elif suffix == ".png":
        image = Image.fromarray(pictures.grid(result.states(layer.name).astype(np.float64), layer))
        write_atomically(path, lambda stream: image.save(stream, "PNG"))
    else:
        sequences = alignments.decode(result.states(layer.name), alignments.alphabet_of(layer))
        text = "".join(f">{row}\n{letters}\n" for row, letters in enumerate(sequences))
        write_atomically(path, lambda stream: stream.write(text.encode()))


def _inert(cell: Any) -> Any:
    """A quote in front keeps a spreadsheet from running text as a formula."""
    risky = isinstance(cell, str) and re.match(r"\s*[-=+@]|[\t\r]", cell)
    return f"'{cell}" if risky and not re.fullmatch(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?", cell) else cell


def _write_text(stream: BinaryIO, frame: Any, suffix: str) -> None:
    safe = frame.apply(lambda column: column if column.dtype.kind in "biuf" else column.map(_inert))
    safe.rename(columns=_inert).to_csv(
        stream, sep="\t" if suffix == ".tsv" else ",", index=False, lineterminator="\r\n"
    )


def _write_archive(stream: BinaryIO, arrays: Mapping[str, np.ndarray]) -> None:
    # np.savez takes arrays as keywords, so it could not write a layer named `file`.
    with zipfile.ZipFile(stream, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
