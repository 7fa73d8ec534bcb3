"""EnergyQL: a small language for Boltzmann machines and energy-based models."""

import importlib
from typing import TYPE_CHECKING, Any

from energyql.errors import CheckpointError, CompileError, DataError, EnergyQLError, MixingWarning, TrainingError

if TYPE_CHECKING:
    from energyql import bio, plot
    from energyql.compiler import compile, compile_string, load
    from energyql.energy.units import Unit
    from energyql.estimator import Estimator, from_sklearn, to_sklearn
    from energyql.evaluation.likelihood import Estimate
    from energyql.evaluation.trace import Trace
    from energyql.io.scales import as_levels, as_states
    from energyql.language.spec import UnitKind
    from energyql.model import Model
    from energyql.sampling.kernel import Kernel
    from energyql.starter import starter_model
    from energyql.training.history import History

__version__ = "0.3.0"
__all__ = [
    "CheckpointError",
    "CompileError",
    "DataError",
    "EnergyQLError",
    "Estimate",
    "Estimator",
    "History",
    "Kernel",
    "MixingWarning",
    "Model",
    "Trace",
    "TrainingError",
    "Unit",
    "UnitKind",
    "as_levels",
    "as_states",
    "bio",
    "compile",
    "compile_string",
    "from_sklearn",
    "load",
    "plot",
    "starter_model",
    "to_sklearn",
]

# Imported on first use, so that checking a model never waits for torch.
_HOMES = {
    "compile": "compiler",
    "compile_string": "compiler",
    "load": "compiler",
    "Estimator": "estimator",
    "from_sklearn": "estimator",
    "to_sklearn": "estimator",
    "starter_model": "starter",
    "as_levels": "io.scales",
    "as_states": "io.scales",
    "Unit": "energy.units",
    "Estimate": "evaluation.likelihood",
    "Trace": "evaluation.trace",
    "UnitKind": "language.spec",
    "Model": "model",
    "Kernel": "sampling.kernel",
    "History": "training.history",
}


def __getattr__(name: str) -> Any:
    if name in ("bio", "plot"):
        return importlib.import_module(f"energyql.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'energyql' has no attribute '{name}'")
    return getattr(importlib.import_module(f"energyql.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
