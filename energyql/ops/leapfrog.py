"""Hamiltonian trajectories on a tape, with unit mass. A tile of chains takes all its steps while it is in cache."""

from typing import Any, NamedTuple

import numpy as np
from numba import prange

from energyql.ops import threads
from energyql.ops.philox import BLOCK, fill_normal, fill_uniform
from energyql.ops.simd import LANES, exp, fma, if_less, kernel, load, log, splat, store
from energyql.ops.tape import Tape, from_lanes, load_tile, run


class Places(NamedTuple):
    """Addresses in a tile's memory. The gradient needs only the first `to_gradient` instructions."""

    position: int
    gradient: int
    potential: int
    to_gradient: int
    # Five arrays of the position's size, rounded up, follow the tape's own memory.
    spare: int
    size: int


@kernel
def _copy(memory: Any, source: int, target: int, count: int, chosen: Any) -> None:
    """In the lanes where `chosen` is positive."""
    for i in range(0, count, LANES):
        store(memory, target + i, if_less(0.0, chosen, load(memory, source + i), load(memory, target + i)))


@kernel
def _tile(tape: Tape, at: Places, gait: Any, memory: Any, ends: Any, tallies: Any, key: int, tile: int) -> None:
    count, everywhere = at.size * LANES, splat(1.0)
    room = (count + BLOCK - 1) // BLOCK * BLOCK
    kept, kept_gradient, momentum, drawn, uniforms = (
        at.spare,
        at.spare + room,
        at.spare + 2 * room,
        at.spare + 3 * room,
        at.spare + 4 * room,
    )
    for i in range(0, count, LANES):
        store(memory, at.position + i, 0.0)
    run(tape, memory, 0, len(tape.code), key, tile, 0)
    from_lanes(memory, at.gradient, at.size, ends[2], tile * LANES, 0)
    _copy(memory, at.position, kept, count, everywhere)
    _copy(memory, at.gradient, kept_gradient, count, everywhere)
    potential, log_step, accepted = load(memory, at.potential), splat(gait.log_step), splat(0.0)
    for turn in range(gait.turns):
        fill_normal(memory[drawn:], count, key, tile, turn, 0)
        fill_uniform(memory[uniforms:], BLOCK, key, 0, tile, turn, 1)
        rare = load(memory, uniforms + LANES) * (1 / gait.rarely)
        shrink = if_less(rare, 1.0, rare * gait.shrink, 0.0) + load(memory, uniforms) * gait.jitter
        step = exp(log_step - shrink)
        for i in range(0, count, LANES):
            speed = fma(load(memory, kept_gradient + i), step * -0.5, load(memory, drawn + i))
            store(memory, momentum + i, speed)
            store(memory, at.position + i, fma(speed, step, load(memory, kept + i)))
        for _ in range(gait.leaps - 1):
            run(tape, memory, 0, at.to_gradient, key, tile, 0)
            for i in range(0, count, LANES):
                speed = load(memory, momentum + i) - load(memory, at.gradient + i) * step
                store(memory, momentum + i, speed)
                store(memory, at.position + i, fma(speed, step, load(memory, at.position + i)))
        run(tape, memory, 0, len(tape.code), key, tile, 0)
        slowed = splat(0.0)
        for i in range(0, count, LANES):
            before, after = (
                load(memory, drawn + i),
                fma(load(memory, at.gradient + i), step * -0.5, load(memory, momentum + i)),
            )
            slowed = fma(before - after, before + after, slowed)
        ratio = fma(slowed, 0.5, potential - load(memory, at.potential))
        # A chain that starts where the energy is undefined takes any state where it is defined.
        ratio = if_less(potential, np.inf, ratio, if_less(load(memory, at.potential), np.inf, 0.0, -np.inf))
        chosen = ratio + gait.slack - log(load(memory, uniforms + 2 * LANES))
        _copy(memory, at.position, kept, count, chosen)
        _copy(memory, at.gradient, kept_gradient, count, chosen)
        potential = if_less(0.0, chosen, load(memory, at.potential), potential)
        chance = exp(if_less(0.0, ratio, 0.0, ratio))
        accepted, log_step = accepted + chance, fma(chance - gait.wanted, gait.gain, log_step)
    from_lanes(memory, kept, at.size, ends[0], tile * LANES, 0)
    from_lanes(memory, kept_gradient, at.size, ends[1], tile * LANES, 0)
    store(tallies[0], tile * LANES, potential)
    store(tallies[1], tile * LANES, accepted)
    store(tallies[2], tile * LANES, log_step)


@kernel
def _piece(tape: Tape, at: Places, gait: Any, memory: Any, ends: Any, tallies: Any, key: int, piece: int) -> None:
    chains = ends.shape[1]
    for tile in range(piece, (chains + LANES - 1) // LANES, len(memory)):
        load_tile(tape, memory[piece], tile * LANES, chains, tile == piece)
        _tile(tape, at, gait, memory[piece], ends, tallies, key, tile)


@threads.entry
def _glide(tape: Tape, at: Places, gait: Any, memory: Any, ends: Any, tallies: Any, key: int, shared: bool) -> None:
    count = len(memory)
    if shared:
        for piece in prange(count):
            _piece(tape, at, gait, memory, ends, tallies, key, np.int64(piece))
    else:
        for piece in range(count):
            _piece(tape, at, gait, memory, ends, tallies, key, piece)


def glide(tape: Tape, at: Places, gait: Any, chains: int, work: int, key: int) -> tuple[Any, Any]:
    """From position 0: [3, chains, size] and [3, chains].

    These are the last position, the gradient there and at the start; the potential, the summed chances and log step.
    """
    tiles = -(-chains // LANES)
    count = min(tiles, threads.pieces(tiles * work * (1 + gait.turns * gait.leaps) / 10))
    memory = threads.empty(count, at.spare + 5 * (at.size * LANES + BLOCK))
    ends, tallies = np.empty((3, chains, at.size), np.float32), np.empty((3, tiles * LANES), np.float32)
    with threads.pool(count) as shared:
        _glide(tape, at, gait, memory, ends, tallies, key, shared)
    return ends, tallies[:, :chains]
