"""The functions of the expression language."""

import functools
import re
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from energyql.language import expr
from energyql.language.expr import Expr, ShapeError
from energyql.language.syntax import Node

if TYPE_CHECKING:
    from energyql.language.scope import Scope

Named = dict[str, Node]


class Function(NamedTuple):
    build: Callable[["Scope", list[Node], Named], Expr]
    usage: str
    least: int = 1
    most: int = 1
    keywords: tuple[str, ...] | None = ()


def _axes(scope: "Scope", rest: list[Node], named: Named) -> list[int] | None:
    nodes = [*rest, *named.values()]
    return scope.integer_list(nodes, "an axis") if nodes else None


def _elementwise(op: str, scope: "Scope", args: list[Node], _: Named) -> Expr:
    return expr.apply(op, scope.expression(args[0]))


def _reduce(op: str, scope: "Scope", args: list[Node], named: Named) -> Expr:
    x = scope.expression(args[0])
    result = expr.reduce("sum" if op == "mean" else op, x, _axes(scope, args[1:], named))
    return expr.scale(result, result.size / x.size) if op == "mean" else result


def _reshape(scope: "Scope", args: list[Node], _: Named) -> Expr:
    return expr.reshape(scope.expression(args[0]), scope.integer_list(args[1:], "a size") if args[1:] else [-1])


def _transpose(scope: "Scope", args: list[Node], named: Named) -> Expr:
    x = scope.expression(args[0])
    return expr.permute(x, _axes(scope, args[1:], named) or range(len(x.shape))[::-1])


def _concat(scope: "Scope", args: list[Node], named: Named) -> Expr:
    parts = args[0].children if len(args) == 1 and args[0].data == "list" and args[0].children else args
    axis = scope.integer(named["axis"], "an axis") if named else 0
    return expr.concat([scope.expression(part) for part in parts], axis)


def _roll(scope: "Scope", args: list[Node], named: Named) -> Expr:
    x = scope.expression(args[0])
    given = dict(zip(("shift", "axis"), args[1:], strict=False)) | named
    if "shift" not in given:
        raise ShapeError("roll needs a shift; write roll(x, shift, axis=0)")
    shifts = scope.integer_list([given["shift"]], "a shift")
    axes = expr.normal_axes(scope.integer_list([given["axis"]], "an axis"), len(x.shape)) if "axis" in given else None
    if axes and len(shifts) not in (1, len(axes)) and len(axes) != 1:
        raise ShapeError(f"roll has {len(shifts)} shifts for {len(axes)} axes")
    return expr.take(x, np.roll(expr.positions(x), shifts, axes))


def _einsum(scope: "Scope", args: list[Node], _: Named) -> Expr:
    equation = "".join(scope.text(args[0], "einsum's first argument").split())
    if not re.fullmatch(r"[a-zA-Z,]*(->[a-zA-Z]*)?", equation):
        raise ShapeError('an einsum equation has one letter an axis, as in "i,ij,j->"')
    left, arrow, output = equation.partition("->")
    inputs, operands = left.split(","), [scope.expression(arg) for arg in args[1:]]
    if len(inputs) != len(operands):
        raise ShapeError(f"the equation names {len(inputs)} operands, but {len(operands)} are given")
    for labels, x in zip(inputs, operands, strict=True):
        if len(labels) != len(x.shape):
            raise ShapeError(f"'{labels}' names {len(labels)} axes, but its operand has shape {expr.show(x.shape)}")
    if not arrow:
        output = "".join(sorted(label for label in left if label != "," and left.count(label) == 1))
    if len(set(output)) < len(output) or not set(output) <= set(left):
        raise ShapeError(f"each output index of '{equation}' must come from an operand, once")
    return expr.einsum(list(zip(operands, inputs, strict=True)), output)


def _rearrange(scope: "Scope", args: list[Node], named: Named) -> Expr:
    import einops

    x, pattern = scope.expression(args[0]), scope.text(args[1], "rearrange's pattern")
    sizes = {name: scope.integer(node, "a size", least=1) for name, node in named.items()}
    try:
        with warnings.catch_warnings(action="ignore"):
            return expr.take(x, einops.rearrange(expr.positions(x), pattern, **sizes))
    except (einops.EinopsError, ValueError, TypeError) as error:
        cause = str(error).strip().split("\n")[-1].strip()
        raise ShapeError(f"cannot rearrange shape {expr.show(x.shape)}: {cause}") from None


FUNCTIONS = {
    **{
        op: Function(functools.partial(_elementwise, op), f"{op}(x)")
        for op in expr.ELEMENTWISE
        if op not in ("neg", "add", "sub", "mul", "div", "pow")
    },
    **{
        op: Function(functools.partial(_reduce, op), f"{op}(x) or {op}(x, axis=0)", 1, 2, ("axis",))
        for op in ("sum", "mean", "logsumexp")
    },
    "reshape": Function(_reshape, "reshape(x, [2, 3])", 2, 16),
    "flatten": Function(_reshape, "flatten(x)"),
    "transpose": Function(_transpose, "transpose(x) or transpose(x, [1, 0])", 1, 16, ("axes",)),
    "concat": Function(_concat, "concat(a, b, axis=0)", 1, 1024, ("axis",)),
    "roll": Function(_roll, "roll(x, shift, axis=0)", 1, 3, ("shift", "axis")),
    "einsum": Function(_einsum, 'einsum("i,ij,j->", a, W, b)', 2, 9),
    "rearrange": Function(_rearrange, 'rearrange(x, "(a b) -> b a", a=2)', 2, 2, None),
}
