"""Many whole training updates of a dense network in one call: both phases, the centred gradient and the step."""

from typing import Any

import numpy as np
from numba import prange

from energyql.ops import threads
from energyql.ops.dense import add_rows, read_cells, write_cells
from energyql.ops.network import PANEL, Net, Network, Work
from energyql.ops.phases import Data, Learned, Recipe, Scratch, run_phases
from energyql.ops.simd import (
    LANES,
    beyond,
    fma,
    if_less,
    kernel,
    load,
    lowest_bit,
    splat,
    sqrt,
    store,
    total,
    transpose,
)

MATRIX = np.dtype(
    [(name, np.int64) for name in ("a", "b", "offset", "mirror")]
    + [(name, np.float64) for name in ("rate", "l1", "l2")]
)
USE = np.dtype([(name, np.int64) for name in ("a", "b", "matrix", "centred")])


@kernel
def direction(recipe: Any, moments: Any, at: int, gradient: Any) -> Any:
    """Update the optimiser's moments, and return the step at a learning rate of 1."""
    if not recipe.adam:
        velocity = fma(load(moments[0], at), recipe.momentum, gradient)
        store(moments[0], at, velocity)
        return velocity
    first = fma(load(moments[0], at) - gradient, recipe.momentum, gradient)
    square = gradient * gradient + 1e-30
    second = fma(load(moments[1], at) - square, recipe.second_momentum, square)
    store(moments[0], at, first)
    store(moments[1], at, second)
    return first / (sqrt(second) + recipe.epsilon)


@kernel
def _accumulate(net: Net, work: Work, learned: Learned, scratch: Scratch, use: Any, block: int, piece: int) -> None:
    """Add one coupling's centred gradient, for a panel's worth of its rows, to the tile."""
    a, b, tile = net.layers[use.a], net.layers[use.b], scratch.tile[piece]
    rows, scales, counts = scratch.rows[piece], scratch.scales[piece], scratch.counts[piece]
    for i in range(PANEL):
        counts[i] = 0
    for row in range(len(work.x)):
        x, bits = work.x[row, a.start + block :], 0
        for k in range(0, PANEL, LANES):
            bits |= beyond(load(x, k), 0.0) << k
        while bits:
            on = np.uint64(lowest_bit(bits))
            rows[on, counts[on]], scales[on, counts[on]] = row, x[on] * scratch.coefficient[row]
            counts[on] += np.uint64(1)
            bits &= bits - 1
    for at in range(0, b.padded, PANEL):
        for i in range(PANEL):
            here = at * PANEL + i * PANEL
            if use.centred:
                centre, slope = -learned.centre[a.start + block + i], -scratch.gradient[a.start + block + i]
                for k in range(0, PANEL, LANES):
                    # Unfused, so that a lateral matrix stays symmetric to the last bit.
                    both = (
                        load(scratch.gradient, b.start + at + k) * centre
                        + load(learned.centre, b.start + at + k) * slope
                    )
                    store(tile, here + k, load(tile, here + k) + both)
            add_rows(tile, here, work.x, b.start + at, work.x.shape[1], rows[i], scales[i], counts[i])


@kernel
def _step_weights(net: Net, recipe: Recipe, learned: Learned, matrix: Any, tile: Any, block: int, rate: float) -> None:
    """Turn the tile's gradient into a step, and take it."""
    a, b, weights = net.layers[matrix.a], net.layers[matrix.b], net.weights
    lateral = matrix.mirror < 0
    for at in range(0, b.padded, PANEL):
        panel = matrix.offset + at * a.padded + block * PANEL
        for i in range(PANEL if lateral else 0):
            own = (block + i) // a.width * a.width - at
            for k in range(max(own, 0), min(own + a.width, PANEL)):
                tile[at * PANEL + i * PANEL + k] = 0.0
        for k in range(0, PANEL * PANEL, LANES):
            weight = load(weights, panel + k)
            gradient = fma(weight, -2 * matrix.l2, load(tile, at * PANEL + k) * (0.5 if lateral else 1.0))
            gradient = gradient - if_less(0.0, weight, matrix.l1, if_less(weight, 0.0, -matrix.l1, 0.0))
            # A gradient of exactly zero would let the moments decay into denormals, which are slow.
            step = direction(recipe, learned.weight_moments, panel + k, gradient + 1e-30) * (rate * matrix.rate)
            step = if_less(step * step, 1e-36, 0.0, step)
            store(tile, at * PANEL + k, step)
            store(weights, panel + k, weight + step)
        mirror = matrix.mirror + block * b.padded + at * PANEL
        for i in range(0, 0 if lateral else PANEL, LANES):
            for k in range(0, PANEL, LANES):
                transpose(weights, panel + i * PANEL + k, PANEL, weights, mirror + k * PANEL + i, PANEL)


@kernel
def _shift_biases(net: Net, learned: Learned, use: Any, tile: Any, shift: Any, block: int) -> None:
    """A step in a centred weight moves the plain biases at both ends."""
    a, b = net.layers[use.a], net.layers[use.b]
    for i in range(PANEL):
        along, centre = splat(0.0), learned.centre[a.start + block + i]
        for at in range(0, b.padded, PANEL):
            for k in range(0, PANEL, LANES):
                step, feature = load(tile, at * PANEL + i * PANEL + k), b.start + at + k
                along = fma(step, load(learned.centre, feature), along)
                if use.a != use.b:
                    store(shift, feature, fma(step, centre, load(shift, feature)))
        shift[a.start + block + i] += total(along)


@kernel
def _learn(net: Net, work: Work, recipe: Recipe, learned: Learned, scratch: Scratch, rate: float, piece: int) -> None:
    tile, task = scratch.tile[piece], 0
    for number in range(len(recipe.matrices)):
        matrix = recipe.matrices[number]
        for block in range(0, net.layers[matrix.a].padded if matrix.rate else 0, PANEL):
            task += 1
            if task % len(scratch.tile) != piece:
                continue
            for at in range(0, PANEL * net.layers[matrix.b].padded, LANES):
                store(tile, at, 0.0)
            for use in range(len(recipe.uses)):
                if recipe.uses[use].matrix == number:
                    _accumulate(net, work, learned, scratch, recipe.uses[use], block, piece)
            _step_weights(net, recipe, learned, matrix, tile, block, rate)
            for use in range(len(recipe.uses)):
                if recipe.uses[use].matrix == number and recipe.uses[use].centred:
                    _shift_biases(net, learned, recipe.uses[use], tile, scratch.shift[piece], block)


@kernel
def _gather(data: Data, learned: Learned, scratch: Scratch, now: int) -> None:
    """The biases' gradient and the centres, from the pieces' sums."""
    mass = 0.0
    for row in range(data.index.shape[1]):
        mass += scratch.coefficient[row]
    for at in range(0, len(learned.bias), LANES):
        positive, negative = splat(0.0), splat(0.0)
        for piece in range(len(scratch.sums)):
            positive, negative = (
                positive + load(scratch.sums[piece, 0], at),
                negative + load(scratch.sums[piece, 1], at),
            )
        store(scratch.gradient, at, positive + negative)
        centre = load(learned.centre, at)
        centre = fma(positive / mass - centre, data.rates[now, 1], centre)
        store(learned.centre, at, if_less(centre * centre, 1e-20, 0.0, centre))


@kernel
def _step_biases(recipe: Recipe, learned: Learned, scratch: Scratch, rate: float) -> None:
    for at in range(0, len(learned.bias), LANES):
        step = direction(recipe, learned.bias_moments, at, load(scratch.gradient, at) + 1e-30) * rate
        for piece in range(len(scratch.shift)):
            step = step - load(scratch.shift[piece], at)
            store(scratch.shift[piece], at, 0.0)
        store(learned.bias, at, fma(step, load(learned.learns, at), load(learned.bias, at)))


@kernel
def _piece(
    net: Net,
    work: Work,
    recipe: Recipe,
    data: Data,
    learned: Learned,
    scratch: Scratch,
    key: int,
    tick: int,
    first: int,
    piece: int,
) -> None:
    """Even ticks run an update's phases, odd ones step its weights."""
    if tick % 2:
        _learn(net, work, recipe, learned, scratch, data.rates[tick // 2, 0], piece)
    else:
        run_phases(net, work, recipe, data, learned, scratch, key, tick // 2, first, piece)


@threads.entry
def train(
    net: Net,
    work: Work,
    recipe: Recipe,
    data: Data,
    learned: Learned,
    scratch: Scratch,
    key: int,
    first: int,
    shared: bool,
) -> None:
    """Updates number first, first + 1, ... Their draws depend on the key and that number alone."""
    batch, count = data.index.shape[1], len(scratch.tile)
    for chain in range(len(learned.chains)):
        for target in range(len(net.layers)):
            read_cells(net, work.x[batch + chain], target, learned.chains[chain])
    for tick in range(2 * len(data.index)):
        if shared:
            for piece in prange(count):
                _piece(net, work, recipe, data, learned, scratch, key, tick, first, np.int64(piece))
        else:
            for piece in range(count):
                _piece(net, work, recipe, data, learned, scratch, key, tick, first, piece)
        if tick % 2:
            _step_biases(recipe, learned, scratch, data.rates[tick // 2, 0])
        else:
            _gather(data, learned, scratch, tick // 2)
            # Not in a piece: a batch may hold a row twice.
            for row in range(batch if len(data.own) else 0):
                cells = data.own[data.own_index[tick // 2, row]]
                cells[len(cells) - 1] = 1.0
                for target in recipe.upward[recipe.averaged :]:
                    write_cells(net, work.x[row], target, cells)
    for chain in range(len(learned.chains)):
        for target in range(len(net.layers)):
            write_cells(net, work.x[batch + chain], target, learned.chains[chain])


def scratch_for(network: Network, rows: int, pieces: int) -> Scratch:
    zeros, features, widest = threads.zeros, network.features, int(network.net.layers["padded"].max())
    lists = np.empty((pieces, PANEL, rows), np.int32), np.empty((pieces, PANEL, rows), np.float32)
    per_piece = zeros(pieces, 2, features), zeros(pieces, features), zeros(pieces, PANEL * widest)
    return Scratch(zeros(features), zeros(rows), *per_piece, *lists, np.zeros((pieces, PANEL), np.uint64))
