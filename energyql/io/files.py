"""Writing a file so that a crash or a full disk leaves the previous one whole."""

import errno
import glob
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from energyql.errors import EnergyQLError

PathLike = str | os.PathLike[str]


def write_atomically(
    path: PathLike, write: Callable[[BinaryIO], object], error: type[EnergyQLError] = EnergyQLError
) -> None:
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{target.name[:100]}.{os.urandom(4).hex()}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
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
    target = Path(os.path.realpath(path))
    try:
        if target.is_dir():
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=target.parent) as probe:
            for start in range(0, size, 2**20):
                probe.write(bytes(min(2**20, size - start)))
    except OSError as cause:
        raise error(f"cannot write '{path}': {cause.strerror}") from None


def remove_drafts(path: PathLike) -> None:
    """Those that runs left when they were killed as they wrote."""
    target = Path(os.path.realpath(path))
    for draft in target.parent.glob(f".{glob.escape(target.name[:100])}.{'[0-9a-f]' * 8}.tmp"):
        draft.unlink(missing_ok=True)
