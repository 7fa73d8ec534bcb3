"""Both phases of a training update on a dense network, and what the update's kernels share."""

from typing import Any, NamedTuple

import numpy as np

from energyql.ops.dense import REFRESH, TILE, draw, forget, pull, read_cells, relax
from energyql.ops.network import Net, Work
from energyql.ops.philox import fill_uniform
from energyql.ops.simd import (
    LANES,
    fma,
    if_less,
    kernel,
    load,
    splat,
    store,
)
from energyql.ops.tables import read_row

# `table` has a layer's data, or is -1 if it is hidden. A cell becomes a probability by scale and shift.
SOURCE = np.dtype([("table", np.int64), ("scale", np.float32), ("shift", np.float32), ("boost", np.float32)])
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
    # Where rows keep chains of their own, this is the order of a sweep, and so many at its start are summed out.
    upward: Any
    averaged: int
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
    tables: Any
    # [updates, batch]: rows, and their weights.
    index: Any
    weight: Any
    # [updates, 2]: the learning rate, and the rate at which the centres follow the data.
    rates: Any
    # Empty, or the rows' own chains as `chains.laid_out` gives them.
    own: Any
    own_index: Any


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
    """Put an example in the visible layers. Probabilities are drawn afresh, alike for layers that share a table."""
    for target in range(len(net.layers)):
        layer, source, x, cells = net.layers[target], recipe.sources[target], work.x[row], work.logits[row]
        if source.table < 0:
            for i in range(0, layer.padded, LANES):
                store(x, layer.start + i, 0.0)
            continue
        read_row(data.tables[source.table], example, cells)
        if layer.width > 1:
            for i in range(0, layer.padded, LANES):
                store(x, layer.start + i, 0.0)
            for unit in range(layer.units):
                x[layer.start + unit * layer.width + int(cells[unit])] = 1.0
            continue
        fill_uniform(work.uniform[row], layer.units, key, 0, row, update, _DATA_STREAM + source.table)
        for i in range(0, layer.units, LANES):
            chance = fma(load(cells, i), source.scale, source.shift)
            store(x, layer.start + i, if_less(load(work.uniform[row], i), chance, 1.0, layer.low))
        for i in range(layer.units, layer.padded):
            x[layer.start + i] = 0.0


@kernel
def _gibbs(
    net: Net, work: Work, learned: Learned, target: int, first: int, last: int, key: int, update: int, stream: int
) -> None:
    pull(net, work, target, first, last, 0.0)
    for row in range(first, last):
        fill_uniform(
            work.uniform[row], net.layers[target].units, key, 0, row, update, -1 - stream * len(net.layers) - target
        )
        draw(net, work, target, row, learned.bias, learned.exists, 1.0)


@kernel
def _average(
    net: Net, work: Work, bias: Any, target: int, first: int, last: int, boost: float, tolerance: float
) -> None:
    pull(net, work, target, first, last, tolerance)
    for row in range(first, last):
        relax(net, work, target, row, bias, boost)


@kernel
def _settle(
    net: Net, work: Work, recipe: Recipe, learned: Learned, first: int, last: int, key: int, update: int
) -> None:
    """The positive phase."""
    for row in range(first, last):
        forget(work, row, learned.bias)
    tolerance = _START_TOLERANCE if recipe.sweeps else _TOLERANCE if recipe.rounds else 0.0
    for turn in range(1 + recipe.rounds):
        for target in recipe.upward:
            _average(
                net, work, learned.bias, target, first, last, 1.0 if turn else recipe.sources[target].boost, tolerance
            )
    for sweep in range(recipe.sweeps):
        for target in recipe.upward[::-1]:
            if sweep < recipe.sweeps - 1 or target >= recipe.summed:
                _gibbs(net, work, learned, target, first, last, key, update, sweep)
    for target in recipe.upward:
        if recipe.sweeps and target < recipe.summed:
            _average(net, work, learned.bias, target, first, last, 1.0, 0.0)


@kernel
def _follow(
    net: Net,
    work: Work,
    recipe: Recipe,
    data: Data,
    learned: Learned,
    first: int,
    last: int,
    key: int,
    now: int,
    update: int,
) -> None:
    """The positive phase, where each row keeps a chain. A batch with a new row gets twice the sweeps."""
    steps = recipe.steps
    for place in data.own_index[now]:
        steps = steps if data.own[place, -1] else 2 * recipe.steps
    for row in range(first, last):
        forget(work, row, learned.bias)
        cells = data.own[data.own_index[now, row]]
        for target in recipe.upward[: len(recipe.upward) if cells[-1] else 0]:
            read_cells(net, work.x[row], target, cells)
    for step in range(steps):
        for target in recipe.upward:
            _gibbs(net, work, learned, target, first, last, key, update, step)
    for target in recipe.upward[: recipe.averaged]:
        _average(net, work, learned.bias, target, first, last, 1.0, 0.0)


@kernel
def _run_chains(
    net: Net, work: Work, recipe: Recipe, learned: Learned, first: int, last: int, key: int, update: int
) -> None:
    for step in range(recipe.steps):
        if step % REFRESH == 0:
            for row in range(first, last):
                forget(work, row, learned.bias)
        for target in range(len(net.layers)):
            _gibbs(net, work, learned, target, first, last, key, update, step)
    for target in range(recipe.summed):
        _average(net, work, learned.bias, target, first, last, 1.0, 0.0)


@kernel
def run_phases(
    net: Net,
    work: Work,
    recipe: Recipe,
    data: Data,
    learned: Learned,
    scratch: Scratch,
    key: int,
    now: int,
    first: int,
    piece: int,
) -> None:
    """This piece's share of the batch and of the chains, and the weighted sums of their features."""
    pieces, batch, chains = len(scratch.sums), data.index.shape[1], len(work.x) - data.index.shape[1]
    start, end = batch * piece // pieces, batch * (piece + 1) // pieces
    for row in range(start, end):
        _read_data(net, work, recipe, data, row, data.index[now, row], key, first + now)
        scratch.coefficient[row] = data.weight[now, row] / batch
    for row in range(start, end, TILE):
        if len(data.own):
            _follow(net, work, recipe, data, learned, row, min(end, row + TILE), key, now, first + now)
        else:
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
