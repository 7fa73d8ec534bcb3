"""Setting the parameters of observed layers from the data's smoothed marginals."""

from collections.abc import Collection

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from energyql.energy.state import State, align
from energyql.energy.units import Moments
from energyql.evaluation.sparse import stored
from energyql.io.data import Dataset
from energyql.language.spec import Layer

_MOST_CELLS = 2**23
_FIRST_ACTIVE = 16
STORED_ROWS, LEANING = 4096, 5


def _stored_moments(base: State, data: Dataset, layer: Layer) -> Moments:
    """A unit that few rows have leans towards the average of all units."""
    sums = base.like.new_zeros(3, layer.size, layer.width, dtype=torch.float64)
    origin = None
    for rows in torch.arange(len(data)).split(STORED_ROWS):
        cells = stored(data, layer.name, rows, base.like)
        value = (one_hot(cells.values[:, 0], layer.width) if layer.categorical else cells.values).double()
        if origin is None and len(value) and not layer.kind.discrete:
            # Sums about one of the cells keep the variance of cells that lie far from zero.
            origin = value[0]
        value = value if origin is None else value - origin
        sums.index_add_(1, cells.units, torch.stack([torch.ones_like(value), value, value * value]))
    totals = sums.sum(1, keepdim=True)
    count, first, second = (sums + LEANING * totals / totals[0].clamp(min=1)).view(3, 1, *layer.feature_shape)
    mean = first / count.clamp(min=1)
    variance = (second / count.clamp(min=1) - mean**2).clamp(min=0)
    return _pooled(Moments(mean if origin is None else mean + origin, variance, count), layer)


def _pooled(moments: Moments, layer: Layer) -> Moments:
    """Over the units that share a bias."""
    if layer.bias != "channel" or len(layer.shape) == 1:
        return moments
    (mean, variance, count), axes = moments, list(range(2, 1 + len(layer.shape)))
    total = count.sum(axes, keepdim=True).clamp(min=1e-300)
    pooled = (count * mean).sum(axes, keepdim=True) / total
    return Moments(pooled, (count * (variance + (mean - pooled).square())).sum(axes, keepdim=True) / total, total)


def moments_of(base: State, data: Dataset, name: str) -> Moments:
    layer = base.energy.spec.layers[name]
    if layer.presence:
        return _stored_moments(base, data, layer)
    own = data.without(set(data.columns) - {name})
    positions = torch.arange(0, len(data), max(1, len(data) // max(4096, _MOST_CELLS // layer.feature.size)))
    sums, origin = base.like.new_zeros(3, 1, *layer.feature_shape, dtype=torch.float64), None
    for rows in positions.split(max(1, 2**19 // layer.feature.size)):
        state, masks = own.batch(base, rows)
        value = (state.feature(name) if layer.categorical else state[name]).double()
        weight = align(value.new_ones(len(rows)) if data.weights is None else data.weights[rows].to(value), value)
        weight = weight * align(~masks[name], value) if name in masks else weight
        # Sums about a point near the mean keep the variance of a column that lies far from zero.
        origin = (weight * value).sum(0) / weight.sum(0).clamp(min=1e-300) if origin is None else origin
        value = value - origin
        sums[:, 0] += torch.stack(
            [weight.sum(0).expand_as(origin), (weight * value).sum(0), (weight * value * value).sum(0)]
        )
    assert origin is not None
    count, shift = sums[0], sums[1] / sums[0].clamp(min=1e-300)
    mean, variance = origin + shift, (sums[2] / count.clamp(min=1e-300) - shift.square()).clamp(min=0)
    return _pooled(Moments(mean, variance, count), layer)


@torch.no_grad()
def from_marginals(base: State, data: Dataset, open_names: Collection[str]) -> dict[str, Tensor]:
    """Values for those of the named parameters that belong to a layer in the data."""
    spec = base.energy.spec
    values: dict[str, Tensor] = {}
    state = data.batch(base, torch.arange(1))[0]
    for layer in data.columns:
        names = {name[len(layer) + 1 :]: name for name in open_names if spec.params[name].layer == layer}
        if names:
            fitted = state.unit(layer).fitted(moments_of(base, data, layer))
            values |= {
                name: fitted[short].reshape(spec.params[name].shape) for short, name in names.items() if short in fitted
            }
    return values


def starting_values(base: State, data: Dataset, open_names: Collection[str]) -> dict[str, Tensor]:
    """The marginals for observed layers. A wide hidden binary layer starts sparse: it learns faster, and flips less."""
    values = from_marginals(base, data, open_names)
    for name in open_names:
        layer = base.energy.spec.layers.get(base.energy.spec.params[name].layer or "")
        if layer and (layer.role, layer.unit) == ("hidden", "binary") and layer.size > 2 * _FIRST_ACTIVE:
            values[name] = torch.full_like(base.params[name], max(0.05, _FIRST_ACTIVE / layer.size)).logit()
    return values
