"""Counting the rows of an alignment that lie near each one."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import prange, types

from energyql.ops import threads
from energyql.ops.simd import kernel, primitive

_BYTES = 32
# Rows that stay in cache while others are compared with them.
_TILE = 256


@primitive(types.int64)
def _differences(builder: Any, codes: Any, first: Any, second: Any) -> Any:
    """Between two runs of bytes."""
    kind = ir.VectorType(ir.IntType(8), _BYTES).as_pointer()
    a, b = (builder.load(builder.bitcast(builder.gep(codes, [at]), kind), align=1) for at in (first, second))
    return builder.zext(builder.ctpop(builder.bitcast(builder.icmp_signed("!=", a, b), ir.IntType(_BYTES))), first.type)


@kernel
def _piece(codes: Any, most: int, counts: Any, piece: int) -> None:
    own, width = counts[piece], codes.shape[1]
    for start in range(piece * _TILE, len(codes), len(counts) * _TILE):
        for row in range(start + 1, len(codes)):
            for other in range(start, min(start + _TILE, row)):
                apart, at = _differences(codes, row * width, other * width), _BYTES
                while apart <= most and at < width:
                    apart, at = apart + _differences(codes, row * width + at, other * width + at), at + _BYTES
                if apart <= most:
                    own[row] += 1
                    own[other] += 1


@threads.entry
def _count(codes: Any, most: int, counts: Any, shared: bool) -> None:
    pieces = len(counts)
    if shared:
        for piece in prange(pieces):
            _piece(codes, most, counts, np.int64(piece))
    else:
        for piece in range(pieces):
            _piece(codes, most, counts, piece)


def count_within(codes: np.ndarray, most: int) -> np.ndarray:
    """For each row of bytes: how many rows, itself included, differ from it at that many sites or fewer."""
    counts = np.zeros((threads.pieces(len(codes) ** 2 / 8), len(codes)), np.int64)
    with threads.pool(len(counts)) as shared:
        _count(np.ascontiguousarray(np.pad(codes, ((0, 0), (0, -codes.shape[1] % _BYTES)))), most, counts, shared)
    return 1 + counts.sum(0)  # type: ignore[no-any-return]
