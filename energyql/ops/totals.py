"""Preparing a loss for a tape, so that the tape adds up its gradient in the learned parameters."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from energyql.language import expr
from energyql.language.expr import REARRANGING, Array, Expr
from energyql.ops.rewrites import in_pairs, weight_of
from energyql.planning.derivative import adjoints, in_order, rebuilt
from energyql.planning.symbolic import GIVEN, merged, special


def places(x: Expr) -> tuple[str, Array] | None:
    """If `x` only rearranges a parameter: its name, and where in it each element lies."""
    if x.op == "param":
        return x.data, expr.positions(x)
    inner = places(x.args[0]) if x.op in REARRANGING else None
    return inner and (inner[0], expr.rearranged(x, inner[1][..., None])[..., 0])


def exposed(roots: Sequence[Expr], learning: Collection[str]) -> list[Expr]:
    """With products in pairs, and learned parameters computed with on the tape wherever they are not a weight."""
    roots, paired, new = merged(roots), dict[Expr, Expr](), dict[Expr, Expr]()
    for x in in_order(roots, lambda x: bool(x.args)):
        paired[x] = in_pairs(rebuilt(x, [paired.get(arg, arg) for arg in x.args]))
    roots = [paired.get(root, root) for root in roots]
    for x in in_order(roots, lambda x: not x.params.isdisjoint(learning)):
        weight = weight_of(x)
        kept = weight if weight is not None and expr.parameter_in(x.args[weight]) else None
        args = [arg if position == kept else new.get(arg, arg) for position, arg in enumerate(x.args)]
        new[x] = replace(x, layers=frozenset([GIVEN])) if x.op == "param" else rebuilt(x, args)
    return [new.get(root, root) for root in roots]


def total(value: Expr, name: str) -> Expr:
    """What adds that up over the rows, as if it were the gradient in a parameter of that name."""
    return special("total", (), value, expr.leaf("param", name, value.shape))


def gradients(loss: Expr, learning: Collection[str]) -> list[Expr]:
    """What adds up the gradient of an `exposed` loss in each learned parameter."""

    def inside(x: Expr) -> bool:
        return bool(x.layers) and not x.params.isdisjoint(learning) and x.op not in ("detach", "less")

    found = []
    for x, gradient in adjoints(loss, inside).items() if inside(loss) else ():
        weight = weight_of(x)
        if x.op == "param" or (weight is not None and not x.args[weight].params.isdisjoint(learning)):
            # The node that it belongs to makes it move, even where the gradient is a constant.
            found.append(special("total" if x.op == "param" else "outer", (), gradient, x))
    return found
