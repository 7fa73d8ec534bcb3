"""Tables of cells that are made dense only a few rows at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Streamed:
    """[rows, units]. `read` gives the rows at an array of positions."""

    shape: tuple[int, int]
    read: Callable[[np.ndarray], Tensor]
    # For a sparse matrix: it in CSR form.
    matrix: Any = None

    def __len__(self) -> int:
        return self.shape[0]


Cells = Tensor | Streamed


def take(cells: Cells, rows: Tensor) -> Tensor:
    if isinstance(cells, Streamed):
        return cells.read(rows.cpu().numpy() * (len(cells) > 1))
    return cells.expand(len(rows), -1) if len(cells) == 1 else cells.index_select(0, rows.to(cells.device))


def chunks(cells: Cells, size: int) -> Iterator[Tensor]:
    """Runs of rows, of about that many cells each."""
    rows = max(1, size // cells.shape[1])
    if isinstance(cells, Tensor):
        return iter(torch.split(cells.detach(), rows))
    return (take(cells, positions) for positions in torch.arange(len(cells)).split(rows))


def mapped(cells: Cells, change: Callable[[Tensor], Tensor]) -> Cells:
    if isinstance(cells, Tensor):
        return change(cells)
    return Streamed(cells.shape, lambda rows: change(cells.read(rows)))


def converted(array: np.ndarray) -> Streamed:
    """For an array that torch cannot view, such as a memory-mapped one of another byte order."""

    def read(rows: np.ndarray) -> Tensor:
        return torch.from_numpy(np.asarray(array[rows], np.float64, order="C").reshape(len(rows), -1))

    return Streamed((len(array), array.size // len(array)), read)


def sparse(matrix: Any, fill: float) -> Streamed:
    """A SciPy matrix. A cell that it does not store is `fill`."""
    matrix = matrix.tocsr()
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    dtype = np.float64 if matrix.dtype.itemsize > 4 else np.float32

    def read(rows: np.ndarray) -> Tensor:
        part, dense = matrix[rows], np.full((len(rows), matrix.shape[1]), fill, dtype)
        dense[np.repeat(np.arange(len(rows)), np.diff(part.indptr)), part.indices] = part.data
        return torch.from_numpy(dense)

    return Streamed(matrix.shape, read, matrix)
