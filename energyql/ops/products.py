"""A tape's matrix products and convolutions, and their gradients in the weights."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from energyql.ops.simd import (
    FLOATS,
    LANES,
    Lanes,
    fma,
    kernel,
    load,
    multiply_add,
    primitive,
    repeat,
    splat,
    store,
    transposed,
)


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
def mix(tape: Any, memory: Any, now: Any) -> None:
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


@primitive(types.UniTuple(Lanes, LANES))
def _turned(builder: Any, rows: Any) -> Any:
    return transposed(builder, [builder.extract_value(rows, n) for n in range(LANES)])


@primitive(Lanes)
def _add_combined(builder: Any, start: Any, rows: Any, memory: Any, at: Any) -> Any:
    """`start` plus sixteen rows, each times its own number."""
    sums = [start, ir.Constant(FLOATS, None)]
    for n in range(LANES):
        factor = repeat(builder, builder.load(builder.gep(memory, [builder.add(at, at.type(n))])))
        sums[n % 2] = multiply_add(builder, builder.extract_value(rows, n), factor, sums[n % 2])
    return builder.fadd(*sums)


@kernel
def outer(tape: Any, memory: Any, now: Any) -> None:
    """Add the gradient in the weights of a `mix` of `a`, given that in its result, `b`. Outputs fill the lanes."""
    table, sites, channels, step = tape.tables[now.table :], now.sites, now.channels, now.a_step
    for first in range(0, now.size, LANES):
        for site in range(sites):
            by_chain = _turned(_load_sixteen(memory, now.b + (first * sites + site) * LANES, sites * LANES))
            for entry in range(table[site], table[site + 1], 2):
                x, at = now.a + table[entry], now.out + (first * now.taps + table[entry + 1] * LANES) * channels
                for k in range(channels):
                    store(
                        memory,
                        at + k * LANES,
                        _add_combined(load(memory, at + k * LANES), by_chain, memory, x + k * step),
                    )
