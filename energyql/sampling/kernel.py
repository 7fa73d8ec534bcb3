"""What every kernel provides, and the Metropolis test that several share."""

import math

import torch
from torch import Tensor

from energyql.energy.state import State, align
from energyql.energy.target import Target

Aux = dict[str, Tensor]


class Kernel:
    """A Markov move on some layers that leaves the target as it is. A plugin writes `step`."""

    def __init__(self, layers: tuple[str, ...]) -> None:
        self.layers = layers

    def init(self, target: Target, state: State) -> Aux:
        """What the kernel adapts. Later calls may change it in place while `target.adapt` holds."""
        return {}

    def step(self, target: Target, state: State, aux: Aux, generator: torch.Generator) -> State:
        raise NotImplementedError

    def run(self, target: Target, state: State, aux: Aux, generator: torch.Generator, steps: int) -> State:
        for _ in range(steps):
            state = self.step(target, state, aux, generator)
        return state


def metropolis(log_ratio: Tensor, new: Tensor, old: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """The kept values, and each row's chance of acceptance. A ratio that is NaN rejects."""
    chance = log_ratio.double().nan_to_num(-math.inf).clamp(max=0).exp()
    accepted = torch.rand(chance.shape, generator=generator, dtype=chance.dtype, device=chance.device) < chance
    return torch.where(align(accepted, new), new, old), chance


def adapt_step(aux: Aux, chance: Tensor, wanted: float, largest: float) -> None:
    """Move the log step size towards that acceptance rate: fast at first, and never so slowly that it cannot follow."""
    aux["adapted"] = aux["adapted"] + 1
    gain = (2 * aux["adapted"].rsqrt()).clamp(min=0.05)
    aux["log_step"] = (aux["log_step"] + gain * (chance.mean() - wanted)).clamp(max=largest).to(gain.dtype)
