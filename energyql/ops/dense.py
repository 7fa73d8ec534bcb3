"""Event-driven Gibbs sweeps and mean field on a dense network: only the weight rows of changed units are added."""

from typing import Any, NamedTuple

import numpy as np
from numba import prange

from energyql.ops import threads
from energyql.ops.draws import exponentiate, pick, two_state
from energyql.ops.network import PANEL, Net, Network, Work
from energyql.ops.philox import fill_uniform
from energyql.ops.simd import (
    LANES,
    beyond,
    exp,
    fma,
    if_less,
    kernel,
    lane_numbers,
    load,
    lowest_bit,
    splat,
    store,
    total,
)

# Chains that share a pass over the weights.
TILE = 64
# Sweeps after which the fields are rebuilt, before float32 rounding can build up.
REFRESH = 128


class Tilt(NamedTuple):
    """Per feature, with one row or one a chain. A unit's logit is reference + beta (field - reference)."""

    bias: Any
    reference: Any
    free: Any


@kernel
def add_rows(out: Any, at: int, rows: Any, start: int, stride: int, index: Any, scale: Any, count: int) -> None:
    """Add a weighted sum of panel-wide rows to one panel of `out`."""
    a, b, c, d = load(out, at), load(out, at + LANES), load(out, at + 2 * LANES), load(out, at + 3 * LANES)
    for k in range(np.uint64(count)):
        row, factor = start + index[k] * stride, splat(scale[k])
        a = fma(load(rows, row), factor, a)
        b = fma(load(rows, row + LANES), factor, b)
        c = fma(load(rows, row + 2 * LANES), factor, c)
        d = fma(load(rows, row + 3 * LANES), factor, d)
    store(out, at, a)
    store(out, at + LANES, b)
    store(out, at + 2 * LANES, c)
    store(out, at + 3 * LANES, d)


@kernel
def panel_bits(x: Any, at: int, other: Any, other_at: int, tolerance: float) -> int:
    """One bit for each feature of a panel that differs from the other's."""
    bits = 0
    for k in range(0, PANEL, LANES):
        bits |= beyond(load(x, at + k) - load(other, other_at + k), tolerance) << k
    return bits


@kernel
def forget(work: Work, row: int, bias: Any) -> None:
    field, seen = work.field[row], work.seen[row]
    for i in range(0, len(field), LANES):
        store(field, i, load(bias, i))
    for i in range(0, len(seen), LANES):
        store(seen, i, 0.0)


@kernel
def pull(net: Net, work: Work, target: int, first: int, last: int, tolerance: float) -> None:
    """Bring a layer's fields up to date in those rows. Changes within the tolerance wait until they add up."""
    layer = net.layers[target]
    for number in range(len(net.links)):
        link = net.links[number]
        if link.target != target:
            continue
        source = net.layers[link.source]
        for row in range(first, last):
            x, seen = work.x[row, source.start :], work.seen[row, link.seen :]
            changed, delta, count = work.changed[row], work.delta[row], np.uint64(0)
            for at in range(0, source.padded, PANEL):
                bits = panel_bits(x, at, seen, at, tolerance)
                while bits:
                    i = np.uint64(at + lowest_bit(bits))
                    changed[count], delta[count], seen[i] = i, x[i] - seen[i], x[i]
                    count += np.uint64(1)
                    bits &= bits - 1
            work.count[row, 0] = count
        for at in range(0, layer.padded, PANEL):
            panel = link.offset + at * source.padded
            for row in range(first, last):
                changed, delta, many = work.changed[row], work.delta[row], work.count[row, 0]
                add_rows(work.field[row], layer.start + at, net.weights, panel, PANEL, changed, delta, many)


@kernel
def _set_lateral(net: Net, work: Work, layer: Any, row: int, feature: int, value: float) -> None:
    """Set one feature of a self-coupled layer, and tell the layer's other units at once."""
    link, field = net.links[layer.lateral], work.field[row]
    change = splat(value - work.x[row, layer.start + feature])
    work.x[row, layer.start + feature] = work.seen[row, link.seen + feature] = value
    for at in range(0, layer.padded, PANEL):
        for k in range(0, PANEL, LANES):
            weight = load(net.weights, link.offset + at * layer.padded + feature * PANEL + k)
            store(field, layer.start + at + k, fma(weight, change, load(field, layer.start + at + k)))


@kernel
def _draw_two_state(net: Net, work: Work, layer: Any, row: int, reference: Any, free: Any, beta: float) -> float:
    x, field, uniform, proposed = work.x[row], work.field[row], work.uniform[row], work.logits[row]
    gain, one_by_one = splat(0.0), 0.0
    for i in range(0, layer.units, LANES):
        at, lane = layer.start + i, 0
        while True:
            old, base = load(x, at), load(reference, at)
            excess = load(field, at) - base
            new = if_less(0.0, load(free, at), two_state(fma(excess, beta, base), layer.low, load(uniform, i)), old)
            if layer.lateral < 0:
                store(x, at, new)
                gain = fma(new - old, excess, gain)
                break
            # Draws up to the first flip are right; those after it are redone with the same uniforms.
            flips = beyond(new - old, 0.0) >> lane
            if not flips:
                break
            lane += lowest_bit(flips)
            store(proposed, 0, new)
            one_by_one += (proposed[lane] - x[at + lane]) * (field[at + lane] - reference[at + lane])
            _set_lateral(net, work, layer, row, i + lane, proposed[lane])
            lane += 1
    result: float = total(gain) + one_by_one
    return result


@kernel
def _unit_weights(work: Work, layer: Any, row: int, at: int, reference: Any, beta: float) -> float:
    logits = work.logits[row]
    for k in range(0, layer.width, LANES):
        base = load(reference, at + k)
        store(logits, k, fma(load(work.field[row], at + k) - base, beta, base))
    summed: float = exponentiate(logits, 0, layer.width, logits)
    return summed


@kernel
def _draw_categorical(net: Net, work: Work, layer: Any, row: int, reference: Any, free: Any, beta: float) -> float:
    x, field, gain = work.x[row], work.field[row], splat(0.0)
    for unit in range(layer.units):
        at = layer.start + unit * layer.width
        if not free[at]:
            continue
        summed = _unit_weights(work, layer, row, at, reference, beta)
        chosen = pick(work.logits[row], layer.width, work.uniform[row, unit] * summed)
        for k in range(0, layer.width, LANES):
            old, distance = load(x, at + k), lane_numbers(float(k - chosen))
            new = if_less(distance, float(layer.width - chosen), if_less(distance * distance, 0.5, 1.0, 0.0), old)
            gain = fma(new - old, load(field, at + k) - load(reference, at + k), gain)
            bits = beyond(new - old, 0.0)
            while bits:
                state = k + lowest_bit(bits)
                if layer.lateral < 0:
                    x[at + state] = state == chosen
                else:
                    _set_lateral(net, work, layer, row, unit * layer.width + state, np.float32(state == chosen))
                bits &= bits - 1
    result: float = total(gain)
    return result


@kernel
def draw(net: Net, work: Work, target: int, row: int, reference: Any, free: Any, beta: float) -> float:
    """Draw a layer from its fields and the row's uniforms. Returns how far E - E_reference fell."""
    layer = net.layers[target]
    if layer.width == 1:
        fall: float = _draw_two_state(net, work, layer, row, reference, free, beta)
    else:
        fall = _draw_categorical(net, work, layer, row, reference, free, beta)
    return fall


@kernel
def relax(net: Net, work: Work, target: int, row: int, bias: Any, boost: float) -> None:
    """Set a layer to its means, with the input from other layers scaled by `boost`."""
    layer, x, field = net.layers[target], work.x[row], work.field[row]
    if layer.width > 1:
        for at in range(layer.start, layer.start + layer.units * layer.width, layer.width):
            summed = _unit_weights(work, layer, row, at, bias, boost)
            for k in range(layer.width):
                x[at + k] = work.logits[row, k] / summed
        return
    for i in range(0, layer.units, LANES):
        base = load(bias, layer.start + i)
        # Means stay above 1e-13: products of smaller ones are denormal, and slow.
        logit = fma(load(field, layer.start + i) - base, boost, base) * (layer.low - 1.0)
        mean = (1.0 - layer.low) / (exp(if_less(logit, 30.0, logit, 30.0)) + 1.0) + layer.low
        store(x, layer.start + i, if_less(lane_numbers(float(i - layer.units)), 0.0, mean, 0.0))


@kernel
def read_cells(net: Net, x: Any, target: int, cells: Any) -> None:
    layer = net.layers[target]
    own, given = x[layer.start :], cells[layer.cell :]
    if layer.width == 1:
        for i in range(np.uint64(layer.units)):
            own[i] = given[i]
        return
    for i in range(0, layer.padded, LANES):
        store(own, i, 0.0)
    for unit in range(layer.units):
        own[unit * layer.width + int(given[unit])] = 1.0


@kernel
def write_cells(net: Net, x: Any, target: int, cells: Any) -> None:
    layer = net.layers[target]
    own, out = x[layer.start :], cells[layer.cell :]
    if layer.width == 1:
        for i in range(np.uint64(layer.units)):
            out[i] = own[i]
        return
    for unit in range(layer.units):
        state = splat(0.0)
        for k in range(0, layer.width, LANES):
            number = lane_numbers(float(k))
            state = fma(if_less(number, float(layer.width), number, 0.0), load(own, unit * layer.width + k), state)
        out[unit] = total(state)


@kernel
def _sweep_piece(
    net: Net, work: Work, tilt: Tilt, cells: Any, betas: Any, falls: Any, steps: int, key: int, piece: int, count: int
) -> None:
    tile = len(work.x) // count
    first, end = piece * tile, len(cells) * (piece + 1) // count
    for begin in range(len(cells) * piece // count, end, tile):
        last, shift = first + min(tile, end - begin), begin - first
        for row in range(first, last):
            for target in range(len(net.layers)):
                read_cells(net, work.x[row], target, cells[row + shift])
        for step in range(steps):
            if step % REFRESH == 0:
                for row in range(first, last):
                    forget(work, row, tilt.bias[min(row + shift, len(tilt.bias) - 1)])
            for target in range(len(net.layers)):
                pull(net, work, target, first, last, 0.0)
                for row in range(first, last):
                    chain = row + shift
                    reference = tilt.reference[min(chain, len(tilt.reference) - 1)]
                    beta = betas[min(step, len(betas) - 1), min(chain, betas.shape[1] - 1)]
                    fill_uniform(work.uniform[row], net.layers[target].units, key, 0, chain, step, target)
                    fall = draw(net, work, target, row, reference, tilt.free[min(chain, len(tilt.free) - 1)], beta)
                    if len(falls):
                        falls[step, chain] += fall
        for row in range(first, last):
            for target in range(len(net.layers)):
                write_cells(net, work.x[row], target, cells[row + shift])


@threads.entry
def _sweep(
    net: Net, work: Work, tilt: Tilt, cells: Any, betas: Any, falls: Any, steps: int, key: int, count: int, shared: bool
) -> None:
    if shared:
        for piece in prange(count):
            _sweep_piece(net, work, tilt, cells, betas, falls, steps, key, np.int64(piece), count)
    else:
        for piece in range(count):
            _sweep_piece(net, work, tilt, cells, betas, falls, steps, key, piece, count)


def sweep(network: Network, tilt: Tilt, cells: Any, betas: Any, falls: Any, steps: int, key: int) -> None:
    """Advance `cells` [chains, units] in place. `betas` is [steps or 1, chains or 1].

    `falls`, unless empty, is [steps, chains] and gains each sweep's fall in E - E_reference.
    """
    count = min(len(cells), threads.pieces(len(cells) * steps * network.row_work))
    work = network.work(count * min(TILE, -(-len(cells) // count)))
    with threads.pool(count) as shared:
        _sweep(network.net, work, tilt, cells, betas, falls, steps, key, count, shared)
