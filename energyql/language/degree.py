"""The polynomial degree of an expression in some layers."""

import math
from collections.abc import Collection

from energyql.language.expr import REARRANGING, Expr

LINEAR = (*REARRANGING, "neg", "add", "sub", "sum", "concat")


def whole_power(x: Expr) -> int | None:
    """The exponent of a `pow` node, where it is one whole number and not negative."""
    exponent = x.args[1]
    if exponent.op != "const" or exponent.size != 1:
        return None
    value = float(exponent.data.item())
    return int(value) if 0 <= value < 2**31 and value.is_integer() else None


def degree(root: Expr, layers: Collection[str]) -> float:
    """An upper bound on the joint degree in those layers, over the reals; infinite if it is no polynomial."""
    known: dict[Expr, float] = {}

    def visit(x: Expr) -> float:
        if x.layers.isdisjoint(layers):
            return 0
        if x not in known:
            known[x] = combine(x, [visit(arg) for arg in x.args])
        return known[x]

    def combine(x: Expr, degrees: list[float]) -> float:
        if not degrees:
            return 1
        if x.op in LINEAR or (x.op == "div" and degrees[1] == 0):
            return max(degrees)
        if x.op in ("mul", "einsum", "conv"):
            return sum(degrees)
        if x.op == "pow" and (power := whole_power(x)):
            return degrees[0] * float(power)
        return math.inf

    return visit(root)
