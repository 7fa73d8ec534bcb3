"""An interpreter of straight-line array programs. Each number is sixteen lanes, one for each chain of a tile."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import prange, types

from energyql.ops import threads
from energyql.ops.instructions import (
    ABS,
    ADD,
    COS,
    DIV,
    EXP,
    GATHER,
    LOG,
    MIX,
    MUL,
    PEAK,
    RELU,
    SIGMOID,
    SILU,
    SIN,
    SLOPE,
    SOFTPLUS,
    SQRT,
    SUB,
    SUM,
    TANH,
)
from energyql.ops.simd import (
    FLOATS,
    LANES,
    Lanes,
    cos,
    exp,
    fma,
    if_less,
    kernel,
    load,
    log,
    multiply_add,
    primitive,
    repeat,
    sin,
    splat,
    sqrt,
    store,
)


class Tape(NamedTuple):
    code: Any
    tables: Any
    weights: Any
    # What a tile starts from: each record of `inputs` places a part of `given` in its memory.
    inputs: Any
    given: Any


@primitive(types.UniTuple(Lanes, LANES))
def _add_outer(builder: Any, sums: Any, x: Any, weights: Any, at: Any) -> Any:
    """Sixteen sums, each plus x times its own weight."""
    factors = [builder.load(builder.gep(weights, [builder.add(at, at.type(n))])) for n in range(LANES)]
    return [multiply_add(builder, x, repeat(builder, w), builder.extract_value(sums, n)) for n, w in enumerate(factors)]


@primitive(types.UniTuple(Lanes, LANES))
def _load_sixteen(builder: Any, memory: Any, at: Any, stride: Any) -> Any:
    return [builder.load(_place(builder, memory, at, stride, n), align=4) for n in range(LANES)]


@primitive(types.void)
def _store_sixteen(builder: Any, memory: Any, at: Any, stride: Any, sums: Any) -> None:
    for n in range(LANES):
        builder.store(builder.extract_value(sums, n), _place(builder, memory, at, stride, n), align=4)


def _place(builder: Any, memory: Any, at: Any, stride: Any, number: int) -> Any:
    offset = builder.add(at, builder.mul(stride, stride.type(number)))
    return builder.bitcast(builder.gep(memory, [offset]), ir.PointerType(FLOATS))


@kernel
def _mix(tape: Tape, memory: Any, now: Any) -> None:
    """A matrix product or a convolution, plus a bias. The table lists each site's sources, and the tap for each."""
    table, weights, sites, channels = tape.tables[now.table :], tape.weights, now.sites, now.channels
    whole, each, step = now.size // LANES * LANES, now.taps * channels, now.a_step
    for first in range(0, whole, LANES):
        for site in range(sites):
            sums = _load_sixteen(memory, now.b + first * now.b_step, now.b_step)
            for entry in range(table[site], table[site + 1], 2):
                x, at = now.a + table[entry], now.weights + first * each + table[entry + 1] * channels * LANES
                for k in range(channels):
                    sums = _add_outer(sums, load(memory, x + k * step), weights, at + k * LANES)
            _store_sixteen(memory, now.out + (first * sites + site) * LANES, sites * LANES, sums)
    for output in range(whole, now.size):
        for site in range(sites):
            a, b, c, d = load(memory, now.b + output * now.b_step), splat(0.0), splat(0.0), splat(0.0)
            for entry in range(table[site], table[site + 1], 2):
                x, own = now.a + table[entry], weights[now.weights + output * each + table[entry + 1] * channels :]
                for k in range(channels):
                    # The four sums take turns, so that no product waits for the one before.
                    a, b, c, d = b, c, d, fma(load(memory, x + k * step), own[np.uint64(k)], a)
            store(memory, now.out + (output * sites + site) * LANES, a + b + c + d)


@kernel
def _reduce(tape: Tape, memory: Any, now: Any) -> None:
    table = tape.tables[now.table :]
    for i in range(now.size):
        found, lost = splat(-np.inf if now.op == PEAK else 0.0), splat(0.0)
        for entry in range(table[i], table[i + 1]):
            x = load(memory, now.a + table[np.uint64(entry)])
            if now.op == PEAK:
                found = if_less(found, x, x, found)
            else:
                # Knuth's two-sum keeps what rounding drops, as Metropolis tests take differences of long sums.
                before, found = found, found + x
                taken = found - before
                lost = lost + ((before - (found - taken)) + (x - taken))
        store(memory, now.out + i * LANES, found + if_less(lost * lost, np.inf, lost, 0.0))


@kernel
def _sigmoid(x: Any) -> Any:
    # `exp` clamps its argument, so x * 0 brings back a NaN.
    return 1.0 / (exp(0.0 - x) + fma(x, 0.0, 1.0))


@kernel
def _apply(op: int, x: Any) -> Any:
    if op == SIGMOID:
        return _sigmoid(x)
    if op == TANH:
        return if_less(x * x, 0.01, x * fma(fma(x * x, 2 / 15, -1 / 3), x * x, 1.0), fma(_sigmoid(x + x), 2.0, -1.0))
    if op == RELU:
        return if_less(x, 0.0, 0.0, x)
    if op == ABS:
        return if_less(x, 0.0, 0.0 - x, x)
    if op == SOFTPLUS:
        small = exp(if_less(x, 0.0, x, 0.0 - x))
        return if_less(x, 0.0, 0.0, x) + if_less(small, 1e-3, small * fma(small, -0.5, 1.0), log(small + 1.0))
    if op == EXP:
        return if_less(x, 80.0, exp(x), x * np.inf)
    if op == LOG:
        return log(x)
    if op == SQRT:
        return sqrt(x)
    return sin(x) if op == SIN else cos(x)


@kernel
def _derivative(op: int, x: Any) -> Any:
    if op == SIGMOID or op == TANH:  # noqa: SIM109 - Numba is quicker with comparisons
        s = _sigmoid(x if op == SIGMOID else x + x)
        return s * (1.0 - s) * (1.0 if op == SIGMOID else 4.0)
    if op == RELU or op == ABS:  # noqa: SIM109
        return if_less(0.0, x, 1.0, if_less(x, 0.0, 0.0 if op == RELU else -1.0, 0.0))
    if op == LOG or op == SQRT:  # noqa: SIM109
        return 1.0 / (x if op == LOG else sqrt(x) * 2.0)
    if op == COS:
        return 0.0 - sin(x)
    return _apply(SIGMOID if op == SOFTPLUS else COS if op == SIN else EXP, x)


@kernel
def _elementwise(memory: Any, now: Any) -> None:
    """LLVM moves the tests of `op` out of the loops."""
    op, out, a, b, a_step, b_step = now.op, now.out, now.a, now.b, now.a_step, now.b_step
    if op <= DIV:
        for i in range(now.size):
            x, y = load(memory, a + i * a_step), load(memory, b + i * b_step)
            store(
                memory, out + i * LANES, x + y if op == ADD else x * y if op == MUL else x - y if op == SUB else x / y
            )
    elif op == SILU:
        for i in range(0, now.size * LANES, LANES):
            x = load(memory, a + i)
            store(memory, out + i, x / (exp(0.0 - x) + 1.0))
    elif op == SLOPE + SILU:
        for i in range(now.size):
            x = load(memory, b + i * LANES)
            s = _sigmoid(x)
            store(memory, out + i * LANES, load(memory, a + i * a_step) * s * fma(x, 1.0 - s, 1.0))
    elif op < SLOPE:
        for i in range(0, now.size * LANES, LANES):
            store(memory, out + i, _apply(op, load(memory, a + i)))
    else:
        for i in range(now.size):
            slope = _derivative(op - SLOPE, load(memory, b + i * LANES))
            store(memory, out + i * LANES, load(memory, a + i * a_step) * slope)


@kernel
def run(tape: Tape, memory: Any, count: int) -> None:
    """The first `count` instructions."""
    for number in range(count):
        now = tape.code[number]
        if now.op == MIX:
            _mix(tape, memory, now)
        elif now.op == GATHER:
            table = tape.tables[now.table :]
            for i in range(np.uint64(now.size)):
                store(memory, now.out + np.int64(i) * LANES, load(memory, now.a + table[i]))
        elif now.op == SUM or now.op == PEAK:
            _reduce(tape, memory, now)
        else:
            _elementwise(memory, now)


@kernel
def load_tile(tape: Tape, memory: Any, first: int, chains: int, fresh: bool) -> None:
    """Inputs that all chains share are needed only in `fresh` memory. The last chain fills idle lanes."""
    for number in range(len(tape.inputs)):
        part = tape.inputs[number]
        if not part.stride:
            given = tape.given[part.source :]
            for i in range(np.uint64(part.size if fresh else 0)):
                store(memory, part.out + np.int64(i) * LANES, given[i])
            continue
        for lane in range(LANES):
            given, out = (
                tape.given[part.source + min(first + lane, chains - 1) * part.stride :],
                memory[part.out + lane :],
            )
            for i in range(np.uint64(part.size)):
                out[i * np.uint64(LANES)] = given[i]


@threads.entry
def _pack(weights: Any, packing: Any, out: Any, shared: bool) -> None:
    count = len(out)
    if shared:
        for i in prange(count):
            out[i] = weights[packing[i]]
    else:
        for i in range(count):
            out[i] = weights[packing[i]]


def packed(weights: Any, packing: Any) -> Any:
    out = threads.empty(len(packing))
    with threads.pool(threads.pieces(len(out) / 4)) as shared:
        _pack(weights, packing, out, shared)
    return out
