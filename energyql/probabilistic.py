"""A model as part of a Pyro program."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyro
import pyro.distributions as distributions
import torch
from torch import Tensor
from torch.distributions import constraints

from energyql.energy.state import State
from energyql.energy.target import Target, completed
from energyql.errors import DataError, EnergyQLError, suggest
from energyql.io import scales
from energyql.io.binding import bind
from energyql.language.spec import Layer
from energyql.torch_modes import in_plain_mode, trackable

_dist: Any = distributions


class _Signs(constraints.Constraint):
    is_discrete = True

    def check(self, value: Tensor) -> Tensor:
        return value.abs() == 1


class _FairSpin(_dist.TorchDistribution):  # type: ignore[misc]
    """-1 or +1. Pyro's samplers and guides must know that there is nothing between the two."""

    arg_constraints: dict[str, Any] = {}
    support = _Signs()
    has_enumerate_support = True

    def __init__(self, zero: Tensor) -> None:
        self.zero = zero
        super().__init__(zero.shape, validate_args=False)

    def expand(self, batch_shape: tuple[int, ...], _instance: Any = None) -> "_FairSpin":
        return _FairSpin(self.zero.expand(batch_shape))

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        return 2 * torch.bernoulli(self.zero.expand(self._extended_shape(sample_shape)) + 0.5) - 1

    def log_prob(self, value: Tensor) -> Tensor:
        return torch.where(self.support.check(value), self.zero - math.log(2), -math.inf)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        signs = self.zero.new_tensor([-1, 1]).view(2, *[1] * self.zero.dim())
        return signs.expand(2, *self.zero.shape) if expand else signs


def _site(layer: Layer, state: State) -> Any:
    """A distribution on the layer's values, to start from. Its density is masked, as E is the whole of the model's."""
    unit, zero = state.unit(layer.name), state.like.new_zeros(layer.shape)
    if layer.unit == "multinomial" or layer.unit in state.energy.plugins:
        raise EnergyQLError(f"Pyro has no site for the {layer.unit} layer '{layer.name}'; pass its values")
    if layer.categorical:
        found = _dist.Categorical(logits=state.like.new_zeros(layer.feature_shape))
    elif layer.unit == "spin":
        found = _FairSpin(zero)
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


def _observed(value: Any, layer: Layer, base: State) -> Tensor:
    """With the layer's shape last. Under a range, values mean what they do as data."""
    if scales.has_two_scales(layer):
        stated = value if isinstance(value, scales.Declared) else None
        cells = stated.values if stated else value
        cells = cells if hasattr(cells, "reshape") else np.asarray(cells)
        flat = cells.reshape(-1, layer.size)
        rows = bind(
            {layer.name: replace(stated, values=flat) if stated else flat}, base, optional=base.energy.spec.layers
        )
        value = rows.batch(base)[0][layer.name].reshape(cells.shape)
    dtype = torch.long if layer.categorical else base.like.dtype
    given = trackable(torch.as_tensor(value, dtype=dtype, device=base.like.device))
    return given if given.shape[-len(layer.shape) :] == layer.shape else given.unsqueeze(-1)


@dataclass(frozen=True, eq=False)
class PyroModel:
    """A class and not a closure, as Pyro pickles the program to run chains in other processes."""

    # Gives a state with the model's present parameters.
    base: Callable[[], State]
    summed: Collection[str]

    @in_plain_mode
    def __call__(self, **given: Any) -> dict[str, Tensor]:
        """Keywords give the inputs and any observed layers. It adds -E to the log density, without log Z."""
        state = self.base()
        spec = state.energy.spec
        for name in given.keys() - spec.layers.keys():
            raise DataError(f"the model has no layer '{name}'{suggest(name, spec.layers)}")
        values: dict[str, Any] = {}
        for name, layer in spec.layers.items():
            value = None if given.get(name) is None else _observed(given[name], layer, state)
            if layer.role == "input" and value is None:
                raise DataError(f"the model is conditional on the input layer '{name}'; pass {name}=...")
            if layer.role == "input" or (value is not None and layer.unit == "multinomial"):
                values[name] = value
            elif name not in self.summed:
                values[name] = pyro.sample(name, _site(layer, state), obs=value)
        # Plates and particles add leading axes, which become rows.
        batch = torch.broadcast_shapes(*(v.shape[: v.dim() - len(spec.layers[n].shape)] for n, v in values.items()))
        rows = {
            n: v.expand(*batch, *spec.layers[n].shape).reshape(-1, *spec.layers[n].shape) for n, v in values.items()
        }
        full = completed(state.with_rows(rows, math.prod(batch)))
        target = Target(state.energy.structure.layout(self.summed, ()))
        pyro.factor(f"energy of {', '.join(spec.modelled)}", -target.potential(full, self.summed).view(batch))
        for name in values:
            if scales.has_two_scales(spec.layers[name]):
                scales.mark_as_result(values[name])
        return values
