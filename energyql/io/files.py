"""Reading text, and writing a file so that a crash, a full disk or a slip of the hand loses nothing."""

import bz2
import errno
import glob
import gzip
import lzma
import mimetypes
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any, BinaryIO

from energyql.errors import EnergyQLError

PathLike = str | os.PathLike[str]

_COMPRESSIONS: dict[str, Callable[..., IO[Any]]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# These lead to whatever file the process has open, which a shell may be appending to.
_DESCRIPTORS = ("/dev/std", "/dev/fd/", "/proc/self/fd/")


def format_suffix(path: PathLike) -> str:
    """In lower case, and under that of any compression: `.csv` for `a.CSV.gz`."""
    name = Path(Path(path).name.lower())
    return Path(name.stem).suffix if name.suffix in _COMPRESSIONS else name.suffix


def read_text(path: Path) -> str:
    """With its line endings as they are."""
    with _COMPRESSIONS.get(path.suffix.lower(), open)(path, "rt", encoding="utf-8-sig", newline="") as stream:
        return str(stream.read())


def absolute(source: object) -> str | None:
    """For data that is given by its path."""
    return os.path.abspath(source) if isinstance(source, str | os.PathLike) else None


def protect_inputs(output: PathLike, inputs: Iterable[object], error: type[EnergyQLError] = EnergyQLError) -> None:
    """Refuse an output that is one of the inputs under any name, or a picture or a Parquet part in an input folder.

    Inputs that are no paths are passed over.
    """
    if not os.path.exists(output):
        return
    target = Path(os.path.realpath(output))
    in_folders = target.suffix.lower() == ".parquet" or (mimetypes.guess_type(target)[0] or "").startswith("image/")
    places = [target, *target.parents] if in_folders else [target]
    for source in inputs:
        if isinstance(source, str | os.PathLike):
            # An input may name a part of a file, as in data.npz:x_train.
            for name in filter(os.path.exists, (os.fspath(source), os.fspath(source).rpartition(":")[0])):
                if any(os.path.samefile(name, place) for place in places):
                    raise error(f"writing '{output}' would overwrite the input '{name}'; choose another name")


def _replaceable(path: PathLike) -> Path:
    """The file that the path leads to. Renaming another over it must not get round what it is."""
    target = Path(os.path.realpath(path))
    if target.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
    if os.path.abspath(path).startswith(_DESCRIPTORS) or (target.exists() and not target.is_file()):
        raise OSError(errno.EINVAL, "it is a device, a pipe or a socket, and not a regular file")
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    target.parent.mkdir(parents=True, exist_ok=True)
    return target


def write_atomically(
    path: PathLike, write: Callable[[BinaryIO], object], error: type[EnergyQLError] = EnergyQLError
) -> None:
    try:
        target = _replaceable(path)
        draft = target.with_name(f".{target.name[:100]}.{os.urandom(4).hex()}.tmp")
        try:
            with draft.open("xb") as stream:
                write(stream)
                stream.flush()
                os.fsync(stream.fileno())
            if target.exists():
                draft.chmod(target.stat().st_mode)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as cause:
        raise error(f"cannot write '{path}': {cause.strerror}") from None


def check_writable(path: PathLike, size: int, error: type[EnergyQLError] = EnergyQLError) -> None:
    """Find out now whether a file of that many bytes could be written there, and leave the one that is there alone."""
    try:
        with tempfile.TemporaryFile(dir=_replaceable(path).parent) as probe:
            for start in range(0, size, 2**20):
                probe.write(bytes(min(2**20, size - start)))
    except OSError as cause:
        raise error(f"cannot write '{path}': {cause.strerror}") from None


def remove_drafts(path: PathLike) -> None:
    """Those that runs left when they were killed as they wrote."""
    target = Path(os.path.realpath(path))
    for draft in target.parent.glob(f".{glob.escape(target.name[:100])}.{'[0-9a-f]' * 8}.tmp"):
        draft.unlink(missing_ok=True)
