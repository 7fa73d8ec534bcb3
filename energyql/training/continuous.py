"""What training reads from continuous data before it starts, and the noise that it adds to them."""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from energyql.energy.expressions import evaluate
from energyql.energy.state import State
from energyql.energy.target import conditioned
from energyql.energy.units.continuous import finest_share
from energyql.io.data import Dataset
from energyql.sampling.modes import imputed
from energyql.sampling.sweep import draw_factorised

_SURVEYED_CELLS = 2**20
# Values pile up where this share of them is the least or the greatest. Such data are blurred by that share of their
# range, as no density can fit a pile.
_PILED, _SMOOTHING = 0.25, 0.04
# Larger layers are taken to be pictures or signals, whose units share one scale.
_LARGEST_TABLE = 64
# The default noise of denoising, in deviations of the data: its one level, or the ends and count of several.
_ONE_LEVEL, _LEVELS = 0.05, (2.0, 0.05, 10)


def some_rows(base: State, data: Dataset) -> tuple[State, dict[str, Tensor]]:
    size = sum(column.layer.size for column in data.columns.values())
    count = min(len(data), max(256, _SURVEYED_CELLS // size), 8192)
    return data.batch(base, torch.linspace(0, len(data) - 1, count).long())


def _moments(value: Tensor, missing: Tensor | None) -> tuple[Tensor, Tensor]:
    """The mean and deviation of each unit. A constant gets a small share of its size."""
    finest = finest_share(value.dtype) / 10
    value = value.double() if missing is None else value.double().masked_fill(missing, torch.nan)
    mean = value.nanmean(0).nan_to_num()
    deviation = (value - mean).square().nanmean(0).sqrt()
    return mean, torch.where(deviation > finest * mean.abs(), deviation, 1e-2 * mean.abs().clamp(min=1))


def spreads(rows: State, masks: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Hints for the visible layers that have neither bounds nor a scale of their own."""
    layers = [layer for name in rows if (layer := rows.unit(name).layer).role == "visible"]
    names = [layer.name for layer in layers if layer.unit == "real" and not layer.bounds]
    return {f"spread/{name}": torch.stack(_moments(rows[name], masks.get(name))).to(rows.like) for name in names}


def deviations(rows: State, masks: Mapping[str, Tensor], names: Sequence[str]) -> dict[str, Tensor]:
    return {name: _moments(rows[name], masks.get(name))[1].to(rows.like) for name in names}


def default_levels(found: Mapping[str, Tensor], several: bool) -> dict[str, Tensor] | Tensor:
    """Levels that all units share, or else one small deviation for each unit."""
    if not several:
        return {name: _ONE_LEVEL * deviation for name, deviation in found.items()}
    every, (first, last, count) = torch.cat([deviation.flatten() for deviation in found.values()]), _LEVELS
    ends = (first * every.max()).log10().item(), (last * every.median()).log10().item()
    return torch.logspace(*ends, count).to(every)


def at_levels(data: State, noise: str, generator: torch.Generator) -> State:
    """With one of the model's noise levels, at random, as each row's input."""
    levels = data.energy.hints[f"levels/{noise}"].to(data.like)
    picked = torch.randint(len(levels), (data.rows, 1), generator=generator, device=levels.device)
    return data.replace({noise: levels[picked]})


def smoothing(
    rows: State, masks: Mapping[str, Tensor], names: Collection[str], share: float | None
) -> dict[str, Tensor]:
    """The deviation of the noise that each of those layers gets in training."""
    found = {}
    for name in names:
        layer, value = rows.unit(name).layer, rows[name]
        value = value if name not in masks else value.masked_fill(masks[name], torch.nan)
        alike = value.flatten() if layer.size > _LARGEST_TABLE or len(layer.shape) > 1 else value
        low, high = alike.nan_to_num(torch.inf).amin(0), alike.nan_to_num(-torch.inf).amax(0)
        piled = ((alike == low) | (alike == high)).float().mean(0) > _PILED + 2 / len(alike)
        width = layer.bounds[1] - layer.bounds[0] if layer.bounds else torch.where(high > low, high - low, 1)
        if (deviation := width * (_SMOOTHING * piled if share is None else torch.full_like(low, share))).any():
            found[name] = deviation
    return found


def smoothed(data: State, noise: Mapping[str, Tensor], generator: torch.Generator) -> State:
    """With that much noise added, folded back at bounds."""
    values = {}
    for name, deviation in noise.items():
        layer, value = data.unit(name).layer, data[name]
        value = value + deviation * torch.randn(
            value.shape, generator=generator, dtype=value.dtype, device=value.device
        )
        if layer.bounds:
            low, high = layer.bounds
            value = high - ((value - low) % (2 * (high - low)) - (high - low)).abs()
        values[name] = value.abs() if layer.unit == "rectified" else value
    return data.replace(values)


def standardised_nets(
    rows: State, masks: Mapping[str, Tensor], open_names: Collection[str], generator: torch.Generator
) -> dict[str, Tensor]:
    """Each pipeline's shift and scale. Its argument then has about unit size both on the data and on starting noise."""
    spec, values = rows.energy.spec, dict[str, Tensor]()
    if not any(f"{name}.shift" in open_names for name in spec.nets):
        return values
    target, data = conditioned(imputed(rows, masks, generator), {})
    data = draw_factorised(target, data, generator)
    noise = draw_factorised(target, data, generator, list(spec.modelled))
    for name, argument in spec.nets.items():
        if argument is not None and f"{name}.shift" in open_names:
            shape, params = spec.params[f"{name}.shift"].shape, {**rows.params, **values}
            seen, unseen = (
                evaluate(argument, state.with_params(params)).expand(data.rows, *argument.shape)
                for state in (data, noise)
            )
            pooled = (
                part.movedim(1, -1).reshape(-1, shape[0]) if shape != argument.shape else part
                for part in (seen, unseen)
            )
            (mean, deviation), (_, wide) = (_moments(part.nan_to_num(0, 0, 0), None) for part in pooled)
            values[f"{name}.shift"] = mean.reshape(shape).to(rows.like)
            values[f"{name}.log_scale"] = deviation.maximum(wide / 2).log().reshape(shape).to(rows.like)
    return values
