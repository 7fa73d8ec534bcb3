"""Operations that a tape has no instruction for, in terms of those that it has."""

import itertools
import math

import numpy as np

from energyql.language import expr
from energyql.language.expr import Expr, Labels, ShapeError

# The most numbers that a tile may hold; each takes 64 bytes for each thread.
MOST_NUMBERS = 2**21
_LARGEST_POWER = 64


def shared(labels: Labels, others: Labels) -> Labels:
    return tuple(label for label in labels if label in others)


def _operands(x: Expr) -> tuple[list[tuple[Expr, Labels]], Labels, dict[int, int]]:
    operands = list(zip(x.args, x.data[0], strict=True))
    return (
        operands,
        x.data[1],
        {label: n for arg, labels in operands for label, n in zip(labels, arg.shape, strict=True)},
    )


def weight_of(x: Expr) -> int | None:
    """If `x` is a matrix product or a convolution whose weight all chains share: which argument that is."""
    fixed = [position for position, arg in enumerate(x.args) if not arg.layers]
    if x.op in ("conv", "conv_back"):
        return 1 if fixed == [1] else None
    if x.op != "einsum" or len(x.args) != 2 or len(fixed) != 1:
        return None
    # Each index lies in just two of the three, once.
    every = [*x.data[0][0], *x.data[0][1], *x.data[1]]
    plain = all(every.count(label) == 2 for label in every) and all(len(set(own)) == len(own) for own in x.data[0])
    return fixed[0] if plain and shared(*x.data[0]) else None


def in_pairs(x: Expr) -> Expr:
    """A contraction of two operands at a time, starting with the pair whose result is smallest."""
    while x.op == "einsum" and len(x.args) > 2:
        (operands, output, sizes), options = _operands(x), []
        for pair in itertools.combinations(range(len(operands)), 2):
            rest = [operand for number, operand in enumerate(operands) if number not in pair]
            own = tuple(dict.fromkeys(operands[pair[0]][1] + operands[pair[1]][1]))
            kept = shared(own, (*output, *(label for _, labels in rest for label in labels)))
            options.append((math.prod(sizes[label] for label in kept), pair, kept, rest))
        _, pair, kept, rest = min(options, key=lambda option: option[:2])
        x = expr.einsum([(expr.einsum([operands[number] for number in pair], kept), kept), *rest], output)
    return x


def _multiplied_out(x: Expr) -> Expr:
    operands, output, sizes = _operands(x)
    order = (*output, *(label for label in sizes if label not in output))
    expr.check_size([sizes[label] for label in order], MOST_NUMBERS)
    grid = np.indices([sizes[label] for label in order], sparse=True)
    parts = [expr.take(x, expr.positions(x)[tuple(grid[order.index(n)] for n in labels)]) for x, labels in operands]
    product = parts[0] if len(parts) == 1 else expr.apply("mul", *parts)
    return expr.reduce("sum", product, range(len(output), len(order)))


def _power(x: Expr, n: int) -> Expr:
    if n < 2:
        return x if n == 1 else expr.apply("div", expr.const(1), _power(x, -n)) if n else expr.const(1)
    half = _power(x, n // 2)
    square = expr.apply("mul", half, half)
    return expr.apply("mul", square, x) if n % 2 else square


def simpler(x: Expr) -> Expr:
    first, last = x.args[0], x.args[-1]
    if x.op == "einsum":
        return in_pairs(x) if len(x.args) > 2 else _multiplied_out(x)
    if x.op == "neg":
        return expr.scale(first, -1)
    if x.op == "pow" and last.op == "const" and last.size == 1:
        power = float(last.data.item())
        if power.is_integer() and abs(power) <= _LARGEST_POWER:
            return expr.broadcast(_power(first, int(power)), x.shape)
    # A logarithm cannot serve a negative base, which whole exponents allow.
    if x.op == "pow" and (last.layers or (last.op == "const" and (last.data % 1).all())):
        return expr.apply("exp", expr.apply("mul", last, expr.apply("log", first)))
    if x.op == "logsumexp":
        peak = expr.node("peak", [first], x.shape, x.data)
        below = expr.apply("sub", first, expr.reshape(peak, np.expand_dims(expr.positions(x), x.data).shape))
        return expr.apply("add", peak, expr.apply("log", expr.reduce("sum", expr.apply("exp", below), x.data)))
    if x.op == "concat":
        places = np.split(expr.positions(x), np.cumsum([arg.shape[x.data] for arg in x.args[:-1]]), x.data)
        total, *rest = (expr.node("scatter", [a], x.shape, p.reshape(-1)) for a, p in zip(x.args, places, strict=True))
        for part in rest:
            total = expr.apply("add", total, part)
        return total
    raise ShapeError(f"a tape has no '{x.op}'")
