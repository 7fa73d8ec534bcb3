"""Rewriting expressions: substitution, gradients, and couplings spelled out. Compiled kernels run the results."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from energyql.language import expr
from energyql.language.degree import whole_power
from energyql.language.expr import REARRANGING, Expr, ShapeError
from energyql.language.spec import Coupling, Formula, Term


def in_order(roots: Iterable[Expr], inside: Callable[[Expr], bool]) -> list[Expr]:
    """The nodes that pass the test, each after its arguments, reached through such nodes only."""
    order: dict[Expr, None] = {}
    waiting = [(root, False) for root in roots if inside(root)][::-1]
    while waiting:
        x, ready = waiting.pop()
        if ready:
            order[x] = None
        elif x not in order:
            waiting += [(x, True), *((arg, False) for arg in x.args[::-1] if inside(arg))]
    return list(order)


def _is_zero(x: Expr) -> bool:
    inner = x.args[0] if x.op == "broadcast" else x
    return inner.op == "const" and inner.size == 1 and not inner.data.any()


def rebuilt(x: Expr, args: Sequence[Expr]) -> Expr:
    """The same operation on other arguments. A product with zero, or a rearrangement of it, is zero."""
    if x.op in (*REARRANGING, "mul", "einsum", "conv", "sum", "neg") and any(map(_is_zero, args)):
        return expr.broadcast(expr.const(0), x.shape)
    return x if all(map(operator.is_, args, x.args)) else expr.node(x.op, args, x.shape, x.data)


def substituted(roots: Sequence[Expr], leaves: Mapping[tuple[str, str], Expr]) -> list[Expr]:
    """With each of those leaves, named by its op and its layer, replaced."""
    names, new = {name for _, name in leaves}, dict[Expr, Expr]()
    for x in in_order(roots, lambda x: not x.layers.isdisjoint(names)):
        new[x] = rebuilt(x, [new.get(arg, arg) for arg in x.args]) if x.args else leaves.get((x.op, x.data), x)
    return [new.get(root, root) for root in roots]


def spelled_out(term: Term) -> Expr:
    """An expression whose elements add up to the energy of a formula or a coupling."""
    if isinstance(term, Formula):
        return term.summand
    if not isinstance(term, Coupling):
        raise ShapeError("this term has no expression")
    a, b = expr.reshape(term.a, [-1]), expr.reshape(term.b, [-1])
    if term.kind == "conv":
        product = expr.apply("mul", expr.conv(term.a, term.weight, term.stride, term.padding), term.b)
    elif term.pairs is None:
        product = expr.einsum([(a, "i"), (term.weight, "ij"), (b, "j")], "")
    else:
        ends = (term.pairs.T * term.width)[..., None] + np.arange(term.width)
        product = expr.einsum([(expr.take(a, ends[0]), "ek"), (term.weight, "e"), (expr.take(b, ends[1]), "ek")], "")
    return expr.scale(product, -0.5 if term.kind == "dense" and len(term.layers) == 1 else -1)


def scatter(x: Expr, index: expr.Array, shape: expr.Shape) -> Expr:
    """Each element of `x` added at its place in a flattened array of that shape."""
    return expr.node("scatter", [x], shape, np.ascontiguousarray(index).reshape(-1))


def _summed_to(x: Expr, shape: expr.Shape) -> Expr:
    padded = (1,) * (len(x.shape) - len(shape)) + shape
    return expr.reshape(expr.reduce("sum", x, [axis for axis, n in enumerate(padded) if n != x.shape[axis]]), shape)


def _through_elementwise(x: Expr, position: int, g: Expr) -> Expr:
    first, last = x.args[0], x.args[-1]
    if x.op in ("add", "sub", "neg"):
        return g if x.op == "add" or (x.op, position) == ("sub", 0) else expr.apply("neg", g)
    if x.op == "mul":
        return expr.apply("mul", g, x.args[1 - position])
    if x.op == "div":
        share = expr.apply("div", g, last)
        return expr.apply("neg", expr.apply("mul", share, x)) if position else share
    if x.op == "pow" and position:
        return expr.apply("mul", g, expr.apply("mul", x, expr.apply("log", first)))
    if x.op == "pow":
        lower = first if whole_power(x) == 2 else expr.apply("pow", first, expr.apply("sub", last, expr.const(1)))
        return expr.apply("mul", expr.apply("mul", g, last), lower)
    return expr.node("slope", [g, first], x.shape, x.op)


def _curvature(op: str, x: Expr) -> Expr:
    """The second derivative of that function."""
    one, times = expr.const(1), functools.partial(expr.apply, "mul")
    if op in ("relu", "abs"):
        return expr.const(0)
    if op in ("exp", "sin", "cos"):
        return expr.scale(expr.apply(op, x), 1 if op == "exp" else -1)
    first = expr.node("slope", [one, x], x.shape, "sigmoid" if op in ("softplus", "silu") else op)
    if op in ("log", "sqrt"):
        return expr.apply("div", expr.scale(first, -1 if op == "log" else -0.5), x)
    if op == "softplus":
        return first
    if op == "tanh":
        return times(first, expr.scale(expr.apply("tanh", x), -2))
    if op not in ("sigmoid", "silu"):
        raise ShapeError(f"'{op}' has no second derivative here")
    skew = expr.apply("sub", one, expr.scale(expr.apply("sigmoid", x), 2))
    return times(first, skew if op == "sigmoid" else expr.apply("add", times(x, skew), expr.const(2)))


def _through_einsum(x: Expr, position: int, g: Expr) -> Expr:
    (inputs, output), arg = x.data, x.args[position]
    own = inputs[position]
    if len(set(own)) < len(own):
        raise ShapeError("an index is repeated")
    rest = [(g, output), *(pair for n, pair in enumerate(zip(x.args, inputs, strict=True)) if n != position)]
    present = [label for label in own if any(label in labels for _, labels in rest)]
    shape = [n if label in present else 1 for label, n in zip(own, arg.shape, strict=True)]
    return expr.broadcast(expr.reshape(expr.einsum(rest, present), shape), arg.shape)


def _through(x: Expr, position: int, g: Expr) -> Expr:
    """The gradient at one argument, from the gradient `g` at the node."""
    arg = x.args[position]
    if x.op in expr.ELEMENTWISE or x.op == "half":
        return _summed_to(_through_elementwise(x, position, g), arg.shape)
    if x.op == "slope" and position:
        return _summed_to(expr.apply("mul", expr.apply("mul", g, x.args[0]), _curvature(x.data, arg)), arg.shape)
    if x.op == "slope":
        return _summed_to(expr.node("slope", [g, x.args[1]], x.shape, x.data), arg.shape)
    if x.op == "reshape":
        return expr.reshape(g, arg.shape)
    if x.op in REARRANGING:
        return scatter(g, expr.rearranged(x, expr.positions(arg)[..., None]), arg.shape)
    if x.op in ("sum", "logsumexp"):
        kept = [1 if axis in x.data else n for axis, n in enumerate(arg.shape)]
        spread = expr.broadcast(expr.reshape(g, kept), arg.shape)
        if x.op == "sum":
            return spread
        return expr.apply("mul", spread, expr.apply("exp", expr.apply("sub", arg, expr.reshape(x, kept))))
    if x.op == "scatter":
        return expr.take(g, x.data.reshape(arg.shape))
    if x.op == "concat":
        start = sum(other.shape[x.data] for other in x.args[:position])
        return expr.take(g, expr.positions(g).take(range(start, start + arg.shape[x.data]), x.data))
    if x.op == "einsum":
        return _through_einsum(x, position, g)
    if x.op in ("conv", "conv_back") and not position:
        return expr.node("conv_back" if x.op == "conv" else "conv", [g, x.args[1]], arg.shape, x.data)
    raise ShapeError(f"'{x.op}' has no derivative here")


def adjoints(total: Expr, inside: Callable[[Expr], bool]) -> dict[Expr, Expr]:
    """The gradient of the sum of the elements at each node that passes the test. A ShapeError if a rule is missing."""
    found = {total: expr.broadcast(expr.const(1), total.shape)}
    for x in reversed(in_order([total], inside)):
        for position, arg in enumerate(x.args):
            if inside(arg):
                part = _through(x, position, found[x])
                found[arg] = expr.apply("add", found[arg], part) if arg in found else part
    return found


def gradient(total: Expr, layer: str, shape: expr.Shape) -> Expr:
    """By the feature of that layer."""
    parts = [g for x, g in adjoints(total, lambda x: layer in x.layers).items() if not x.args and layer in x.layers]
    return (
        functools.reduce(functools.partial(expr.apply, "add"), parts) if parts else expr.broadcast(expr.const(0), shape)
    )
