"""The keywords of `fit` that a model file can set too, and their checks."""

import math
import numbers
from collections.abc import Callable
from typing import Any

from energyql.errors import suggest
from energyql.language.spec import Spec

METHODS = ("pcd", "cd", "pt", "ptt", "exact", "em", "pseudolikelihood", "score_matching", "denoising")
# The methods that run no chains.
CHAINLESS = METHODS[-3:]
PRETRAINING = ("greedy", "dbm", "none", "only")
OPTIMIZERS = ("sgd", "adam")
GRADIENT_KERNELS = ("langevin", "mala", "hmc", "nuts")
KERNELS = ("gibbs", "enumeration", "discrete_langevin", *GRADIENT_KERNELS)


class SettingError(Exception):
    """A wrong value; the caller knows whether it came from a file or from Python."""


def _amount(key: str, value: Any, least: float = 0, *, strict: bool = True) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise SettingError(f"{key} must be a number, not {value!r}")
    if float(value) < least or (strict and float(value) == least):
        raise SettingError(f"{key} must be {'above' if strict else 'at least'} {least}, not {float(value):g}")
    return float(value)


def count(key: str, value: Any, least: int = 1) -> int:
    amount = _amount(key, value, least, strict=False)
    if not amount.is_integer():
        raise SettingError(f"{key} must be a whole number, not {value!r}")
    return int(value)


def _word(key: str, value: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise SettingError(f"unknown {key} {value!r}{suggest(str(value), choices)}")
    return value


def _words(key: str, value: Any, choices: tuple[str, ...]) -> list[str]:
    return [_word(key, item, choices) for item in (value if isinstance(value, list | tuple | set) else [value])]


def _frozen(value: Any, spec: Spec) -> list[str]:
    names = _words("parameter", value, (*spec.params, *spec.layers, *spec.weights, *spec.nets))
    tied = {param for name in names if name in spec.weights for param in spec.weights[name].params}
    return [name for name, param in spec.params.items() if name in tied or {name, param.layer, param.net} & {*names}]


def _levels(value: Any, _: Spec) -> list[float]:
    listed = value.tolist() if hasattr(value, "tolist") else value
    levels = [_amount("a noise level", level) for level in (listed if isinstance(listed, list | tuple) else [listed])]
    if not levels:
        raise SettingError("levels needs at least one noise level")
    return sorted(levels, reverse=True)


def _noise(value: Any, spec: Spec) -> str:
    layer = spec.layers[_word("input layer", value, spec.named("input"))]
    if layer.unit != "real" or layer.size != 1:
        raise SettingError(f"the noise level needs an input of one real unit, as in input {layer.name}: real")
    return layer.name


def _pretraining(value: Any, _: Spec) -> list[str]:
    words = _words("kind of pretraining", value, PRETRAINING)
    if len(words) != 1 and sorted(words) not in (["greedy", "only"], ["dbm", "only"]):
        raise SettingError("pretrain is one word, or greedy or dbm together with only")
    return words


SETTINGS: dict[str, Callable[[Any, Spec], Any]] = {
    "method": lambda value, _: _word("method", value, METHODS),
    "optimizer": lambda value, _: _word("optimizer", value, OPTIMIZERS),
    "pretrain": _pretraining,
    "posterior": lambda value, _: _word("posterior", value, ("mean_field", "sampled")),
    "epochs": lambda value, _: count("epochs", value, 0),
    "steps": lambda value, _: count("steps", value),
    "chains": lambda value, _: count("chains", value),
    "batch_size": lambda value, _: count("batch_size", value),
    "seconds": lambda value, _: _amount("seconds", value),
    "lr": lambda value, _: _amount("lr", value, strict=False),
    "generative": lambda value, _: _amount("generative", value, strict=False),
    "predict": lambda value, spec: _words("visible layer", value, spec.named("visible")),
    "freeze": _frozen,
    "buffer": lambda value, _: count("buffer", value),
    "restart": lambda value, _: min(1.0, _amount("restart", value, strict=False)),
    "smoothing": lambda value, _: _amount("smoothing", value, strict=False),
    "noise": _noise,
    "levels": _levels,
}
