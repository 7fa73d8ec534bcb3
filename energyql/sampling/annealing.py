"""Annealed importance sampling (Neal 2001), forward and in reverse, along the path from a reference to the target."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from energyql.energy.state import State
from energyql.energy.target import Target
from energyql.errors import InfinitePartitionError
from energyql.sampling.modes import Survey, joined, log_mass, own_reference, scattered, started_from
from energyql.sampling.sweep import Sweep, draw_factorised

Starts = Sequence[Mapping[str, Tensor]]

_SEGMENTS = 32
_FIRST_STEPS = 4 * _SEGMENTS
# A mode whose share of Z is below exp(-this), with room for error, gets no more chains.
_NEGLIGIBLE = 12.0


def log_mean_exp(log_weights: Tensor) -> tuple[Tensor, Tensor]:
    """Along the last axis: the log of the mean weight, and the variance of that."""
    count = log_weights.shape[-1]
    shares = log_weights.softmax(-1)
    return log_weights.logsumexp(-1) - math.log(count), (count * shares.square().sum(-1) - 1).clamp(min=0) / (count - 1)


@dataclass(frozen=True)
class Annealed:
    """Each chain's estimate of log Z, [rows, chains], and the states that the forward chains reached."""

    forward: Tensor
    reverse: Tensor
    ends: State

    def estimates(self) -> tuple[Tensor, Tensor]:
        """[2, rows] each: the forward and the reverse estimate, and their variances."""
        (up, up_variance), (down, down_variance) = log_mean_exp(self.forward), log_mean_exp(-self.reverse)
        return torch.stack([up, -down]), torch.stack([up_variance, down_variance])

    def resampled(self, count: int, generator: torch.Generator, weighed: bool = True) -> State:
        """That many states a row, drawn by weight or evenly."""
        return self.ends.select(
            _by_weight(self.forward if weighed else torch.zeros_like(self.forward), count, generator)
        )


def _by_weight(log_weights: Tensor, count: int, generator: torch.Generator) -> Tensor:
    rows, chains = log_weights.shape
    picked = torch.multinomial(log_weights.softmax(1), count, replacement=True, generator=generator)
    return (picked + chains * torch.arange(rows, device=picked.device)[:, None]).reshape(-1)


def interval(values: Tensor, variances: Tensor, posterior: bool = False) -> tuple[Tensor, float, float]:
    """From `Annealed.estimates`: each row's value, and how far their mean may lie below and above."""
    means, errors = values.mean(1), 2.5 * variances.sum(1).sqrt() / values.shape[1]
    if (means[0] - means[1]).abs() > errors.norm():
        # One run has missed some mass, or the chains of many rows are too few. Believe what gives the lower likelihood.
        rows = values[means.argmin() if posterior and values.shape[1] > 1 else means.argmax()]
    else:
        weight = (variances.sum(1).flip(0) + 1e-12) / (variances.sum() + 2e-12)
        rows = weight @ values
    return rows, float(rows.mean() - (means - errors).min()), float((means + errors).max() - rows.mean())


class Annealer:
    """Estimates log Z for each row of a state, whose rows may observe different things."""

    def __init__(self, target: Target, state: State, generator: torch.Generator, chains: int) -> None:
        self.chains, self.rows = chains, state.rows
        self.target, self.blank = target.repeat(chains), state.repeat(chains)
        self.sweep, self.generator = Sweep(self.target, self.blank, generator), generator
        self.knots = np.linspace(0, 1, _SEGMENTS + 1)
        self.mixture = self.broad = own_reference(target, state)
        self.diffuse = False
        self.known: State | None = None

    def prepare(self, starts: Starts = (), thin: int = 4) -> None:
        """Match the reference to where chains go: from `starts` if there are any, and from a quick anneal."""
        target = replace(self.target, adapt=True)
        pilot = self._run(self.mixture.assigned(target, torch.empty(0)), None, np.linspace(0, 1, 16 * thin + 1))[0]
        if self.rows > 1:
            self.mixture = Survey(target, pilot, self.sweep, thin).of_rows(self.chains)
            return
        typical = [pilot]
        if starts:
            self.known = self.sweep.run(target, started_from(target, self.blank, starts, self.sweep), 16 * thin)
            typical = [self.known, pilot.select(torch.arange(self.chains // 4))]
        scouts = self.sweep.run(target, scattered(target, self.blank, self.generator), 16 * thin)
        everyone = joined([*typical, scouts.select(torch.arange(self.chains // 2))])
        spread = target.select(torch.zeros(everyone.rows, dtype=torch.long))
        survey = Survey(spread, everyone, self.sweep, thin)
        self.mixture, self.diffuse = survey.mixture(typical[0].rows)
        self.mixture = self.mixture.select(torch.arange(min(len(self.mixture), self.chains // 2)))
        self.broad = survey.of_groups([torch.arange(typical[0].rows)])

    def _run(self, target: Target, state: State | None, betas: np.ndarray) -> tuple[State, Tensor]:
        """Follow the betas, from a state or from the reference. Returns the gap before each change of beta."""
        state = draw_factorised(target, self.blank, self.generator) if state is None else state
        first = target.gap(state)[None]
        state, gaps = self.sweep.trace(target, state, first.new_tensor(betas[1:].copy())[:, None])
        return state, torch.cat([first, gaps[:-1]])

    def _log_weights(self, target: Target, state: State, gaps: Tensor, betas: np.ndarray) -> Tensor:
        return log_mass(target, state) - gaps.new_tensor(np.abs(np.diff(betas))) @ gaps

    def _credit(self, state: State) -> Tensor:
        """[chains, components]: modes may overlap, so each state's mass is shared among the components."""
        return self.mixture.log_densities(self.target, state).log_softmax(1) + math.log(len(self.mixture))

    def once(self, steps: int) -> Annealed:
        """Anneal up and down in about that many steps, and learn a better schedule and mixture for next time."""
        each = max(1, steps // _SEGMENTS)
        betas = np.interp(np.linspace(0, _SEGMENTS, each * _SEGMENTS + 1), np.arange(_SEGMENTS + 1), self.knots)
        everyone = torch.arange(self.blank.rows, device=self.blank.like.device)
        several = self.rows == 1 and len(self.mixture) > 1
        component = everyone % len(self.mixture) if self.rows == 1 else everyone // self.chains
        if several and self.diffuse:
            component = torch.where(everyone % 2 == 0, 0, 1 + everyone // 2 % (len(self.mixture) - 1))
        target = self.mixture.assigned(self.target, component)
        ends, gaps = self._run(target, None, betas)
        forward = self._log_weights(target, ends, gaps, betas)
        first_alone = log_mean_exp(forward[component == 0])[0]
        if several:
            shares = torch.bincount(component)[component] * len(self.mixture) / self.chains
            forward = forward + self._credit(ends)[everyone, component] - shares.log()
        forward = forward.view(self.rows, self.chains)
        if not forward.amax(1).isfinite().all():
            raise InfinitePartitionError("annealing ran off to infinity: Z is infinite, or a term is undefined")

        start = ends.select(_by_weight(forward, self.chains, self.generator))
        if self.known is not None and self.diffuse and not several:
            start = joined([start.select(everyone[::2]), self.known.select(everyone[1::2])])
        start = self.sweep.run(self.target, start, each)
        credit = forward.new_zeros(())
        if several:
            credits = self._credit(start)
            back = torch.multinomial(credits.softmax(1), 1, generator=self.generator)[:, 0]
            target, credit = self.mixture.assigned(self.target, back), credits[everyone, back]
        reverse = self._log_weights(target, start, self._run(target, start, betas[::-1])[1], betas[::-1]) + credit
        self._learn(gaps, forward.reshape(-1), first_alone, ends, component)
        return Annealed(forward, reverse.view(self.rows, self.chains), ends)

    def _prune(self, forward: Tensor, first_alone: Tensor, ends: State, component: Tensor, noise: Tensor) -> Tensor:
        """Drop the components that hold no mass of their own. Returns the chains of those that stay."""
        members = [component == number for number in range(len(self.mixture))]
        mass = torch.stack([forward[own].logsumexp(0) for own in members])
        if self.diffuse:
            # The broad component may well reach a stray's mode by itself, so only one that rivals all it found stays.
            matters = mass - math.log(self.chains) > first_alone - 1
            matters[0] = True
        else:
            matters = mass + torch.stack([noise[own].mean() for own in members]) > mass.max() - _NEGLIGIBLE
        loyal = (self._credit(ends).argmax(1) == component)[matters[component]].float().mean()
        # Where chains cross between the modes, narrow references only hold them back.
        crossing = not self.diffuse and loyal < 0.7
        self.mixture, self.diffuse = (
            self.broad if crossing else self.mixture.select(matters),
            self.diffuse or bool(crossing),
        )
        return matters[component]

    def _learn(self, gaps: Tensor, forward: Tensor, first_alone: Tensor, ends: State, component: Tensor) -> None:
        means = gaps.unflatten(0, (_SEGMENTS, -1)).mean(1)
        groups = means.new_zeros(_SEGMENTS, len(self.mixture)).index_add_(1, component, means) / torch.bincount(
            component
        )
        scatter = (means - groups[:, component]).square()
        if self.rows == 1 and len(self.mixture) > 1:
            scatter = scatter[
                :,
                self._prune(
                    forward, first_alone, ends, component, forward.new_tensor(np.diff(self.knots)) @ scatter.sqrt()
                ),
            ]
        # Steps go where chains disagree for longest, which is where the weights gain their variance.
        length = scatter.mean(1).sqrt().nan_to_num(0, 0).cpu().numpy() * np.diff(self.knots)
        distance = np.concatenate([[0], np.cumsum(length + (0.5 * length.sum() + 1e-12) * np.diff(self.knots))])
        self.knots = np.interp(np.linspace(0, distance[-1], _SEGMENTS + 1), distance, self.knots)

    def run(self, width: float, microseconds: float) -> Annealed:
        """Lengthen the anneal until the interval is that narrow, or about that much work is spent."""
        left, steps = microseconds / self.sweep.cost(self.target, self.blank.rows) / 2, _FIRST_STEPS
        steps = int(min(steps, max(_SEGMENTS, left / 3)))
        self.once(steps)
        left -= steps
        while True:
            steps = int(max(_SEGMENTS, 4 * steps if 12 * steps < left else left))
            result = self.once(steps)
            left -= steps
            if left < 2 * steps or sum(interval(*result.estimates())[1:]) < width:
                return result
