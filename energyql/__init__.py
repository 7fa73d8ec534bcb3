"""EnergyQL: a small language for Boltzmann machines and energy-based models."""

import importlib
from typing import TYPE_CHECKING, Any

from energyql.errors import CheckpointError, CompileError, DataError, EnergyQLError, MixingWarning, TrainingError

if TYPE_CHECKING:
    from energyql.compiler import compile, compile_string, load
    from energyql.energy.units import Unit
    from energyql.evaluation.likelihood import Estimate
    from energyql.evaluation.trace import Trace
    from energyql.language.spec import UnitKind
    from energyql.model import Model
    from energyql.sampling.kernel import Kernel
    from energyql.training.history import History

__version__ = "0.1.0"
__all__ = [
    "CheckpointError",
    "CompileError",
    "DataError",
    "EnergyQLError",
    "Estimate",
    "History",
    "Kernel",
    "MixingWarning",
    "Model",
    "Trace",
    "TrainingError",
    "Unit",
    "UnitKind",
    "compile",
    "compile_string",
    "load",
]

# Imported on first use, so that checking a model never waits for torch.
_HOMES = {
    "compile": "compiler",
    "compile_string": "compiler",
    "load": "compiler",
    "Unit": "energy.units",
    "Estimate": "evaluation.likelihood",
    "Trace": "evaluation.trace",
    "UnitKind": "language.spec",
    "Model": "model",
    "Kernel": "sampling.kernel",
    "History": "training.history",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'energyql' has no attribute '{name}'")
    return getattr(importlib.import_module(f"energyql.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
