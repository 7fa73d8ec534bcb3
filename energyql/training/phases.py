"""The two phases of a likelihood gradient in plain torch: the data's posterior, and the model."""

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from energyql.energy.state import State
from energyql.energy.target import Target, conditioned
from energyql.evaluation import exact, variational
from energyql.io.checkpoint import under
from energyql.planning.layout import Elimination
from energyql.planning.plan import LISTED_IN_TRAINING, REFINING
from energyql.sampling.modes import initialised, joined
from energyql.sampling.sweep import draw_children, draw_factorised
from energyql.training import chains, replay
from energyql.training.task import Knobs, Task

# log2 of the work that an exact gradient may take for each update.
EXACT_WORK = 28


@dataclass
class Phase:
    """The state that stands for a sum of exp(-E), and for each row a quantity with the gradient of minus its log."""

    state: State
    # None where nothing is summed, and the energy of the state is yet to be computed.
    known: Tensor | None = None

    @property
    def free_energy(self) -> Tensor:
        if self.known is None:
            self.known = Target(self.state.energy.structure.layout(())).potential(self.state)
        return self.known


def together(first: Phase, second: Phase) -> None:
    """Compute two phases' energies in one pass, which halves the overhead of a small net."""
    if first.known is None and second.known is None:
        both = Phase(joined([first.state, second.state])).free_energy
        first.known, second.known = both.split([first.state.rows, second.state.rows])


def tracked(live: State, state: State) -> State:
    """The same values, under parameters that gradients reach."""
    return live.with_rows(dict(state), state.rows)


def _with_summed(live: State, target: Target, state: State, wanted: Collection[str]) -> Phase:
    state, summed = tracked(live, state), target.layout.summed
    if not (summed or target.layout.barren):
        return Phase(state)
    means = {name: target.conditional(state, name).mean() for name in summed if name in wanted}
    return Phase(state.probe(means), target.potential(state, summed))


def _exactly(target: Target, state: State, plan: Elimination, wanted: Collection[str]) -> Phase:
    if not (target.layout.free or target.layout.barren):
        return Phase(state)
    log_sum, means = exact.summed_out(target, state, plan, wanted)
    return Phase(state.probe(means), -log_sum.to(state.like.dtype))


def free_energy(state: State) -> Tensor:
    """For a state whose missing layers can be summed out."""
    target, state = conditioned(state, {})
    plan = target.layout.elimination()
    assert plan
    return _exactly(target, state, plan, ()).free_energy


class Phases:
    def __init__(self, task: Task, wanted: Collection[str]) -> None:
        """The state of a phase holds the means of the `wanted` layers, where they are summed out."""
        self.task, self.spec, self.wanted = task, task.energy.spec, wanted
        self.on_chains = [penalty for penalty in self.spec.penalties if penalty.on_chains]

    def posterior(
        self, live: State, data: State, masks: Mapping[str, Tensor], key: str, rows: Tensor, knobs: Knobs
    ) -> Phase:
        task, (target, state) = self.task, conditioned(data, masks)
        plan = target.layout.elimination({name: int(mask.flatten(1).sum(1).max()) for name, mask in masks.items()})
        small = plan and plan.log_states <= (LISTED_IN_TRAINING if task.positive == "exact" else 0)
        if plan and (small or (knobs.method == "exact" and exact.affordable(target, data.rows, EXACT_WORK))):
            return _exactly(target, tracked(live, state), plan, self.wanted)
        complete = not masks and all(name in data for name in self.spec.named("visible"))
        # Means can stand in for units only where the own energy is linear in them.
        if task.positive == "mean_field" and all(self.spec.layers[name].kind.discrete for name in target.layout.free):
            with torch.no_grad():
                settled = variational.mean_field(target, state)[0]
            state = tracked(live, state).probe({name: settled.feature(name) for name in target.layout.free})
            return Phase(state, target.potential(state))
        with torch.no_grad():
            if task.positive == "up_down" and complete:
                state = variational.upward(target, state, under("recognition", task.store), task.generator)[0]
            elif task.positive == "refined" and complete:
                start = replace(target, reference=variational.mean_field(target, state, 0)[1])
                state = chains.advanced(task, key, target, draw_factorised(start, state, task.generator), REFINING)
            else:
                state = chains.per_row(task, key, rows, target, state, {}, knobs.steps)
        return _with_summed(live, target, state, self.wanted)

    def replays(self, knobs: Knobs) -> bool:
        return bool(self.task.buffer) and knobs.method == "pcd"

    def held(self, knobs: Knobs) -> list[str]:
        """What each chain takes from its row. Chains from noise keep their label, to learn to obey it."""
        return [*self.spec.named("input"), *(self.task.predict if self.replays(knobs) else ())]

    def model(self, live: State, data: State, knobs: Knobs, rows: Tensor, update: int) -> Phase:
        task, wanted = self.task, self.wanted if self.on_chains else ()
        inputs = {name: data[name] for name in self.held(knobs)}
        count = data.rows if inputs or knobs.method == "cd" else task.chains if self.replays(knobs) else 1
        target, state = conditioned(given := data.with_rows(inputs, count), {})
        plan = target.layout.elimination()
        # Given inputs, a small exact sum beats chains that each row would have to keep.
        small = plan and (not plan.enumerated or (inputs and plan.log_states <= LISTED_IN_TRAINING))
        if plan and (knobs.method == "exact" or (small and knobs.method == "pcd")):
            return _exactly(target, tracked(live, state), plan, wanted)
        jump = functools.partial(replay.jumped, task, data, update) if target.layout.jumps else None
        with torch.no_grad():
            if knobs.method == "cd":
                state = chains.advanced(
                    task, "chains", target, initialised(target, state, data, task.generator), knobs.steps
                )
            elif self.replays(knobs):
                target, state = replay.replayed(task, knobs, given, rows)
            elif inputs:
                state = chains.per_row(task, "model", rows, target, state, data, knobs.steps, jump)
            elif knobs.method == "pcd":
                target, state = chains.persistent(task, knobs, jump)
            else:
                target, state = chains.TEMPERED[knobs.method](task, knobs, update)
            state = draw_children(target, state, task.generator) if task.positive == "up_down" or wanted else state
        return _with_summed(live, target, state, wanted)
