"""The one training loop: cycles of a learning rate that falls to zero, each scored, the best one kept."""

import math
import time
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from energyql.errors import InfinitePartitionError, TrainingError
from energyql.io.checkpoint import prefixed, under
from energyql.io.data import Dataset
from energyql.training import fused, monitor
from energyql.training.chains import LostTheLadder
from energyql.training.defaults import sweeps_for
from energyql.training.monitor import Score
from energyql.training.objective import Objective
from energyql.training.task import Knobs, Task

# Updates between checks for divergence.
_CHECK_EVERY = 512
_CHUNK_SECONDS = 0.2
_MOST_RETREATS = 8
# Of a budget: the first cycle's share, and the share after which the rest is one cycle.
_FIRST_SHARE, _LAST_FROM = 1 / 64, 0.3
# With no budget: the first cycle's updates, and the most updates and estimated microseconds of a whole run.
_FIRST_UPDATES, _MOST_UPDATES, _MOST_WORK = 250, 64_000, 2.5e7


@dataclass(frozen=True)
class Budget:
    updates: int | None = None
    seconds: float | None = None
    # Of the work that a run with no budget may take.
    share: float = 1.0


@dataclass
class Position:
    """Where a stage has got to. With `Task.store` and the generator it is all that resuming needs."""

    knobs: Knobs
    best_knobs: Knobs
    seed: int
    update: int = 0
    seconds: float = 0.0
    # The present cycle, in shares of the budget or, with none, in updates.
    start: float = 0.0
    length: float = 0.0
    last: bool = False
    best: Score | None = None
    # How much better training rows scored than held-out ones before any training, by chance.
    offset: float | None = None
    stalls: int = 0
    failures: int = 0
    tried_tempering: bool = False
    retreats: int = 0
    work: float = 0.0
    done: bool = False
    records: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Position":
        return cls(**saved | {key: Knobs(**saved[key]) for key in ("knobs", "best_knobs")} | {"best": saved["best"] and Score(**saved["best"])})


class Loop:
    def __init__(
        self, task: Task, position: Position, budget: Budget, fixed: Collection[str], watched: bool, valid: Dataset | None, whole: Dataset
    ) -> None:
        """`fixed` names the knobs that the user set. Only a `watched` run is scored and adapted.

        The last cycle trains on `whole`, which takes back any rows that were set aside.
        """
        self.task, self.at, self.budget, self.fixed, self.watched, self.valid = task, position, budget, fixed, watched, valid
        self.whole, self._part = whole, task.data
        self.objective, self.fused = Objective(task), fused.Fused(task) if fused.fusable(task) else None
        self.best: dict[str, Tensor] = {}
        self._good, self._order = self._snapshot(), ((-1, 0), torch.empty(0))
        self._per_update, self._compiled = 0.0, False
        if not position.length:
            position.length = self._first_length()

    @property
    def _bounded(self) -> bool:
        return self.budget.updates is not None or self.budget.seconds is not None

    def _first_length(self) -> float:
        if not self._bounded:
            self.at.last = not self.watched
            return 8 * _FIRST_UPDATES if self.at.last else _FIRST_UPDATES
        expected = min(self.budget.updates or math.inf, (self.budget.seconds or math.inf) * 1e6 / self._cost())
        share = max(_FIRST_SHARE, _FIRST_UPDATES / max(1, expected))
        self.at.last = not self.watched or share > _LAST_FROM
        return 1.0 if self.at.last else share

    def _cost(self) -> float:
        """About how many microseconds an update takes, from counts."""
        task, knobs = self.task, self.at.knobs
        features, products = task.energy.structure.layout(task.energy.spec.modelled).size
        rows = 3 * task.batch_size + (2 + knobs.steps * (8 if knobs.method == "pt" else 1)) * task.chains
        if self.fused and knobs.method in fused.METHODS:
            return 10 + rows * (features / 2500 + products / 250_000)
        return 1500 * (1 + (knobs.method in ("pt", "ptt"))) + 100 * knobs.steps + rows * (features / 300 + products / 100_000)

    def progress(self, update: float | None = None, seconds: float | None = None) -> float:
        update, seconds = self.at.update if update is None else update, self.at.seconds if seconds is None else seconds
        if not self._bounded:
            return update
        by_updates = 0.0 if self.budget.updates is None else update / self.budget.updates if self.budget.updates else 1.0
        return max(by_updates, seconds / self.budget.seconds if self.budget.seconds else 0.0)

    @property
    def fraction(self) -> float:
        """Of the stage that is done, as far as that is known."""
        return min(1.0, self.progress() if self._bounded else max(self.at.update / _MOST_UPDATES, self.at.work / _MOST_WORK / self.budget.share))

    def _snapshot(self) -> dict[str, Tensor]:
        kept = {key: value for key, value in self.task.store.items() if not key.startswith("rows/")}
        return {key: value.detach().clone() for key, value in (prefixed("params", self.task.params) | prefixed("store", kept)).items()}

    @torch.no_grad()
    def _restore(self, snapshot: dict[str, Tensor]) -> None:
        for name, value in under("params", snapshot).items():
            self.task.params[name].copy_(value)
        self.task.store = {key: value.clone() for key, value in under("store", snapshot).items()}

    def _batches(self, first: int, count: int) -> Tensor:
        """Rows come from one shuffle after another, so every batch is full and no row is left out."""
        size, rows = self.task.batch_size, len(self.task.data)
        start, end, parts = first * size, (first + count) * size, []
        for epoch in range(start // rows, (end - 1) // rows + 1):
            if self._order[0] != (epoch, rows):
                self._order = (epoch, rows), torch.from_numpy(np.random.default_rng([self.at.seed, epoch]).permutation(rows))
            parts.append(self._order[1][max(0, start - epoch * rows) : end - epoch * rows])
        return torch.cat(parts).view(count, size)

    def _advance(self, most: int) -> None:
        """Take one chunk of updates. Its size may follow the clock, as the result does not depend on it."""
        at, tuned = self.at, self.fused if self.at.knobs.method in fused.METHODS else None
        count = min(most, _CHECK_EVERY - at.update % _CHECK_EVERY, max(1, int(_CHUNK_SECONDS / (self._per_update or 1))))
        ahead = (self.progress(at.update + i, at.seconds + i * self._per_update) for i in range(count))
        left = [1 - (point - at.start) / at.length for point in ahead]
        rates = [at.knobs.lr * share for share in left if share > 1e-9] or [0.0]
        began = time.perf_counter()
        try:
            (tuned or self.objective).advance(at.knobs, self._batches(at.update, len(rates)), rates, at.update)
            sound = all(bool(value.isfinite().all()) for value in self.task.params.values())
            trouble = None if sound else "the parameters became infinite or NaN"
        except InfinitePartitionError as error:
            trouble = str(error)
        except LostTheLadder:
            trouble = "the model moved too fast for trajectory tempering to follow"
        spent = time.perf_counter() - began
        # The first update may compile kernels, which is not training time.
        at.seconds += spent if self._compiled else min(spent, 0.01)
        self._per_update, self._compiled = (spent / len(rates) if self._compiled else 0.0), True
        at.update, at.work = at.update + len(rates), at.work + len(rates) * self._cost()
        if trouble:
            self._retreat(trouble)
        elif at.update % _CHECK_EVERY == 0:
            self._good = self._snapshot()

    def _retreat(self, trouble: str) -> None:
        at = self.at
        at.retreats += 1
        self._restore(self.best if self.best and at.retreats % 2 == 0 else self._good)
        if "lr" in self.fixed or at.retreats > _MOST_RETREATS:
            advice = "lower lr, or leave it out" if "lr" in self.fixed else "check that the energy is finite and rises far from the data"
            raise TrainingError(f"training diverged by update {at.update}: {trouble}. The model is at its last good state; {advice}")
        at.knobs = replace(at.knobs, lr=at.knobs.lr / 2)
        self._record(event=f"rolled back: {trouble}")

    def _record(self, **more: Any) -> None:
        at, epoch = self.at, self.at.update * self.task.batch_size / len(self.whole)
        at.records.append({"update": at.update, "epoch": epoch, "seconds": at.seconds, **asdict(at.knobs), **more})

    def _score(self, updates: float) -> Score:
        """Spends about a tenth of the work of that many updates."""
        began = time.perf_counter()
        found = monitor.score(self.task, self.valid, min(1.5e7, max(5e4, 0.1 * updates * self._cost())))
        # Capped, as the first scoring may compile kernels.
        self.at.seconds += min(time.perf_counter() - began, 0.5 * self.at.seconds + 0.2)
        return found

    def _adapted(self, now: Score, keep: bool) -> Knobs:
        """The knobs for the next cycle, from this one's model."""
        at, knobs = self.at, self.at.knobs
        failed = not keep and at.best and now.train - now.error < at.best.train
        if failed:
            at.failures, knobs = at.failures + 1, monitor.gentler(knobs)
        if not failed or knobs.decay > at.best_knobs.decay:
            knobs = replace(knobs, decay=monitor.evidence_decay(self.task, now.train - now.valid - (at.offset or 0) - 0.4 * now.chance))
        if failed and knobs.method == "pt":
            knobs = replace(knobs, method="pcd", steps=4 * at.knobs.steps)
        elif "method" not in self.fixed and knobs.method == "pcd" and (failed or not at.tried_tempering):
            if monitor.has_separated_modes(self.task):
                at.tried_tempering, knobs = True, replace(knobs, method="pt", steps=2)
        return replace(knobs, **{key: getattr(at.knobs, key) for key in self.fixed})

    def _end_cycle(self) -> None:
        at = self.at
        if at.last and at.best is None and (not self.watched or self.valid is None or self.task.data is not self._part):
            self._record()
            at.done = True
            return
        now = self._score(at.update - (at.records[-1]["update"] if at.records else 0))
        keep, gain = monitor.is_better(now, at.best), now.valid - at.best.valid if at.best else math.inf
        held_out = self.valid is not None and len(self.task.data) == len(self._part)
        self._record(train=now.train, valid=now.valid if held_out else None, error=now.error, kept=keep)
        knobs = at.knobs if at.last else self._adapted(now, keep)
        if keep:
            at.best, at.best_knobs, self.best = now, at.knobs, self._snapshot()
        # A model that only overfitted is the quicker start for the stronger penalty that comes next.
        self._good = self._snapshot() if knobs.decay > at.knobs.decay and not at.last else self.best
        self._restore(self._good)
        at.stalls = at.stalls + 1 if gain < 0.002 * (1 + abs(now.valid)) and knobs.method == at.knobs.method else 0
        self._next_cycle(knobs, keep)

    def _next_cycle(self, knobs: Knobs, longer: bool) -> None:
        at, before = self.at, self._cost()
        same_method, at.knobs, at.start, at.done = knobs.method == at.knobs.method, knobs, self.progress(), at.last
        at.length *= 2 if longer else 1
        if self._bounded:
            # After a failure no one cycle gets most of the budget.
            left, at.length = 1 - at.start, min(at.length, 0.125) if at.failures else at.length
            at.last = at.length > (0.6 if at.failures else _LAST_FROM) * left
            # Time is kept back for the last scoring.
            at.length = left - min(0.1 * left, 20 / (self.budget.seconds or math.inf)) if at.last else at.length
            if left <= 0:
                at.done = True
                self._restore(self.best)
                return
        else:
            at.length = max(_FIRST_UPDATES, at.length // (4 if self._cost() > 4 * before else 1))
            work = at.work + 3 * at.length * self._cost()
            at.last = at.stalls >= 2 or at.update + 3 * at.length > _MOST_UPDATES or work > _MOST_WORK * self.budget.share
        if "steps" not in self.fixed and same_method and knobs.method == "pcd":
            expected = at.length * (at.update / at.start if self._bounded else 1)
            at.knobs = replace(knobs, steps=max(knobs.steps, sweeps_for(expected, knobs.steps)))

    def run(self, after_chunk: Callable[[], bool], every: int | None = None) -> None:
        """`after_chunk` may stop the run by returning True. With `every`, it is called at least each that many rows."""
        at, size = self.at, self.task.batch_size
        if at.offset is None and self.watched and (not at.last or self.task.positive == "up_down"):
            first = at.best = self._score(0)
            self.best = self._good
            at.offset = max(-2 * first.chance, min(2 * first.chance, first.train - first.valid))
        while not at.done:
            self.task.data = self.whole if at.last else self._part
            if self.progress() >= at.start + at.length * (1 - 1e-9):
                self._end_cycle()
            else:
                self._advance(_CHECK_EVERY if every is None else -(-(every - at.update * size % every) // size))
            if after_chunk():
                return
