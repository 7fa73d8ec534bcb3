"""The chains that training keeps: shared persistent ones, tempered ones, and one for each row of the data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from energyql.energy.state import State, align
from energyql.energy.target import Target, conditioned
from energyql.io.checkpoint import prefixed, under
from energyql.sampling import tempering
from energyql.sampling.equilibrium import equilibrated
from energyql.sampling.modes import Mixture, Survey, imputed, initialised, joined, scattered
from energyql.sampling.sweep import Sweep
from energyql.training.task import Knobs, Task

# A move that goes before the sweeps.
Move = Callable[[Target, State], State]

# After the first updates a net changes slowly, and its sampler is adapted only now and then.
_ALWAYS_ADAPT, _ADAPT_EVERY = 32, 4
# On a tape, only every so many updates adapt and check the guards.
TENDED_EVERY = 16
# Updates between surveys of the modes, which give parallel tempering its references.
_SURVEY_EVERY = 64
_RESERVOIR, _WEIGH_EVERY = 8192, 16
# Trajectory tempering freezes a new copy below that swap rate. It goes back, and slows down, if the new reservoir
# would rest on less than that share of the old.
_FREEZE_BELOW, _RETREAT_BELOW = 0.3, 0.1


def tended(update: int) -> bool:
    return update < _ALWAYS_ADAPT or update % TENDED_EVERY == 0


def _kept(target: Target, state: State) -> dict[str, Tensor]:
    """What a chain must remember: a sweep redraws the summed block first."""
    return {name: state[name] for name in target.layout.free if name not in target.layout.summed}


def stored_sweep(task: Task, key: str, target: Target, state: State) -> Sweep:
    """A sweep whose step sizes live in the store."""
    if (key, target.layout) not in task.sweeps:
        chosen = not task.energy.spec.kernels.keys().isdisjoint(target.layout.sliding)
        swaps = {"nuts": "hmc"} if chosen or not target.layout.neural else {"hmc": "glide"}
        made = Sweep(target, state, task.generator, swaps)
        task.sweeps[key, target.layout] = made, made.aux
    sweep, fresh = task.sweeps[key, target.layout]
    sweep.aux = [dict(aux) for aux in fresh]
    for kernel, aux in zip(sweep.kernels, sweep.aux, strict=True):
        kept = under(f"aux/{key}/{kernel.layers[0]}", task.store) if aux else {}
        # What Python reads stays on the host, wherever a checkpoint was loaded to.
        aux |= {name: value.to(aux.get(name, value).device) for name, value in kept.items()}
    return sweep


def _keep_aux(task: Task, key: str, sweep: Sweep) -> None:
    for kernel, aux in zip(sweep.kernels, sweep.aux, strict=True):
        task.store |= prefixed(f"aux/{key}/{kernel.layers[0]}", aux)


def advanced(task: Task, key: str, target: Target, state: State, steps: int) -> State:
    sweep = stored_sweep(task, key, target, state)
    adapt = task.update < _ALWAYS_ADAPT or task.update % _ADAPT_EVERY == 0 or not target.layout.neural
    state = sweep.run(replace(target, adapt=adapt), state, steps)
    if adapt:
        _keep_aux(task, key, sweep)
    return state


def at_data(task: Task, target: Target, blank: State) -> State:
    """Chains started at random rows of the data."""
    rows = torch.randint(len(task.data), (blank.rows,), generator=task.generator, device=task.like.device).cpu()
    return initialised(
        target, blank, imputed(*task.data.batch(blank, rows, task.generator), task.generator), task.generator
    )


def recalled(task: Task, key: str, rows: int) -> tuple[Target, State]:
    """The chains under that key, or new ones."""
    target, blank = conditioned(task.base().with_rows({}, rows), {})
    values = under(key, task.store)
    if values.keys() != _kept(target, blank).keys() or not values:
        return target, at_data(task, target, blank)
    count = len(next(iter(values.values())))
    return target, blank.replace({n: v if count == rows else v[torch.arange(rows) % count] for n, v in values.items()})


def remember(task: Task, key: str, target: Target, state: State) -> None:
    task.store |= prefixed(key, _kept(target, state))


def persistent(task: Task, knobs: Knobs, first: Move | None = None) -> tuple[Target, State]:
    target, state = recalled(task, "chains", task.chains)
    state = advanced(task, "chains", target, first(target, state) if first else state, knobs.steps)
    remember(task, "chains", target, state)
    return target, state


def _row_tables(task: Task, key: str, target: Target, state: State) -> tuple[Tensor, dict[str, Tensor]]:
    """Which rows of the data have a chain under that key, and each layer's table of them."""
    key, rows = f"rows/{key}", len(task.data)
    if len(task.store.get(f"{key}/seen", ())) != rows:
        task.store = {name: value for name, value in task.store.items() if not name.startswith(f"{key}/")}
        task.store[f"{key}/seen"] = torch.zeros(rows, dtype=torch.bool, device=task.like.device)
    for name, value in _kept(target, state).items():
        if f"{key}/of/{name}" not in task.store:
            small = (layer := task.energy.spec.layers[name]).switch and layer.width < 128
            task.store[f"{key}/of/{name}"] = value.new_zeros(
                rows, *value.shape[1:], dtype=torch.int8 if small else None
            )
    return task.store[f"{key}/seen"], {name: task.store[f"{key}/of/{name}"] for name in _kept(target, state)}


def laid_out(
    task: Task, key: str, target: Target, state: State, names: Sequence[str], batches: Tensor
) -> tuple[Tensor, Tensor, Callable[[], None]]:
    """For a compiled kernel: a table of those rows' own chains, each row's place in it, and what stores it afterwards.

    It has the named layers side by side, and a last column that is 1 where a chain has begun.
    """
    (rows, index), (seen, tables) = batches.unique(return_inverse=True), _row_tables(task, key, target, state)
    sizes = [task.energy.spec.layers[name].size for name in names]
    table = torch.zeros(len(rows), sum(sizes) + 1, dtype=torch.float32)
    parts, table[:, -1] = dict(zip(names, table[:, :-1].split(sizes, 1), strict=True)), seen[rows]
    for name, own in tables.items():
        parts[name].copy_(own[rows].flatten(1))

    def put_back() -> None:
        seen[rows] = True
        for name, own in tables.items():
            own[rows] = parts[name].to(own.dtype).reshape(-1, *own.shape[1:])

    return table, index, put_back


def per_row(
    task: Task,
    key: str,
    rows: Tensor,
    target: Target,
    state: State,
    start: Mapping[str, Tensor],
    steps: int,
    first: Move | None = None,
) -> State:
    """Advance each row's own chain. A row that is new starts at `start`, and gets more sweeps."""
    seen, tables = _row_tables(task, key, target, state)
    if task.settled.get(key) is not seen and seen.all():
        task.settled[key] = seen
    everyone = task.settled.get(key) is seen or bool(seen[rows].all())
    state = state if everyone else initialised(target, state, start, task.generator)
    for name, table in tables.items():
        known = align(seen[rows], state[name]) & target.masks.get(name, True)
        state = state.replace({name: torch.where(known, table[rows].to(state[name].dtype), state[name])})
    state = advanced(task, key, target, first(target, state) if first else state, steps if everyone else 2 * steps)
    seen.index_fill_(0, rows.to(seen.device), True)
    for name, table in tables.items():
        # Observed cells are not stored: a checkpoint must not hold the data.
        table[rows] = (state[name] * target.masks[name] if name in target.masks else state[name]).to(table.dtype)
    return state


def _surveyed(task: Task, target: Target, top: State, sweep: Sweep) -> Mixture:
    """References for the modes that the data and the chains lie in, and for those that scouts find."""
    data, scouts = (
        at_data(task, target, top),
        scattered(target, top, task.generator).select(torch.arange(top.rows // 4)),
    )
    everyone = sweep.run(target, joined([data, top, scouts]), 8)
    return Survey(target, everyone, sweep, 2).mixture(2 * top.rows)[0]


def parallel_tempered(task: Task, knobs: Knobs, update: int) -> tuple[Target, State]:
    target, state = recalled(task, "ladder/rungs", tempering.RUNGS * task.chains)
    top, sweep = torch.arange(state.rows - task.chains, state.rows), stored_sweep(task, "chains", target, state)
    if update % _SURVEY_EVERY == 0 or "ladder/betas" not in task.store:
        for name, natural in _surveyed(task, target, state.select(top), sweep).naturals.items():
            task.store[f"ladder/reference/{name}"] = torch.stack(natural)
    mixture = Mixture({name: tuple(task.store[f"ladder/reference/{name}"]) for name in target.layout.free})
    ladder = {key: task.store.get(f"ladder/{key}", value) for key, value in tempering.first_ladder(task.like).items()}
    # A swap reads every layer, and those that are summed out were not kept.
    state = initialised(target, state, _kept(target, state), task.generator) if len(mixture) > 1 else state
    state = tempering.temper(replace(target, adapt=True), state, sweep, mixture, ladder, knobs.steps)[0]
    task.store |= prefixed("ladder", ladder)
    remember(task, "ladder/rungs", target, state)
    remember(task, "chains", target, state := state.select(top))
    _keep_aux(task, "chains", sweep)
    return target, state


def _freeze(task: Task, target: Target, reservoir: State) -> None:
    task.store |= prefixed("frozen/params", {name: value.detach().clone() for name, value in task.params.items()})
    task.store["frozen/rate"] = task.like.new_ones(())
    remember(task, "frozen/reservoir", target, reservoir)


def trajectory_tempered(task: Task, knobs: Knobs, update: int) -> tuple[Target, State]:
    """Chains swap with a reservoir of samples from the last frozen copy (Béreux et al. 2025)."""
    target, reservoir = recalled(task, "frozen/reservoir", _RESERVOIR)
    sweep = stored_sweep(task, "chains", target, reservoir)
    if "frozen/rate" not in task.store:
        reservoir = equilibrated(target, reservoir.select(torch.arange(1)), _RESERVOIR, task.generator, [reservoir])
        _freeze(task, target, reservoir)
    frozen, state = under("frozen/params", task.store), recalled(task, "chains", task.chains)[1]
    picked = torch.randperm(_RESERVOIR, generator=task.generator, device=task.like.device)[: task.chains]
    state, chance = tempering.exchange(
        target, state, frozen, reservoir.select(picked[torch.arange(task.chains) % len(picked)]), task.generator
    )
    state = advanced(task, "chains", target, state, knobs.steps)
    rate = task.store["frozen/rate"] = task.store["frozen/rate"].lerp(chance.mean().to(task.like.dtype), 0.3)
    # A few states can gain weight fast while swaps still look healthy, so the whole reservoir is weighed now and then.
    if rate < _FREEZE_BELOW or (update % _WEIGH_EVERY == 0 and tempering.weighed(target, reservoir, frozen)[1] < 0.6):
        reservoir, share = tempering.from_reservoir(target, reservoir, frozen, sweep, _RESERVOIR, 10 * knobs.steps)
        if share < _RETREAT_BELOW:
            raise LostTheLadderError
        _freeze(task, target, reservoir)
    remember(task, "chains", target, state)
    return target, state


class LostTheLadderError(Exception):
    """The model moved too far from its frozen copy for swaps to bridge them."""


TEMPERED = {"pt": parallel_tempered, "ptt": trajectory_tempered}
