"""Hamiltonian trajectories on a tape, with unit mass. A tile of chains takes all its steps while it is in cache."""

from typing import Any, NamedTuple

import numpy as np
from numba import prange

from energyql.ops import threads
from energyql.ops.philox import BLOCK, fill_normal, fill_uniform
from energyql.ops.simd import LANES, exp, fma, if_less, kernel, load, log, splat, store
from energyql.ops.tape import Tape, from_lanes, load_tile, run


class Places(NamedTuple):
    """Addresses in a tile's memory. Instructions `first:to_gradient` give the gradient; `first:last`, both."""

    position: int
    gradient: int
    potential: int
    first: int
    to_gradient: int
    last: int
    # Six arrays of the position's size, rounded up, follow the tape's own memory.
    spare: int
    size: int


def spare_floats(size: int) -> int:
    return 6 * (size * LANES + BLOCK)


@kernel
def _room(at: Places) -> int:
    return (at.size * LANES + BLOCK - 1) // BLOCK * BLOCK


@kernel
def _copy(memory: Any, source: int, target: int, count: int, chosen: Any) -> None:
    """In the lanes where `chosen` is positive."""
    for i in range(0, count, LANES):
        store(memory, target + i, if_less(0.0, chosen, load(memory, source + i), load(memory, target + i)))


@kernel
def trajectories(tape: Tape, at: Places, gait: Any, memory: Any, key: int, tile: int, first: int) -> Any:
    """Turns number first, first + 1, ... from position 0. Returns the potential, the summed chances and the log step.

    The spare arrays then begin with the position, its gradient, and the gradient at the start.
    """
    count, everywhere, room, purpose = at.size * LANES, splat(1.0), _room(at), len(tape.code)
    kept, kept_gradient, momentum = at.spare, at.spare + room, at.spare + 3 * room
    drawn, uniforms = momentum + room, momentum + 2 * room
    for i in range(0, count, LANES):
        store(memory, at.position + i, 0.0)
    run(tape, memory, at.first, at.last, key, tile, 0)
    _copy(memory, at.gradient, at.spare + 2 * room, count, everywhere)
    _copy(memory, at.position, kept, count, everywhere)
    _copy(memory, at.gradient, kept_gradient, count, everywhere)
    potential, log_step, accepted = load(memory, at.potential), splat(gait.log_step), splat(0.0)
    for turn in range(first, first + gait.turns):
        fill_normal(memory[drawn:], count, key, tile, turn, purpose)
        fill_uniform(memory[uniforms:], BLOCK, key, 0, tile, turn, purpose + 1)
        rare = load(memory, uniforms + LANES) * (1 / gait.rarely)
        shrink = if_less(rare, 1.0, rare * gait.shrink, 0.0) + load(memory, uniforms) * gait.jitter
        step = exp(log_step - shrink)
        for i in range(0, count, LANES):
            speed = fma(load(memory, kept_gradient + i), step * -0.5, load(memory, drawn + i))
            store(memory, momentum + i, speed)
            store(memory, at.position + i, fma(speed, step, load(memory, kept + i)))
        for _ in range(gait.leaps - 1):
            run(tape, memory, at.first, at.to_gradient, key, tile, 0)
            for i in range(0, count, LANES):
                speed = load(memory, momentum + i) - load(memory, at.gradient + i) * step
                store(memory, momentum + i, speed)
                store(memory, at.position + i, fma(speed, step, load(memory, at.position + i)))
        run(tape, memory, at.first, at.last, key, tile, 0)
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
    _copy(memory, kept, at.position, count, everywhere)
    return potential, accepted, log_step


@kernel
def _piece(tape: Tape, at: Places, gait: Any, memory: Any, ends: Any, tallies: Any, key: int, piece: int) -> None:
    chains = ends.shape[1]
    for tile in range(piece, (chains + LANES - 1) // LANES, len(memory)):
        load_tile(tape, memory[piece], tile * LANES, chains, tile == piece)
        found = trajectories(tape, at, gait, memory[piece], key, tile, 0)
        for part in range(3):
            from_lanes(memory[piece], at.spare + part * _room(at), at.size, ends[part], tile * LANES, 0)
            store(tallies[part], tile * LANES, found[part])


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
    memory = threads.empty(count, at.spare + spare_floats(at.size))
    ends, tallies = np.empty((3, chains, at.size), np.float32), np.empty((3, tiles * LANES), np.float32)
    with threads.pool(count) as shared:
        _glide(tape, at, gait, memory, ends, tallies, key, shared)
    return ends, tallies[:, :chains]
