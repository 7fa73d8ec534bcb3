"""Philox4x32-10 (Salmon, Moraes, Dror, Shaw 2011). A draw depends on its key and counter, never on the thread."""

import math
from typing import Any

from llvmlite import ir
from numba import types

from energyql.ops.simd import FLOATS, INTS, LANES, Lanes, fma, kernel, load, log, primitive, repeat, splat, sqrt, store

BLOCK = 4 * LANES
_WIDE = ir.VectorType(ir.IntType(64), LANES)


def _words(builder: Any, key: Any, *counter: Any) -> list[Any]:
    """The four output words for sixteen counters in a row."""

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
    return [builder.trunc(word, INTS) for word in words]


def _to_uniform(builder: Any, word: Any) -> Any:
    """The top 23 bits and a half give an odd multiple of 2^-24, strictly between 0 and 1."""
    odd = builder.or_(builder.lshr(word, ir.Constant(INTS, [8] * LANES)), ir.Constant(INTS, [1] * LANES))
    return builder.fmul(builder.sitofp(odd, FLOATS), ir.Constant(FLOATS, [2.0**-24] * LANES))


@primitive(types.UniTuple(Lanes, 4))
def uniforms(builder: Any, key: Any, *counter: Any) -> Any:
    return [_to_uniform(builder, word) for word in _words(builder, key, *counter)]


@primitive(types.UniTuple(Lanes, 8))
def _paired_uniforms(builder: Any, key: Any, *counter: Any) -> Any:
    halves, found = ir.VectorType(ir.IntType(16), 2 * LANES), []
    for word in _words(builder, key, *counter):
        parts = builder.bitcast(word, halves)
        for first in (0, LANES):
            order = [first + half for half in range(LANES)] + [first + (half ^ 1) for half in range(LANES)]
            mixed = builder.shuffle_vector(parts, parts, ir.Constant(ir.VectorType(ir.IntType(32), 2 * LANES), order))
            found.append(_to_uniform(builder, builder.bitcast(mixed, INTS)))
    return found


@kernel
def fill_uniform(out: Any, count: int, key: int, first: int, chain: int, sweep: int, purpose: int) -> None:
    """Write `count` uniforms, rounded up to whole blocks. `first` is a whole number of blocks into the stream."""
    for start in range(0, count, BLOCK):
        a, b, c, d = uniforms(key, (first + start) >> 2, chain, sweep, purpose)
        store(out, start, a)
        store(out, start + LANES, b)
        store(out, start + 2 * LANES, c)
        store(out, start + 3 * LANES, d)


@kernel
def normals(first: Any, second: Any) -> tuple[Any, Any]:
    """Two independent standard normals from two uniforms, by Box and Muller's method."""
    radius, half = sqrt(log(first) * -2.0), (second - 0.5) * math.pi
    # Taylor's series converge quickly on half the angle.
    square, sine, cosine = half * half, splat(1.0), splat(1.0)
    for n in range(12, 0, -2):
        sine = fma(sine * square, -1.0 / (n * (n + 1)), 1.0)
        cosine = fma(cosine * square, -1.0 / (n * (n - 1)), 1.0)
    sine = sine * half
    return radius * (cosine * cosine - sine * sine), radius * sine * cosine * 2.0


@kernel
def fill_normal(out: Any, count: int, key: int, chain: int, sweep: int, purpose: int) -> None:
    """Write `count` standard normals, rounded up to whole blocks."""
    fill_uniform(out, count, key, 0, chain, sweep, purpose)
    for start in range(0, count, 2 * LANES):
        first, second = normals(load(out, start), load(out, start + LANES))
        store(out, start, first)
        store(out, start + LANES, second)


@kernel
def fill_paired(out: Any, count: int, key: int, first: int, group: int, sweep: int, purpose: int) -> None:
    """`fill_uniform` at half the cost, for lanes that hold separate chains.

    Lane i + 8 reads lane i's word with its halves swapped. Each chain still gets an exact stream of its own, and the
    two share only bits that matter to one of them less than once in 65,536 draws.
    """
    for start in range(0, count, 2 * BLOCK):
        found = _paired_uniforms(key, (first + start) >> 3, group, sweep, purpose)
        for number in range(8):
            store(out, start + number * LANES, found[number])
