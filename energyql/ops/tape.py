"""An interpreter of straight-line array programs. Each number is sixteen lanes, one for each chain of a tile."""

from typing import Any, NamedTuple

import numpy as np
from numba import prange

from energyql.ops import threads
from energyql.ops.elementwise import elementwise
from energyql.ops.instructions import (
    CHOOSE,
    COUNTS,
    GATHER,
    HALF_NORMAL,
    MIX,
    NORMAL,
    OUTER,
    PEAK,
    SOLVE,
    SUM,
    TOTAL,
    UNIFORM,
)
from energyql.ops.philox import fill_normal, fill_uniform, normals, uniforms
from energyql.ops.products import mix, outer
from energyql.ops.simd import (
    LANES,
    beyond,
    exp,
    fma,
    if_less,
    kernel,
    largest,
    load,
    log,
    splat,
    sqrt,
    store,
    total,
    transpose,
)


class Tape(NamedTuple):
    code: Any
    tables: Any
    weights: Any
    # What a tile starts from: each record of `inputs` places a part of `given` in its memory.
    inputs: Any
    given: Any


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
def _running_sums(memory: Any, logits: int, out: int, width: int) -> Any:
    """Of the unnormalised softmax weights. Returns the last."""
    peak, summed = splat(-np.inf), splat(0.0)
    for k in range(0, width, LANES):
        peak = if_less(peak, load(memory, logits + k), load(memory, logits + k), peak)
    for k in range(0, width, LANES):
        summed = summed + exp(load(memory, logits + k) - peak)
        store(memory, out + k, summed)
    return summed


@kernel
def _counts(memory: Any, now: Any, key: int, tile: int, turn: int, purpose: int) -> None:
    """A multinomial draw from the logits in `a`, with the totals in `b`. Each count finds its cell by bisection."""
    sums, levels = now.out + now.size * LANES, now.out + 2 * now.size * LANES
    summed = _running_sums(memory, now.a, sums, now.size * LANES)
    for k in range(0, now.size * LANES, LANES):
        store(memory, now.out + k, summed * 0.0)
    for done in range(0, int(largest(load(memory, now.b)) + 0.5), 4):
        drawn = uniforms(key, done * LANES, tile, turn, purpose)
        for part in range(4):
            store(memory, levels + part * LANES, drawn[part] * summed)
        for i in range(4 * LANES):
            lane, level, cell, left = i % LANES, memory[levels + i], 0, now.size
            while left > 1:
                half = left >> 1
                cell += half * (memory[np.uint64(sums + (cell + half - 1) * LANES + lane)] < level)
                left -= half
            memory[np.uint64(now.out + cell * LANES + lane)] += done + i // LANES + 0.5 < memory[now.b + lane]


@kernel
def _choose(memory: Any, now: Any) -> None:
    """One-hot draws from the softmax of each run of logits in `a`, given a uniform for each in `b`."""
    width = now.channels * LANES
    for unit in range(now.size // now.channels):
        out = now.out + unit * width
        summed = _running_sums(memory, now.a + unit * width, out, width)
        level, before = load(memory, now.b + unit * LANES) * summed, splat(0.0)
        for k in range(0, width, LANES):
            reached = if_less(load(memory, out + k), level, 0.0, 1.0)
            store(memory, out + k, reached - before)
            before = reached


@kernel
def _solve(memory: Any, now: Any) -> None:
    """A Gaussian draw. `a` is the precision, and `b` the linear term followed by standard normals."""
    size, out, root = now.size * LANES, now.out, now.out + now.size * LANES
    for i in range(0, size, LANES):
        row, linear = root + i * now.size, load(memory, now.b + i)
        for j in range(0, i + 1, LANES):
            entry, other = load(memory, now.a + i * now.size + j), root + j * now.size
            for k in range(0, j, LANES):
                entry = entry - load(memory, row + k) * load(memory, other + k)
            if j < i:
                # The diagonal holds reciprocals.
                store(memory, row + j, entry * load(memory, other + j))
                linear = linear - load(memory, row + j) * load(memory, out + j)
            else:
                store(memory, row + i, 1.0 / sqrt(entry))
        store(memory, out + i, linear * load(memory, row + i))
    for i in range(size - LANES, -1, -LANES):
        value = load(memory, out + i) + load(memory, now.b + size + i)
        for k in range(i + LANES, size, LANES):
            value = value - load(memory, root + k * now.size + i) * load(memory, out + k)
        store(memory, out + i, value * load(memory, root + i * now.size + i))


@kernel
def _half_normal(memory: Any, now: Any, key: int, tile: int, turn: int, purpose: int) -> None:
    """y > 0 from exp(t y - y^2 / 2), by rejection: of normals, or for low t of exponentials (Robert 1995)."""
    counter = 0
    for i in range(0, now.size * LANES, LANES):
        t, found, waiting = load(memory, now.a + i), splat(np.nan), splat(1.0)
        rate = (sqrt(fma(t, t, 4.0)) - t) * 0.5
        # Each round succeeds in more than half of the lanes, so only NaN uses up the rounds.
        for _ in range(64):
            first, second, third, _unused = uniforms(key, counter, tile, turn, purpose)
            near, far, counter = t + normals(first, second)[0], log(first) / (0.0 - rate), counter + LANES
            miss = far - 1.0 / rate
            taken = if_less(t, 0.3, if_less(third, exp(miss * miss * -0.5), 1.0, 0.0), if_less(0.0, near, 1.0, 0.0))
            found = if_less(0.0, taken * waiting, if_less(t, 0.3, far, near), found)
            waiting = waiting * (1.0 - taken)
            if not beyond(waiting, 0.0):
                break
        store(memory, now.out + i, found)


@kernel
def run(tape: Tape, memory: Any, first: int, last: int, key: int, tile: int, turn: int) -> None:
    """Instructions first:last. Their random numbers depend on the key, the tile and the turn."""
    for number in range(first, last):
        now = tape.code[number]
        if now.op < MIX:
            elementwise(memory, now)
        elif now.op == MIX:
            mix(tape, memory, now)
        elif now.op == GATHER:
            table = tape.tables[now.table :]
            for i in range(np.uint64(now.size)):
                store(memory, now.out + np.int64(i) * LANES, load(memory, now.a + table[i]))
        elif now.op == SUM or now.op == PEAK:
            _reduce(tape, memory, now)
        elif now.op == TOTAL:
            out = memory[now.out :]
            for i in range(np.uint64(now.size)):
                out[i] += total(load(memory, now.a + np.int64(i) * LANES))
        elif now.op == OUTER:
            outer(tape, memory, now)
        elif now.op == UNIFORM:
            fill_uniform(memory[now.out :], now.size * LANES, key, 0, tile, turn, number)
        elif now.op == NORMAL:
            fill_normal(memory[now.out :], now.size * LANES, key, tile, turn, number)
        elif now.op == HALF_NORMAL:
            _half_normal(memory, now, key, tile, turn, number)
        elif now.op == CHOOSE:
            _choose(memory, now)
        elif now.op == SOLVE:
            _solve(memory, now)
        elif now.op == COUNTS:
            _counts(memory, now, key, tile, turn, number)


@kernel
def to_lanes(rows: Any, start: int, stride: int, count: int, memory: Any, at: int, size: int) -> None:
    """Up to sixteen rows of a flat array, one in each lane. The last fills idle lanes."""
    whole = size // LANES * LANES if count >= LANES else 0
    for i in range(0, whole, LANES):
        transpose(rows, start + i, stride, memory, at + i * LANES, LANES)
    for lane in range(LANES):
        row, out = rows[start + min(lane, count - 1) * stride :], memory[at + lane :]
        for i in range(np.uint64(whole), np.uint64(size)):
            out[i * np.uint64(LANES)] = row[i]


@kernel
def from_lanes(memory: Any, at: int, size: int, table: Any, first: int, column: int) -> None:
    """To sixteen rows of a table, or as many as it has left."""
    whole = size // LANES * LANES if len(table) - first >= LANES else 0
    for i in range(0, whole, LANES):
        transpose(memory, at + i * LANES, LANES, table, first * table.shape[1] + column + i, table.shape[1])
    for lane in range(min(LANES, len(table) - first)):
        row, own = table[first + lane, column:], memory[at + lane :]
        for i in range(np.uint64(whole), np.uint64(size)):
            row[i] = own[i * np.uint64(LANES)]


@kernel
def load_tile(tape: Tape, memory: Any, first: int, chains: int, fresh: bool) -> None:
    """Inputs that all chains share are needed only in `fresh` memory."""
    for number in range(len(tape.inputs)):
        part = tape.inputs[number]
        if part.stride:
            to_lanes(
                tape.given, part.source + first * part.stride, part.stride, chains - first, memory, part.out, part.size
            )
        elif fresh:
            given = tape.given[part.source :]
            for i in range(np.uint64(part.size)):
                store(memory, part.out + np.int64(i) * LANES, given[i])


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
