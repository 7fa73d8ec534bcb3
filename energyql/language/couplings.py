"""Checking a coupling: its ends, its kind and the shape of its weight."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from energyql.errors import suggest
from energyql.language import expr
from energyql.language.expr import Array, Expr, Shape, ShapeError, show
from energyql.language.scope import Scope, at, split_arguments
from energyql.language.spec import Coupling, Formula, Place, Term
from energyql.language.syntax import Mistake, Node


@dataclass(frozen=True)
class End:
    name: str
    value: Expr
    # The shape in units, and the features that each has: K for a categorical layer, else 1.
    shape: Shape
    width: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Wiring:
    """How a weight of some shape joins two ends."""

    kind: str
    a: End
    b: End
    shape: Shape
    details: dict[str, Any] = field(default_factory=dict)
    # Which entry of the flattened weight each edge uses, where not all are used in order.
    slots: Array | None = None

    def effective(self, weight: Expr) -> Expr:
        lateral = self.kind == "dense" and self.a.name == self.b.name
        return expr.symmetric(weight, self.a.width) if lateral else weight

    def term(self, name: str, weight: Expr, child: str | None, text: str, place: Place) -> Term:
        a, b, weight = self.a.value, self.b.value, self.effective(weight)
        if self.kind == "edges":
            weight = expr.reshape(weight, [-1]) if self.slots is None else expr.take(weight, self.slots)
        if a.layers != b.layers or (a.op == b.op == "feature"):
            return Coupling(
                text=text, place=place, name=name, kind=self.kind, a=a, b=b, weight=weight, child=child, **self.details
            )
        # Two views of one layer may meet at a unit, so the planner reads them as it reads a formula.
        if self.kind == "dense":
            product = expr.einsum([(expr.reshape(a, [-1]), "i"), (weight, "ij"), (expr.reshape(b, [-1]), "j")], "")
            return Formula(text=text, place=place, summand=expr.scale(product, -0.5 if a is b else -1))
        first, second = self.details["pairs"].T
        product = expr.apply("mul", weight, expr.apply("mul", expr.take(a, first), expr.take(b, second)))
        return Formula(text=text, place=place, summand=expr.apply("neg", product))


def _dense(a: End, b: End, given: dict[str, Node], scope: Scope) -> Wiring:
    return Wiring("dense", a, b, (a.value.size, b.value.size))


def _conv(a: End, b: End, given: dict[str, Node], scope: Scope) -> Wiring:
    if "k" not in given:
        raise ShapeError("conv needs a kernel size; write conv(k, stride=1, padding=0)")
    k = scope.integer(given["k"], "the kernel size", least=1)
    stride = scope.integer(given["stride"], "the stride", least=1) if "stride" in given else 1
    padding = scope.integer(given["padding"], "the padding", least=0) if "padding" in given else 0
    if a.value.layers == b.value.layers:
        raise ShapeError("conv joins two different layers; within one, use grid or edges")
    for end in (a, b):
        if end.width > 1:
            raise ShapeError(f"conv needs [channels, ...], but '{end.name}' is categorical; arrange it with a let")
        if len(end.shape) not in (2, 3):
            raise ShapeError(
                f"conv needs [channels, length] or [channels, height, width], but '{end.name}' is {show(end.shape)}"
            )
    extent = tuple((n + 2 * padding - k) // stride + 1 for n in a.shape[1:])
    if min(extent) < 1:
        raise ShapeError(f"a kernel of {k} does not fit in '{a.name}', of shape {show(a.shape)}")
    if b.shape[1:] != extent:
        raise ShapeError(f"this conv needs '{b.name}' to be {show((b.shape[0], *extent))}, not {show(b.shape)}")
    shape = (b.shape[0], a.shape[0], *[k] * len(extent))
    return Wiring("conv", a, b, shape, {"stride": stride, "padding": padding})


def _grid(a: End, b: End, given: dict[str, Node], scope: Scope) -> Wiring:
    if a.name != b.name:
        raise ShapeError(f"grid joins a layer to itself; write couple {a.name} -- {a.name}: grid")
    if a.size == 1:
        raise ShapeError(f"a grid needs two or more sites, and '{a.name}' has one")
    periodic = "periodic" in given and scope.flag(given["periodic"], "periodic")
    expr.check_constant((len(a.shape), a.size))
    sites = np.arange(a.size).reshape(a.shape)
    pairs, slots = [], []
    for axis, length in enumerate(a.shape):
        starts = range(length if periodic and length > 1 else length - 1)
        here, there = (np.take(x, starts, axis).reshape(-1) for x in (sites, np.roll(sites, -1, axis)))
        pairs.append(np.stack([here, there], axis=1))
        slots.append(axis * a.size + here)
    details = {"pairs": np.concatenate(pairs), "width": a.width}
    return Wiring("edges", a, b, (len(a.shape), *a.shape), details, np.concatenate(slots))


def _edges(a: End, b: End, given: dict[str, Node], scope: Scope) -> Wiring:
    if "graph" not in given:
        raise ShapeError("edges needs a const of unit-index pairs; write edges(G)")
    pairs = scope.integers(given["graph"], "an edge's end")
    if pairs.ndim != 2 or pairs.shape[1] != 2:
        raise ShapeError(f"edges needs pairs, of shape [edges, 2], not {show(pairs.shape)}")
    if a.width != b.width:
        raise ShapeError("edges joins a categorical layer only to one with as many categories")
    for column, end in zip(pairs.T, (a, b), strict=True):
        for edge in np.flatnonzero((column < 0) | (column >= end.size))[:1]:
            raise ShapeError(f"edge {edge} names unit {column[edge]}, but '{end.name}' has units 0 to {end.size - 1}")
    if a.name == b.name:
        for edge in np.flatnonzero(pairs[:, 0] == pairs[:, 1])[:1]:
            raise ShapeError(f"edge {edge} joins unit {pairs[edge, 0]} to itself")
    return Wiring("edges", a, b, (len(pairs),), {"pairs": pairs, "width": a.width})


KINDS: dict[str, tuple[Callable[[End, End, dict[str, Node], Scope], Wiring], tuple[str, ...]]] = {
    "dense": (_dense, ()),
    "conv": (_conv, ("k", "stride", "padding")),
    "grid": (_grid, ("periodic",)),
    "edges": (_edges, ("graph",)),
}


def wire(a: End, b: End, kind: Node | None, directed: bool, where: Node, scope: Scope) -> Wiring:
    name, arguments = kind.children if kind else ("dense", None)
    if name not in KINDS:
        raise Mistake(kind or where, f"unknown coupling '{name}'{suggest(name, KINDS)}")
    build, keywords = KINDS[name]
    positional, named = split_arguments(arguments, keywords, name)
    if len(positional) > len(keywords) or named.keys() & keywords[: len(positional)]:
        raise Mistake(kind or where, f"too many arguments for {name}")
    if directed and name == "conv":
        a, b = b, a
    with at(kind or where):
        wiring = build(a, b, dict(zip(keywords, positional, strict=False)) | named, scope)
        expr.check_size(wiring.shape)
    return wiring
