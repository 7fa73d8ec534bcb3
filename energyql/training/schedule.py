"""Cutting a budget into cycles. In each the learning rate falls to zero, and each is twice as long as the last."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from energyql.training.monitor import Score
from energyql.training.task import Knobs

# Of a budget: the first cycle's share, the share of what is left at which a cycle takes it all, and the most that one
# cycle gets once chains have been in trouble.
_FIRST_SHARE, _LAST_FROM, _AFTER_FAILURE = 1 / 64, 0.3, 1 / 8
# With no budget: the first cycle's updates, and the most updates and estimated microseconds of a whole run.
_FIRST_UPDATES, _MOST_UPDATES, _MOST_WORK = 250, 64_000, 2.5e7
# The same for a net that is not scored, which needs many updates to learn anything.
_NEURAL_UPDATES, _NEURAL_WORK = 10_000, 3e8
_MOST_SWEEPS = 25


@dataclass
class Position:
    """Where a stage has got to. With `Task.store` and the generator it is all that resuming needs."""

    knobs: Knobs
    best_knobs: Knobs
    seed: int
    update: int = 0
    seconds: float = 0.0
    # Microseconds as estimated from counts, which unlike seconds repeat from run to run.
    work: float = 0.0
    # The present cycle, in shares of the budget or, with none, in updates.
    start: float = 0.0
    length: float = 0.0
    last: bool = False
    done: bool = False
    best: Score | None = None
    # The score of independent marginals, if the model can be those.
    independent: Score | None = None
    # Whether the last cycle trains on the held-out rows too.
    takes_back: bool = True
    # The update and the work at the last good state, which a rollback returns to.
    good_update: int = 0
    good_work: float = 0.0
    # How much better training rows scored than held-out ones before any training, by chance.
    offset: float = 0.0
    # Whether the score has yet to move from where it started.
    waiting: bool = True
    stalls: int = 0
    failures: int = 0
    retreats: int = 0
    tried_tempering: bool = False
    records: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Position":
        nested: dict[str, Any] = {key: Knobs(**saved[key]) for key in ("knobs", "best_knobs")}
        nested |= {key: saved[key] and Score(**saved[key]) for key in ("best", "independent")}
        return cls(**saved | nested)


@dataclass(frozen=True)
class Budget:
    """With neither updates nor seconds, training goes on until the score stalls, up to a cap."""

    updates: int | None = None
    seconds: float | None = None
    # Of that cap.
    share: float = 1.0
    neural: bool = False

    @property
    def bounded(self) -> bool:
        return self.updates is not None or self.seconds is not None

    def progress(self, update: int, seconds: float) -> float:
        if not self.bounded:
            return update
        by_updates = 0.0 if self.updates is None else update / self.updates if self.updates else 1.0
        return max(by_updates, seconds / self.seconds if self.seconds else 0.0)

    def fraction(self, at: Position) -> float:
        """Of the stage that is done, as far as that is known."""
        capped = max(at.update / _MOST_UPDATES, at.work / _MOST_WORK / self.share)
        capped = at.update / at.length if at.last and not at.start and at.length else capped
        return 1.0 if at.done else min(1.0, self.progress(at.update, at.seconds) if self.bounded else capped)

    def begin(self, at: Position, cost: float, watched: bool) -> None:
        """Set the first cycle, for updates that cost that many microseconds."""
        if not self.bounded:
            at.last, at.length = not watched, _FIRST_UPDATES * (1 if watched else 8)
            if self.neural and not watched:
                at.length = int(max(at.length, min(_NEURAL_UPDATES, _NEURAL_WORK / cost)))
            return
        expected = min(math.inf if self.updates is None else self.updates, (self.seconds or math.inf) * 1e6 / cost)
        share = max(_FIRST_SHARE, _FIRST_UPDATES / max(1, expected))
        at.last = not watched or share > _LAST_FROM
        at.length = 1.0 if at.last else share

    def go_on(self, at: Position, longer: bool, cost: float, cost_before: float) -> None:
        """Set the next cycle."""
        at.start, at.done = self.progress(at.update, at.seconds), at.last
        at.length *= 2 if longer else 1
        if not self.bounded:
            at.length = max(_FIRST_UPDATES, at.length // (4 if cost > 4 * cost_before else 1))
            capped = (
                at.update + 3 * at.length > _MOST_UPDATES or at.work + 3 * at.length * cost > _MOST_WORK * self.share
            )
            at.last = at.stalls >= 2 or capped
            return
        wary = at.failures or at.tried_tempering
        left, at.length = 1 - at.start, min(at.length, _AFTER_FAILURE) if wary else at.length
        at.done, at.last = at.done or left <= 0, at.length > _LAST_FROM * (2 if wary else 1) * left
        if at.last:
            # Time is kept back for the last scoring.
            at.length = left - min(0.1 * left, 20 / (self.seconds or math.inf))

    def with_more_sweeps(self, at: Position) -> Knobs:
        """Longer cycles repay more sweeps an update. The rest of an update costs about four sweeps."""
        updates = at.length * (at.update / at.start if self.bounded else 1)
        worthwhile = round((updates * (at.knobs.steps + 4) / 2000) ** (1 / 3))
        return replace(at.knobs, steps=max(at.knobs.steps, min(_MOST_SWEEPS, worthwhile)))
