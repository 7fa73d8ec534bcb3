"""Replica exchange: between rungs on the path from a reference (PT), or with a frozen copy of the model (PTT)."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from energyql import ops
from energyql.energy.state import State
from energyql.energy.target import Target
from energyql.sampling.kernel import metropolis
from energyql.sampling.modes import Mixture, log_mass
from energyql.sampling.sweep import Sweep, draw_factorised

RUNGS = 8


def first_ladder(like: Tensor) -> dict[str, Tensor]:
    betas = torch.linspace(0, 1, RUNGS, dtype=torch.float64, device=like.device)
    return {"betas": betas, "refusals": torch.full_like(betas[1:], 0.5)}


def temper(
    target: Target, state: State, sweep: Sweep, mixture: Mixture, ladder: dict[str, Tensor], steps: int
) -> tuple[State, Tensor]:
    """One round of parallel tempering on rows [rungs * chains], coldest last. Also returns where each row came from.

    Each row has a component of the mixture as its reference, redrawn every round, so the rung at beta = 0 proposes
    every mode. While `target.adapt` holds, the rungs move so that all swaps are refused equally often.
    """
    betas, generator = ladder["betas"], sweep.generator
    chains = state.rows // len(betas)
    beta = betas.repeat_interleave(chains)
    fit = mixture.log_densities(target, state) * (1 - beta[:, None])
    fit[:chains] = 0
    rungs = mixture.assigned(target, ops.draw_softmax(fit, generator)).at(beta)
    fresh = draw_factorised(rungs, state, generator)
    state = state.replace({name: torch.cat([fresh[name][:chains], state[name][chains:]]) for name in target.layout.free})
    state = sweep.run(rungs, state, steps)
    gap = (rungs.gap(state) - log_mass(rungs, state)).view(len(betas), chains)
    origin = torch.arange(state.rows, device=gap.device).view_as(gap)
    refusals = []
    # Going up the ladder in one pass lets a fresh state reach the top within a round.
    for low in range(len(betas) - 1):
        pair = origin[low : low + 2].T
        excess = gap.view(-1)[pair]
        log_ratio = (betas[low + 1] - betas[low]) * (excess[:, 1] - excess[:, 0])
        kept, chance = metropolis(log_ratio, pair.flip(1), pair, generator)
        origin[low : low + 2] = kept.T
        refusals.append(1 - chance.mean())
    if target.adapt:
        ladder["refusals"] = ladder["refusals"].lerp(torch.stack(refusals), 0.5)
        barrier = np.concatenate([[0], np.cumsum(ladder["refusals"].cpu().numpy() + 0.02)])
        even = np.interp(np.linspace(0, barrier[-1], len(betas)), barrier, betas.cpu().numpy())
        ladder["betas"] = betas.lerp(betas.new_tensor(even), 0.3)
    return state.select(origin.view(-1)), origin.view(-1)


def exchange(
    target: Target, state: State, frozen: Mapping[str, Tensor], offered: State, generator: torch.Generator
) -> tuple[State, State, Tensor]:
    """Swap rows between the model's chains and samples of its frozen copy. Returns both, and the chances of a swap.

    The layout's first block is summed out of the test, so it must be redrawn before it is read.
    """
    summed, rows = target.layout.summed, state.rows
    both = state.with_rows({name: torch.cat([state[name], offered[name]]) for name in state}, 2 * rows)
    twice = target.select(torch.zeros(2 * rows, dtype=torch.long))
    change = twice.potential(both, summed).double() - twice.potential(both.with_params(frozen), summed).double()
    pair = torch.arange(2 * rows, device=change.device).view(2, rows).T
    kept, chance = metropolis(change[:rows] - change[rows:], pair.flip(1), pair, generator)
    return both.select(kept[:, 0]), both.select(kept[:, 1]), chance


def from_reservoir(
    target: Target, reservoir: State, frozen: Mapping[str, Tensor], sweep: Sweep, count: int, rounds: int, steps: int
) -> tuple[State, float]:
    """Samples of the model from a reservoir of its frozen copy's, and the mean chance of a swap."""

    def some() -> State:
        order = torch.randperm(max(count, reservoir.rows), generator=sweep.generator, device=reservoir.like.device)
        return reservoir.select(order[:count] % reservoir.rows)

    state, chance = some(), reservoir.like.new_ones(1)
    for _ in range(rounds):
        state, _, chance = exchange(target, state, frozen, some(), sweep.generator)
        state = sweep.run(target, state, steps)
    return state, float(chance.mean())
