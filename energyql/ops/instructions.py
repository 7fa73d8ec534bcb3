"""The instruction set of a tape. Addresses and steps count floats."""

import numpy as np

ELEMENTWISE = (
    *("add", "sub", "mul", "div"),
    *("silu", "sigmoid", "tanh", "relu", "abs", "softplus", "exp", "log", "sqrt", "sin", "cos"),
)
ADD, SUB, MUL, DIV, SILU, SIGMOID, TANH, RELU, ABS, SOFTPLUS, EXP, LOG, SQRT, SIN, COS = range(len(ELEMENTWISE))
# SLOPE + f multiplies its first operand by the derivative of f at its second.
SLOPE = 16
MIX, GATHER, SUM, PEAK = range(32, 36)

_FIELDS = ("op", "out", "a", "b", "a_step", "b_step", "size", "table", "weights", "sites", "channels", "taps")
INSTRUCTION = np.dtype([(name, np.int64) for name in _FIELDS])
INPUT = np.dtype([(name, np.int64) for name in ("out", "size", "source", "stride")])
