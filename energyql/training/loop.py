"""The one training loop: it takes updates, rolls back from divergence, scores each cycle and keeps the best."""

import math
import sys
from collections.abc import Callable, Collection
from dataclasses import asdict, astuple, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from energyql import ops
from energyql.errors import InfinitePartitionError, TrainingError
from energyql.io.checkpoint import prefixed, under
from energyql.io.data import Dataset
from energyql.planning import families
from energyql.training import fused, monitor
from energyql.training.chains import LostTheLadderError
from energyql.training.dropped import SparseObjective
from energyql.training.em import Em
from energyql.training.monitor import Score
from energyql.training.objective import Objective
from energyql.training.recorded import Recorded, recordable
from energyql.training.schedule import Budget, Position
from energyql.training.task import Knobs, Task
from energyql.training.tiled import on_tape

# Updates between the states that a diverging run goes back to.
_SNAPSHOT_EVERY = 512
_CHUNK_SECONDS = 0.2
_MOST_RETREATS = 8
# Products for each feature, above which the fused kernel's skipping of zeros beats the tape's dense products.
_WORTH_SKIPPING = 40
_MOST_SCORING = 1.5e7
# A change in the score below that share of it is none; a new model gets that many updates to make one.
_SLIGHT, _PATIENCE = 0.002, 3000


class Stepper(Protocol):
    def cost(self, knobs: Knobs) -> float:
        """About how many microseconds an update takes, from counts."""

    def advance(self, knobs: Knobs, batches: Tensor, rates: list[float], first: int) -> None:
        """Take updates number first, first + 1, ..., each on its rows and at its rate."""


class Watch(NamedTuple):
    """How a run is scored and adapted. The last cycle takes back any rows that were set aside."""

    train: Dataset
    valid: Dataset | None
    # The knobs that must not change.
    fixed: Collection[str]
    # Whether the starting point came from pretraining, and is worth keeping if nothing better follows.
    pretrained: bool


class Loop:
    def __init__(
        self, task: Task, at: Position, budget: Budget, watch: Watch | None, fixed_rate: bool, kept: dict[str, Tensor]
    ) -> None:
        self.task, self.at, self.budget, self.watch, self.fixed_rate = task, at, budget, watch, fixed_rate
        task.group.follow(task.params.values())
        self.whole, self.best = task.data, under("best", kept)
        self._good = under("good", kept) or self._snapshot()
        self.layout, self._steppers = task.energy.structure.layout(task.energy.spec.modelled), dict[str, Stepper]()
        self._order = (-1, 0), torch.empty(0)
        self._per_update: float | None = None
        if not at.length:
            budget.begin(at, self._cost(), bool(watch))

    @property
    def epoch(self) -> float:
        return self.at.update * self.task.batch_size / len(self.whole)

    @property
    def stepper(self) -> Stepper:
        """The quickest that serves the present method."""
        task, method = self.task, self.at.knobs.method
        if method not in self._steppers:
            stepper: Stepper
            if method == "em" and (mixture := families.mixture(task.energy.spec)):
                stepper = Em(task, mixture)
            elif method == "cd" and not task.predict and (bipartite := families.bipartite(task.energy.spec)):
                sparse = SparseObjective(task, bipartite)
                stepper = (sparse.is_well_filled and on_tape(sparse, method)) or sparse
            elif recordable(task, method):
                stepper = Recorded(task)
            else:
                reference, fusable = Objective(task), method in fused.METHODS and fused.fusable(task)
                features, products = self.layout.size
                tiled = None if fusable and products > _WORTH_SKIPPING * features else on_tape(reference, method)
                stepper = tiled or (fused.Fused(task) if fusable else reference)
            self._steppers[method] = stepper
        return self._steppers[method]

    def _cost(self) -> float:
        return self.stepper.cost(self.at.knobs)

    def kept(self) -> dict[str, Tensor]:
        """With the parameters, the position and the generator, all that resuming needs."""
        return prefixed("store", self.task.store) | prefixed("best", self.best) | prefixed("good", self._good)

    def _snapshot(self) -> dict[str, Tensor]:
        kept = {key: value for key, value in self.task.store.items() if not key.startswith("rows/")}
        both = prefixed("params", self.task.params) | prefixed("store", kept)
        return {key: value.detach().clone() for key, value in both.items()}

    @torch.no_grad()
    def _restore(self, snapshot: dict[str, Tensor], rows_too: bool) -> None:
        for name, value in under("params", snapshot).items():
            self.task.params[name].copy_(value)
        rows = {} if rows_too else prefixed("rows", under("rows", self.task.store))
        self.task.store = rows | {key: value.clone() for key, value in under("store", snapshot).items()}

    def _shuffled(self, epoch: int) -> Tensor:
        """Each row once, or about as often as its weight says."""
        random, data = np.random.default_rng([self.at.seed, epoch]), self.task.data
        if data.weights is None or self.task.weighs_batches:
            return torch.from_numpy(random.permutation(len(data)))
        edges = data.weights.cumsum(0).numpy()
        picked = np.searchsorted(edges, np.arange(len(data)) + random.random()).clip(max=len(data) - 1)
        return torch.from_numpy(random.permutation(picked))

    def _batches(self, first: int, count: int) -> Tensor:
        """Rows come from one shuffle after another, so every batch is full and no row is left out."""
        size, rows = self.task.batch_size, len(self.task.data)
        start, end, parts = first * size, (first + count) * size, []
        for epoch in range(start // rows, (end - 1) // rows + 1):
            if self._order[0] != (epoch, rows):
                self._order = (epoch, rows), self._shuffled(epoch)
            parts.append(self._order[1][max(0, start - epoch * rows) : end - epoch * rows])
        return torch.cat(parts).view(count, size)

    def _advance(self, most: int) -> None:
        """Take one chunk of updates. Its size may follow the clock, as the result does not depend on it."""
        at, pace = self.at, self._per_update or 0.0
        count = min(most, _SNAPSHOT_EVERY - at.update % _SNAPSHOT_EVERY, int(_CHUNK_SECONDS / pace) if pace else 1)
        ahead = (self.budget.progress(at.update + i, at.seconds + i * pace) for i in range(max(1, count)))
        left = [1 - (point - at.start) / at.length for point in ahead]
        # The weights of separated modes swing widely with each step, and settle only in a long tail of tiny rates.
        power = 3 if at.knobs.method == "pt" else 1
        rates = [at.knobs.lr * share**power for share in left if share > 1e-9] or [0.0]
        began, trouble = ops.clock(), None
        try:
            self.stepper.advance(at.knobs, self._batches(at.update, len(rates)), rates, at.update)
            if not all(math.isfinite(value.detach().sum()) for value in self.task.params.values()):
                trouble = "the parameters became infinite or NaN"
        except InfinitePartitionError as error:
            trouble = str(error)
        except LostTheLadderError:
            trouble = "the model moved too fast for trajectory tempering to follow"
        spent = self.task.group.most(ops.clock() - began)
        at.seconds += spent
        # The first update sets things up, and says little of the pace.
        self._per_update = 0.0 if self._per_update is None else spent / len(rates)
        at.update, at.work = at.update + len(rates), at.work + len(rates) * self._cost()
        if trouble:
            self._retreat(trouble)
        elif at.update % _SNAPSHOT_EVERY == 0:
            # With no scores there is no best state, so an older good one stands in: divergence can build up slowly.
            self.best = self._good if self.watch is None and at.update.bit_count() == 1 else self.best
            self._good = self._snapshot()

    def _retreat(self, trouble: str) -> None:
        at = self.at
        at.retreats += 1
        # The last good state may have been doomed already, so every other retreat goes further back.
        self._good = self.best if self.best and at.retreats % 2 == 0 else self._good
        self._restore(self._good, rows_too=True)
        if self.fixed_rate or at.retreats > _MOST_RETREATS:
            advice = "lower lr, or leave it out" if self.fixed_rate else "check that the energy rises far from the data"
            raise TrainingError(
                f"training diverged by update {at.update}: {trouble}. The model is at its last good state; {advice}"
            )
        at.knobs = replace(at.knobs, lr=at.knobs.lr / 2)
        self._record(event=f"rolled back: {trouble}")

    def _record(self, **more: Any) -> None:
        at = self.at
        at.records.append({"update": at.update, "epoch": self.epoch, "seconds": at.seconds, **asdict(at.knobs), **more})

    def _score(self, watch: Watch, updates: float) -> Score:
        """Spends about a tenth of the work of that many updates."""
        began, work = ops.clock(), min(_MOST_SCORING, max(5e4, 0.1 * updates * self._cost()))
        rows = int(max(200, 80 * self.budget.seconds)) if self.budget.seconds else sys.maxsize
        try:
            found = monitor.score(self.task, watch.train, watch.valid, work, rows)
        except InfinitePartitionError:
            # An untrained net need not rise far from the data.
            if not self.layout.neural:
                raise
            found = monitor.IMPROPER
        found, spent = Score(*self.task.group.first(*astuple(found))), self.task.group.most(ops.clock() - began)
        self.at.seconds += spent
        return found

    def _adapted(self, watch: Watch, now: Score, kept: bool) -> Knobs:
        """The knobs for the next cycle, from this one's model."""
        at, knobs = self.at, self.at.knobs
        # Overfitting would have raised the training score. If that fell too, the chains did not keep up.
        failed = not kept and at.best is not None and now.train - now.error < at.best.train
        if failed and knobs.method == "pt" and "method" not in watch.fixed:
            # Tempering has had its turn; that says nothing of the rate.
            knobs = replace(at.best_knobs, method="pcd", steps=8)
            return replace(knobs, **{key: getattr(at.knobs, key) for key in watch.fixed})
        if failed:
            at.failures, knobs = at.failures + 1, monitor.gentler(knobs, at.failures)
        if not failed or knobs.decay > at.best_knobs.decay:
            decay = monitor.evidence_decay(self.task, now, at.offset)
            # The penalty may be what failed, and the weights that it crushed would then ask for more.
            knobs = replace(knobs, decay=min(decay, knobs.decay) if failed else decay)
        may_temper = "method" not in watch.fixed and knobs.method == "pcd" and (failed or not at.tried_tempering)
        # Continuous chains jump between modes by themselves.
        may_temper = may_temper and not self.layout.sliding
        if may_temper and self.task.group.most(monitor.has_separated_modes(self.task, failed)):
            at.tried_tempering, knobs = True, replace(knobs, method="pt", steps=2)
        return replace(knobs, **{key: getattr(at.knobs, key) for key in watch.fixed})

    def _end_cycle(self, watch: Watch | None) -> None:
        at, held_out = self.at, watch is not None and watch.valid is not None and self.task.data is watch.train
        if watch is None or not (at.best or held_out):
            self._record()
            at.done = True
            return
        updates = at.update - (at.records[-1]["update"] if at.records else 0)
        now = self._score(watch, updates)
        if (at.failures or at.tried_tempering) and monitor.is_better(now, at.best):
            # Annealing that misses a mode flatters, and keeping the best would select just such scores.
            again = [self._score(watch, updates) for _ in range(2)]
            now = min(now, *again, key=lambda score: score.valid - score.error)
        kept, gain = monitor.is_better(now, at.best), now.valid - at.best.valid if at.best else math.inf
        self._record(train=now.train, valid=now.valid if held_out else None, error=now.error, kept=kept)
        before, cost_before, slight = at.knobs, self._cost(), _SLIGHT * (1 + abs(now.valid))
        # Small random weights lie near a saddle, which the score leaves only after a flat stretch.
        fresh = self.task.untrained and not (watch.pretrained or at.last) and at.update < _PATIENCE
        flat = -10 * slight < gain < slight and now.train > (at.best or now).train - 3 * slight
        at.waiting = at.waiting and fresh and flat
        at.knobs = before if at.last or at.waiting else self._adapted(watch, now, kept)
        if kept:
            at.best, at.best_knobs, self.best = now, before, self._snapshot()
        stalled = gain < slight and at.knobs.method == before.method
        at.stalls = at.stalls + 1 if stalled and not at.waiting else 0
        self.budget.go_on(at, kept or at.waiting, self._cost(), cost_before)
        # A model that only overfitted is the quicker start for the stronger penalty that comes next.
        onward = (at.waiting or at.knobs.decay > before.decay) and not at.done
        self._good = self._snapshot() if onward else self.best
        self._restore(self._good, rows_too=False)
        if not at.done and "steps" not in watch.fixed and at.knobs.method == before.method == "pcd":
            at.knobs = self.budget.with_more_sweeps(at)

    def run(self, after_chunk: Callable[[], bool], per_epoch: bool) -> bool:
        """Whether `after_chunk` stopped the run, by returning True. With `per_epoch`, chunks end where epochs do."""
        at, watch, size, rows = self.at, self.watch, self.task.batch_size, len(self.whole)
        if watch and at.best is None and (not at.last or watch.pretrained):
            first = at.best = self._score(watch, 0)
            self.best, at.offset = self._good, max(-2 * first.chance, min(2 * first.chance, first.train - first.valid))
            at.start = self.budget.progress(at.update, at.seconds)
            at.length -= at.start * at.last
        while not at.done:
            self.task.data = watch.train if watch and not at.last else self.whole
            if self.budget.progress(at.update, at.seconds) >= at.start + at.length * (1 - 1e-9):
                self._end_cycle(watch)
            else:
                self._advance(-(-(rows - at.update * size % rows) // size) if per_epoch else _SNAPSHOT_EVERY)
            if self.task.group.most(after_chunk()):
                return True
        return False
