"""The terms that the planner adds to the language's formulas and couplings."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from energyql.language.degree import degree
from energyql.language.expr import Expr
from energyql.language.spec import Coupling, Formula, Layer, Term


@dataclass(frozen=True, eq=False, kw_only=True)
class Bias(Term):
    """A field on one layer that depends on parameters alone."""

    layer: str
    field: Expr

    @property
    def layers(self) -> frozenset[str]:
        return frozenset([self.layer])


@dataclass(frozen=True, eq=False, kw_only=True)
class Normaliser(Term):
    """The log normaliser of a directed child's conditional, a function of its parents."""

    child: Layer
    couplings: tuple[Coupling, ...]

    @property
    def layers(self) -> frozenset[str]:
        total = [self.child.total] if isinstance(self.child.total, str) else []
        return frozenset(total).union(*(coupling.layers for coupling in self.couplings)) - {self.child.name}

    def __str__(self) -> str:
        return f"the normaliser of {super().__str__()}"


def term_degree(term: Term, layers: Collection[str]) -> float:
    """An upper bound on the term's joint degree in those layers."""
    if term.layers.isdisjoint(layers):
        return 0
    if isinstance(term, Formula):
        return degree(term.summand, layers)
    if isinstance(term, Coupling):
        return sum(end in layers for end in term.ends)
    if isinstance(term, Normaliser):
        return 2 if term.child.unit == "gaussian" else math.inf
    return 1


def child_of(term: Term) -> str | None:
    """The layer that a directed coupling or its normaliser belongs to."""
    if isinstance(term, Normaliser):
        return term.child.name
    return term.child if isinstance(term, Coupling) else None


def products(term: Term) -> int:
    """About how many multiplications in matrix products the term costs for one row; other work counts 100-fold."""
    if isinstance(term, Coupling):
        positions = math.prod(term.b.shape[1:]) if term.kind == "conv" else 1
        return term.weight.size * (20 * term.width if term.kind == "edges" else positions)
    if not isinstance(term, Formula):
        return 0
    seen, waiting, count = {term.summand}, [term.summand], 0
    while waiting:
        x = waiting.pop()
        count += 100 * x.size + (max(arg.size for arg in x.args) if x.op == "einsum" else 0)
        count += x.size * x.args[1].size // x.shape[0] if x.op == "conv" else 0
        count += sum(arg.size for arg in x.args) if x.op == "call" else 0
        waiting += [arg for arg in set(x.args) - seen if arg.layers]
        seen.update(x.args)
    return count
