"""Batched HMC and MALA for continuous layers. Trajectories reflect at bounds, which keeps the draws exact."""

import math

import torch
from torch import Tensor

from energyql import ops
from energyql.energy.state import State, align, row_sum
from energyql.energy.target import Target
from energyql.energy.terms import slope
from energyql.energy.units.continuous import Continuous
from energyql.errors import EnergyQLError
from energyql.sampling.kernel import Aux, Kernel, adapt_step, metropolis


def _reflect(position: Tensor, momentum: Tensor, low: Tensor | None, high: Tensor | None) -> tuple[Tensor, Tensor]:
    if low is None:
        return position, momentum
    if high is None:
        return low + (position - low).abs(), torch.where(position < low, -momentum, momentum)
    phase = (position - low) % (2 * (high - low))
    back = phase > high - low
    return torch.where(back, 2 * high - low - phase, low + phase), torch.where(back, -momentum, momentum)


class Hamiltonian(Kernel):
    leaps, wanted = 10, 0.8

    def init(self, target: Target, state: State) -> Aux:
        unit = state.unit(self.layers[0])
        if not isinstance(unit, Continuous):
            raise EnergyQLError(
                f"no built-in kernel knows the values of the unit '{unit.layer.unit}'; supply one as a plugin"
            )
        low, high = unit.layer.bounds or (0, 1)
        scale = state.like.new_full((1, *unit.layer.shape), high - low)
        return {"log_step": state.like.new_full((), -2.0), "adapted": state.like.new_zeros(()), "scale": scale}

    def _potential(self, target: Target, state: State, position: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            probe = position.detach().requires_grad_()
            potential = target.potential(state.probe({self.layers[0]: probe}), near=self.layers)
            return potential.detach().double(), slope(potential, probe, False)

    def step(self, target: Target, state: State, aux: Aux, generator: torch.Generator) -> State:
        (name,) = self.layers
        unit, start = state.unit(name), state.feature(name)
        assert isinstance(unit, Continuous)
        scale = aux["scale"] * target.masks[name] if name in target.masks else aux["scale"]
        before, gradient = self._potential(target, state, start)
        if target.greedy:
            end = self._descend(target, state, before, gradient * scale**2, unit)
            return state.replace({name: torch.where(end == start, state[name], unit.value(end))})
        # Jitter breaks the resonance of a fixed trajectory length, and lets some steps through narrow places.
        step = scale * align(
            aux["log_step"].exp() * (0.2 + 1.3 * ops.uniform(before.to(start.dtype), generator)), start
        )
        momentum = torch.randn(start.shape, generator=generator, dtype=start.dtype, device=start.device)
        kinetic, position, after, first_gradient = row_sum(momentum.square().double()) / 2, start, before, gradient
        for _ in range(self.leaps):
            momentum = momentum - step * gradient / 2
            position, momentum = _reflect(position + step * momentum, momentum, *unit.support())
            after, gradient = self._potential(target, state, position)
            momentum = momentum - step * gradient / 2
        log_ratio = before + kinetic - after - row_sum(momentum.square().double()) / 2
        proposal = torch.where(position == start, state[name], unit.value(position))
        kept, chance = metropolis(log_ratio, proposal, state[name], generator)
        if target.adapt:
            adapt_step(aux, chance, self.wanted, 1.0)
            if state.rows >= 8:
                # For a Gaussian, sqrt(spread of x / spread of the gradient) is its scale, settled or not.
                seen = (start.std(0, keepdim=True) / first_gradient.std(0, keepdim=True)).sqrt()
                seen = torch.where(seen.isfinite() & (seen > 0), seen, aux["scale"]).minimum(3 * start.std(0) + 1e-30)
                aux["scale"] = aux["scale"] ** 0.9 * seen.maximum(aux["scale"] / 10) ** 0.1
        return state.replace({name: kept})

    def _descend(self, target: Target, state: State, before: Tensor, direction: Tensor, unit: Continuous) -> Tensor:
        """The best of many step sizes down the gradient."""
        start, (low, high) = state.feature(self.layers[0]), unit.support()
        best = start
        for power in range(4, -24, -2):
            trial = start - math.ldexp(1, power) * direction
            trial = trial if low is None else trial.clamp(low, high)
            potential = target.potential(state.probe({self.layers[0]: trial}), near=self.layers).double()
            best, before = torch.where(align(potential < before, trial), trial, best), potential.fmin(before)
        return best


class Mala(Hamiltonian):
    """One leap is a Metropolis-adjusted Langevin step."""

    leaps, wanted = 1, 0.574
