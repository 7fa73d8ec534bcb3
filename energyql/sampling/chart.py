"""Continuous layers as one vector without bounds: a logit stands for an interval, and a softplus for a half-line."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from energyql.energy.expressions import softplus
from energyql.energy.state import State, row_sum
from energyql.energy.units.continuous import Continuous
from energyql.errors import EnergyQLError

# A value on a bound is read as lying this share of the way in.
INSIDE = 1e-7
# The deviation of the logit of a uniform number.
_LOGISTIC_SPREAD = 1.8


class Chart:
    def __init__(self, state: State, names: Sequence[str]) -> None:
        self.units: dict[str, Continuous] = {}
        for name in names:
            unit = state.unit(name)
            if not isinstance(unit, Continuous):
                raise EnergyQLError(
                    f"no built-in kernel knows the values of the unit '{unit.layer.unit}'; supply one as a plugin"
                )
            self.units[name] = unit
        self.sizes = [unit.layer.size for unit in self.units.values()]

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        rows = max(map(len, parts))
        return parts[0].flatten(1) if len(parts) == 1 else torch.cat([p.flatten(1).expand(rows, -1) for p in parts], 1)

    def point(self, state: State) -> Tensor:
        """[rows, size]"""
        parts = []
        for name, unit in self.units.items():
            feature, (low, high) = unit.feature(state[name]), unit.support()
            if low is not None:
                above = (feature - low).clamp(min=INSIDE if high is None else INSIDE * (high - low))
                far = -(-above).expm1() if high is None else above / (high - feature).clamp(min=INSIDE * (high - low))
                feature = far.log() + (above if high is None else 0)
            parts.append(feature)
        return self.joined(parts)

    def features(self, point: Tensor) -> tuple[dict[str, Tensor], Tensor | float]:
        """The layers' features, and for each coordinate the log of its feature's slope."""
        features, stretches = {}, []
        for (name, unit), part in zip(self.units.items(), point.split(self.sizes, 1), strict=True):
            part, (low, high) = part.reshape(len(point), *unit.layer.shape), unit.support()
            if low is None:
                features[name], stretch = part, None
            elif high is None:
                features[name], stretch = low + softplus(part), functional.logsigmoid(part)
            else:
                features[name] = torch.lerp(low, high, part.sigmoid())
                stretch = 2 * functional.logsigmoid(part) - part + (high - low).log()
            stretches.append(stretch)
        if all(stretch is None for stretch in stretches):
            return features, 0.0
        pairs = zip(stretches, features.values(), strict=True)
        return features, self.joined([torch.zeros_like(x) if stretch is None else stretch for stretch, x in pairs])

    def placed(self, state: State, point: Tensor, masks: Mapping[str, Tensor]) -> State:
        """The state with its free cells at that point."""
        values = {name: self.units[name].value(x) for name, x in self.features(point)[0].items()}
        return state.replace({n: torch.where(masks[n], x, state[n]) if n in masks else x for n, x in values.items()})

    def free(self, state: State, masks: Mapping[str, Tensor]) -> Tensor | None:
        """[rows, size]: True at the free cells; None if all are."""
        if masks.keys().isdisjoint(self.units):
            return None
        return self.joined([masks.get(name, torch.ones_like(state[name][:1], dtype=torch.bool)) for name in self.units])

    def broad(self) -> tuple[Tensor, Tensor]:
        """[1, size] each: about the mean and deviation of the points that chains start from."""
        centres, spreads = [], []
        for unit in self.units.values():
            linear, precision = unit.start()[:2]
            bounded = unit.support()[0] is not None
            centres.append(torch.zeros_like(linear) if bounded else linear / precision)
            spreads.append(torch.full_like(linear, _LOGISTIC_SPREAD) if bounded else precision.rsqrt())
        return self.joined(centres), self.joined(spreads)

    def log_scales(self) -> Tensor:
        """[1, size]: the log of each value's slope in its feature."""
        zeros = {name: unit.like.new_zeros(1, *unit.layer.shape) for name, unit in self.units.items()}
        return self.joined([unit.params.get("log_scale", zeros[name]) for name, unit in self.units.items()])


def free_sum(values: Tensor | float, free: Tensor | None) -> Tensor | float:
    return values if isinstance(values, float) else row_sum(values if free is None else values * free)
