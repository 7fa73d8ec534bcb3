"""Expanding an expression into monomials of at most two layer factors, each a sum over labelled indices."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from energyql.language import expr
from energyql.language.degree import whole_power
from energyql.language.expr import REARRANGING, Array, Expr, Labels

_MOST_MONOMIALS = 32


class TooComplex(Exception):
    """The expression is no short polynomial of degree two in plain selections of layers."""


class Factor(NamedTuple):
    value: Expr
    labels: Labels


@dataclass(frozen=True)
class Monomial:
    """coefficient * the product of the factors, summed over every label that is not an axis."""

    coefficient: float
    factors: tuple[Factor, ...]
    axes: Labels
    sizes: dict[int, int]

    def renamed(self, names: dict[int, int]) -> "Monomial":
        def rename(labels: Labels) -> Labels:
            return tuple(names.get(label, label) for label in labels)

        factors = tuple(Factor(value, rename(labels)) for value, labels in self.factors)
        sizes = {names.get(label, label): size for label, size in self.sizes.items()}
        return Monomial(self.coefficient, factors, rename(self.axes), sizes)


def selection(x: Expr) -> tuple[Expr, Array] | None:
    """If `x` only rearranges a layer: that layer's node, and where in it each element of `x` lies."""
    if x.op in ("feature", "value"):
        return x, expr.positions(x)
    if x.op in REARRANGING and (inner := selection(x.args[0])):
        return inner[0], expr.rearranged(x, inner[1][..., None])[..., 0]
    return None


def _is_selection(x: Expr) -> bool:
    return x.op in ("feature", "value") or (x.op in REARRANGING and _is_selection(x.args[0]))


class _Expander:
    def __init__(self) -> None:
        self.labels = itertools.count()
        self.visits = 0

    def fresh(self, count: int) -> Labels:
        return tuple(next(self.labels) for _ in range(count))

    def expand(self, x: Expr) -> list[Monomial]:
        self.visits += 1
        if self.visits > 20 * _MOST_MONOMIALS:
            raise TooComplex
        if x.layers and not _is_selection(x):
            return self._operation(x)
        axes = self.fresh(len(x.shape))
        sizes = dict(zip(axes, x.shape, strict=True))
        if x.op == "const" and x.size == 1:
            return [Monomial(float(x.data.item()), (), axes, sizes)]
        if x.op == "neg" or (x.op == "mul" and x.args[0].op == "const" and x.args[0].size == 1):
            return self._operation(x)
        return [Monomial(1.0, (Factor(x, axes),), axes, sizes)]

    def _operation(self, x: Expr) -> list[Monomial]:
        first = x.args[0]
        if x.op == "neg":
            return [replace(m, coefficient=-m.coefficient) for m in self.expand(first)]
        if x.op == "sub":
            return self._elementwise(x, first) + self._elementwise(x, first=expr.apply("neg", x.args[1]))
        if x.op in ("add", "broadcast"):
            return [m for arg in x.args for m in self._elementwise(x, arg)]
        if x.op == "mul":
            return self._elementwise(x, *x.args)
        if x.op == "div" and not x.args[1].layers:
            return self._elementwise(x, first, expr.apply("div", expr.const(1), x.args[1]))
        if x.op == "pow" and (power := whole_power(x)) in (1, 2):
            return self._elementwise(x, *[first] * power)
        if x.op == "einsum":
            return self._product(x.args, *x.data)
        if x.op in ("sum", "permute"):
            kept = x.data if x.op == "permute" else [axis for axis in range(len(first.shape)) if axis not in x.data]
            return [replace(m, axes=tuple(m.axes[axis] for axis in kept)) for m in self.expand(first)]
        raise TooComplex

    def _elementwise(self, x: Expr, first: Expr, *rest: Expr) -> list[Monomial]:
        args, rank = (first, *rest), len(x.shape)
        # An axis of size 1 that broadcasts gets a label of its own, and so is summed away.
        inputs = [
            tuple(axis if n == x.shape[axis] else -1 for axis, n in enumerate(arg.shape, rank - len(arg.shape)))
            for arg in args
        ]
        return self._product(args, inputs, tuple(range(rank)), dict(enumerate(x.shape)))

    def _product(
        self, args: tuple[Expr, ...], inputs: list[Labels], output: Labels, sizes: dict[int, int] | None = None
    ) -> list[Monomial]:
        choices = [self.expand(arg) for arg in args]
        if math.prod(map(len, choices)) > _MOST_MONOMIALS:
            raise TooComplex
        name = {label: next(self.labels) for label in {*output, *itertools.chain(*inputs)}}
        products = []
        for choice in itertools.product(*choices):
            parts = [
                m.renamed({axis: name[label] for axis, label in zip(m.axes, labels, strict=True)})
                for m, labels in zip(choice, inputs, strict=True)
            ]
            factors = tuple(factor for m in parts for factor in m.factors)
            if sum(bool(factor.value.layers) for factor in factors) > 2:
                raise TooComplex
            known = {name[label]: size for label, size in (sizes or {}).items()}
            known |= {label: size for m in parts for label, size in m.sizes.items()}
            coefficient = math.prod(m.coefficient for m in parts)
            products.append(Monomial(coefficient, factors, tuple(name[label] for label in output), known))
        return products


def monomials(x: Expr) -> list[Monomial]:
    """Monomials whose sums add up to the sum of the elements of `x`."""
    return _Expander().expand(x)


def contract(monomial: Monomial, keep: Labels, factor: float) -> Expr:
    """`factor` times the monomial without its layer factors, summed over all labels but those kept."""
    rest = [(value, labels) for value, labels in monomial.factors if not value.layers]
    used = {label for _, labels in rest for label in labels}
    repeats = math.prod(size for label, size in monomial.sizes.items() if label not in used and label not in keep)
    value = expr.einsum(rest, [label for label in keep if label in used]) if rest else expr.const(1)
    value = expr.scale(value, factor * monomial.coefficient * repeats)
    value = expr.reshape(value, [monomial.sizes[label] if label in used else 1 for label in keep])
    return expr.broadcast(value, tuple(monomial.sizes[label] for label in keep))
