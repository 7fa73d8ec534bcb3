"""A tape's elementwise instructions."""

import math
from typing import Any

import numpy as np

from energyql.ops.instructions import (
    ABS,
    ADD,
    COS,
    DIV,
    EXP,
    HALF,
    LESS,
    LOG,
    MUL,
    RELU,
    SIGMOID,
    SILU,
    SIN,
    SLOPE,
    SOFTPLUS,
    SQRT,
    SUB,
    TANH,
)
from energyql.ops.simd import LANES, cos, exp, fma, if_equal, if_less, kernel, load, log, sin, splat, sqrt, store

# Chebyshev's fit to log(erfcx(z) / t) in 2 t - 1, with t = 1 / (1 + z / 2), highest power first. It is within 2e-7.
_ERFCX = (
    3.33735894e-4,
    -2.07909121e-4,
    -2.04873476e-3,
    1.77656464e-3,
    8.70381204e-3,
    -9.87376875e-3,
    -4.68748882e-2,
    4.73431063e-2,
    0.672642217,
    -0.671794076,
)


@kernel
def _half(x: Any) -> Any:
    t, series = 1.0 / fma(if_less(x, 0.0, 0.0 - x, x), math.sqrt(1 / 8), 1.0), splat(0.0)
    for k in range(len(_ERFCX)):
        series = fma(series, fma(t, 2.0, -1.0), _ERFCX[k])
    tail, square = t * exp(series), x * x * 0.5
    return (
        if_less(x, 0.0, 0.0, square)
        + log(if_less(x, 0.0, tail, 2.0 - tail * exp(0.0 - square)))
        + math.log(math.pi / 2) / 2
    )


@kernel
def _sigmoid(x: Any) -> Any:
    # `exp` clamps its argument, so x * 0 brings back a NaN.
    return 1.0 / (exp(0.0 - x) + fma(x, 0.0, 1.0))


@kernel
def _apply(op: int, x: Any) -> Any:
    if op == SIGMOID:
        return _sigmoid(x)
    if op == TANH:
        return if_less(x * x, 0.01, x * fma(fma(x * x, 2 / 15, -1 / 3), x * x, 1.0), fma(_sigmoid(x + x), 2.0, -1.0))
    if op == RELU:
        return if_less(x, 0.0, 0.0, x)
    if op == ABS:
        return if_less(x, 0.0, 0.0 - x, x)
    if op == SOFTPLUS:
        small = exp(if_less(x, 0.0, x, 0.0 - x))
        return if_less(x, 0.0, 0.0, x) + if_less(small, 1e-3, small * fma(small, -0.5, 1.0), log(small + 1.0))
    if op == EXP:
        return if_less(x, 80.0, exp(x), x * np.inf)
    if op == LOG:
        return log(x)
    if op == SQRT:
        return sqrt(x)
    if op == HALF:
        return _half(x)
    return sin(x) if op == SIN else cos(x)


@kernel
def _derivative(op: int, x: Any) -> Any:
    if op == SIGMOID or op == TANH:  # noqa: SIM109 - Numba is quicker with comparisons
        s = _sigmoid(x if op == SIGMOID else x + x)
        return s * (1.0 - s) * (1.0 if op == SIGMOID else 4.0)
    if op == RELU or op == ABS:  # noqa: SIM109
        return if_less(0.0, x, 1.0, if_less(x, 0.0, 0.0 if op == RELU else -1.0, 0.0))
    if op == LOG or op == SQRT:  # noqa: SIM109
        return 1.0 / (x if op == LOG else sqrt(x) * 2.0)
    if op == HALF:
        # Far below zero the two terms would cancel, so the mean's own series takes over.
        return if_less(
            x, -12.0, fma(fma(-10.0 / (x * x) + 2.0, 1.0 / (x * x), -1.0), 1.0 / x, 0.0), x + exp(0.0 - _half(x))
        )
    if op == COS:
        return 0.0 - sin(x)
    return _apply(SIGMOID if op == SOFTPLUS else COS if op == SIN else EXP, x)


@kernel
def elementwise(memory: Any, now: Any) -> None:
    """LLVM moves the tests of `op` out of the loops."""
    op, out, a, b, a_step, b_step = now.op, now.out, now.a, now.b, now.a_step, now.b_step
    if op <= DIV:
        for i in range(now.size):
            x, y = load(memory, a + i * a_step), load(memory, b + i * b_step)
            store(
                memory, out + i * LANES, x + y if op == ADD else x * y if op == MUL else x - y if op == SUB else x / y
            )
    elif op <= LESS:
        for i in range(now.size):
            x, y = load(memory, a + i * a_step), load(memory, b + i * b_step)
            store(memory, out + i * LANES, if_less(x, y, 1.0, 0.0) if op == LESS else if_equal(x, x, x, y))
    elif op == SIGMOID:
        for i in range(0, now.size * LANES, LANES):
            store(memory, out + i, _sigmoid(load(memory, a + i)))
    elif op == SILU:
        for i in range(0, now.size * LANES, LANES):
            x = load(memory, a + i)
            store(memory, out + i, x / (exp(0.0 - x) + 1.0))
    elif op == SLOPE + SILU:
        for i in range(now.size):
            x = load(memory, b + i * LANES)
            s = _sigmoid(x)
            store(memory, out + i * LANES, load(memory, a + i * a_step) * s * fma(x, 1.0 - s, 1.0))
    elif op < SLOPE:
        for i in range(0, now.size * LANES, LANES):
            store(memory, out + i, _apply(op, load(memory, a + i)))
    else:
        for i in range(now.size):
            slope = _derivative(op - SLOPE, load(memory, b + i * LANES))
            store(memory, out + i * LANES, load(memory, a + i * a_step) * slope)
