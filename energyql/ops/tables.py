"""Reading rows as floats from where they lie, so that no array of the user's is joined, converted or copied."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from energyql.ops.simd import kernel

# `stride` is in bytes, `kind` is a place in `_KINDS`, and `target` says where the reader wants the row.
TABLE = np.dtype([(name, np.int64) for name in ("address", "stride", "kind", "size", "target")])
_KINDS = (torch.uint8, torch.float32, torch.float64, torch.int64)


def readable(cells: object) -> bool:
    return isinstance(cells, Tensor) and cells.dtype in _KINDS and cells.is_cpu and cells[:1].is_contiguous()


def described(tables: Iterable[Tensor], targets: Iterable[int]) -> Any:
    """Each is `readable`, and must outlive the result. A table of one row has it for every row."""
    records = [
        (x.data_ptr(), x.stride(0) * x.element_size() * (x.shape[0] > 1), _KINDS.index(x.dtype), x.shape[1], target)
        for x, target in zip(tables, targets, strict=True)
    ]
    return np.array(records, TABLE)


@intrinsic  # type: ignore[untyped-decorator]
def _pointer(_: Any, address: Any, dtype: Any) -> Any:
    kind = types.CPointer(dtype.instance_type)
    return kind(address, dtype), lambda context, builder, _, args: builder.inttoptr(
        args[0], context.get_value_type(kind)
    )


@kernel
def _copy(cells: Any, size: int, out: Any) -> None:
    for i in range(np.uint64(size)):
        out[i] = cells[i]


@kernel
def read_row(table: Any, row: int, out: Any) -> None:
    start = table.address + row * table.stride
    if table.kind == 0:
        _copy(_pointer(start, np.uint8), table.size, out)
    elif table.kind == 1:
        _copy(_pointer(start, np.float32), table.size, out)
    elif table.kind == 2:
        _copy(_pointer(start, np.float64), table.size, out)
    else:
        _copy(_pointer(start, np.int64), table.size, out)
