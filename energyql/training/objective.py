"""One update in plain torch, for any model: the loss, the penalties, and autograd."""

from collections.abc import Mapping

import torch
from torch import Tensor

from energyql.energy.expressions import evaluate
from energyql.energy.proper import Properness
from energyql.energy.state import State, align, row_sum
from energyql.energy.target import without
from energyql.errors import InfinitePartitionError
from energyql.io.checkpoint import prefixed, under
from energyql.language.settings import CHAINLESS
from energyql.language.spec import Penalty
from energyql.sampling.modes import imputed
from energyql.training import continuous, guards
from energyql.training.chains import TENDED_EVERY, LostTheLadderError
from energyql.training.optimiser import Optimiser, Rate, effective_rates
from energyql.training.phases import Phase, Phases, together, tracked
from energyql.training.pseudolikelihood import log_pseudolikelihood
from energyql.training.scores import Scores
from energyql.training.task import Knobs, Task
from energyql.training.wake_sleep import sleep

# The least curvature, relative to the units' own, that training leaves a Gaussian part.
_MARGIN = 1e-3
# A net has diverged when the data's and the chains' energies lie that many nats apart for each unit, and 1000 more.
_RUNAWAY = 20
# Updates between checks that a net's energy rises far from the data.
_LEAK_EVERY = 8


def _penalty(penalties: list[Penalty], state: State) -> Tensor | float:
    return sum(row_sum(evaluate(penalty.summand, state)) for penalty in penalties)


class Objective:
    """Takes updates in torch. The tuned path is held to it."""

    def __init__(self, task: Task) -> None:
        self.task, self.optimiser, self.properness = task, Optimiser(task), Properness(task.energy)
        self.spec, self.scores = task.energy.spec, Scores(task)
        penalised = (name for penalty in self.spec.penalties for name in penalty.summand.layers)
        self.phases = Phases(task, {*self.optimiser.centred_layers, *penalised})
        self.layout = task.energy.structure.layout(self.spec.modelled)
        self.unconfined, self.gap = guards.unconfined(self.layout), task.like.new_zeros(())
        learning_nets = {self.spec.params[name].net for name in task.learning}
        self.supplied_nets = [net for name, net in task.energy.plugins.items() if name in learning_nets]

    def _generative(
        self, joint: Phase, data: State, masks: Mapping[str, Tensor], knobs: Knobs, rows: Tensor, update: int
    ) -> tuple[Tensor, Phase | None]:
        """[rows]: a loss with the gradient of -log p(row), or what the method has in its place; and the chains."""
        task, live = self.task, joint.state
        if knobs.method == "pseudolikelihood":
            return -log_pseudolikelihood(tracked(live, data), task.generator), None
        if knobs.method in CHAINLESS:
            return self.scores.loss(tracked(live, data), knobs.method), None
        with torch.no_grad():
            data = imputed(data, masks, task.generator)
        model = self.phases.model(live, data, knobs, rows, update)
        together(joint, model)
        self.gap = joint.free_energy.detach().mean() - model.free_energy.detach().mean()
        if self.phases.replays(knobs):
            paired = bool(self.phases.held(knobs))
            loss = guards.without_laggards(joint.free_energy, model.free_energy, self.layout.size[0], paired)
            return loss + guards.plateau(self.layout, tracked(live, live), task.generator), model
        return joint.free_energy - self._paired(model.free_energy, knobs), model

    def _paired(self, value: Tensor, knobs: Knobs) -> Tensor:
        """The chains' values, row by row if each chain belongs to a row."""
        return value if knobs.method == "cd" or self.phases.held(knobs) else value.mean()

    def _discriminative(
        self, joint: Phase, clean: State, data: State, masks: Mapping[str, Tensor], knobs: Knobs, rows: Tensor
    ) -> Tensor:
        """[rows]: a loss with the gradient of -log p(predicted layers | the rest)."""
        if self.task.smoothing:
            # It will be asked about clean rows, and has to guide chains that are as noisy as smoothed ones.
            half = data.rows // 2
            data = clean.replace(
                {name: torch.cat([clean[name][:half], data[name][half:]]) for name in self.task.smoothing}
            )
            joint = self.phases.posterior(joint.state, data, masks, "labelled", rows, knobs)
        rest, missing = without(data, masks, self.task.predict)
        return (
            joint.free_energy - self.phases.posterior(joint.state, rest, missing, "unlabelled", rows, knobs).free_energy
        )

    def gradient(
        self, knobs: Knobs, rows: Tensor, update: int
    ) -> tuple[dict[str, Tensor], dict[str, Tensor], State | None]:
        """The direction that lowers the loss on those rows, their mean features, and the model's chains."""
        task, model = self.task, None
        with torch.no_grad():
            clean, masks = task.data.batch(task.base(), rows, task.generator)
            clean = continuous.at_levels(clean, task.noise, task.generator) if task.noise else clean
            data = continuous.smoothed(clean, task.smoothing, task.generator)
        weights, share = task.batch_weights(rows), task.generative if task.predict else 1.0
        joint = self.phases.posterior(task.base(), data, masks, "posterior", rows, knobs)
        loss = _penalty(self.spec.penalties, joint.state)
        if share:
            generative, model = self._generative(joint, data, masks, knobs, rows, update)
            loss = loss + share * generative
        if task.predict:
            loss = loss + (1 - share) * self._discriminative(joint, clean, data, masks, knobs, rows)
        if model and isinstance(on_chains := _penalty(self.phases.on_chains, model.state), Tensor):
            loss = loss + self._paired(on_chains, knobs)
        if self.unconfined and update % _LEAK_EVERY == 0:
            loss = loss + guards.leak(self.layout, tracked(joint.state, joint.state), self.unconfined, task.generator)
        with torch.no_grad():
            features = {name: joint.state.feature(name) for name in self.optimiser.centred_layers}
            means = {name: (align(weights, x) * x).sum(0) / weights.sum() for name, x in features.items()}
        return self.ascent(loss, weights), means, model.state if model else None

    def ascent(self, loss: Tensor | float, weights: Tensor) -> dict[str, Tensor]:
        task, gain = self.task, -(loss * weights).sum() / weights.sum()
        learning = [task.params[name] for name in task.learning]
        gradients = (
            torch.autograd.grad(gain, learning, materialize_grads=True)
            if gain.requires_grad
            else map(torch.zeros_like, learning)
        )
        # Autograd may hand one tensor to several parameters, or a view, and the optimiser writes to them.
        ascent, seen = {}, set[int]()
        for name, gradient in zip(task.learning, gradients, strict=True):
            own = gradient.is_contiguous() and gradient.untyped_storage().data_ptr() not in seen
            ascent[name] = gradient if own else gradient.clone(memory_format=torch.contiguous_format)
            seen.add(gradient.untyped_storage().data_ptr())
        return ascent

    def cost(self, knobs: Knobs) -> float:
        task, (features, products) = self.task, self.layout.size
        if self.layout.neural:
            return 1500 + (12 * task.batch_size + knobs.steps * task.chains) * products / 250_000
        overhead = 1500 * (1 + (knobs.method in ("pt", "ptt"))) + 100 * knobs.steps
        return overhead + task.rows_swept(knobs) * (features / 300 + products / 100_000)

    def _shared_gradient(self, knobs: Knobs, rows: Tensor) -> tuple[dict[str, Tensor], dict[str, Tensor], State | None]:
        """`gradient`, with each process taking its share of the rows and its own chains."""
        task, group = self.task, self.task.group
        try:
            ascent, means, dream = self.gradient(knobs, group.share(rows), task.update)
        except (InfinitePartitionError, LostTheLadderError):
            if group.size == 1:
                raise
            # The other processes are waiting for a gradient. NaN makes them all roll back together.
            ascent, dream = {name: torch.full_like(task.params[name], torch.nan) for name in task.learning}, None
            means = {n: task.like.new_zeros(self.spec.layers[n].feature_shape) for n in self.optimiser.centred_layers}
        if group.size > 1:
            parts = prefixed("ascent", ascent) | prefixed("means", means) | {"gap": self.gap.to(task.like)}
            parts = group.average(parts, group.share(task.batch_weights(rows)).sum())
            ascent, means, self.gap = under("ascent", parts), under("means", parts), parts["gap"]
        return ascent, means, dream

    def update(self, knobs: Knobs, rows: Tensor, rate: Rate, centre_rate: Rate) -> None:
        task = self.task
        with torch.enable_grad():
            ascent, means, dream = self._shared_gradient(knobs, rows)
            if task.positive == "up_down" and dream is not None:
                sleep(task, self.optimiser, dream, rate)
        before = {name: task.params[name].detach().clone() for name in task.learning if self.properness.at_risk}
        self.optimiser.step(ascent, means, rate, centre_rate, knobs.decay)
        if before:
            self._keep_proper(before)
        for net in self.supplied_nets:
            net.after_update()

    def advance(self, knobs: Knobs, batches: Tensor, rates: list[float], first: int) -> None:
        task = self.task
        schedule = zip(batches.to(task.like.device), effective_rates(task, first, rates), strict=True)
        for task.update, (rows, (rate, centre_rate)) in enumerate(schedule, first):
            self.update(knobs, rows, rate, centre_rate)
            # At fixed updates, as where a call ends depends on the clock.
            checked = self.layout.neural and task.update % TENDED_EVERY == 0
            if checked and not self.gap.abs() < 1000 + _RUNAWAY * self.layout.size[0]:
                raise InfinitePartitionError("the energy of the chains ran away from that of the data")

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
