"""Updates as a CUDA graph. Their rows and rates wait in tables on the device, and a counter there picks the next."""

from dataclasses import replace

import torch
from torch import Tensor

from energyql.ops import graphs
from energyql.training.objective import Objective
from energyql.training.optimiser import effective_rates
from energyql.training.task import Knobs, Task

_TABLE = 512


def recordable(task: Task, method: str) -> bool:
    """A graph repeats one update, so nothing in Python may differ from one to the next."""
    layout = task.energy.structure.layout(task.energy.spec.modelled)
    return (
        graphs.wanted(task.like.device) and task.group.size == 1 and not layout.sliding and method not in ("pt", "ptt")
    )


class Recorded(Objective):
    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.rows = torch.zeros(_TABLE, task.batch_size, dtype=torch.long, device=task.like.device)
        self.rates, self.next = task.like.new_zeros(_TABLE, 2), self.rows.new_zeros(1)
        self.repeated: graphs.Repeated | None = None
        # What the graph was made for.
        self.knobs, self.data, self.store = Knobs("", 0, 0), task.data, dict[str, Tensor]()

    def _step(self) -> None:
        task = self.task
        params = task.params
        before = dict(task.store)
        rate, centre_rate = self.rates[self.next][0]
        # An autograd graph that is alive on a parameter, the user's included, ties it to the default stream and would
        # break the capture. New leaves on the same memory have none.
        task.params = {name: value.detach().requires_grad_(value.requires_grad) for name, value in params.items()}
        try:
            self.update(self.knobs, self.rows[self.next][0], rate, centre_rate)
            after = task.store
        finally:
            # If a capture fails, what it put in the store was never computed.
            task.params = params
            task.store = dict(before)
        self.next += 1
        for key, new in after.items():
            fixed = before.get(key)
            if fixed is None or fixed.shape != new.shape:
                task.store[key] = new
            elif new is not fixed:
                fixed.copy_(new)

    def advance(self, knobs: Knobs, batches: Tensor, rates: list[float], first: int) -> None:
        task = self.task
        moved = task.store.keys() != self.store.keys() or any(task.store[k] is not v for k, v in self.store.items())
        if self.repeated is None or moved or task.data is not self.data or replace(knobs, lr=0) != self.knobs:
            self.knobs, self.data, self.repeated = replace(knobs, lr=0), task.data, None
            task.store = {key: value.clone() for key, value in task.store.items()}
        self.repeated = self.repeated or graphs.Repeated(self._step, task.generator)
        schedule = torch.tensor(effective_rates(task, first, rates), dtype=task.like.dtype)
        for rows, some in zip(batches.split(_TABLE), schedule.split(_TABLE), strict=True):
            self.rows[: len(rows)], self.rates[: len(rows)] = rows.to(self.rows), some.to(self.rates)
            self.next.zero_()
            self.repeated.take(len(rows))
        self.store = dict(task.store)
