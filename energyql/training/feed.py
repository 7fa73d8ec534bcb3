"""The data as compiled updates read it: one array of bytes or of floats, with the layers side by side."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from energyql import ops
from energyql.io.cells import take
from energyql.training.task import Task

_GATHERED_CELLS = 2**20


class Feed:
    def __init__(self, task: Task) -> None:
        self.task, distinct = task, {id(column.cells): column.cells for column in task.data.columns.values()}
        self.cells = list(distinct.values())
        *starts, self.width = np.cumsum([0, *(cells.shape[1] for cells in self.cells)]).tolist()
        self.starts = {
            name: starts[list(distinct).index(id(column.cells))] for name, column in task.data.columns.items()
        }

    @property
    def key(self) -> int:
        """With an update's number it fixes the draws, so they do not depend on how updates fall into calls."""
        if "key" not in self.task.store:
            self.task.store["key"] = torch.tensor(ops.new_key(self.task.generator))
        return int(self.task.store["key"])

    def _tables(self, index: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        first, count = self.cells[0], max(1, _GATHERED_CELLS // (index.shape[1] * self.width))
        readable = isinstance(first, Tensor) and first.dtype in (torch.uint8, torch.float32) and first.is_cpu
        if isinstance(first, Tensor) and readable and first.is_contiguous() and len(self.cells) == 1:
            yield slice(0, len(index)), first.detach(), index
            return
        for start in range(0, len(index), count):
            rows = index[start : start + count]
            table = torch.cat([take(cells, rows.flatten()).detach().cpu().float() for cells in self.cells], 1)
            yield slice(start, start + count), table, torch.arange(rows.numel()).view_as(rows)

    def runs(self, batches: Tensor) -> Iterator[tuple[slice, Any, Any, Any]]:
        """Runs of updates, each with its cells as bytes or as floats, and their rows. Data is never copied whole."""
        for span, table, rows in self._tables(self.task.data.index[batches]):
            small = table.numpy() if table.dtype == torch.uint8 else np.empty((0, 0), np.uint8)
            yield span, small, np.empty((0, 0), np.float32) if len(small) else table.numpy(), rows.numpy()
