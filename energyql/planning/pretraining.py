"""Rewriting a deep model as a sequence of shallow ones, each trained on the posterior of those below."""

import itertools
import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from fractions import Fraction

from energyql.language import expr
from energyql.language.expr import Expr
from energyql.language.spec import Coupling, Param, Spec
from energyql.planning.depth import depths
from energyql.planning.layout import Structure
from energyql.planning.terms import Normaliser

_MOST_REPLICAS = 6


@dataclass(frozen=True)
class Shallow:
    """One stage. A layer whose input is to be scaled up hears from tied replicas of its neighbours."""

    spec: Spec
    lower: tuple[str, ...]
    upper: tuple[str, ...]
    # Each of the deep model's layers: its names in this stage, and the factor on its input.
    replicas: dict[str, list[str]]
    scales: dict[str, Fraction]
    # What to multiply each weight by, to put it in the deep model.
    weights: dict[str, float]


def weight_name(term: Coupling) -> str | None:
    """The parameter that is the coupling's whole weight, as it stands or rearranged."""
    return expr.parameter_in(term.weight, ("reshape", "permute"))


def deep_kind(structure: Structure) -> str | None:
    """`dbm` for an undirected tree with coupled hidden layers, `dbn` for a directed one under an undirected top."""
    spec = structure.spec
    terms = [term for term in structure.terms if isinstance(term, Coupling)]
    names = [weight_name(term) for term in terms]
    hidden = set(spec.named("hidden"))
    rest = [term for term in structure.terms if not isinstance(term, Coupling | Normaliser)]
    if rest or spec.named("input") or None in names or len(set(names)) < len(names):
        return None
    if not any(term.layers <= hidden for term in terms) or any(
        len(t.layers) == 1 or not t.layers & hidden for t in terms
    ):
        return None
    connected = len(depths(terms, spec.named("visible")[:1], spec.modelled)) == len(spec.modelled)
    if not connected or len({term.layers for term in terms}) != len(spec.modelled) - 1:
        return None
    if not structure.parents:
        return "dbm"
    depth = depths(terms, _sources(spec, ()), hidden)
    downward = all(depth.get(t.child, 0) < depth.get(min(t.layers - {t.child}), 0) for t in terms if t.child)
    return "dbn" if downward else None


def _sources(spec: Spec, labels: Collection[str]) -> list[str]:
    """The visible layers at the bottom. A label joins the stage of the layer that it is coupled to."""
    visible = spec.named("visible")
    bottom = [n for n in visible if n not in labels and not (spec.layers[n].categorical and spec.layers[n].size == 1)]
    return bottom or list(visible)


def shallow_models(structure: Structure, corrected: bool, labels: Collection[str] = ()) -> list[Shallow]:
    """The stages from the bottom up. `corrected` scales inputs so that the assembled model counts evidence once."""
    spec, hidden = structure.spec, structure.spec.named("hidden")
    couplings = [term for term in structure.terms if isinstance(term, Coupling)]
    depth = depths(couplings, _sources(spec, labels), hidden)
    stages = []
    for level in range(1, max(depth.values()) + 1):
        upper = {name for name in hidden if depth.get(name) == level}
        waiting = [t for t in couplings if t.layers & upper and min(depth.get(n, 0) for n in t.layers) < level]
        while waiting:
            names = depths(waiting, [min(waiting[0].layers)], spec.modelled)
            own = [term for term in waiting if term.layers <= names.keys()]
            waiting = [term for term in waiting if term not in own]
            scales = {
                name: Fraction(_neighbours(couplings, name), _neighbours(own, name)) if corrected else Fraction(1)
                for name in spec.modelled
                if name in names
            }
            stages.append(_shallow(spec, own, upper, scales))
    return stages


def _neighbours(couplings: list[Coupling], name: str) -> int:
    return len({term.layers for term in couplings if name in term.layers})


def _plain_start(param: Param) -> Param:
    """A stage lacks the deep model's other parameters, so it cannot start from an expression in them."""
    return replace(param, init=None) if isinstance(param.init, Expr) and param.init.params else param


def _renamed(x: Expr, name: str) -> Expr:
    """An end, on a replica of its layer."""
    if x.op in ("feature", "value"):
        return expr.leaf(x.op, name, x.shape)
    return expr.node(x.op, [_renamed(arg, name) for arg in x.args], x.shape, x.data) if x.layers else x


def _shallow(spec: Spec, couplings: list[Coupling], upper: set[str], scales: dict[str, Fraction]) -> Shallow:
    # With n = c / scale replicas of each layer and weights scale_a scale_b W / c, a layer's input is scale times W's.
    ratios = scales.values()
    common = Fraction(math.lcm(*(r.numerator for r in ratios)), math.gcd(*(r.denominator for r in ratios)))
    counts = {name: min(_MOST_REPLICAS, int(common / scale)) for name, scale in scales.items()}
    replicas = {name: [name + "'" * copy for copy in range(count)] for name, count in counts.items()}
    stage = Spec(spec.source, spec.filename)
    for name, copies in replicas.items():
        for copy in copies:
            stage.layers[copy] = replace(spec.layers[name], name=copy, role="hidden" if name in upper else "visible")
            own = [param for param in spec.params.values() if param.layer == name]
            renamed = [replace(_plain_start(param), name=copy + param.name[len(name) :], layer=copy) for param in own]
            stage.params |= {param.name: param for param in renamed}
    weights = {}
    for term in couplings:
        used = term.weight.params | term.a.params | term.b.params
        stage.params |= {name: _plain_start(param) for name, param in spec.params.items() if name in used}
        a, b = term.ends
        weights[weight_name(term) or ""] = float(common / (scales[a] * scales[b]))
        for first, second in itertools.product(replicas[a], replicas[b]):
            stage.terms.append(replace(term, a=_renamed(term.a, first), b=_renamed(term.b, second), child=None))
    lower, above = (tuple(name for name in scales if (name in upper) == side) for side in (False, True))
    return Shallow(stage, lower, above, replicas, scales, weights)
