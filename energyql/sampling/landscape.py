"""The potential of some continuous layers in a chart, and Hamiltonian trajectories on it, in plain torch."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from energyql.energy.state import State
from energyql.energy.target import Target
from energyql.energy.terms import slope
from energyql.ops.gait import Gait
from energyql.sampling.chart import Chart, free_sum
from energyql.sampling.kernel import metropolis


class Flight(NamedTuple):
    """For each chain, in coordinates that are zero at its start and have unit mass."""

    position: Tensor
    gradient: Tensor
    first_gradient: Tensor
    potential: Tensor
    chances: Tensor
    log_step: Tensor


def displaced(origin: Tensor, factor: Tensor, position: Tensor) -> Tensor:
    """`factor` is a scale for each coordinate, [rows or 1, size], or a matrix, [1, size, size]."""
    return torch.addcmul(origin, position, factor) if factor.dim() == 2 else torch.addmm(origin, position, factor[0].T)


class Landscape:
    def __init__(self, target: Target, state: State, names: Sequence[str], summed: Sequence[str] = ()) -> None:
        self.target, self.state, self.summed = target, state, summed
        self.chart = Chart(state, names)
        self.free = self.chart.free(state, target.masks)

    def potential(self, point: Tensor) -> Tensor:
        features, stretch = self.chart.features(point)
        near = [*features, *self.summed]
        return self.target.potential(self.state.probe(features), self.summed, near) - free_sum(stretch, self.free)

    def _slope(self, origin: Tensor, factor: Tensor, position: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            probe = position.detach().requires_grad_()
            potential = self.potential(displaced(origin, factor, probe))
            return potential.detach().double(), slope(potential, probe, False)

    def fly(self, origin: Tensor, factor: Tensor, gait: Gait, generator: torch.Generator) -> Flight:
        position, like = torch.zeros_like(origin), origin[:, :1]
        potential, gradient = self._slope(origin, factor, position)
        first, chances, log_step = gradient, torch.zeros_like(like[:, 0]), torch.zeros_like(like[:, 0]) + gait.log_step
        for _ in range(gait.turns):
            drawn = torch.randn(origin.shape, generator=generator, dtype=like.dtype, device=like.device)
            usual, rare = torch.rand((2, len(like)), generator=generator, dtype=like.dtype, device=like.device)
            step = (log_step - usual * gait.jitter - (rare < gait.rarely) * rare * gait.shrink / gait.rarely).exp()
            step, moved, momentum, after, force = step[:, None], position, drawn, potential, gradient
            for leap in range(gait.leaps):
                momentum = torch.addcmul(momentum, step, force, value=-1 if leap else -0.5)
                moved = torch.addcmul(moved, step, momentum)
                after, force = self._slope(origin, factor, moved)
            momentum = torch.addcmul(momentum, step, force, value=-0.5)
            ratio = potential - after + (drawn.double().square() - momentum.double().square()).sum(1) / 2
            # A chain that starts where the energy is undefined takes any state where it is defined.
            ratio = torch.where(potential < math.inf, ratio, torch.where(after < math.inf, 0, -math.inf))
            chosen = metropolis(ratio + gait.slack, torch.ones_like(like), torch.zeros_like(like), generator)[0] > 0
            position, gradient = torch.where(chosen, moved, position), torch.where(chosen, force, gradient)
            potential = torch.where(chosen[:, 0], after, potential)
            chance = ratio.nan_to_num(-math.inf).clamp(max=0).exp().to(like.dtype)
            chances, log_step = chances + chance, log_step + gait.gain * (chance - gait.wanted)
        return Flight(position, gradient, first, potential, chances, log_step)
