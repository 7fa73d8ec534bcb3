"""Gaussian, rectified, double-ReLU and real units. Natural parameters are a linear term and a precision."""

import functools
import math

import torch
from torch import Tensor

from energyql import ops
from energyql.energy.units import truncated
from energyql.energy.units.base import Moments, Natural, Unit
from energyql.energy.units.truncated import LOG_ROOT_TWO_PI


def finest_share(dtype: torch.dtype) -> float:
    """The least deviation, as a share of the mean, that the dtype resolves into a hundred steps or more."""
    return 1e-5 if dtype == torch.float32 else 1e-12


def _spread(moments: Moments, dtype: torch.dtype) -> Tensor:
    """The variance, floored so that a constant column has a scale that the dtype can resolve."""
    floor = (finest_share(dtype) * moments.mean) ** 2
    constant = (1e-2 * moments.mean.abs().clamp(min=1)) ** 2
    return torch.where(moments.variance > 1e-6 * floor, moments.variance.maximum(floor), constant)


class Continuous(Unit):
    def statistics(self, feature: Tensor) -> Natural:
        return feature, feature.square() / -2

    def support(self) -> tuple[Tensor | None, Tensor | None]:
        """The bounds of the feature."""
        return None, None

    def log_normaliser(self, natural: Natural) -> Tensor:
        linear, precision = natural
        return (linear.square() / precision - precision.log()) / 2 + LOG_ROOT_TWO_PI

    def mean(self, natural: Natural) -> Tensor:
        return natural[0] / natural[1] if self.support()[0] is None else super().mean(natural)

    def draw(self, natural: Natural, generator: torch.Generator) -> Tensor:
        linear, precision = natural
        noise = torch.randn(linear.shape, generator=generator, dtype=linear.dtype, device=linear.device)
        return self.value(torch.addcmul(linear / precision, noise, precision.rsqrt()))

    def mode(self, natural: Natural, value: Tensor) -> Tensor:
        low, high = self.support()
        peak = torch.where((natural[0] == 0) & (natural[1] == 0), self.feature(value), natural[0] / natural[1])
        return self.value(peak if low is None else peak.clamp(low, high))

    def matching(self, moments: Moments) -> Natural:
        precision = 1 / _spread(moments, self.like.dtype)
        return moments.mean * precision, precision


class Gaussian(Continuous):
    def feature(self, value: Tensor) -> Tensor:
        return (value - self.params["mean"]) * (-self.params["log_scale"]).exp()

    def value(self, feature: Tensor) -> Tensor:
        return torch.addcmul(self.params["mean"], feature, self.params["log_scale"].exp())

    def natural(self) -> Natural:
        return torch.zeros_like(self.params["mean"]), torch.ones_like(self.params["mean"])

    def log_normaliser(self, natural: Natural) -> Tensor:
        return super().log_normaliser(natural) + self.params["log_scale"]

    def natural_scales(self) -> dict[str, Tensor]:
        return {"mean": self.params["log_scale"].exp()}

    def fitted(self, moments: Moments) -> dict[str, Tensor]:
        about_zero = Moments(0 * moments.mean, moments.variance + moments.mean**2, moments.rows)
        return {
            "mean": moments.mean,
            "log_scale": _spread(about_zero if self.layer.bias == "none" else moments, self.like.dtype).log() / 2,
        }


class Rectified(Gaussian):
    def support(self) -> tuple[Tensor, None]:
        return self.feature(self.like.new_zeros(())), None

    def value(self, feature: Tensor) -> Tensor:
        # Rounding must not leave the support. A probe that is differentiated may.
        value = super().value(feature)
        return value if feature.requires_grad else value.clamp(min=0)

    def log_normaliser(self, natural: Natural) -> Tensor:
        return truncated.log_normaliser(natural[0], natural[1], self.support()[0]) + self.params["log_scale"]

    def draw(self, natural: Natural, generator: torch.Generator) -> Tensor:
        return self.value(truncated.draw(ops.uniform(natural[0], generator), natural[0], natural[1], self.support()[0]))


class DoubleRelu(Continuous):
    """Natural parameters are (linear, precision) for x > 0, then for x < 0."""

    def natural(self) -> Natural:
        bias, gain = self.params["bias"], self.params["log_gain"].exp()
        return bias[:, 0], gain[:, 0], bias[:, 1], gain[:, 1]

    def statistics(self, feature: Tensor) -> Natural:
        above = feature * (feature > 0)
        return *super().statistics(above), *super().statistics(feature - above)

    def tilt(self, natural: Natural, field: Tensor, precision: Tensor | None = None) -> Natural:
        return *super().tilt(natural[:2], field, precision), *super().tilt(natural[2:], field, precision)

    def _sides(self, natural: Natural) -> tuple[Tensor, Tensor]:
        zero = self.like.new_zeros(())
        above = truncated.log_normaliser(natural[0], natural[1], zero)
        return above, truncated.log_normaliser(-natural[2], natural[3], zero)

    def log_normaliser(self, natural: Natural) -> Tensor:
        return torch.logaddexp(*self._sides(natural))

    def mean(self, natural: Natural) -> Tensor:
        return Unit.mean(self, natural)

    def draw(self, natural: Natural, generator: torch.Generator) -> Tensor:
        above, below = self._sides(natural)
        sign = ops.draw_logistic((above - below) / 2, -1.0, generator)
        linear, precision = (
            torch.where(sign > 0, natural[0], -natural[2]),
            torch.where(sign > 0, natural[1], natural[3]),
        )
        return sign * truncated.draw(ops.uniform(sign, generator), linear, precision, self.like.new_zeros(()))

    def mode(self, natural: Natural, value: Tensor) -> Tensor:
        above, below = (natural[0] / natural[1]).clamp(min=0), (natural[2] / natural[3]).clamp(max=0)
        return torch.where(above * natural[0] >= below * natural[2], above, below)

    def matching(self, moments: Moments) -> Natural:
        return super().matching(moments) * 2

    def natural_scales(self) -> dict[str, Tensor]:
        return {"bias": (self.params["log_gain"] / 2).exp()}

    def fitted(self, moments: Moments) -> dict[str, Tensor]:
        linear, precision = super().matching(moments)
        return {"bias": torch.stack([linear] * 2, 1), "log_gain": torch.stack([precision.log()] * 2, 1)}


class Real(Continuous):
    """No energy of its own. Within bounds, a field alone makes it a truncated exponential."""

    def natural(self) -> Natural:
        return self._zero, self._zero

    @functools.cached_property
    def _zero(self) -> Tensor:
        return self.like.new_zeros(1, *self.layer.shape)

    def start(self) -> Natural:
        zero, _ = self.natural()
        if self.layer.bounds:
            return zero, zero
        precision = self.params.get("spread", zero + 1) ** -2
        return self.params.get("centre", zero) * precision, precision

    def blank(self) -> Tensor:
        return super().blank() + sum(self.layer.bounds or (0, 0)) / 2

    def support(self) -> tuple[Tensor | None, Tensor | None]:
        low, high = (self.like.new_full((), end) for end in self.layer.bounds or (-math.inf, math.inf))
        return (low, high) if self.layer.bounds else (None, None)

    def _curved(self, natural: Natural) -> tuple[Tensor, tuple[Tensor, Tensor, Tensor, Tensor]]:
        """Where the precision matters on the interval, and a truncated normal's arguments, made safe elsewhere."""
        low, high = self.support()
        assert low is not None and high is not None
        curved = natural[1] * (high - low) ** 2 > 1e-6
        return curved, (natural[0], torch.where(curved, natural[1], (high - low) ** -2), low, high)

    def log_normaliser(self, natural: Natural) -> Tensor:
        if not self.layer.bounds:
            return super().log_normaliser(natural)
        curved, arguments = self._curved(natural)
        flat = truncated.exponential_log_normaliser(natural[0], *self.layer.bounds)
        return torch.where(curved, truncated.log_normaliser(*arguments), flat)

    def draw(self, natural: Natural, generator: torch.Generator) -> Tensor:
        if not self.layer.bounds:
            return super().draw(natural, generator)
        (curved, arguments), uniform = self._curved(natural), ops.uniform(natural[0], generator)
        flat = truncated.exponential_draw(uniform, natural[0], *self.layer.bounds)
        return torch.where(curved, truncated.draw(uniform, *arguments), flat)
