"""What `sample` and `mcmc` do with a target: where chains start, and how long they run."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from energyql.energy.state import State
from energyql.energy.target import Target, conditioned
from energyql.errors import EnergyQLError
from energyql.sampling.annealing import Starts
from energyql.sampling.equilibrium import equilibrated, mixing_sweeps, warn_unmixed
from energyql.sampling.modes import initialised, scattered, started_from
from energyql.sampling.nuts import Nuts
from energyql.sampling.sweep import Sweep, draw_children, draw_factorised
from energyql.sampling.tempering import from_reservoir

# A schedule's temperature, and its values for input layers.
Level = tuple[float, Mapping[str, Tensor]]

_SWEEPS_A_LEVEL = 10
_MOST_DESCENT = 1000


def _descended(target: Target, state: State, sweep: Sweep) -> State:
    for _ in range(_MOST_DESCENT):
        before, state = state, sweep.run(target, state, 1)
        if all(torch.allclose(before[name], state[name], 1e-6, 1e-7) for name in target.layout.free):
            return state
    warn_unmixed(f"the descent was still moving after {_MOST_DESCENT} sweeps")
    return state


def _swept(target: Target, state: State, sweep: Sweep, steps: int) -> State:
    """Step sizes adapt in the first half only."""
    tuning = steps // 2 if any(sweep.aux) else 0
    return sweep.run(target, sweep.run(replace(target, adapt=True), state, tuning), steps - tuning)


def final_states(
    given: State,
    masks: Mapping[str, Tensor],
    count: int,
    init: Mapping[str, Tensor],
    levels: Sequence[Level],
    steps: int | None,
    generator: torch.Generator,
    starts: Starts,
    method: str | None,
) -> State:
    """`count` chains, taken through the levels. `given` has one row or that many; `init` has that many."""
    temperatures = {temperature for temperature, _ in levels}
    # Directed children sum to one only at temperature 1, and a value to start from must not be thrown away.
    keep = given.energy.spec.modelled if temperatures != {1.0} else list(init) if steps == 0 else ()
    target, state = conditioned(given, masks, levels[0][0], keep)
    scheduled, times = len(levels) > 1 or bool(levels[0][1]), count // given.rows
    if steps is None and not (scheduled or init or target.greedy):
        return draw_children(target, equilibrated(target, state, times, generator, starts, method), generator)
    target, state = target.repeat(times), state.repeat(times)
    children = {name: init[name] for name in target.layout.barren if name in init}
    if children:
        # The layers above are first drawn given these, which their own posterior does.
        inner, held = conditioned(state.with_rows({n: state[n] for n in given} | children, count), target.masks)
        held = initialised(inner, held, init, generator)
        init = dict(Sweep(inner, held, generator).run(inner, held, _SWEEPS_A_LEVEL)) | dict(init)
    state = initialised(target, state, init, generator)
    # Denoising learns the shares of modes only at high noise, so below that chains must take short steps and stay.
    denoised = any(f"levels/{name}" in state.energy.hints for name in levels[0][1]) and not state.energy.spec.kernels
    sweeps, swaps = dict[bool, Sweep](), {"hmc": "mala"} if denoised else {}
    for temperature, inputs in levels:
        level, state = replace(target, temperature=temperature), state.replace(inputs)
        sweep = sweeps[level.greedy] = sweeps.get(level.greedy) or Sweep(level, state, generator, swaps)
        if steps is not None or (scheduled and not level.greedy):
            sweep.readapt()
            usual = _SWEEPS_A_LEVEL * (10 if target.layout.sliding else 1)
            state = _swept(level, state, sweep, usual if steps is None else steps)
        elif level.greedy:
            state = _descended(level, state, sweep)
        else:
            needed, mixed = mixing_sweeps(level, state, sweep)
            state = sweep.run(level, state, 2 * needed)
            if not mixed:
                warn_unmixed(f"they remember their starts after {needed} sweeps")
    return draw_children(target, state, generator)


def along_trajectory(
    given: State,
    masks: Mapping[str, Tensor],
    temperature: float,
    count: int,
    frozen: Mapping[str, Tensor],
    reservoir: Mapping[str, Tensor],
    generator: torch.Generator,
) -> State:
    """Samples by swaps with the reservoir that trajectory tempering left."""
    if not reservoir or given or masks or temperature != 1:
        raise EnergyQLError('method="ptt" needs a model trained with method="ptt", no given, and temperature 1')
    target, blank = conditioned(given.with_rows({}, len(next(iter(reservoir.values())))), {})
    sweep = Sweep(target, blank, generator)
    state, share = from_reservoir(target, blank.replace(reservoir), frozen, sweep, count, 10 * _SWEEPS_A_LEVEL)
    state = state.select(torch.randperm(count, generator=generator, device=state.like.device))
    if share < 0.05:
        warn_unmixed("the model has moved too far from its frozen copy")
    return draw_children(target, state, generator)


def long_chains(
    target: Target, state: State, draws: int, warmup: int, generator: torch.Generator, starts: Starts
) -> dict[str, Tensor]:
    """Layer name to [chains, draws, shape]. Chains start apart, so that R-hat can see a mode that traps some."""
    chosen = not state.energy.spec.kernels.keys().isdisjoint(target.layout.sliding)
    sweep = Sweep(target, state, generator, {} if chosen else {"hmc": "nuts"})
    sets = [dict(scattered(target, state, generator)), dict(draw_factorised(target, state, generator)), *starts]
    state = started_from(target, state, sets[: state.rows], sweep)
    state = sweep.run(replace(target, adapt=True), state, warmup)
    names = [name for name in state.energy.spec.modelled if name in (*target.layout.free, *target.layout.barren)]
    kernel = sweep.kernels[0] if len(sweep.kernels) == 1 else None
    if isinstance(kernel, Nuts):
        visited = draw_children(
            target.repeat(draws), kernel.visit(target, state, sweep.aux[0], generator, draws), generator
        )
        return {name: visited[name].unflatten(0, (state.rows, draws)) for name in names}
    trace = {name: state[name].new_empty(state.rows, draws, *state[name].shape[1:]) for name in names}
    for draw in range(draws):
        state = draw_children(target, sweep.run(target, state, 1), generator)
        for name in names:
            trace[name][:, draw] = state[name]
    return trace
