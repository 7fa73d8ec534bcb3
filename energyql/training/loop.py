"""The one training loop: it takes updates, rolls back from divergence, scores each cycle and keeps the best."""

import math
import warnings
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from energyql import ops
from energyql.errors import InfinitePartitionError, TrainingError
from energyql.io.checkpoint import prefixed, under
from energyql.planning import families
from energyql.training import fused, monitor
from energyql.training.chains import LostTheLadderError
from energyql.training.dropped import SparseObjective
from energyql.training.em import CONVERGED, Em
from energyql.training.initial import from_marginals
from energyql.training.judge import Judge, Watch, independent_params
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
# A change in the score below that share of it is none; a new model gets that many updates to make one.
_SLIGHT, _PATIENCE = 0.002, 3000
_FELL_BACK = (
    "held-out rows do not show the trained model to be better than independent marginals, so it was set to those. "
    "To fit these rows regardless, give method, steps and epochs, and no valid"
)


class Stepper(Protocol):
    def cost(self, knobs: Knobs) -> float:
        """About how many microseconds an update takes, from counts."""

    def advance(self, knobs: Knobs, batches: Tensor, rates: list[float], first: int) -> None:
        """Take updates number first, first + 1, ..., each on its rows and at its rate."""


class Loop:
    def __init__(
        self, task: Task, at: Position, budget: Budget, watch: Watch | None, fixed_rate: bool, kept: dict[str, Tensor]
    ) -> None:
        self.task, self.at, self.budget, self.watch, self.fixed_rate = task, at, budget, watch, fixed_rate
        task.group.follow(task.params.values())
        self.best = under("best", kept)
        self.judge = watch and Judge(task, at, budget, watch, under("independent", kept))
        self._good = under("good", kept) or self._snapshot()
        self.layout, self._steppers = task.energy.structure.layout(task.energy.spec.modelled), dict[str, Stepper]()
        self._order = (-1, 0), torch.empty(0)
        self._per_update: float | None = None
        self.epochs_before = int(self.epoch)
        if not at.length:
            budget.begin(at, self._cost(), bool(watch) and at.knobs.method != "em")

    @property
    def epoch(self) -> float:
        return self.at.update * self.task.batch_size / len(self.task.whole)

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
        # Whole microseconds add up exactly, however the clock has cut the updates into chunks.
        return math.ceil(self.stepper.cost(self.at.knobs))

    def kept(self) -> dict[str, Tensor]:
        """With the parameters, the position and the generator, all that resuming needs."""
        parts = {"store": self.task.store, "best": self.best, "good": self._good}
        parts["independent"] = self.judge.kept if self.judge else {}
        return {key: value for name, part in parts.items() for key, value in prefixed(name, part).items()}

    def _snapshot(self) -> dict[str, Tensor]:
        kept = {key: value for key, value in self.task.store.items() if not key.startswith("rows/")}
        both = prefixed("params", self.task.params) | prefixed("store", kept)
        return {key: value.detach().clone() for key, value in both.items()}

    def _mark_good(self, snapshot: dict[str, Tensor]) -> None:
        self._good = snapshot
        self.at.good_update = self.at.update
        self.at.good_work = self.at.work

    def _restore(self, snapshot: dict[str, Tensor], rows_too: bool) -> None:
        self.task.set_params(under("params", snapshot))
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
            self._mark_good(self._snapshot())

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
        # The trouble showed at the end of a chunk, whose size follows the clock. Nothing may remember how far it got.
        at.update = at.good_update
        at.work = at.good_work
        self.task.generator.manual_seed((at.seed + at.retreats * self.task.group.size + self.task.group.rank) % 2**63)
        at.knobs = replace(at.knobs, lr=at.knobs.lr / 2)
        self._record(event=f"rolled back: {trouble}")

    def _record(self, **more: Any) -> None:
        at = self.at
        at.records.append({"update": at.update, "epoch": self.epoch, "seconds": at.seconds, **asdict(at.knobs), **more})

    def _score_the_start(self, judge: Judge) -> None:
        at = self.at
        if not judge.watch.pretrained:
            # Marginals that had seen the held-out rows would score them better than any honest model could.
            self.task.set_params(from_marginals(self.task.base(), judge.watch.train, self.task.from_data))
            self._good = self._snapshot()
        judge.score_independent()
        first = at.best = judge.score()
        self.best = self._good
        at.offset = max(-2 * first.chance, min(2 * first.chance, first.train - first.valid))
        # If the only cycle starts from a model that is clearly worse, its end must be judged on held-out rows too.
        at.takes_back = not judge.is_clearly_worse(first)
        at.start = self.budget.progress(at.update, at.seconds)
        at.length -= at.start * at.last

    def _score_the_cycle(self, judge: Judge) -> Score:
        at = self.at
        work = self._cost() * (at.update - (at.records[-1]["update"] if at.records else 0))
        if at.best is None:
            judge.score_independent()
        now = judge.score(work)
        if (at.failures or at.tried_tempering) and monitor.is_better(now, at.best):
            # Annealing that misses a mode flatters, and keeping the best would select just such scores.
            again = [judge.score(work) for _ in range(2)]
            now = min(now, *again, key=lambda score: score.valid - score.error)
        return now

    def _fall_back(self) -> None:
        self.task.set_params(independent_params(self.task, self.task.whole))
        self.task.store = {}
        self._record(event="no better than independent marginals on held-out rows, so set to those")
        warnings.warn(_FELL_BACK, stacklevel=2)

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
            # A step of a stronger penalty would take the weights past zero.
            decay = min(monitor.evidence_decay(self.task, now, at.offset), 0.5 / (knobs.lr or 1))
            # The penalty may be what failed, and the weights that it crushed would then ask for more.
            knobs = replace(knobs, decay=min(decay, knobs.decay) if failed else decay)
        may_temper = "method" not in watch.fixed and knobs.method == "pcd" and (failed or not at.tried_tempering)
        # Continuous chains jump between modes by themselves, and the modes of a model that overfits are its rows.
        may_temper = may_temper and not self.layout.sliding and (kept or failed)
        if may_temper and self.task.group.most(monitor.has_separated_modes(self.task, failed)):
            at.tried_tempering, knobs = True, replace(knobs, method="pt", steps=2)
        return replace(knobs, **{key: getattr(at.knobs, key) for key in watch.fixed})

    def _end_cycle(self) -> None:
        at, judge = self.at, self.judge
        held_out = judge is not None and judge.watch.valid is not None and self.task.data is judge.watch.train
        if judge is None or not (at.best or held_out):
            self._record()
            at.done = True
            return
        watch = judge.watch
        now = self._score_the_cycle(judge)
        kept, gain = monitor.is_better(now, at.best), now.valid - at.best.valid if at.best else math.inf
        previous = at.records[-1].get("valid") if at.records else None
        self._record(train=now.train, valid=now.valid if held_out else None, error=now.error, kept=kept)
        before, cost_before, slight = at.knobs, self._cost(), _SLIGHT * (1 + abs(now.valid))
        # Small random weights lie near a saddle, which the score leaves only after a flat stretch.
        fresh = self.task.untrained and not (watch.pretrained or at.last) and at.update < _PATIENCE
        flat = -10 * slight < gain < slight and -3 * slight < now.train - (at.best or now).train < 10 * slight
        at.waiting = at.waiting and fresh and flat
        at.knobs = before if at.last or at.waiting else self._adapted(watch, now, kept)
        if kept:
            at.best, at.best_knobs, self.best = now, before, self._snapshot()
        # A penalty that is still winning back what overfitting lost may yet pass the best.
        recovering = not kept and before.decay > 0 and previous is not None and now.valid > previous + slight
        stalled = gain < slight and at.knobs.method == before.method and not recovering
        at.stalls = at.stalls + 1 if stalled and not at.waiting else 0
        self.budget.go_on(at, kept or at.waiting, self._cost(), cost_before)
        if at.last and not at.done:
            # Rows that it has trained on cannot show the last cycle overfitting, so the one before must have shown
            # that training on does no harm.
            at.takes_back = kept and judge.is_worth_keeping(now, final=False)
        # A model that only overfitted is the quicker start for the stronger penalty that comes next.
        onward = (at.waiting or at.knobs.decay > before.decay) and not at.done
        self._mark_good(self._snapshot() if onward else self.best)
        self._restore(self._good, rows_too=False)
        if not at.done and "steps" not in watch.fixed and at.knobs.method == before.method == "pcd":
            at.knobs = self.budget.with_more_sweeps(at)
        if at.done and held_out and at.best and not judge.is_worth_keeping(at.best, final=True):
            self._fall_back()

    def run(self, after_chunk: Callable[[], bool], per_epoch: bool) -> bool:
        """Whether `after_chunk` stopped the run, by returning True. With `per_epoch`, chunks end where epochs do."""
        at, watch, size, rows = self.at, self.watch, self.task.batch_size, len(self.task.whole)
        if self.judge and at.best is None and (not at.last or self.judge.watch.pretrained):
            self._score_the_start(self.judge)
        while not at.done:
            self.task.data = self.task.whole if not watch or (at.last and at.takes_back) else watch.train
            spent = self.budget.progress(at.update, at.seconds) >= at.start + at.length * (1 - 1e-9)
            if spent or self.task.store.get(CONVERGED):
                self._end_cycle()
            elif at.knobs.method == "em":
                self._advance(1)
            else:
                self._advance(-(-(rows - at.update * size % rows) // size) if per_epoch else _SNAPSHOT_EVERY)
            if self.task.group.most(after_chunk()):
                return True
        return False
