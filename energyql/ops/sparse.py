"""Gibbs sweeps over a neighbour table. The lanes hold sixteen chains, or for few chains sixteen sites of a colour."""

from typing import Any, NamedTuple

import numpy as np
from numba import prange

from energyql.ops import threads
from energyql.ops.draws import two_state
from energyql.ops.philox import fill_paired, fill_uniform
from energyql.ops.simd import LANES, exp, fma, if_equal, if_less, kernel, load, splat, store

# Fewer chains than this would leave too many lanes idle.
FEWEST_IN_LANES = 4
# Sites whose fields and random numbers stay in the first-level cache together.
_RUN = 192


class Graph(NamedTuple):
    """Sites are numbered in colour order."""

    colour_ends: Any
    # Site i's neighbours and their weights lie at starts[i]:starts[i + 1].
    starts: Any
    neighbours: Any
    weights: Any
    # K for categorical sites; else 1, and the values are `low` and 1.
    width: int
    low: float
    stride: int = 1


class Sites(NamedTuple):
    """[groups or 1, ...]: sites, then states if categorical, then the group's chains unless all share one value."""

    state: Any
    bias: Any
    reference: Any
    free: Any


@kernel
def _choose(graph: Graph, scratch: Any, old: Any, free: Any, beta: Any, uniform: Any) -> tuple[Any, Any]:
    """New values, and the fall in E - E_reference. Row 0 of `scratch` has the fields, row 1 the reference."""
    excess, base, weights = scratch[0], scratch[1], scratch[2]
    if graph.width == 1:
        field = load(excess, 0) - load(base, 0)
        new = if_less(0.0, free, two_state(fma(field, beta, load(base, 0)), graph.low, uniform), old)
        return new, (new - old) * field
    peak, summed = splat(-np.inf), splat(0.0)
    for at in range(0, graph.width * LANES, LANES):
        store(excess, at, load(excess, at) - load(base, at))
        logit = fma(load(excess, at), beta, load(base, at))
        store(weights, at, logit)
        peak = if_less(peak, logit, logit, peak)
    for at in range(0, graph.width * LANES, LANES):
        summed = summed + exp(load(weights, at) - peak)
        store(weights, at, summed)
    new, fall = splat(0.0), splat(0.0)
    for at in range(0, (graph.width - 1) * LANES, LANES):
        new = new + if_less(load(weights, at), uniform * summed, 1.0, 0.0)
    new = if_less(0.0, free, new, old)
    for k in range(graph.width):
        fall = fma(if_equal(new, float(k), 1.0, 0.0) - if_equal(old, float(k), 1.0, 0.0), load(excess, k * LANES), fall)
    return new, fall


@kernel
def _across_chains(table: Any, index: int, shared: bool) -> Any:
    return splat(table[np.uint64(index)]) if shared else load(table, index * LANES)


@kernel
def _two_state_chains(graph: Graph, sites: Sites, first: int, last: int, beta: Any, scratch: Any) -> Any:
    """Sites first:last of one colour, in sixteen chains. Fields come first, so that the draws run without a branch."""
    state, starts, neighbours, weights = sites.state, graph.starts[first:], graph.neighbours, graph.weights
    count, fields, uniforms, fall = len(graph.starts) - 1, scratch[0], scratch[3], splat(0.0)
    one_bias, one_reference, one_mask = (
        len(sites.bias) == count,
        len(sites.reference) == count,
        len(sites.free) == count,
    )
    one = np.uint64(graph.stride)
    for i in range(last - first):
        field, edge, end = (
            _across_chains(sites.bias, first + i, one_bias),
            starts[np.uint64(i)],
            starts[np.uint64(i + 1)],
        )
        while edge != end:
            field = fma(load(state, neighbours[edge] * LANES), weights[edge], field)
            # This is 1. Hiding that stops LLVM from unrolling a loop that runs only a few times.
            edge += one
        store(fields, i * LANES, field)
    low = np.float32(graph.low)
    for i in range(last - first):
        old, base = load(state, (first + i) * LANES), _across_chains(sites.reference, first + i, one_reference)
        excess = load(fields, i * LANES) - base
        new = two_state(fma(excess, beta, base), low, load(uniforms, i * LANES))
        new = if_less(0.0, _across_chains(sites.free, first + i, one_mask), new, old)
        fall = fma(new - old, excess, fall)
        store(state, (first + i) * LANES, new)
    return fall


@kernel
def _categorical_chains(graph: Graph, sites: Sites, first: int, last: int, beta: Any, scratch: Any) -> Any:
    state, width, fall = sites.state, graph.width, splat(0.0)
    count = len(graph.starts) - 1
    one_bias, one_reference = len(sites.bias) == count * width, len(sites.reference) == count * width
    for site in range(first, last):
        begin, end = graph.starts[site], graph.starts[site + 1]
        for k in range(width):
            field = _across_chains(sites.bias, site * width + k, one_bias)
            for edge in range(begin, end):
                field = if_equal(
                    load(state, graph.neighbours[edge] * LANES), float(k), field + graph.weights[edge], field
                )
            store(scratch[0], k * LANES, field)
            store(scratch[1], k * LANES, _across_chains(sites.reference, site * width + k, one_reference))
        free, uniform = (
            _across_chains(sites.free, site, len(sites.free) == count),
            load(scratch[3], (site - first) * LANES),
        )
        new, change = _choose(graph, scratch, load(state, site * LANES), free, beta, uniform)
        store(state, site * LANES, new)
        fall = fall + change
    return fall


@kernel
def _sweep_sites(graph: Graph, sites: Sites, first: int, last: int, beta: Any, scratch: Any) -> Any:
    """Sites first:last of one colour, in one chain."""
    state, width, fall = sites.state, np.uint64(graph.width), splat(0.0)
    fields, base, held = scratch[0], scratch[1], scratch[4]
    for start in range(first, last, LANES):
        lanes = np.uint64(min(LANES, last - start))
        store(held, 0, 0.0)
        for lane in range(lanes):
            site = np.uint64(start) + lane
            begin, end, held[lane] = graph.starts[site], graph.starts[site + np.uint64(1)], sites.free[site]
            if width == 1:
                field = sites.bias[site]
                for edge in range(begin, end):
                    field += graph.weights[edge] * np.float32(state[graph.neighbours[edge]])
                fields[lane], base[lane] = field, sites.reference[site]
                continue
            for k in range(width):
                at = k * np.uint64(LANES) + lane
                fields[at], base[at] = sites.bias[site * width + k], sites.reference[site * width + k]
            for edge in range(begin, end):
                fields[np.uint64(state[graph.neighbours[edge]]) * np.uint64(LANES) + lane] += graph.weights[edge]
        # Lanes past the end are not free, so they write back what they read.
        new, change = _choose(graph, scratch, load(state, start), load(held, 0), beta, load(scratch[3], start - first))
        store(state, start, new)
        fall = fall + change
    return fall


@kernel
def _sweep_group(
    graph: Graph, all_sites: Sites, betas: Any, falls: Any, steps: int, key: int, group: int, scratch: Any
) -> None:
    bias, reference, free = all_sites.bias, all_sites.reference, all_sites.free
    sites = Sites(
        all_sites.state[group], bias[group % len(bias)], reference[group % len(reference)], free[group % len(free)]
    )
    lanes = betas.shape[2]
    for step in range(steps):
        given = betas[step % len(betas), group % betas.shape[1]]
        beta, first, drawn = splat(given[0]) if lanes == 1 else load(given, 0), 0, 0
        for end in graph.colour_ends:
            for start in range(first, end, _RUN * LANES // lanes):
                stop = min(end, start + _RUN * LANES // lanes)
                if lanes == 1:
                    fill_uniform(scratch[3], stop - start, key, drawn, group, step, drawn >> 34)
                else:
                    fill_paired(scratch[3], (stop - start) * LANES, key, drawn, group, step, drawn >> 35)
                drawn += _RUN * LANES
                if lanes == 1:
                    store(scratch[4], 0, _sweep_sites(graph, sites, start, stop, beta, scratch))
                elif graph.width == 1:
                    store(scratch[4], 0, _two_state_chains(graph, sites, start, stop, beta, scratch))
                else:
                    store(scratch[4], 0, _categorical_chains(graph, sites, start, stop, beta, scratch))
                for lane in range(LANES if len(falls) else 0):
                    falls[step, group * lanes + lane % lanes] += scratch[4, lane]
            first = end


@threads.entry
def _sweep(
    graph: Graph, sites: Sites, betas: Any, falls: Any, steps: int, key: int, scratch: Any, shared: bool
) -> None:
    count, groups = len(scratch), len(sites.state)
    if shared:
        for piece in prange(count):
            for group in range(np.int64(piece), groups, count):
                _sweep_group(graph, sites, betas, falls, steps, key, group, scratch[piece])
    else:
        for group in range(groups):
            _sweep_group(graph, sites, betas, falls, steps, key, group, scratch[0])


def _grouped(table: Any, lanes: int, dtype: Any, spare: int = 0) -> Any:
    """[chains, n] to [groups, n * lanes], with `spare` more at the end of each. The last chain fills idle lanes."""
    groups, size = -(-len(table) // lanes), table.shape[1]
    grouped = np.zeros((groups, size * lanes + spare), dtype)
    for group in range(groups):
        chains = np.minimum(np.arange(lanes) + group * lanes, len(table) - 1)
        grouped[group, : size * lanes].reshape(size, lanes)[:] = table[chains].T
    return grouped


def sweep(graph: Graph, sites: Sites, betas: Any, falls: Any, steps: int, key: int) -> Any:
    """The states after that many sweeps. Arrays of `sites` are [chains or 1, ...]; the rest is as in `dense.sweep`."""
    chains, size = sites.state.shape
    lanes = LANES if chains >= FEWEST_IN_LANES else 1
    state = _grouped(sites.state, lanes, np.int8, LANES)
    tables = (_grouped(table, lanes if len(table) > 1 else 1, np.float32) for table in sites[1:])
    columns = np.minimum(np.arange(lanes if betas.shape[1] == 1 else len(state) * lanes), betas.shape[1] - 1)
    padded = np.zeros((len(falls), len(state) * lanes))
    count = min(len(state), threads.pieces(len(state) * steps * size * 20))
    scratch = threads.zeros(count, 5, max(_RUN, graph.width) * LANES)
    with threads.pool(count) as shared:
        grouped_betas = np.ascontiguousarray(betas[:, columns]).reshape(len(betas), -1, lanes)
        _sweep(graph, Sites(state, *tables), grouped_betas, padded, steps, key, scratch, shared)
    falls += padded[:, : falls.shape[1]]
    return state[:, :-LANES].reshape(-1, size, lanes).transpose(0, 2, 1).reshape(-1, size)[:chains]
