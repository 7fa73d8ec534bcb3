"""What every unit provides."""

from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from energyql.language.spec import Layer, UnitKind

Natural = tuple[Tensor, ...]


class Moments(NamedTuple):
    """Of each feature, over that many rows."""

    mean: Tensor
    variance: Tensor
    rows: Tensor


class Unit:
    """An exponential family: p(x) is proportional to base(x) exp(sum of natural[i] * statistics(x)[i]).

    The first statistic is x as couplings see it, so a field adds to the first natural parameter. Tensors are
    [rows or 1, shape]. A plugin sets `kind` and writes `natural`, `statistics`, `log_normaliser` and `draw`.
    """

    kind: ClassVar[UnitKind] = UnitKind()

    def __init__(self, layer: Layer, params: Mapping[str, Tensor], like: Tensor, total: Tensor | None = None) -> None:
        self.layer, self.params, self.like, self.total = layer, params, like, total

    def feature(self, value: Tensor) -> Tensor:
        return value

    def value(self, feature: Tensor) -> Tensor:
        return feature

    def natural(self) -> Natural:
        """The layer's own energy."""
        return (self.params["bias"],)

    def statistics(self, feature: Tensor) -> Natural:
        return (feature,)

    def log_base(self, feature: Tensor) -> Tensor | None:
        """The counting term, which temperature leaves alone."""
        return None

    def log_weight(self, natural: Natural, feature: Tensor, counting: bool = True) -> Tensor:
        """Each unit's unnormalised log probability."""
        first, *rest = (eta * statistic for eta, statistic in zip(natural, self.statistics(feature), strict=True))
        base = self.log_base(feature) if counting else None
        return sum(rest, first if base is None else first + base)

    def tilt(self, natural: Natural, field: Tensor, precision: Tensor | None = None) -> Natural:
        """Add the energy -field x + precision x^2 / 2. Only units of a `quadratic` kind get a precision."""
        if precision is None:
            return (natural[0] + field, *natural[1:])
        return (natural[0] + field, natural[1] + precision, *natural[2:])

    def restrict(self, natural: Natural, free: Tensor, value: Tensor) -> tuple["Unit", Natural]:
        """The family of the free cells given the others; only units that depend on each other need this."""
        return self, natural

    def log_normaliser(self, natural: Natural) -> Tensor:
        raise NotImplementedError

    def draw(self, natural: Natural, generator: torch.Generator) -> Tensor:
        raise NotImplementedError

    def mean(self, natural: Natural) -> Tensor:
        """The mean feature, which is the slope of the log normaliser in the field."""
        differentiable = torch.is_grad_enabled()
        with torch.enable_grad():
            field = torch.zeros_like(natural[0], requires_grad=True)
            total = self.log_normaliser(self.tilt(natural, field)).sum()
            return torch.autograd.grad(total, field, create_graph=differentiable)[0]

    def mode(self, natural: Natural, value: Tensor) -> Tensor:
        """The most likely value; a tie keeps the present one."""
        raise NotImplementedError(f"the unit '{self.layer.unit}' has no mode(), which temperature 0 needs")

    def start(self) -> Natural:
        """A proper distribution to start chains from."""
        return self.natural()

    def blank(self) -> Tensor:
        """Any valid value, to hold the place of a layer that is summed out or not yet drawn."""
        return self.value(self.like.new_zeros(1, *self.layer.shape)).detach()

    def matching(self, moments: Moments) -> Natural:
        """A member of the family with about those moments, smoothed so that it rules nothing out."""
        return self.start()

    def natural_scales(self) -> dict[str, Tensor]:
        """For parameters in the data's units: how large a change counts as 1, so that raw data trains as it is."""
        return {}

    def fitted(self, moments: Moments) -> dict[str, Tensor]:
        """Parameters for data whose values, one-hot if categorical, have those moments."""
        return {}
