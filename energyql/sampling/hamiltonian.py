"""Batched HMC, MALA and Langevin for continuous layers, with an adapted step, metric and length of trajectory."""

import math

import torch
from torch import Tensor

from energyql.energy.state import State, align
from energyql.energy.target import Target
from energyql.energy.terms import slope
from energyql.ops.gait import Gait
from energyql.sampling.chart import Chart
from energyql.sampling.kernel import Aux, Kernel
from energyql.sampling.landscape import Flight, Landscape, displaced
from energyql.sampling.metric import first_metric, learn_metric
from energyql.sampling.taped import landscape

_MOST_LEAPS = 64
# For that many steps each chain tunes a step size of its own, which finds the scale however far off it is.
_SEARCHING = 24
# Steps in one compiled call, which cannot be interrupted.
_MOST_LEAPS_A_CALL = 2048


class Hamiltonian(Kernel):
    """The `summed` layers are summed out while the others move, and are then drawn given them."""

    wanted = 0.8
    gait = Gait(turns=1, leaps=1, log_step=0.0, jitter=0.7, shrink=5.0)

    def __init__(self, layers: tuple[str, ...], summed: tuple[str, ...] = ()) -> None:
        super().__init__(layers)
        self.summed = summed

    def init(self, target: Target, state: State) -> Aux:
        spread = Chart(state, self.layers).broad()[1]
        first = {"log_stride": torch.tensor(-1 - math.log(spread.shape[1]) / 4), "adapted": torch.zeros(())}
        return first | first_metric(spread)

    def leaps(self, aux: Aux) -> int:
        """Enough for a quarter of a turn, on average, in the widest direction."""
        length = 2.2 * max(1.0, float(aux["reach"]))
        return min(_MOST_LEAPS, math.ceil(length * math.exp(-float(aux["log_stride"]))))

    def stride(self, aux: Aux, steps: int) -> Gait:
        """For that many steps, with nothing adapted between them."""
        return self.gait._replace(turns=steps, leaps=self.leaps(aux), log_step=float(aux["log_stride"]))

    def run(self, target: Target, state: State, aux: Aux, generator: torch.Generator, steps: int) -> State:
        if not steps:
            return state
        if target.greedy:
            return super().run(target, state, aux, generator, steps)
        land = landscape(target, state, self.layers, self.summed)
        return self.arrived(
            target, state, self.advance(land, land.chart.point(state), aux, generator, steps), generator
        )

    def arrived(self, target: Target, state: State, point: Tensor, generator: torch.Generator) -> State:
        state = Chart(state, self.layers).placed(state, point, target.masks)
        return state.replace({name: target.conditional(state, name).draw(generator) for name in self.summed})

    def advance(self, land: Landscape, point: Tensor, aux: Aux, generator: torch.Generator, steps: int) -> Tensor:
        while steps:
            done, leaps = int(aux["adapted"]), self.leaps(aux)
            # The metric learns from one pair of states a chain in each round, so few chains need many rounds.
            turns = max(4 if leaps == 1 else 1, int(done * min(0.5, len(point) / 256))) if land.target.adapt else steps
            turns = min(steps, turns, max(1, _MOST_LEAPS_A_CALL // leaps))
            point, steps = self._round(land, point, aux, generator, turns), steps - turns
        return point

    def _round(self, land: Landscape, point: Tensor, aux: Aux, generator: torch.Generator, steps: int) -> Tensor:
        gait = self.stride(aux, steps)
        searching = land.target.adapt and float(aux["adapted"]) < _SEARCHING
        gait = gait._replace(slack=0.0, gain=1.5, wanted=0.65) if searching else gait
        factor = self.factor(land, aux)
        flight = land.fly(point, factor, gait, generator)
        if land.target.adapt:
            self._adapt(aux, flight, gait.turns, searching, land.free is None)
        return displaced(point, factor, flight.position)

    def factor(self, land: Landscape, aux: Aux) -> Tensor:
        """The metric, with held cells unable to move."""
        factor = aux["factor"]
        return factor if land.free is None else (factor if factor.dim() == 2 else factor.norm(dim=2)) * land.free

    def refusals(self, size: int) -> float:
        """The share of proposals that the step size aims to have refused."""
        return 1 - self.wanted

    def _adapt(self, aux: Aux, flight: Flight, turns: int, searching: bool, whole: bool) -> None:
        aux["adapted"] = aux["adapted"] + turns
        if searching:
            log_step = float(flight.log_step.median())
        else:
            # Refusals grow about as the cube of the step.
            wanted, seen = self.refusals(flight.position.shape[1]), 1 - float(flight.chances.mean()) / turns
            trust = min(1.0, max(0.03, flight.chances.numel() * turns / 256, 8 * turns / float(aux["adapted"])))
            log_step = float(aux["log_stride"]) + trust * math.log(1.25 * wanted / (seen + 0.25 * wanted)) / 3
        if whole or aux["factor"].dim() == 2:
            log_step += learn_metric(aux, flight.position, flight.gradient - flight.first_gradient, whole)
        aux["log_stride"] = torch.tensor(min(1.0, max(-40.0, log_step)))

    def step(self, target: Target, state: State, aux: Aux, generator: torch.Generator) -> State:
        """At temperature 0: the best of many step sizes down the gradient, stopping at bounds."""
        for name, unit in Chart(state, self.layers).units.items():
            with torch.enable_grad():
                start = state.feature(name).detach().requires_grad_()
                lowest = target.potential(state.probe({name: start}), near=[name])
                direction = slope(lowest, start, False) * target.masks.get(name, 1)
            best, start, lowest, (low, high) = start.detach(), start.detach(), lowest.detach(), unit.support()
            for power in range(24, -40, -2):
                trial = start - math.ldexp(1, power) * direction
                trial = trial if low is None else trial.clamp(low, high)
                potential = target.potential(state.probe({name: trial}), near=[name])
                best, lowest = torch.where(align(potential < lowest, trial), trial, best), potential.fmin(lowest)
            state = state.replace({name: torch.where(best == start, state[name], unit.value(best))})
        return state


class Mala(Hamiltonian):
    """One leap is a Metropolis-adjusted Langevin step."""

    wanted = 0.65
    gait = Hamiltonian.gait._replace(jitter=0.3)

    def leaps(self, aux: Aux) -> int:
        return 1


class Langevin(Mala):
    """x - e grad E + sqrt(2 e) noise, always taken unless the energy explodes."""

    gait = Gait(turns=1, leaps=1, log_step=0.0, slack=30.0)

    def refusals(self, size: int) -> float:
        """What MALA would refuse where the step widens a Gaussian's variance by 2%."""
        return min(0.3, 0.002 * math.sqrt(size))


class Glide(Hamiltonian):
    """Langevin with momentum, for training: the steps of a run are one trajectory, with one Metropolis test."""

    wanted = 0.75

    def leaps(self, aux: Aux) -> int:
        return 1

    def stride(self, aux: Aux, steps: int) -> Gait:
        return super().stride(aux, 1)._replace(leaps=steps)

    def advance(self, land: Landscape, point: Tensor, aux: Aux, generator: torch.Generator, steps: int) -> Tensor:
        return self._round(land, point, aux, generator, steps)
