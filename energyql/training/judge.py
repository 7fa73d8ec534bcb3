"""Judging a stage of training on held-out rows, beside independent marginals, which are the least that it must give."""

import sys
from collections.abc import Collection
from dataclasses import astuple
from typing import NamedTuple

import torch
from torch import Tensor

from energyql import ops
from energyql.errors import EnergyQLError, InfinitePartitionError
from energyql.io.data import Dataset
from energyql.training import monitor
from energyql.training.initial import from_marginals
from energyql.training.monitor import Score
from energyql.training.schedule import Budget, Position
from energyql.training.task import Task

# The work of one scoring, in microseconds: this share of the cycle's, within these bounds.
_SCORING_SHARE = 0.1
_LEAST_SCORING = 5e4
_MOST_SCORING = 1.5e7
# Weights of exactly zero would leave the hidden units alike for ever, should the model be trained again.
_NOISE = 3e-4


class Watch(NamedTuple):
    """How a run is scored and adapted. The last cycle may take back any rows that were set aside."""

    train: Dataset
    valid: Dataset | None
    # The knobs that must not change.
    fixed: Collection[str]
    # Whether the starting point came from pretraining, and is worth keeping if nothing better follows.
    pretrained: bool
    # Whether this stage gives the model that the user gets.
    final: bool


def independent_params(task: Task, data: Dataset) -> dict[str, Tensor]:
    """For the parameters that learn: the data's marginals in the observed layers, and next to nothing elsewhere."""
    generator = torch.Generator().manual_seed(0)
    values = {}
    for name in task.learning:
        param = task.params[name]
        if task.energy.spec.params[name].layer:
            values[name] = torch.zeros_like(param)
        else:
            # Between unbounded counts, a positive weight would make Z infinite.
            values[name] = -_NOISE * torch.rand(param.shape, generator=generator).to(param)
    return values | from_marginals(task.base(), data, task.learning)


class Judge:
    def __init__(self, task: Task, at: Position, budget: Budget, watch: Watch, kept: dict[str, Tensor]) -> None:
        self.task = task
        self.at = at
        self.budget = budget
        self.watch = watch
        # Under `rows`, how independent marginals score each held-out row. A checkpoint holds it.
        self.kept = kept

    def _scored_rows(self, cycle_work: float) -> tuple[Score, Tensor | None]:
        task, watch = self.task, self.watch
        began = ops.clock()
        work = min(_MOST_SCORING, max(_LEAST_SCORING, _SCORING_SHARE * cycle_work))
        most_rows = int(max(200, 80 * self.budget.seconds)) if self.budget.seconds else sys.maxsize
        rows: Tensor | None
        try:
            found, rows = monitor.score(task, watch.train, watch.valid, work, most_rows, self.kept.get("rows"))
        except InfinitePartitionError:
            # An untrained net need not rise far from the data.
            if not task.energy.structure.layout(task.energy.spec.modelled).neural:
                raise
            found, rows = monitor.IMPROPER, None
        found = Score(*task.group.first(*astuple(found)))
        self.at.seconds += task.group.most(ops.clock() - began)
        return found, rows

    def score(self, cycle_work: float = 0.0) -> Score:
        """Of the present parameters, after a cycle of that many microseconds."""
        return self._scored_rows(cycle_work)[0]

    def score_independent(self) -> None:
        """Note how independent marginals score, if the model can be those."""
        task = self.task
        layers = [task.energy.spec.layers[name] for name in task.energy.spec.modelled]
        # A real layer without bounds has no density of its own to fall back on.
        if not (self.watch.final and self.watch.valid) or any(n.unit == "real" and not n.bounds for n in layers):
            return
        params = {name: task.params[name].detach().clone() for name in task.learning}
        store = task.store
        task.set_params(independent_params(task, self.watch.train))
        task.store = {}
        try:
            self.at.independent, rows = self._scored_rows(0)
            self.kept = {} if rows is None else {"rows": rows}
        except EnergyQLError:
            # A term such as log(w) is undefined without its weights, so this model cannot be independent marginals.
            pass
        finally:
            task.set_params(params)
            task.store = store

    def is_clearly_worse(self, score: Score) -> bool:
        """Than independent marginals."""
        return self.at.independent is not None and not monitor.beats(score, self.at.independent, on_trial=False)

    def is_worth_keeping(self, score: Score, final: bool) -> bool:
        """Beside independent marginals. If the model is `final`, they would have the held-out rows, and it has not."""
        if self.at.independent is None:
            return True
        unused = 1 - len(self.watch.train) / len(self.task.whole)
        # A new model has nothing to lose, and rows that were only set aside may be few.
        on_trial = self.task.untrained and unused > 0
        return monitor.beats(score, monitor.with_more_rows(self.at.independent, unused * final), on_trial)
