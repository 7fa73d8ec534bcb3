"""Many whole training updates of a dense network in one call: both phases, the centred gradient and the step."""

from typing import Any, NamedTuple

import numpy as np
from numba import prange

from energyql.ops import threads
from energyql.ops.dense import REFRESH, TILE, add_rows, draw, forget, pull, read_cells, relax, write_cells
from energyql.ops.network import PANEL, Net, Work
from energyql.ops.philox import fill_uniform
from energyql.ops.simd import LANES, beyond, fma, if_less, kernel, load, lowest_bit, splat, sqrt, store, total, transpose

MATRIX = np.dtype(
    [(name, np.int64) for name in ("a", "b", "offset", "mirror")] + [(name, np.float64) for name in ("rate", "l1", "l2")]
)
USE = np.dtype([(name, np.int64) for name in ("a", "b", "matrix", "centred")])
# `column` is where a layer's data starts, or -1 if it is hidden. A cell becomes a probability by scale and shift.
SOURCE = np.dtype([("column", np.int64), ("scale", np.float32), ("shift", np.float32), ("boost", np.float32)])
# Mean-field changes smaller than this wait to be passed on until they add up.
_TOLERANCE = 2e-3
# Means that only start a chain can be much rougher.
_START_TOLERANCE = 0.1
_DATA_STREAM = 2**20


class Recipe(NamedTuple):
    matrices: Any
    uses: Any
    sources: Any
    # The hidden layers from the data up. After an upward pass they get rounds of mean field, or Gibbs sweeps.
    upward: Any
    rounds: int
    sweeps: int
    # How many of the first layers are summed out of the chains.
    summed: int
    steps: int
    restart: bool
    adam: bool
    momentum: float
    second_momentum: float
    epsilon: float


class Data(NamedTuple):
    """One of `small` and `real` holds the cells; the other is empty."""

    small: Any
    real: Any
    # [updates, batch]: rows, and their weights.
    index: Any
    weight: Any
    # [updates, 2]: the learning rate, and the rate at which the centres follow the data.
    rates: Any


class Learned(NamedTuple):
    bias: Any
    # 1 where the bias is learned, and 1 where there is a unit at all.
    learns: Any
    exists: Any
    centre: Any
    # [2, ...]: the optimiser's first and second moments.
    bias_moments: Any
    weight_moments: Any
    chains: Any


class Scratch(NamedTuple):
    """All but `gradient` and `coefficient` have one row a piece of work."""

    gradient: Any
    coefficient: Any
    sums: Any
    shift: Any
    tile: Any
    rows: Any
    scales: Any
    counts: Any


@kernel
def _read_data(net: Net, work: Work, recipe: Recipe, data: Data, row: int, example: int, key: int, update: int) -> None:
    """Put an example in the visible layers. Probabilities are drawn afresh, alike for layers that share columns."""
    for target in range(len(net.layers)):
        layer, source, x, cells = net.layers[target], recipe.sources[target], work.x[row], work.logits[row]
        if source.column < 0:
            for i in range(0, layer.padded, LANES):
                store(x, layer.start + i, 0.0)
            continue
        if len(data.small):
            small = data.small[example, source.column :]
            for i in range(np.uint64(layer.units)):
                cells[i] = small[i]
        else:
            real = data.real[example, source.column :]
            for i in range(np.uint64(layer.units)):
                cells[i] = real[i]
        if layer.width > 1:
            for i in range(0, layer.padded, LANES):
                store(x, layer.start + i, 0.0)
            for unit in range(layer.units):
                x[layer.start + unit * layer.width + int(cells[unit])] = 1.0
            continue
        fill_uniform(work.uniform[row], layer.units, key, 0, row, update, _DATA_STREAM + source.column)
        for i in range(0, layer.units, LANES):
            chance = fma(load(cells, i), source.scale, source.shift)
            store(x, layer.start + i, if_less(load(work.uniform[row], i), chance, 1.0, layer.low))
        for i in range(layer.units, layer.padded):
            x[layer.start + i] = 0.0


@kernel
def _gibbs(net: Net, work: Work, learned: Learned, target: int, first: int, last: int, key: int, update: int, stream: int) -> None:
    pull(net, work, target, first, last, 0.0)
    for row in range(first, last):
        fill_uniform(work.uniform[row], net.layers[target].units, key, 0, row, update, -1 - stream * len(net.layers) - target)
        draw(net, work, target, row, learned.bias, learned.exists, 1.0)


@kernel
def _average(net: Net, work: Work, bias: Any, target: int, first: int, last: int, boost: float, tolerance: float) -> None:
    pull(net, work, target, first, last, tolerance)
    for row in range(first, last):
        relax(net, work, target, row, bias, boost)


@kernel
def _settle(net: Net, work: Work, recipe: Recipe, learned: Learned, first: int, last: int, key: int, update: int) -> None:
    """The positive phase."""
    for row in range(first, last):
        forget(work, row, learned.bias)
    tolerance = _START_TOLERANCE if recipe.sweeps else _TOLERANCE if recipe.rounds else 0.0
    for turn in range(1 + recipe.rounds):
        for target in recipe.upward:
            _average(net, work, learned.bias, target, first, last, 1.0 if turn else recipe.sources[target].boost, tolerance)
    for sweep in range(recipe.sweeps):
        for target in recipe.upward[::-1]:
            if sweep < recipe.sweeps - 1 or target >= recipe.summed:
                _gibbs(net, work, learned, target, first, last, key, update, sweep)
    for target in recipe.upward:
        if recipe.sweeps and target < recipe.summed:
            _average(net, work, learned.bias, target, first, last, 1.0, 0.0)


@kernel
def _run_chains(net: Net, work: Work, recipe: Recipe, learned: Learned, first: int, last: int, key: int, update: int) -> None:
    for step in range(recipe.steps):
        if step % REFRESH == 0:
            for row in range(first, last):
                forget(work, row, learned.bias)
        for target in range(len(net.layers)):
            _gibbs(net, work, learned, target, first, last, key, update, step)
    for target in range(recipe.summed):
        _average(net, work, learned.bias, target, first, last, 1.0, 0.0)


@kernel
def _phases(
    net: Net, work: Work, recipe: Recipe, data: Data, learned: Learned, scratch: Scratch, key: int, now: int, first: int, piece: int
) -> None:
    """This piece's share of the batch and of the chains, and the weighted sums of their features."""
    pieces, batch, chains = len(scratch.sums), data.index.shape[1], len(work.x) - data.index.shape[1]
    start, end = batch * piece // pieces, batch * (piece + 1) // pieces
    for row in range(start, end):
        _read_data(net, work, recipe, data, row, data.index[now, row], key, first + now)
        scratch.coefficient[row] = data.weight[now, row] / batch
    for row in range(start, end, TILE):
        _settle(net, work, recipe, learned, row, min(end, row + TILE), key, first + now)
    low, high = batch + chains * piece // pieces, batch + chains * (piece + 1) // pieces
    for row in range(low, high):
        scratch.coefficient[row] = -(data.weight[now, row - batch] if recipe.restart else 1.0) / chains
        for i in range(0, work.x.shape[1] if recipe.restart else 0, LANES):
            store(work.x[row], i, load(work.x[row - batch], i))
    for row in range(low, high, TILE):
        _run_chains(net, work, recipe, learned, row, min(high, row + TILE), key, first + now)
    for at in range(0, work.x.shape[1], LANES):
        for side, (begin, stop) in enumerate(((start, end), (low, high))):
            summed = splat(0.0)
            for row in range(begin, stop):
                summed = fma(load(work.x[row], at), scratch.coefficient[row], summed)
            store(scratch.sums[piece, side], at, summed)


@kernel
def _direction(recipe: Recipe, moments: Any, at: int, gradient: Any) -> Any:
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
            i = np.uint64(lowest_bit(bits))
            rows[i, counts[i]], scales[i, counts[i]] = row, x[i] * scratch.coefficient[row]
            counts[i] += np.uint64(1)
            bits &= bits - 1
    for at in range(0, b.padded, PANEL):
        for i in range(PANEL):
            here = at * PANEL + i * PANEL
            if use.centred:
                centre, slope = -learned.centre[a.start + block + i], -scratch.gradient[a.start + block + i]
                for k in range(0, PANEL, LANES):
                    value = fma(load(scratch.gradient, b.start + at + k), centre, load(tile, here + k))
                    store(tile, here + k, fma(load(learned.centre, b.start + at + k), slope, value))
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
            step = _direction(recipe, learned.weight_moments, panel + k, gradient + 1e-30) * (rate * matrix.rate)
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
            positive, negative = positive + load(scratch.sums[piece, 0], at), negative + load(scratch.sums[piece, 1], at)
        store(scratch.gradient, at, positive + negative)
        centre = load(learned.centre, at)
        centre = fma(positive / mass - centre, data.rates[now, 1], centre)
        store(learned.centre, at, if_less(centre * centre, 1e-20, 0.0, centre))


@kernel
def _step_biases(recipe: Recipe, learned: Learned, scratch: Scratch, rate: float) -> None:
    for at in range(0, len(learned.bias), LANES):
        step = _direction(recipe, learned.bias_moments, at, load(scratch.gradient, at) + 1e-30) * rate
        for piece in range(len(scratch.shift)):
            step = step - load(scratch.shift[piece], at)
            store(scratch.shift[piece], at, 0.0)
        store(learned.bias, at, fma(step, load(learned.learns, at), load(learned.bias, at)))


@kernel
def _piece(
    net: Net, work: Work, recipe: Recipe, data: Data, learned: Learned, scratch: Scratch, key: int, tick: int, first: int, piece: int
) -> None:
    """Even ticks run an update's phases, odd ones step its weights."""
    if tick % 2:
        _learn(net, work, recipe, learned, scratch, data.rates[tick // 2, 0], piece)
    else:
        _phases(net, work, recipe, data, learned, scratch, key, tick // 2, first, piece)


@threads.entry
def train(
    net: Net, work: Work, recipe: Recipe, data: Data, learned: Learned, scratch: Scratch, key: int, first: int, shared: bool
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
    for chain in range(len(learned.chains)):
        for target in range(len(net.layers)):
            write_cells(net, work.x[batch + chain], target, learned.chains[chain])


def scratch_for(net: Net, features: int, rows: int, pieces: int) -> Scratch:
    zeros, widest = threads.zeros, int(net.layers["padded"].max())
    lists = np.empty((pieces, PANEL, rows), np.int32), np.empty((pieces, PANEL, rows), np.float32)
    per_piece = zeros(pieces, 2, features), zeros(pieces, features), zeros(pieces, PANEL * widest)
    return Scratch(zeros(features), zeros(rows), *per_piece, *lists, np.zeros((pieces, PANEL), np.uint64))
