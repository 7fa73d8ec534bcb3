"""Philox4x32-10 (Salmon, Moraes, Dror, Shaw 2011). A draw depends on its key and counter, never on the thread."""

from typing import Any

from llvmlite import ir
from numba import types

from energyql.ops.simd import FLOATS, INTS, LANES, Lanes, kernel, primitive, repeat, store

BLOCK = 4 * LANES
_WIDE = ir.VectorType(ir.IntType(64), LANES)


@primitive(types.UniTuple(Lanes, 4))
def _uniforms(builder: Any, key: Any, *counter: Any) -> Any:
    def wide(value: int) -> Any:
        return ir.Constant(_WIDE, [value] * LANES)

    # Words sit in the low halves of 64-bit lanes; the high halves hold junk that each product masks off.
    words = [repeat(builder, word) for word in counter]
    words[0] = builder.add(words[0], ir.Constant(_WIDE, list(range(LANES))))
    keys = [repeat(builder, key), builder.lshr(repeat(builder, key), wide(32))]
    for _ in range(10):
        first = builder.mul(builder.and_(words[0], wide(0xFFFFFFFF)), wide(0xD2511F53))
        second = builder.mul(builder.and_(words[2], wide(0xFFFFFFFF)), wide(0xCD9E8D57))
        words = [
            builder.xor(builder.xor(builder.lshr(second, wide(32)), words[1]), keys[0]),
            second,
            builder.xor(builder.xor(builder.lshr(first, wide(32)), words[3]), keys[1]),
            first,
        ]
        keys = [builder.add(keys[0], wide(0x9E3779B9)), builder.add(keys[1], wide(0xBB67AE85))]
    # The top 23 bits and a half give an odd multiple of 2^-24, strictly between 0 and 1.
    eight, one = (ir.Constant(INTS, [value] * LANES) for value in (8, 1))
    odd = [builder.or_(builder.lshr(builder.trunc(word, INTS), eight), one) for word in words]
    return [builder.fmul(builder.sitofp(word, FLOATS), ir.Constant(FLOATS, [2.0**-24] * LANES)) for word in odd]


@kernel
def fill_uniform(out: Any, count: int, key: int, first: int, chain: int, sweep: int, purpose: int) -> None:
    """Write `count` uniforms, rounded up to whole blocks. `first` is a whole number of blocks into the stream."""
    for start in range(0, count, BLOCK):
        a, b, c, d = _uniforms(key, (first + start) >> 2, chain, sweep, purpose)
        store(out, start, a)
        store(out, start + LANES, b)
        store(out, start + 2 * LANES, c)
        store(out, start + 3 * LANES, d)
