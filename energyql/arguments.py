"""Checking the arguments of a model's methods, and what they return."""

import math
import numbers
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from energyql.energy.state import State, repeat_rows
from energyql.errors import DataError, EnergyQLError, InfinitePartitionError, suggest
from energyql.io import scales
from energyql.io.arrays import unmasked
from energyql.io.binding import bind, by_layer
from energyql.io.checkpoint import under
from energyql.io.data import Masks
from energyql.language import settings
from energyql.language.expr import show
from energyql.language.spec import Layer, Spec
from energyql.sampling.draw import Level


def count(name: str, value: Any, least: int = 1) -> int:
    try:
        return settings.count(name, value, least)
    except settings.SettingError as error:
        raise EnergyQLError(str(error)) from None


def positive(name: str, value: Any, zero: bool = False) -> float:
    if not isinstance(value, numbers.Real) or not math.isfinite(value) or float(value) < 0 or (value == 0 and not zero):
        raise EnergyQLError(f"{name} must be a finite number {'from' if zero else 'above'} 0, not {value!r}")
    return float(value)


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise EnergyQLError(f"unknown {name} {value!r}{suggest(str(value), choices)}")
    return value


def layer_names(names: Collection[str] | str, spec: Spec, others: Collection[str] = ()) -> list[str]:
    return [choice("layer", name, (*spec.modelled, *others)) for name in ([names] if isinstance(names, str) else names)]


def parameters(values: Mapping[str, Any], params: Mapping[str, Tensor]) -> dict[str, Tensor]:
    checked = {}
    for name, value in values.items():
        like = params[choice("parameter", name, params)]
        try:
            value = unmasked(value)
            tensor = (value if isinstance(value, Tensor) else torch.from_numpy(np.array(value, dtype=np.float64))).to(
                like
            )
        except (TypeError, ValueError):
            raise EnergyQLError(f"the value for '{name}' is not an array of numbers") from None
        # Axes of size 1 may be left out, and a layer's own parameter may be flat, as its data may.
        own, given = ([n for n in shape if n != 1] for shape in (like.shape, tensor.shape))
        if given != own and not ("." in name and given == [like.numel()]):
            transposed = "; transpose it" if given == own[::-1] else ""
            raise EnergyQLError(f"'{name}' has shape {show(like.shape)}, not {show(tensor.shape)}{transposed}")
        if not tensor.isfinite().all():
            raise EnergyQLError(f"the value for '{name}' holds NaN or infinity")
        checked[name] = tensor.reshape(like.shape)
    return checked


def _rows(what: str, data: Any, base: State, n: int | None, generator: torch.Generator) -> tuple[State, Masks]:
    rows = bind(data, base, single=True)
    if n is not None and len(rows) not in (1, n):
        raise DataError(f"{what} has {len(rows)} rows; it needs one, or one for each of the {n} chains")
    # Each chain gets its own draw of a probability.
    each = n and len(rows) == 1 and any(column.fractional for column in rows.columns.values())
    return rows.batch(base, torch.zeros(n or 1, dtype=torch.long) if each else None, generator)


def given_state(
    given: Any, scheduled: Mapping[str, Tensor], base: State, n: int | None, generator: torch.Generator
) -> tuple[State, Masks]:
    first = {name: scales.as_states(value[:1]) for name, value in scheduled.items()}
    return _rows("given", first | by_layer(given, base.energy.spec), base, n, generator)


def initial_values(init: Any, given: State, n: int, generator: torch.Generator) -> dict[str, Tensor]:
    if init is None:
        return {}
    spec = given.energy.spec
    values = by_layer(init, spec)
    inputs = {name: scales.as_states(given[name]) for name in spec.named("input")}
    state, masks = _rows("init", values | inputs, given, n, generator)
    for name in masks:
        raise DataError(f"init has missing cells in '{name}'; to hold some cells and draw the rest, use given")
    return {name: repeat_rows(state[name], n // state.rows) for name in values if name not in inputs}


def noise_schedule(given: Any, base: State) -> dict[str, Any]:
    """A denoising model goes down its own levels, unless one is given."""
    levels, held = under("levels", base.energy.hints), by_layer(given, base.energy.spec)
    return {name: values.tolist() for name, values in levels.items() if name not in held}


def levels(schedule: Mapping[str, Any] | None, temperature: float, base: State, n: int) -> list[Level]:
    spec, temperature = base.energy.spec, positive("temperature", temperature, zero=True)
    if not schedule:
        return [(temperature, {})]
    try:
        columns = {
            choice("thing to schedule", k, ("temperature", *spec.named("input"))): list(v) for k, v in schedule.items()
        }
    except (TypeError, AttributeError):
        raise EnergyQLError('a schedule is a dict of lists, such as {"temperature": [4, 2, 1]}') from None
    if len({len(column) for column in columns.values()}) > 1 or not all(columns.values()):
        raise EnergyQLError("the lists of a schedule must have one length, and not be empty")
    found: list[Level] = []
    for row in zip(*columns.values(), strict=True):
        level = dict(zip(columns, row, strict=True))
        heat = level.pop("temperature", temperature)
        state = bind(level, base, single=True, optional=spec.layers).batch(base)[0]
        inputs = {name: repeat_rows(value, n // len(value)) for name, value in state.items()}
        found.append((positive("temperature", float(heat) if isinstance(heat, Tensor) else heat, zero=True), inputs))
    return found


def _flat_cells(index: Any, layer: Layer, rows: int) -> tuple[Tensor, Tensor]:
    if hasattr(index, "tocoo"):
        index = index.tocoo().row, index.tocoo().col
    try:
        parts = [
            torch.as_tensor(np.array(p.cpu() if isinstance(p, Tensor) else p))
            for p in (index if isinstance(index, tuple) else [index])
        ]
        if len(parts) == 1:
            parts = list((parts[0].flatten(1).nonzero() if parts[0].dtype == torch.bool else parts[0]).unbind(-1))
        sizes = (rows, layer.size) if len(parts) == 2 else (rows, *layer.shape)
        places = [
            torch.arange(size)[part.long() if not part.numel() else part]
            for size, part in zip(sizes, parts, strict=True)
        ]
        first, *rest = torch.broadcast_tensors(*places)
    except (IndexError, ValueError, TypeError, RuntimeError) as error:
        raise DataError(f"the cells do not fit layer '{layer.name}': {error}") from None
    return first, torch.arange(layer.size).view(sizes[1:])[tuple(rest)]


def cell_index(
    cells: Any, layers: Collection[str] | str | None, spec: Spec, rows: int
) -> dict[str, tuple[Tensor, Tensor]]:
    """For each layer, rows and flat units: from those, from a boolean mask, or from what a sparse matrix stores."""
    if not isinstance(cells, Mapping) or hasattr(cells, "tocoo"):
        names = spec.named("visible") if layers is None else layer_names(layers, spec)
        if len(names) != 1:
            raise EnergyQLError('say which layer the cells are in, as in cells={"v": (rows, units)}')
        cells = {names[0]: cells}
    return {n: _flat_cells(index, spec.layers[choice("layer", n, spec.modelled)], rows) for n, index in cells.items()}


def defined(value: Tensor, what: str) -> Tensor:
    if math.isnan(value.detach().sum()) and value.isnan().any():
        row = int(value.isnan().reshape(len(value), -1).any(1).nonzero()[0])
        raise EnergyQLError(f"{what} is NaN in row {row}: a term is undefined there, or the sum over it is infinite")
    return value


def drawn(value: Tensor, layer: Layer) -> Tensor:
    if value.is_floating_point() and not math.isfinite(value.sum()) and not value.isfinite().all():
        raise InfinitePartitionError(
            f"the chains of '{layer.name}' ran off to infinity: Z is infinite, or a term is undefined"
        )
    return scales.drawn_for_users(value.contiguous(), layer)


def check_defined(state: State) -> None:
    """Chains refuse a state whose energy is NaN, but one that starts there may never find another."""
    for term in state.energy.structure.partial:
        if state.energy.terms[term].energy(state).isnan().any():
            raise EnergyQLError(
                f"{term} is NaN where some chains ended; bound the layer to where it is defined, or give init"
            )
