"""One update in plain torch, for any model: the two phases, the penalties, and autograd."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from energyql.energy.expressions import evaluate
from energyql.energy.proper import Properness
from energyql.energy.state import State, align, row_sum
from energyql.energy.target import Target, conditioned, without
from energyql.errors import InfinitePartitionError
from energyql.evaluation import exact, variational
from energyql.io.checkpoint import under
from energyql.language.spec import Penalty
from energyql.planning.layout import Elimination
from energyql.planning.plan import LISTED_IN_TRAINING, REFINING
from energyql.sampling.modes import imputed, initialised
from energyql.sampling.sweep import draw_children, draw_factorised
from energyql.training import chains
from energyql.training.optimiser import Optimiser, effective_rates
from energyql.training.pseudolikelihood import log_pseudolikelihood
from energyql.training.task import Knobs, Task
from energyql.training.wake_sleep import sleep

# log2 of the work that an exact gradient may take for each update.
EXACT_WORK = 28
# The least curvature, relative to the units' own, that training leaves a Gaussian part.
_MARGIN = 1e-3


class Phase(NamedTuple):
    """For each row, a quantity with the gradient of -log(sum of exp(-E)), and the state that stands for that sum."""

    free_energy: Tensor
    state: State


def _tracked(live: State, state: State) -> State:
    """The same values, under parameters that gradients reach."""
    return live.with_rows(dict(state), state.rows)


def _with_summed(live: State, target: Target, state: State, wanted: Collection[str]) -> Phase:
    state, summed = _tracked(live, state), target.layout.summed
    means = {name: target.conditional(state, name).mean() for name in summed if name in wanted}
    return Phase(target.potential(state, summed), state.probe(means))


def _exactly(target: Target, state: State, plan: Elimination, wanted: Collection[str]) -> Phase:
    log_sum, means = exact.summed_out(target, state, plan, wanted)
    return Phase(-log_sum.to(state.like.dtype), state.probe(means))


def _penalty(penalties: list[Penalty], state: State) -> Tensor | float:
    return sum(row_sum(evaluate(penalty.summand, state)) for penalty in penalties)


class Objective:
    """Takes updates in torch. The tuned path is held to it."""

    def __init__(self, task: Task) -> None:
        self.task, self.optimiser, self.properness = task, Optimiser(task), Properness(task.energy)
        self.spec = task.energy.spec
        self.on_chains = [penalty for penalty in self.spec.penalties if penalty.on_chains]
        self.wanted = {*self.optimiser.centred_layers, *(n for p in self.spec.penalties for n in p.summand.layers)}

    def _posterior(
        self, live: State, data: State, masks: Mapping[str, Tensor], key: str, rows: Tensor, knobs: Knobs
    ) -> Phase:
        task, (target, state) = self.task, conditioned(data, masks)
        plan = target.layout.elimination({name: int(mask.flatten(1).sum(1).max()) for name, mask in masks.items()})
        small = plan and plan.log_states <= (LISTED_IN_TRAINING if task.positive == "exact" else 0)
        if plan and (small or (knobs.method == "exact" and exact.affordable(target, data.rows, EXACT_WORK))):
            return _exactly(target, _tracked(live, state), plan, self.wanted)
        complete = not masks and all(name in data for name in self.spec.named("visible"))
        # Means can stand in for units only where the own energy is linear in them.
        if task.positive == "mean_field" and all(self.spec.layers[name].kind.discrete for name in target.layout.free):
            with torch.no_grad():
                settled = variational.mean_field(target, state)[0]
            state = _tracked(live, state).probe({name: settled.feature(name) for name in target.layout.free})
            return Phase(target.potential(state), state)
        with torch.no_grad():
            if task.positive == "up_down" and complete:
                state = variational.upward(target, state, under("recognition", task.store), task.generator)[0]
            elif task.positive == "refined" and complete:
                start = replace(target, reference=variational.mean_field(target, state, 0)[1])
                state = chains.advanced(task, key, target, draw_factorised(start, state, task.generator), REFINING)
            else:
                state = chains.per_row(task, key, rows, target, state, {}, knobs.steps)
        return _with_summed(live, target, state, self.wanted)

    def _model(self, live: State, data: State, knobs: Knobs, rows: Tensor, update: int) -> Phase:
        task, inputs = self.task, {name: data[name] for name in self.spec.named("input")}
        wanted = self.wanted if self.on_chains else ()
        target, state = conditioned(data.with_rows(inputs, data.rows if inputs or knobs.method == "cd" else 1), {})
        plan = target.layout.elimination()
        # Given inputs, a small exact sum beats chains that each row would have to keep.
        small = plan and (not plan.enumerated or (inputs and plan.log_states <= LISTED_IN_TRAINING))
        if plan and (knobs.method == "exact" or (small and knobs.method == "pcd")):
            return _exactly(target, _tracked(live, state), plan, wanted)
        with torch.no_grad():
            if knobs.method == "cd":
                state = chains.advanced(
                    task, "chains", target, initialised(target, state, data, task.generator), knobs.steps
                )
            elif inputs:
                state = chains.per_row(task, "model", rows, target, state, data, knobs.steps)
            else:
                target, state = chains.SHARED[knobs.method](task, knobs, update)
            state = draw_children(target, state, task.generator) if task.positive == "up_down" or wanted else state
        return _with_summed(live, target, state, wanted)

    def gradient(
        self, knobs: Knobs, rows: Tensor, update: int
    ) -> tuple[dict[str, Tensor], dict[str, Tensor], State | None]:
        """The direction that lowers the loss on those rows, their mean features, and the model's chains."""
        task = self.task
        with torch.no_grad():
            data, masks = task.data.batch(task.base(), rows, task.generator)
        weights = task.batch_weights(rows)
        live, model = task.base(), None
        joint = self._posterior(live, data, masks, "posterior", rows, knobs)
        loss = joint.free_energy + _penalty(self.spec.penalties, joint.state)
        generative = task.generative if task.predict else 1.0
        if task.predict:
            rest, missing = without(data, masks, task.predict)
            loss = loss - (1 - generative) * self._posterior(live, rest, missing, "unlabelled", rows, knobs).free_energy
        if knobs.method == "pseudolikelihood":
            loss = loss - generative * (joint.free_energy + log_pseudolikelihood(_tracked(live, data), task.generator))
        elif generative:
            with torch.no_grad():
                data = imputed(data, masks, task.generator)
            model = self._model(live, data, knobs, rows, update)
            negative = _penalty(self.on_chains, model.state) - generative * model.free_energy
            paired = knobs.method == "cd" or self.spec.named("input")
            loss = loss + (negative if paired else negative.mean())
        learning = [task.params[name] for name in task.learning]
        gain = -(loss * weights).sum() / weights.sum()
        gradients = (
            torch.autograd.grad(gain, learning, materialize_grads=True)
            if gain.requires_grad
            else map(torch.zeros_like, learning)
        )
        with torch.no_grad():
            features = {name: joint.state.feature(name) for name in self.optimiser.centred_layers}
            means = {name: (align(weights, x) * x).sum(0) / weights.sum() for name, x in features.items()}
        # Autograd may hand one tensor to several parameters, or a view, and the optimiser writes to them.
        ascent = {
            n: g.clone(memory_format=torch.contiguous_format) for n, g in zip(task.learning, gradients, strict=True)
        }
        return ascent, means, model and model.state

    def advance(self, knobs: Knobs, batches: Tensor, rates: list[float], first: int) -> None:
        task = self.task
        for update, (rows, (rate, centre_rate)) in enumerate(
            zip(batches, effective_rates(task, first, rates), strict=True), first
        ):
            with torch.enable_grad():
                ascent, means, dream = self.gradient(knobs, rows, update)
                if task.positive == "up_down" and dream is not None:
                    sleep(task, self.optimiser, dream, rate)
            before = {name: task.params[name].detach().clone() for name in task.learning if self.properness.at_risk}
            self.optimiser.step(ascent, means, rate, centre_rate, knobs.decay)
            if before:
                self._keep_proper(before)

    @torch.no_grad()
    def _keep_proper(self, before: dict[str, Tensor]) -> None:
        """Shorten the step until Z is finite."""
        params = self.task.params
        self.properness.clamp({name: params[name] for name in before})
        for fraction in (0.5, 0.5, 0.5, 0.5, 1.0):
            if not self.properness.violation(self.task.base(), _MARGIN):
                return
            for name, value in before.items():
                params[name].lerp_(value, fraction)
        if found := self.properness.violation(self.task.base()):
            raise InfinitePartitionError(found[1])
