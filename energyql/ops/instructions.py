"""The instruction set of a tape. Addresses and steps count floats."""

import numpy as np

# `known` is its first operand, or its second where that is NaN.
# `half` is the log of the integral of exp(x y - y^2 / 2) over y > 0.
ELEMENTWISE = (
    *("add", "sub", "mul", "div", "known", "less"),
    *("silu", "sigmoid", "tanh", "relu", "abs", "softplus", "exp", "log", "sqrt", "sin", "cos", "half"),
)
ADD, SUB, MUL, DIV, KNOWN, LESS = range(6)
SILU, SIGMOID, TANH, RELU, ABS, SOFTPLUS, EXP, LOG, SQRT, SIN, COS, HALF = range(6, len(ELEMENTWISE))
# SLOPE + f multiplies its first operand by the derivative of f at its second.
SLOPE = 20
MIX, GATHER, SUM, PEAK, TOTAL, OUTER, UNIFORM, NORMAL, HALF_NORMAL, CHOOSE, COUNTS, SOLVE = range(40, 52)

_FIELDS = ("op", "out", "a", "b", "a_step", "b_step", "size", "table", "weights", "sites", "channels", "taps")
INSTRUCTION = np.dtype([(name, np.int64) for name in _FIELDS])
INPUT = np.dtype([(name, np.int64) for name in ("out", "size", "source", "stride")])
