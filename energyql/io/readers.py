"""Reading data by name: `file.npy`, `file.npz`, `file.npz:key` or `sklearn:digits`."""

import os
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from energyql.errors import DataError, suggest

_BUNDLED = ("digits", "iris", "wine", "breast_cancer", "diabetes")


def _from_sklearn(name: str) -> Any:
    if name not in _BUNDLED:
        raise DataError(f"unknown data set 'sklearn:{name}'{suggest(name, _BUNDLED)}")
    try:
        from sklearn import datasets
    except ImportError:
        raise DataError(f"sklearn:{name} needs scikit-learn: pip install scikit-learn") from None
    return getattr(datasets, f"load_{name}")().data


def read_data(source: str | os.PathLike[str], layers: Collection[str] = ()) -> Any:
    """An array, or a dict of those arrays in an archive that are named like layers."""
    text = os.fspath(source)
    if text.startswith("sklearn:"):
        return _from_sklearn(text.removeprefix("sklearn:"))
    name, _, key = text.rpartition(":")
    path, key = (Path(name), key) if name.lower().endswith(".npz") else (Path(text), "")
    if path.suffix.lower() not in (".npy", ".npz") and path.exists():
        raise DataError(f"cannot read '{path}': data files are .npy or .npz")
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            named = {} if key else {name: loaded[name] for name in loaded.files if name in layers}
            key = key or (loaded.files[0] if len(loaded.files) == 1 else "")
            if named or key in loaded.files:
                return named or loaded[key]
            keys = list(loaded.files)
    except OSError as error:
        raise DataError(f"cannot read '{path}': {error.strerror or error}") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise DataError(f"cannot read '{path}': it is damaged, or is not a NumPy file of plain numbers") from None
    if key:
        raise DataError(f"'{path}' has no array '{key}'{suggest(key, keys)}")
    raise DataError(f"'{path}' holds {', '.join(keys) or 'no arrays'}; pick one, as in {path}:{min(keys, default='x')}")
