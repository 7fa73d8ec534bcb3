"""From whatever the user calls data to one array, or to one for each layer."""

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
from energyql.io import alignments
from energyql.io.delimited import read_delimited
from energyql.io.pictures import Folder, pictured
from energyql.io.table import Table, is_frame
from energyql.language.spec import Spec

_BUNDLED = ("digits", "iris", "wine", "breast_cancer", "diabetes")
_DELIMITED = (".csv", ".tsv", ".txt", ".tab")


@contextmanager
def reading(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"cannot read '{path}': {error.strerror or error}") from None
    except UnicodeDecodeError:
        raise DataError(f"cannot read '{path}': it is not UTF-8 text; save it as UTF-8") from None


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


def _from_numpy(path: Path, key: str, spec: Spec | None) -> Any:
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            named = {} if key or not spec else {name: loaded[name] for name in loaded.files if name in spec.layers}
            key = key or (loaded.files[0] if len(loaded.files) == 1 else "")
            if named or key in loaded.files:
                return named or loaded[key]
            keys = list(loaded.files)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise DataError(f"cannot read '{path}': it is damaged, or is not a NumPy file of plain numbers") from None
    if not key and {"format", "data", "shape"} <= {*keys}:
        return require("scipy.sparse", "a sparse matrix").load_npz(path)
    if key:
        raise DataError(f"'{path}' has no array '{key}'{suggest(key, keys)}")
    raise DataError(f"'{path}' holds {', '.join(keys) or 'no arrays'}; pick one, as in {path}:{min(keys, default='x')}")


def _from_file(path: Path, key: str, spec: Spec | None) -> Any:
    suffix = path.suffix.lower()
    if path.is_dir() and suffix != ".parquet":
        return Folder(path).by_layer(spec) if spec else Folder(path)
    path.stat()
    if suffix in (".npy", ".npz"):
        return _from_numpy(path, key, spec)
    if suffix in _DELIMITED:
        return Table(*read_delimited(path))
    if suffix in (".parquet", ".pq"):
        try:
            return Table(require("pyarrow.parquet", "reading Parquet").read_table(path))
        except require("pyarrow", "reading Parquet").ArrowException as error:
            raise DataError(f"cannot read '{path}': {error}") from None
    if suffix in alignments.SUFFIXES:
        sequences, layer = alignments.read_sequences(path), spec and pictured(spec)
        return {layer.name: alignments.encode(sequences, alignments.alphabet_of(layer))} if layer else sequences
    raise DataError(f"cannot read '{path}': data files are .npy or .npz, .csv, .tsv, .parquet or .fasta")


def _in_order(parts: Any, spec: Spec) -> dict[str, Any]:
    """The items of a tuple go to the observed layers in turn. Those left over, such as labels, are not used."""
    return dict(zip(spec.observed, parts, strict=False))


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
        return {name: np.concatenate([np.asarray(batch[name]) for batch in batches]) for name in batches[0]}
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
    path, key = (Path(name), key) if name.lower().endswith(".npz") else (Path(text), "")
    with reading(path):
        return _from_file(path, key, spec)
