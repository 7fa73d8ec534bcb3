"""Expressions for one example, with their shapes. Constructors check shapes and fold constants."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from energyql.language import limits

Shape = tuple[int, ...]
Array = NDArray[Any]
Labels = tuple[int, ...]

ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "neg": np.negative,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "abs": np.abs,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(0, x),
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x / (1 + np.exp(-x)),
}
REARRANGING = ("reshape", "permute", "take", "broadcast")


class ShapeError(Exception):
    """An expression that cannot be built; the checker adds the place."""


@dataclass(frozen=True, eq=False)
class Expr:
    """A node. Nodes compare by identity, so a `let` used twice is computed once.

    Leaves are `const`, `param`, `feature` (a layer as couplings see it) and `value` (x, where the feature is z).
    """

    op: str
    args: tuple["Expr", ...]
    shape: Shape
    data: Any
    layers: frozenset[str]
    params: frozenset[str]
    depth: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def show(shape: Sequence[int]) -> str:
    return str(list(shape))


def check_size(shape: Sequence[int], limit: int = limits.ELEMENTS) -> None:
    if len(shape) > limits.AXES:
        raise ShapeError(f"{len(shape)} axes are more than the limit of {limits.AXES}")
    if math.prod(shape) > limit:
        raise ShapeError(f"shape {show(shape)} has more than the limit of {limit:,} elements")


def check_constant(shape: Sequence[int]) -> None:
    """Before an array of that shape is computed here."""
    check_size(shape, limits.CONSTANT_ELEMENTS)
    if not limits.spend(math.prod(shape)):
        raise ShapeError(f"the model's constants take more than the limit of {limits.CONSTANT_WORK:,} elements in all")


def leaf(op: str, name: str, shape: Shape) -> Expr:
    check_size(shape)
    names, none = frozenset([name]), frozenset[str]()
    return Expr(op, (), shape, name, *((none, names) if op == "param" else (names, none)), 0)


def const(value: Any) -> Expr:
    array = np.asarray(value, dtype=np.float64)
    if not np.isfinite(array).all():
        raise ShapeError("this constant is not finite")
    return Expr("const", (), array.shape, array, frozenset(), frozenset(), 0)


def node(op: str, args: Sequence[Expr], shape: Shape, data: Any = None, fold: Callable[..., Any] | None = None) -> Expr:
    if fold and all(arg.op == "const" for arg in args):
        # A reduction's work is in its argument, and a reshape does none.
        check_constant(max([shape, *(arg.shape for arg in args)], key=math.prod) if op != "reshape" else ())
        with np.errstate(all="ignore"):
            return const(fold(*(arg.data for arg in args)))
    check_size(shape)
    depth = 1 + max(arg.depth for arg in args)
    layers = frozenset().union(*(arg.layers for arg in args))
    return Expr(op, tuple(args), shape, data, layers, frozenset().union(*(arg.params for arg in args)), depth)


def apply(op: str, *args: Expr) -> Expr:
    try:
        shape = np.broadcast_shapes(*(arg.shape for arg in args))
    except ValueError:
        raise ShapeError(f"shapes {' and '.join(show(arg.shape) for arg in args)} do not broadcast") from None
    return node(op, args, shape, fold=ELEMENTWISE[op])


def scale(x: Expr, factor: float) -> Expr:
    return x if factor == 1 else apply("mul", const(factor), x)


def broadcast(x: Expr, shape: Shape) -> Expr:
    if x.shape == shape:
        return x
    if len(x.shape) > len(shape) or any(n not in (1, m) for n, m in zip(x.shape[::-1], shape[::-1], strict=False)):
        raise ShapeError(f"shape {show(x.shape)} does not broadcast to {show(shape)}")
    return node("broadcast", [x], shape)


def normal_axes(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    for axis in axes:
        if not -rank <= axis < rank:
            raise ShapeError(f"axis {axis} is out of range for a value with {rank} axes")
    result = tuple(axis % rank for axis in axes)
    if len(set(result)) < len(result):
        raise ShapeError("an axis is named twice")
    return result


def reduce(op: str, x: Expr, axes: Sequence[int] | None = None) -> Expr:
    """`sum` or `logsumexp`."""
    over = tuple(range(len(x.shape))) if axes is None else normal_axes(axes, len(x.shape))
    if not over:
        return x
    shape = tuple(n for axis, n in enumerate(x.shape) if axis not in over)
    ufunc = np.add if op == "sum" else np.logaddexp
    return node(op, [x], shape, over, lambda value: ufunc.reduce(value, axis=over))


def reshape(x: Expr, shape: Sequence[int]) -> Expr:
    known = math.prod(n for n in shape if n != -1)
    full = tuple(x.size // max(known, 1) if n == -1 else n for n in shape)
    if list(shape).count(-1) > 1 or math.prod(full) != x.size or any(n < 1 for n in full):
        raise ShapeError(f"cannot reshape {show(x.shape)} to {show(shape)}")
    if x.op == "reshape":
        x = x.args[0]
    return x if full == x.shape else node("reshape", [x], full, fold=lambda value: value.reshape(full))


def permute(x: Expr, axes: Sequence[int]) -> Expr:
    order = normal_axes(axes, len(x.shape))
    if len(order) != len(x.shape):
        raise ShapeError(f"transpose needs all {len(x.shape)} axes of {show(x.shape)}")
    if order == tuple(sorted(order)):
        return x
    return node("permute", [x], tuple(x.shape[axis] for axis in order), order, lambda value: value.transpose(order))


def positions(x: Expr) -> Array:
    """Each element's place in row-major order. Rearranging these describes any rearrangement of `x`."""
    check_constant(x.shape)
    return np.arange(x.size).reshape(x.shape)


def take(x: Expr, index: Array) -> Expr:
    """The elements of the flattened `x` at `index`."""
    index = np.array(index, order="C")
    if index.size == 0:
        raise ShapeError("this selects no elements")
    if x.op == "take":
        x, index = x.args[0], np.asarray(x.data.reshape(-1)[index])
    if index.size == x.size and np.array_equal(index.reshape(-1), np.arange(x.size)):
        return reshape(x, index.shape)
    return node("take", [x], index.shape, index, lambda value: value.reshape(-1)[index])


def rearranged(x: Expr, array: Array) -> Array:
    """Apply the rearranging node `x` to an array that has its argument's shape and one more axis at the end."""
    width = array.shape[-1]
    if x.op == "permute":
        return array.transpose(*x.data, -1)
    if x.op == "take":
        taken: Array = array.reshape(-1, width)[x.data]
        return taken
    return np.broadcast_to(array, (*x.shape, width)) if x.op == "broadcast" else array.reshape(*x.shape, width)


def parameter_in(x: Expr, through: Collection[str] = REARRANGING) -> str | None:
    """The parameter that `x` is, apart from those operations on it."""
    while x.op in through:
        x = x.args[0]
    return x.data if x.op == "param" else None


def concat(parts: Sequence[Expr], axis: int) -> Expr:
    parts = [part if part.shape else reshape(part, [1]) for part in parts]
    (axis,) = normal_axes([axis], len(parts[0].shape))
    if len({(len(part.shape), part.shape[:axis], part.shape[axis + 1 :]) for part in parts}) > 1:
        raise ShapeError(f"cannot join shapes {', '.join(show(part.shape) for part in parts)} along axis {axis}")
    shape = (*parts[0].shape[:axis], sum(part.shape[axis] for part in parts), *parts[0].shape[axis + 1 :])
    return node("concat", parts, shape, axis, lambda *values: np.concatenate(values, axis))


def einsum(operands: Sequence[tuple[Expr, Sequence[Any]]], output: Sequence[Any]) -> Expr:
    """A sum of products. Each operand comes with one label an axis."""
    sizes: dict[Any, int] = {}
    for x, labels in operands:
        for label, n in zip(labels, x.shape, strict=True):
            if n != 1 and sizes.get(label, 1) not in (1, n):
                raise ShapeError(f"index '{label}' has size {sizes[label]} in one operand and {n} in another")
            sizes[label] = max(n, sizes.get(label, 1))
    if len(sizes) > 2 * limits.AXES:
        raise ShapeError(f"{len(sizes)} indices are more than the limit of {2 * limits.AXES}")
    number = {label: i for i, label in enumerate(sizes)}
    args = [broadcast(x, tuple(sizes[label] for label in labels)) for x, labels in operands]
    inputs = tuple(tuple(number[label] for label in labels) for _, labels in operands)
    result = tuple(number[label] for label in output)
    if len(args) == 1 and sorted(inputs[0]) == sorted(result):
        return permute(args[0], [inputs[0].index(label) for label in result])

    def fold(*values: Array) -> Any:
        return np.einsum(*(item for pair in zip(values, inputs, strict=True) for item in pair), result, optimize=True)

    affordable = math.prod(sizes.values()) <= limits.CONSTANT_ELEMENTS and limits.spend(math.prod(sizes.values()))
    return node("einsum", args, tuple(sizes[label] for label in output), (inputs, result), fold if affordable else None)


def matmul(a: Expr, b: Expr) -> Expr:
    if not a.shape or not b.shape:
        raise ShapeError("'@' needs vectors or matrices; use '*' for a scalar")
    inner = b.shape[-2] if len(b.shape) > 1 else b.shape[0]
    if a.shape[-1] != inner:
        hint = "; flatten(...) makes a layer a vector" if a.size == inner or b.size == a.shape[-1] else ""
        raise ShapeError(f"cannot multiply {show(a.shape)} @ {show(b.shape)}: {a.shape[-1]} is not {inner}{hint}")
    rows, columns = ["row"] * (len(a.shape) > 1), ["column"] * (len(b.shape) > 1)
    stack_a, stack_b = (list(range(2 - len(x.shape), 0)) for x in (a, b))
    operands = [(a, [*stack_a, *rows, "inner"]), (b, [*stack_b, "inner", *columns])]
    return einsum(operands, [*max(stack_a, stack_b, key=len), *rows, *columns])


def symmetric(weight: Expr, block: int) -> Expr:
    """The symmetric part of a square matrix, with diagonal blocks of that size zeroed."""
    return node("symmetric", [weight], weight.shape, block)


def conv(x: Expr, weight: Expr, stride: int, padding: int) -> Expr:
    """The cross-correlation of [channels, ...] with [outputs, channels, k, ...]."""
    if len(x.shape) + 1 != len(weight.shape) or x.shape[0] != weight.shape[1]:
        raise ShapeError(f"a kernel of shape {show(weight.shape)} cannot take shape {show(x.shape)}")
    extent = [(n + 2 * padding - k) // stride + 1 for n, k in zip(x.shape[1:], weight.shape[2:], strict=True)]
    if min(extent) < 1:
        raise ShapeError(f"a kernel of {weight.shape[2]} does not fit in shape {show(x.shape)}")
    return node("conv", [x, weight], (weight.shape[0], *extent), (stride, padding))
