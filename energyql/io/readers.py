"""From whatever the user calls data to one array, or to one for each layer."""

import json
import lzma
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from energyql.errors import DataError, suggest
from energyql.extras import require
from energyql.io import alignments, folders, scales, sheets
from energyql.io.delimited import read_delimited
from energyql.io.files import format_suffix, read_text
from energyql.io.folders import Folder
from energyql.io.pictures import pictured
from energyql.io.table import Table, is_frame
from energyql.language.spec import Spec

_BUNDLED = ("digits", "iris", "wine", "breast_cancer", "diabetes")
_FORMATS = "data files are tables of text, .xlsx, .parquet, .npy or .npz, alignments and pictures"
# Files that could be taken for a table of text, or for text in another encoding.
_NO_DATA = (".eqm", ".safetensors", ".json", ".jsonl", ".xls", ".ods", ".pkl", ".pt", ".h5", ".mat", ".zip")


@contextmanager
def reading(path: str | os.PathLike[str]) -> Iterator[None]:
    """Puts the file's name to whatever goes wrong."""
    try:
        yield
    except OSError as error:
        raise DataError(f"cannot read '{path}': {error.strerror or error}") from None
    except UnicodeDecodeError:
        raise DataError(f"cannot read '{path}': it is not UTF-8 text; save it as UTF-8") from None
    except (DataError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise DataError(f"cannot read '{path}': {error}") from None


def _from_sklearn(source: str, spec: Spec | None) -> Any:
    (site, _, name), datasets = source.partition(":"), require("sklearn.datasets", source)
    if site == "sklearn" and name not in _BUNDLED:
        raise DataError(f"unknown data set '{source}'{suggest(name, _BUNDLED)}")
    layers = [spec.layers[name] for name in spec.observed] if spec else []
    by_name = any(layer.columns for layer in layers) or (not spec and name != "digits")
    try:
        if site == "sklearn":
            found = getattr(datasets, f"load_{name}")(as_frame=by_name)
        else:
            found = datasets.fetch_openml(
                **{"data_id": int(name)} if name.isdecimal() else {"name": name}, as_frame=True
            )
    except (OSError, ValueError) as error:
        raise DataError(f"cannot fetch '{source}': {error}") from None
    if by_name or (site == "openml" and all(layer.size == 1 for layer in layers)):
        return Table(found.frame)
    target = None if found.target is None else np.unique(np.asarray(found.target), return_inverse=True)[1]
    labelled = len(layers) == 2 and layers[1].categorical and layers[1].size == 1
    return _in_order([np.asarray(found.data), target], spec) if spec and labelled else np.asarray(found.data)


def _member(archive: Any, name: str) -> Any:
    """An array of a .npz. One that we wrote says which of its arrays are states."""
    comment = archive.zip.comment
    states = (
        json.loads(comment.removeprefix(scales.STATES_COMMENT)) if comment.startswith(scales.STATES_COMMENT) else []
    )
    return scales.as_states(archive[name]) if name in states else archive[name]


def _from_numpy(path: Path, key: str, spec: Spec | None) -> Any:
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            keys = list(loaded.files)
            named = {} if key or not spec else {name: _member(loaded, name) for name in keys if name in spec.layers}
            key = key or (keys[0] if len(keys) == 1 else "")
            if named or key in keys:
                return named or _member(loaded, key)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise DataError("it is damaged, or is not a NumPy file of plain numbers") from None
    if not key and {"format", "data", "shape"} <= {*keys}:
        return require("scipy.sparse", "a sparse matrix").load_npz(path)
    if key:
        raise DataError(f"it has no array '{key}'{suggest(key, keys)}")
    raise DataError(f"it holds {', '.join(keys) or 'no arrays'}; pick one, as in {path}:{min(keys, default='x')}")


def _from_parquet(path: Path) -> Table:
    try:
        return Table(require("pyarrow.parquet", "reading Parquet").read_table(path))
    except require("pyarrow", "reading Parquet").ArrowException as error:
        raise DataError(str(error)) from None


def _from_text(text: str, suffix: str, spec: Spec | None) -> Any:
    if suffix in alignments.SUFFIXES or alignments.is_alignment(text):
        alignment = alignments.read_alignment(text, suffix)
        return alignments.Encoded(pictured(spec), alignment) if spec else alignment.sequences
    if "\0" in text:
        raise DataError(f"it holds a null byte, so is no UTF-8 text; {_FORMATS}")
    return read_delimited(text)


def _from_file(path: Path, key: str, spec: Spec | None) -> Any:
    suffix = format_suffix(path)
    path.stat()
    if suffix in (".parquet", ".pq"):
        return _from_parquet(path)
    if path.is_dir() or suffix in folders.SUFFIXES:
        return Folder(path).by_layer(spec) if spec else Folder(path)
    if suffix in (".npy", ".npz"):
        return _from_numpy(path, key, spec)
    if suffix in sheets.SUFFIXES:
        return sheets.read_sheet(path, key)
    if suffix in _NO_DATA:
        raise DataError(_FORMATS)
    return _from_text(read_text(path), suffix, spec)


def _in_order(parts: Any, spec: Spec) -> dict[str, Any]:
    """The items of a tuple go to the observed layers in turn. Those left over, such as labels, are not used."""
    return dict(zip(spec.observed, parts, strict=False))


def _on_host(part: Any) -> np.ndarray:
    return np.asarray(part.detach().cpu() if isinstance(part, torch.Tensor) else part)


def _from_loader(loader: Any, spec: Spec) -> dict[str, Any]:
    """Read once, so that every later batch is quick, and training can resume in the middle of an epoch."""
    batches = []
    # A loader draws a seed from the global generator.
    with torch.random.fork_rng([]):
        for batch in loader if isinstance(loader, DataLoader) else DataLoader(loader, 256):
            named = (
                batch
                if isinstance(batch, Mapping)
                else _in_order(batch if isinstance(batch, list | tuple) else [batch], spec)
            )
            batches.append({name: value for name, value in named.items() if name in spec.layers})
    if not batches or not batches[0]:
        raise DataError(f"the data set has no rows, or none of the keys {', '.join(spec.observed)}")
    try:
        return {name: np.concatenate([_on_host(batch[name]) for batch in batches]) for name in batches[0]}
    except ValueError as error:
        raise DataError(f"the rows of the data set differ in shape: {error}") from None


def read_data(source: Any, spec: Spec | None = None) -> Any:
    """A Table, an array, a sparse matrix, or a dict by layer. With no model, also a Folder or a list of sequences."""
    if is_frame(source):
        return Table(source)
    if spec and isinstance(source, Dataset | DataLoader):
        return _from_loader(source, spec)
    if not isinstance(source, str | os.PathLike):
        return source
    text = os.fspath(source)
    if text.startswith(("sklearn:", "openml:")):
        return _from_sklearn(text, spec)
    name, _, key = text.rpartition(":")
    path, key = (Path(name), key) if name.lower().endswith((".npz", *sheets.SUFFIXES)) else (Path(text), "")
    with reading(path):
        return _from_file(path, key, spec)
