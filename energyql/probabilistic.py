"""A model as part of a Pyro program."""

import math
from collections.abc import Callable, Collection
from typing import Any

import pyro
import pyro.distributions as distributions
import torch
from torch import Tensor

from energyql.energy.state import State
from energyql.energy.target import Target, completed
from energyql.errors import DataError, EnergyQLError, suggest
from energyql.language.spec import Layer

_dist: Any = distributions


def _site(layer: Layer, state: State) -> Any:
    """A distribution on the layer's values, to start from. Its density is masked, as E is the whole of the model's."""
    unit, zero = state.unit(layer.name), state.like.new_zeros(layer.shape)
    if layer.unit == "multinomial" or layer.unit in state.energy.plugins:
        raise EnergyQLError(f"Pyro has no site for the {layer.unit} layer '{layer.name}'; pass its values")
    if layer.categorical:
        found = _dist.Categorical(logits=state.like.new_zeros(layer.feature_shape))
    elif layer.unit == "spin":
        found = _dist.TransformedDistribution(_dist.Bernoulli(logits=zero), [_dist.transforms.AffineTransform(-1, 2)])
    elif layer.kind.discrete:
        trials = (layer.states or 0) - 1
        found = _dist.Binomial(trials, logits=zero) if layer.states else _dist.Poisson(zero + 1)
    elif layer.bounds:
        found = _dist.Uniform(zero + layer.bounds[0], zero + layer.bounds[1])
    else:
        linear, precision = (eta[0].detach() for eta in unit.start()[:2])
        centre, edge = (unit.value(linear / precision + k * precision.rsqrt()).detach().view_as(zero) for k in (0, 1))
        found = (
            _dist.HalfNormal(edge.clamp(min=1e-6)) if layer.unit == "rectified" else _dist.Normal(centre, edge - centre)
        )
    return found.to_event(len(layer.shape)).mask(False)


def pyro_model(base: Callable[[], State], summed: Collection[str]) -> Callable[..., dict[str, Tensor]]:
    def model(**given: Any) -> dict[str, Tensor]:
        """Keywords give the inputs and any observed layers. It adds -E to the log density, without log Z."""
        state = base()
        spec, values = state.energy.spec, dict[str, Any]()
        for name in given.keys() - spec.layers.keys():
            raise DataError(f"the model has no layer '{name}'{suggest(name, spec.layers)}")
        for name, layer in spec.layers.items():
            value = given.get(name)
            if value is not None:
                value = torch.as_tensor(value, device=state.like.device)
                value = value.to(torch.long if layer.categorical else state.like.dtype)
                value = value if value.shape[-len(layer.shape) :] == layer.shape else value.unsqueeze(-1)
            if layer.role == "input" and value is None:
                raise DataError(f"the model is conditional on the input layer '{name}'; pass {name}=...")
            if layer.role == "input" or (value is not None and layer.unit == "multinomial"):
                values[name] = value
            elif name not in summed:
                values[name] = pyro.sample(name, _site(layer, state), obs=value)
        # Plates and particles add leading axes, which become rows.
        batch = torch.broadcast_shapes(*(v.shape[: v.dim() - len(spec.layers[n].shape)] for n, v in values.items()))
        rows = {
            n: v.expand(*batch, *spec.layers[n].shape).reshape(-1, *spec.layers[n].shape) for n, v in values.items()
        }
        full = completed(state.with_rows(rows, math.prod(batch)))
        target = Target(state.energy.structure.layout(summed, ()))
        pyro.factor(f"energy of {', '.join(spec.modelled)}", -target.potential(full, summed).view(batch))
        return values

    return model
