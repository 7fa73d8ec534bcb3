"""Fused draws from a field: the logistic and the softmax, each in one pass."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from energyql.ops import threads
from energyql.ops.philox import BLOCK, fill_uniform
from energyql.ops.simd import LANES, exp, fma, if_less, kernel, lane_numbers, largest, load, splat, store, total

_UNIFORM, _LOGISTIC, _SOFTMAX = range(3)
_CHUNK = 16 * BLOCK


@kernel
def two_state(field: Any, low: float, uniform: Any) -> Any:
    """Lanes of x in {low, 1}, with probability proportional to exp(field x)."""
    return if_less(fma(exp(field * (low - 1.0)), uniform, uniform), 1.0, 1.0, low)


@kernel
def exponentiate(logits: Any, start: int, states: int, weights: Any) -> float:
    """Write unnormalised softmax weights and return their sum. Reads and writes whole lanes."""
    peak = splat(-np.inf)
    for k in range(0, states, LANES):
        value = if_less(lane_numbers(float(k)), float(states), load(logits, start + k), -np.inf)
        peak = if_less(peak, value, value, peak)
    top, summed = largest(peak), splat(0.0)
    for k in range(0, states, LANES):
        value = if_less(lane_numbers(float(k)), float(states), exp(load(logits, start + k) - top), 0.0)
        store(weights, k, value)
        summed = summed + value
    result: float = total(summed)
    return result


@kernel
def pick(weights: Any, states: int, threshold: float) -> int:
    """The first state at which the running sum of weights reaches the threshold."""
    chosen, running = 0, weights[0]
    for k in range(1, states):
        chosen += running < threshold
        running += weights[k]
    return chosen


@kernel
def _draw_piece(mode: int, field: Any, out: Any, detail: float, key: int, piece: int, scratch: Any) -> None:
    uniform, weights, states = scratch[piece], scratch[piece, _CHUNK:], int(detail)
    for start in range(piece * _CHUNK, len(out), len(scratch) * _CHUNK):
        count = min(_CHUNK, len(out) - start)
        fill_uniform(uniform, count, key, start, start >> 34, 0, 0)
        if mode == _SOFTMAX:
            for i in range(count):
                summed = exponentiate(field, (start + i) * states, states, weights)
                out[start + i] = pick(weights, states, uniform[i] * summed)
            continue
        for i in range(0, count, LANES):
            value = load(uniform, i)
            store(out, start + i, value if mode == _UNIFORM else two_state(load(field, start + i), detail, value))


@threads.entry
def _draw(mode: int, field: Any, out: Any, detail: float, key: int, scratch: Any, shared: bool) -> None:
    count = len(scratch)
    if shared:
        for piece in prange(count):
            _draw_piece(mode, field, out, detail, key, np.int64(piece), scratch)
    else:
        for piece in range(count):
            _draw_piece(mode, field, out, detail, key, piece, scratch)


def _run(mode: int, field: Tensor, shape: torch.Size, detail: float, key: int) -> Tensor:
    count, flat = shape.numel(), field.detach().reshape(-1).contiguous()
    if mode == _SOFTMAX or len(flat) % LANES:
        flat = torch.nn.functional.pad(flat, (0, LANES))
    out = flat.new_empty(count + LANES)
    wanted = threads.pieces(max(count, len(flat)))
    scratch = threads.zeros(wanted, _CHUNK + LANES * (1 + int(abs(detail)) // LANES))
    with threads.pool(wanted) as shared:
        _draw(mode, flat.numpy(), out.numpy()[:count], float(detail), key, scratch, shared)
    return out[:count].view(shape)


def uniform(shape: torch.Size, key: int) -> Tensor:
    return _run(_UNIFORM, torch.empty(0, dtype=torch.float32), shape, 0, key)


def logistic(field: Tensor, low: float, key: int) -> Tensor:
    return _run(_LOGISTIC, field, field.shape, low, key)


def softmax(logits: Tensor, key: int) -> Tensor:
    return _run(_SOFTMAX, logits, logits.shape[:-1], logits.shape[-1], key).long()
