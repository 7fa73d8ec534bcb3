"""Writing a file so that a crash or a full disk leaves the previous one whole."""

import os
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from energyql.errors import EnergyQLError

PathLike = str | os.PathLike[str]


def write_atomically(
    path: PathLike, write: Callable[[BinaryIO], object], error: type[EnergyQLError] = EnergyQLError
) -> None:
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("xb") as stream:
                write(stream)
                stream.flush()
                os.fsync(stream.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as cause:
        raise error(f"cannot write '{path}': {cause.strerror}") from None
