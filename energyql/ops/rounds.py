"""Running a tape's segments on tiles of rows: a start, some sweeps and an end; and after each round, a step in the
parameters. Sampling and inference are one round with no parameters.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import prange

from energyql.ops import threads
from energyql.ops.gait import AT_REST, Gait
from energyql.ops.leapfrog import Places, spare_floats, trajectories
from energyql.ops.simd import LANES, fma, if_less, kernel, lane_numbers, load, splat, store, total
from energyql.ops.tables import TABLE, read_row
from energyql.ops.tape import Tape, from_lanes, load_tile, run, to_lanes
from energyql.ops.update import direction

# Numbers that go from one place in a tile's memory to another, or between its memory and columns of a table.
MOVE = np.dtype([(name, np.int64) for name in ("source", "target", "size")])
# Parameters that a piece of work steps or packs together.
_RUN = 256 * LANES


class Route(NamedTuple):
    """Where the start, the sweep and the end stop. Instructions after those run once a round, not once a tile."""

    start: int
    sweep: int
    end: int
    steps: int
    # From the start's results and from a sweep's to the chains' state, and from the end's to the columns of `out`.
    first: Any
    again: Any
    results: Any
    # Where a sweep reads its beta and leaves its fall in energy, or -1.
    beta: int
    fall: int


class Rows(NamedTuple):
    """[rounds, rows] `index` picks from the `tables`, whose targets are places in a tile's memory."""

    tables: Any
    index: Any
    weight: Any
    weight_at: int
    # Chains that last from round to round, each with a last column that is 1 once it has a state.
    chains: Any
    chain_tables: Any
    chain_index: Any
    out: Any
    # [steps or 1, rows] and [steps or 0, rows], with whole tiles.
    betas: Any
    falls: Any


class Learning(NamedTuple):
    """The parameters lie at the start of the tape's `given`, and each array here has one entry for each."""

    # [uses, parameters]: where in a piece's memory its gradient adds up. The range `totals` holds all those places.
    gathering: Any
    totals: Any
    packing: Any
    moments: Any
    # [4, parameters]: l1, l2, and the least and greatest value.
    limits: Any
    # Rows of (first, first of its log scale, count, twice the scale's power), for those in the data's units.
    scaled: Any
    scales: Any
    # Rows of (a matrix, its rows and its columns, their biases, their centres), as `Optimiser` centres them.
    centred: Any
    # The gradient, until the step takes its place. From `averages` on lie means, which the centres follow instead.
    ascent: Any
    averages: int
    # [rounds, 2]: of the parameters and of the centres.
    rates: Any
    adam: bool
    momentum: float
    second_momentum: float
    epsilon: float


@kernel
def _move(memory: Any, moves: Any) -> None:
    for number in range(len(moves)):
        move = moves[number]
        for i in range(0, move.size * LANES, LANES):
            store(memory, move.target + i, load(memory, move.source + i))


@kernel
def _fetch(tables: Any, index: Any, first: int, memory: Any, spare: Any) -> None:
    """Through `spare`, where the rows lie side by side as floats."""
    count = min(LANES, len(index) - first)
    for number in range(len(tables)):
        table = tables[number]
        for lane in range(count):
            read_row(table, index[first + lane], spare[lane * table.size :])
        to_lanes(spare, 0, table.size, count, memory, table.target, table.size)


@kernel
def _tile(
    tape: Tape,
    route: Route,
    places: Places,
    gait: Gait,
    rows: Rows,
    memory: Any,
    spare: Any,
    key: int,
    now: int,
    turn: int,
    tile: int,
) -> None:
    first, count = tile * LANES, rows.index.shape[1]
    _fetch(rows.tables, rows.index[now], first, memory, spare)
    if len(rows.chains):
        _fetch(rows.chain_tables, rows.chain_index[now], first, memory, spare)
    for lane in range(LANES if rows.weight_at >= 0 else 0):
        memory[rows.weight_at + lane] = rows.weight[now, first + lane] / count if first + lane < count else 0.0
    run(tape, memory, 0, route.start, key, tile, turn)
    _move(memory, route.first)
    if places.size:
        trajectories(tape, places, gait, memory, key, tile, turn)
    for step in range(0 if places.size else route.steps):
        if route.beta >= 0:
            store(memory, route.beta, load(rows.betas[min(step, len(rows.betas) - 1)], first))
        run(tape, memory, route.start, route.sweep, key, tile, turn + step)
        if len(rows.falls):
            store(rows.falls[step], first, load(memory, route.fall))
        _move(memory, route.again)
    run(tape, memory, route.sweep, route.end if tile else len(tape.code), key, tile, turn)
    for number in range(len(route.results)):
        result = route.results[number]
        from_lanes(memory, result.source, result.size, rows.out, first, result.target)


@kernel
def _gather(learning: Learning, memory: Any, start: int, size: int) -> None:
    ascent = learning.ascent[start:]
    for i in range(0, size, LANES):
        store(ascent, i, 0.0)
    for use in range(len(learning.gathering)):
        places = learning.gathering[use, start:]
        for other in range(len(memory)):
            sums = memory[other]
            for i in range(np.uint64(size)):
                ascent[i] -= sums[places[i]]


@kernel
def _step(theta: Any, learning: Learning, rate: float, start: int, size: int) -> None:
    for at in range(start, min(start + size, learning.averages), LANES):
        value, scale, l1 = load(theta, at), load(learning.scales, at), load(learning.limits[0], at)
        ascent = fma(value * -2.0, load(learning.limits[1], at), load(learning.ascent, at))
        ascent = ascent - if_less(0.0, value, l1, if_less(value, 0.0, 0.0 - l1, 0.0))
        # A gradient of exactly zero would let the moments decay into denormals, which are slow.
        step = direction(learning, learning.moments, at, fma(ascent, scale, 1e-30)) * scale * rate
        value, low, high = value + step, load(learning.limits[2], at), load(learning.limits[3], at)
        store(theta, at, if_less(value, low, low, if_less(high, value, high, value)))
        store(learning.ascent, at, step)


@kernel
def _centre_gradients(theta: Any, learning: Learning, rate: float) -> None:
    ascent = learning.ascent
    for i in range(learning.averages, len(ascent)):
        theta[i] += rate * (ascent[i] - theta[i])
    for number in range(len(learning.centred)):
        matrix, rows, columns, bias_a, bias_b, centre_a, centre_b = learning.centred[number]
        pushed, centres = ascent[bias_b:], theta[centre_b:]
        for i in range(rows):
            row, centre, push = ascent[matrix + i * columns :], theta[centre_a + i], ascent[bias_a + i]
            for j in range(np.uint64(columns)):
                row[j] -= centre * pushed[j] + push * centres[j]


@kernel
def _centre_biases(theta: Any, learning: Learning) -> None:
    for number in range(len(learning.centred)):
        matrix, rows, columns, bias_a, bias_b, centre_a, centre_b = learning.centred[number]
        biases, centres = theta[bias_b:], theta[centre_b:]
        for i in range(rows):
            row, centre, summed = learning.ascent[matrix + i * columns :], theta[centre_a + i], splat(0.0)
            for j in range(0, columns, LANES):
                step = if_less(lane_numbers(float(j)), float(columns), load(row, j), 0.0)
                summed = fma(step, load(centres, j), summed)
                store(biases, j, load(biases, j) - step * centre)
            theta[bias_a + i] -= total(summed)


@kernel
def _phase(
    tape: Tape,
    route: Route,
    places: Places,
    gait: Gait,
    rows: Rows,
    learning: Learning,
    memory: Any,
    spare: Any,
    key: int,
    first: int,
    tick: int,
    piece: int,
) -> None:
    """A round has four ticks: pack the weights, run the tiles, gather the gradient, step the parameters."""
    now, own = tick // 4, memory[piece]
    if tick % 4 == 0:
        for start in range(piece * _RUN, len(learning.packing), len(memory) * _RUN):
            order, weights = learning.packing[start:], tape.weights[start:]
            for i in range(np.uint64(min(_RUN, len(order)))):
                weights[i] = tape.given[order[i]]
        for i in range(learning.totals[0], learning.totals[1], LANES):
            store(own, i, 0.0)
    elif tick % 4 == 1:
        for tile in range(piece, (rows.index.shape[1] + LANES - 1) // LANES, len(memory)):
            load_tile(tape, own, tile * LANES, rows.index.shape[1], tile == piece)
            _tile(tape, route, places, gait, rows, own, spare[piece], key, now, (first + now) * route.steps, tile)
    else:
        for start in range(piece * _RUN, len(learning.ascent), len(memory) * _RUN):
            size = min(_RUN, len(learning.ascent) - start)
            if tick % 4 == 2:
                _gather(learning, memory, start, size)
            # Unless centring comes between, a run is stepped while it is in cache.
            if (tick % 4 == 3) == (len(learning.centred) > 0):
                _step(tape.given, learning, learning.rates[now, 0], start, size)


@kernel
def _between(tape: Tape, rows: Rows, learning: Learning, tick: int) -> None:
    """What only one thread may do: a row can come twice in a batch, and a scale is a parameter too."""
    now = tick // 4
    if tick % 4 == 1:
        for row in range(rows.index.shape[1] if len(rows.chains) else 0):
            chain, found = rows.chains[rows.chain_index[now, row]], rows.out[row]
            for i in range(np.uint64(len(found))):
                chain[i] = found[i]
            chain[len(found)] = 1.0
        for part in range(len(learning.scaled)):
            start, source, count, power = learning.scaled[part]
            for i in range(count):
                learning.scales[start + i] = np.exp(np.float32(power / 2) * tape.given[source + i])
    elif tick % 4 == 2 and len(learning.centred):
        _centre_gradients(tape.given, learning, learning.rates[now, 1])
    elif tick % 4 == 3:
        _centre_biases(tape.given, learning)


@threads.entry
def _rounds(
    tape: Tape,
    route: Route,
    places: Places,
    gait: Gait,
    rows: Rows,
    learning: Learning,
    memory: Any,
    spare: Any,
    key: int,
    first: int,
    shared: bool,
) -> None:
    count = len(memory)
    for tick in range(4 * len(rows.index)):
        if (tick % 4 != 1 and not len(learning.ascent)) or (tick % 4 == 3 and not len(learning.centred)):
            continue
        if shared:
            for piece in prange(count):
                _phase(tape, route, places, gait, rows, learning, memory, spare, key, first, tick, np.int64(piece))
        else:
            for piece in range(count):
                _phase(tape, route, places, gait, rows, learning, memory, spare, key, first, tick, piece)
        _between(tape, rows, learning, tick)


_FLOATS, _WHOLES = np.zeros((0, 0), np.float32), np.zeros((0, 0), np.int64)
NO_MOVES = np.zeros(0, MOVE)
STILL = Route(0, 0, 0, 0, NO_MOVES, NO_MOVES, NO_MOVES, -1, -1)
NOWHERE = Places(*[0] * len(Places._fields))
_NO_TABLES = np.zeros(0, TABLE)
NO_ROWS = Rows(_NO_TABLES, _WHOLES, _FLOATS, -1, _FLOATS, _NO_TABLES, _WHOLES, _FLOATS, _FLOATS, _FLOATS)
_NO_PLACES, _NO_NUMBERS = np.zeros((0, 0), np.uint32), np.zeros(0, np.float32)
NO_LEARNING = Learning(
    _NO_PLACES,
    np.zeros(2, np.int64),
    _NO_PLACES.reshape(0),
    _FLOATS,
    _FLOATS,
    _WHOLES,
    _NO_NUMBERS,
    _WHOLES,
    _NO_NUMBERS,
    0,
    _FLOATS,
    False,
    0.0,
    0.0,
    0.0,
)


def rounds(
    tape: Tape,
    route: Route,
    rows: Rows,
    memory: int,
    work: int,
    key: int = 0,
    first: int = 0,
    learning: Learning = NO_LEARNING,
    places: Places = NOWHERE,
    gait: Gait = AT_REST,
) -> None:
    """Rounds number first, first + 1, ... `memory` and `work` are those of one tile.

    With `places`, Hamiltonian trajectories take the place of sweeps.
    """
    tiles = -(-rows.index.shape[1] // LANES)
    count = min(tiles, threads.pieces(tiles * work / 10))
    width = max([rows.chains.shape[1], *rows.tables["size"].tolist()])
    tile, spare = threads.empty(count, memory + spare_floats(places.size)), threads.empty(count, LANES * (width + 1))
    with threads.pool(count, often=len(rows.index) > 1) as shared:
        _rounds(tape, route, places._replace(spare=memory), gait, rows, learning, tile, spare, key, first, shared)
