"""Replica exchange: between rungs on the path from a reference (PT), or with a frozen copy of the model (PTT)."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from energyql import ops
from energyql.energy.state import State
from energyql.energy.target import Target
from energyql.sampling.kernel import metropolis
from energyql.sampling.modes import Mixture, joined, log_mass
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
    state = state.replace(
        {name: torch.cat([fresh[name][:chains], state[name][chains:]]) for name in target.layout.free}
    )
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


def _change(target: Target, state: State, frozen: Mapping[str, Tensor]) -> Tensor:
    """[rows]: how much the potential has risen since the copy was frozen, with the layout's first block summed out."""
    summed = target.layout.summed
    return target.potential(state, summed).double() - target.potential(state.with_params(frozen), summed).double()


def exchange(
    target: Target, state: State, frozen: Mapping[str, Tensor], offered: State, generator: torch.Generator
) -> tuple[State, Tensor]:
    """Let the model's chains swap with samples of its frozen copy. Also returns the chances of a swap."""
    both, rows = joined([state, offered]), state.rows
    change, own = _change(target, both, frozen), torch.arange(rows, device=state.like.device)
    kept, chance = metropolis(change[:rows] - change[rows:], own + rows, own, generator)
    return both.select(kept), chance


def weighed(target: Target, reservoir: State, frozen: Mapping[str, Tensor]) -> tuple[Tensor, float]:
    """The weights that make a frozen copy's samples the model's, and the share of them that counts."""
    weights = _change(target, reservoir, frozen).neg().softmax(0)
    return weights, float(1 / weights.square().sum() / reservoir.rows)


def from_reservoir(
    target: Target, reservoir: State, frozen: Mapping[str, Tensor], sweep: Sweep, count: int, steps: int
) -> tuple[State, float]:
    """Samples of the model from a reservoir of its frozen copy's, and the share of the reservoir that they rest on."""
    weights, share = weighed(target, reservoir, frozen)
    # Evenly spaced picks add the least noise to the shares of modes, which every later copy inherits.
    points = (torch.arange(count, device=weights.device) + ops.uniform(weights[0], sweep.generator)) / count
    picked = torch.searchsorted(weights.cumsum(0), points).clamp(max=reservoir.rows - 1)
    return sweep.run(target, reservoir.select(picked), steps), share
