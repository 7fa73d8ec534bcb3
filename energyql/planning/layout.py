"""For one set of free layers: the sampling blocks, and what can be summed out."""

import functools
import graphlib
import itertools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from energyql.language.degree import whole_power
from energyql.language.expr import Expr
from energyql.language.settings import GRADIENT_KERNELS
from energyql.language.spec import Formula, Spec, Term
from energyql.planning import schemes
from energyql.planning.derivative import in_order
from energyql.planning.lowering import lower
from energyql.planning.schemes import Scheme
from energyql.planning.terms import child_of, products, term_degree

_MOST_CANDIDATES = 10
# Continuous units up to which chains can jump between modes, and a likelihood is cheap to estimate.
_NARROW = 32


@dataclass(frozen=True)
class Block:
    layers: tuple[str, ...]
    kernel: str
    reason: str


@dataclass(frozen=True)
class Elimination:
    """An exact sum: list the states of some layers, and for each sum or integrate the rest in closed form."""

    enumerated: tuple[str, ...]
    summed: tuple[str, ...]
    gaussian: tuple[str, ...]
    log_states: float


class Structure:
    """A model's lowered terms, and its layouts."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.terms = lower(spec)
        self.parents: dict[str, frozenset[str]] = {}
        for term in self.terms:
            if child := child_of(term):
                self.parents[child] = self.parents.get(child, frozenset()) | term.layers - {child}
        self._layouts: dict[tuple[frozenset[str], tuple[str, ...]], Layout] = {}
        self._schemes: dict[tuple[str, tuple[Term, ...]], Scheme] = {}

    def __getstate__(self) -> dict[str, Any]:
        # Layouts hold compiled programs, which a copy derives again.
        return vars(self) | {"_layouts": {}, "_schemes": {}}

    @functools.cached_property
    def partial(self) -> list[Term]:
        """The terms that may be undefined somewhere."""

        def risky(x: Expr) -> bool:
            return (
                x.op in ("log", "sqrt", "call")
                or (x.op == "div" and bool(x.args[1].layers))
                or (x.op == "pow" and whole_power(x) is None)
            )

        return [
            t for t in self.terms if isinstance(t, Formula) and any(map(risky, in_order([t.summand], lambda _: True)))
        ]

    def layout(self, free: Collection[str], prunable: Collection[str] | None = None) -> "Layout":
        """`prunable` layers, by default all the free ones, are wholly free and not tempered."""
        prunable = free if prunable is None else prunable
        barren: list[str] = []
        for name in reversed(list(graphlib.TopologicalSorter(self.parents).static_order())):
            children = [child for child, parents in self.parents.items() if name in parents]
            if name in self.parents and name in prunable and all(child in barren for child in children):
                barren.insert(0, name)
        key = frozenset(free), tuple(barren)
        if key not in self._layouts:
            self._layouts[key] = Layout(self, *key)
        return self._layouts[key]

    def scheme(self, name: str, terms: tuple[Term, ...]) -> Scheme:
        if (name, terms) not in self._schemes:
            self._schemes[name, terms] = schemes.choose(self.spec.layers[name], terms, self.spec)
        return self._schemes[name, terms]


class Layout:
    def __init__(self, structure: Structure, free: frozenset[str], barren: tuple[str, ...]) -> None:
        self.structure, self.spec = structure, structure.spec
        # Directed children with nothing observed below them sum to one. They are left out, and drawn last.
        self.barren = barren
        self.modelled = tuple(name for name in self.spec.modelled if name not in barren)
        self.free = tuple(name for name in self.modelled if name in free)
        self.terms = [term for term in structure.terms if child_of(term) not in barren]
        self.touching = {name: tuple(term for term in self.terms if name in term.layers) for name in self.free}
        self.neighbours = {
            name: {other for term in terms for other in term.layers if other in self.free and other != name}
            for name, terms in self.touching.items()
        }
        # What samplers derive from the layout alone, such as neighbour tables.
        self.derived: dict[Any, Any] = {}
        self._eliminations: dict[tuple[int, ...], Elimination | None] = {}

    @functools.cached_property
    def size(self) -> tuple[int, int]:
        """How many features the modelled layers have, and about how many products the terms take."""
        features = sum(self.spec.layers[name].feature.size for name in self.modelled)
        return features, sum(map(products, self.terms))

    def scheme(self, name: str) -> Scheme:
        return self.structure.scheme(name, self.touching[name])

    def summable(self, name: str) -> bool:
        return self.scheme(name).order == "parallel"

    def components(self, names: Iterable[str]) -> list[list[str]]:
        """The groups of those layers that terms connect, each in breadth-first order."""
        waiting, groups = list(names), []
        while waiting:
            groups.append([waiting.pop(0)])
            for name in groups[-1]:
                groups[-1] += [other for other in waiting if other in self.neighbours[name]]
                waiting = [other for other in waiting if other not in self.neighbours[name]]
        return groups

    @functools.cached_property
    def blocks(self) -> list[Block]:
        """In sweep order. The first is the one to sum out, so a sweep redraws it before anything reads it."""
        groups: list[list[str]] = []
        rest: list[Block] = []
        for name in itertools.chain(*self.components(self.free)):
            scheme = self.scheme(name)
            if not (self.summable(name) and scheme.kernel == "gibbs"):
                # Layers that follow a gradient move together.
                same = [b for b in rest if b.kernel == scheme.kernel and b.kernel in GRADIENT_KERNELS]
                layers, reason = (*same[0].layers, name) if same else (name,), same[0].reason if same else scheme.reason
                rest = [*(block for block in rest if block not in same), Block(layers, scheme.kernel, reason)]
            elif group := next((group for group in groups if self.neighbours[name].isdisjoint(group)), None):
                group.append(name)
            else:
                groups.append([name])
        groups.sort(key=lambda group: any(self.spec.layers[name].role == "visible" for name in group))
        return [Block(tuple(group), "gibbs", self._reason(group)) for group in groups] + rest

    def _reason(self, group: list[str]) -> str:
        shared = f"; {', '.join(group)} share no term, so they are one block" if len(group) > 1 else ""
        if len(group) > 1 and not any(self.curved((name,)) or name in self.spec.kernels for name in group):
            return f"E is affine in each, so their conditionals are exact{shared}"
        return "; ".join(self.scheme(name).reason for name in group) + shared

    @functools.cached_property
    def summed(self) -> tuple[str, ...]:
        """The block that training sums out of its chains."""
        first = self.blocks[:1]
        return first[0].layers if first and first[0].kernel == "gibbs" and self.summable(first[0].layers[0]) else ()

    @functools.cached_property
    def sliding(self) -> tuple[str, ...]:
        """The layers whose kernel follows the gradient."""
        return tuple(name for block in self.blocks if block.kernel in GRADIENT_KERNELS for name in block.layers)

    @functools.cached_property
    def collapsed(self) -> tuple[str, ...]:
        """The summed block, if it is discrete and the only other one follows the gradient, which then sums it out."""
        simple = all(self.spec.layers[name].switch and not self.curved((name,)) for name in self.summed)
        return self.summed if simple and len(self.blocks) == 2 and self.sliding else ()

    @functools.cached_property
    def neural(self) -> bool:
        """Whether a net decides where the layers that follow the gradient go."""
        formulas = [t for name in self.sliding for t in self.touching[name] if isinstance(t, Formula)]
        return any(self.spec.params[name].net for term in formulas for name in term.summand.params)

    @functools.cached_property
    def narrow(self) -> bool:
        return sum(self.spec.layers[name].size for name in self.sliding) <= _NARROW

    @property
    def jumps(self) -> bool:
        """Whether training's chains can jump to near the data."""
        return bool(self.sliding) and self.narrow and {*self.sliding} <= {*self.spec.named("visible")}

    def curved(self, names: tuple[str, ...]) -> list[Term]:
        """The terms that are not affine in those layers together."""
        if ("curved", names) not in self.derived:
            self.derived["curved", names] = [term for term in self.terms if term_degree(term, names) > 1]
        found: list[Term] = self.derived["curved", names]
        return found

    def elimination(self, units: Mapping[str, int] | None = None) -> Elimination | None:
        """The exact sum with the fewest states, given how many units of partly observed layers are free."""
        counts = {name: (units or {}).get(name, self.spec.layers[name].size) for name in self.free}
        key = tuple(counts.values())
        if key not in self._eliminations:
            cost = {name: schemes.log_states(self.spec.layers[name], count) for name, count in counts.items()}
            finite = sorted((name for name in self.free if self.spec.layers[name].states), key=cost.__getitem__)
            candidates = finite[:_MOST_CANDIDATES]
            subsets = [c for size in range(len(candidates) + 1) for c in itertools.combinations(candidates, size)]
            priced = sorted((sum(cost[name] for name in subset), subset) for subset in [*subsets, tuple(finite)])
            options = (self._closed(subset, price) for price, subset in priced)
            self._eliminations[key] = next(filter(None, options), None)
        return self._eliminations[key]

    def _closed(self, enumerated: tuple[str, ...], log_states: float) -> Elimination | None:
        summed: list[str] = []
        gaussian: list[str] = []
        for group in self.components(name for name in self.free if name not in enumerated):
            if len(group) == 1 and self.summable(group[0]):
                summed += group
            elif self.jointly_gaussian(gaussian + group):
                gaussian += group
            else:
                return None
        return Elimination(enumerated, tuple(summed), tuple(gaussian), log_states)

    def jointly_gaussian(self, names: list[str]) -> bool:
        layers = [self.spec.layers[name] for name in names]
        small = sum(layer.size for layer in layers) <= schemes.LARGEST_JOINT
        return small and all(layer.normal for layer in layers) and all(term_degree(t, names) <= 2 for t in self.terms)


def integrable(layout: Layout) -> tuple[Layout, Elimination] | None:
    """If at most two continuous units stand in the way of an exact sum: the layout given them, and that sum."""
    if not 0 < sum(layout.spec.layers[name].size for name in layout.sliding) <= 2:
        return None
    rest = [name for name in (*layout.free, *layout.barren) if name not in layout.sliding]
    given = layout.structure.layout(rest, layout.barren)
    plan = given.elimination()
    return (given, plan) if plan and plan.log_states <= 8 else None
