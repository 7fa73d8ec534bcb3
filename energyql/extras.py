"""Importing the heavy dependencies that only some features need."""

import importlib
from typing import Any

from energyql.errors import EnergyQLError

_PACKAGES = {"sklearn": "scikit-learn", "Bio": "biopython", "lsprotocol": "pygls"}


class MissingExtraError(EnergyQLError, ImportError):
    """An optional dependency is not installed."""


def require(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        top = module.partition(".")[0]
        package = _PACKAGES.get(top, top)
        raise MissingExtraError(f"{purpose} needs {package}: pip install {package}") from error
