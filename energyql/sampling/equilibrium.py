"""Running chains until they have mixed, and turning to annealing or tempering where they will not."""

import math
import warnings
from dataclasses import replace

import torch
from torch import Tensor

from energyql.energy.state import State
from energyql.energy.target import Target
from energyql.errors import MixingWarning
from energyql.sampling.annealing import Annealer, Starts, interval
from energyql.sampling.modes import flat_features, joined, scattered, started_from
from energyql.sampling.sweep import Sweep, draw_factorised
from energyql.sampling.tempering import RUNGS, first_ladder, temper

# Work in the microseconds of `Sweep.cost`.
_PROBING, _ANNEALING, _RUNNING = 6e5, 2e6, 1e7
_FEWEST_SWEEPS, _MOST_SWEEPS = 16, 8192
_PROBE_ROWS = 32
# Chains that follow a gradient forget their starts long before they have filled the narrow tails.
_SETTLING = 256
# About as long as training's chains live. In far longer runs the simplest modes take over.
_FROM_NOISE = 80


def warn_unmixed(why: str) -> None:
    advice = "the shares of their modes may be wrong. Pass steps= to choose the number of sweeps yourself"
    warnings.warn(f"the chains have not mixed ({why}); {advice}", MixingWarning, stacklevel=4)


def memory(earliest: Tensor, earlier: Tensor, later: Tensor) -> float:
    """How much chains remember, as a correlation less its noise. Each snapshot is [rows, chains, features].

    Slow directions are found from the first two snapshots and measured on the last two, so noise cannot pose as one.
    """
    first, second, third = (part - part.mean(1, keepdim=True) for part in (earliest, earlier, later))
    spread = (first.square() + second.square() + third.square()).mean(1, keepdim=True)
    # Features are scaled alike, but one that hardly ever moves is not blown up.
    scale = (spread + 0.01 * spread.mean() + 1e-30).rsqrt()
    first, second, third = (part.mul(scale).flatten(0, 1).double() for part in (first, second, third))
    lasting = first + second
    directions = torch.linalg.eigh(lasting @ lasting.T)[1][:, -3:].T @ lasting
    pairs = [(second @ direction, third @ direction) for direction in directions] + [(second, third)]
    found = [(a * b).sum() / (a.norm() * b.norm() + 1e-30) for a, b in pairs]
    return float(max(found)) - 1.5 / math.sqrt(len(first) - len(earliest))


def mixing_sweeps(target: Target, state: State, sweep: Sweep, starts: Starts = (), least: int = 0) -> tuple[int, bool]:
    """How many sweeps chains take to forget starts from far and wide, and whether they did within the cap."""
    some = torch.linspace(0, state.rows - 1, min(state.rows, _PROBE_ROWS), device=state.like.device).long()
    affordable = int(_PROBING / 256 / (sweep.cost(target, 1024) / 1024))
    chains = max(4, min(256, max(16, affordable)) // len(some))
    probes, tried = state.select(some).repeat(chains), replace(target.select(some).repeat(chains), adapt=True)
    probes = scattered(tried, probes, sweep.generator)
    if starts and state.rows == 1:
        half = torch.arange(chains // 2)
        probes = joined([probes.select(half), started_from(tried.select(half), probes.select(half), starts, sweep)])
        tried = tried.select(torch.zeros(probes.rows, dtype=torch.long))
    most = min(_MOST_SWEEPS, max(4 * _FEWEST_SWEEPS, _PROBING / sweep.cost(tried, probes.rows)))
    snapshots: list[Tensor] = []
    gaps, done = [], 0
    while done < most:
        steps = max(done, _FEWEST_SWEEPS // 4)
        probes, done = sweep.run(tried, probes, steps), done + steps
        snapshots = [*snapshots[-2:], flat_features(tried, probes).unflatten(0, (len(some), -1))]
        gaps.append(tried.gap(probes))
        if len(snapshots) == 3 and done >= min(least, most) and memory(*snapshots) < 0.1:
            drift = gaps[-1] - gaps[-2]
            if drift.mean().abs() <= 3 * drift.std() / len(drift) ** 0.5 + 1e-6:
                return done, True
    return done, False


def equilibrated(
    target: Target, state: State, count: int, generator: torch.Generator, starts: Starts = (), method: str | None = None
) -> State:
    """That many draws for each row of the state."""
    many, blank = target.repeat(count), state.repeat(count)
    if not target.layout.free:
        return blank
    sweep = Sweep(many, blank, generator)
    blocks = target.layout.blocks
    if len(blocks) == 1 and (target.layout.summed or blocks[0].kernel == "enumeration"):
        return sweep.run(many, blank, 1)
    affordable = max(_FEWEST_SWEEPS, int(_RUNNING / sweep.cost(many, blank.rows)))
    if method == "pt":
        return _tempered(target, state, count, generator, starts)
    steps, mixed = mixing_sweeps(target, state, sweep, starts, _SETTLING * bool(target.layout.sliding))
    if mixed:
        return sweep.run(many, draw_factorised(many, blank, generator), max(steps, min(2 * steps, affordable)))
    if target.layout.neural and not target.layout.narrow:
        # Annealing stands no chance here, and training taught the net to lead chains down from noise.
        warn_unmixed(f"they remember their starts after {steps} sweeps")
        sweep = Sweep(many, blank, generator)
        start = sweep.run(replace(many, adapt=True), draw_factorised(many, blank, generator), _FROM_NOISE // 2)
        return sweep.run(many, start, _FROM_NOISE // 2)
    each = sweep.cost(target, 1024) / 1024
    chains = int(min(4096, max(8, min(64, _ANNEALING / 256 / each), _ANNEALING / 2048 / each)))
    annealer = Annealer(target, state, generator, max(8, chains // state.rows))
    annealer.prepare(starts)
    result = annealer.run(0.1, _ANNEALING)
    width = sum(interval(*result.estimates())[1:])
    effective = float((1 / result.forward.softmax(1).square().sum(1)).mean())
    if width > 0.5 or effective < annealer.chains / 5:
        warn_unmixed(f"they remember their starts after {steps} sweeps, and annealing leaves log Z open by {width:.2g}")
        # Weights that uneven would pick the same few states, so start from where training's chains were.
        start = (
            started_from(many, blank, starts, sweep)
            if starts and state.rows == 1
            else result.resampled(count, generator, False)
        )
        return sweep.run(many, start, min(2 * steps, affordable))
    # These sweeps only part chains that were drawn from one annealed state.
    return sweep.run(many, result.resampled(count, generator), min(steps, max(_FEWEST_SWEEPS, affordable // 10)))


def _tempered(target: Target, state: State, count: int, generator: torch.Generator, starts: Starts) -> State:
    """The top rung of parallel tempering, once it holds only states that came up from the reference."""
    annealer = Annealer(target, state, generator, 128)
    annealer.prepare(starts)
    rungs, ladder = target.repeat(RUNGS * count), first_ladder(state.like)
    chains = draw_factorised(rungs, state.repeat(RUNGS * count), generator)
    sweep, fresh = Sweep(rungs, chains, generator), torch.zeros(chains.rows, dtype=torch.bool, device=state.like.device)
    most = int(max(64, min(2048, _RUNNING / (1000 + 8 * sweep.cost(rungs, chains.rows)))))
    renewals = 0
    for done in range(most):
        chains, origin = temper(replace(rungs, adapt=done < 32), chains, sweep, annealer.mixture, ladder, 4)
        fresh[:count] = done >= 32
        fresh = fresh[origin]
        if fresh[-count:].float().mean() > 0.9:
            renewals, fresh = renewals + 1, torch.zeros_like(fresh)
            if renewals == 3:
                break
    else:
        warn_unmixed(f"too few states climbed the ladder in {most} rounds")
    return chains.select(torch.arange(chains.rows - count, chains.rows))
