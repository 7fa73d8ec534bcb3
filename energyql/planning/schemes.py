"""How one layer is sampled given all the others, read from the terms that touch it."""

import functools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from energyql.language.degree import whole_power
from energyql.language.expr import REARRANGING, Array, Expr
from energyql.language.settings import GRADIENT_KERNELS
from energyql.language.spec import Coupling, Formula, Layer, Spec, Term
from energyql.planning import graph
from energyql.planning.terms import term_degree

FEW_STATES = 1024
LARGEST_JOINT = 4096
_SMALL_JOINT = 256
# A hand-written term is sparse where each of its elements reads at most this many units.
_SPARSE_WIDTH = 8
_COUNTS = ("binary", "categorical", "binomial", "poisson", "multinomial")


@dataclass(frozen=True, eq=False)
class Scheme:
    kernel: str
    reason: str
    # For Gibbs: `parallel` (all units at once), `colours` or `joint` (one Gaussian draw).
    order: str | None = None
    colours: Array | None = None


def log_states(layer: Layer, units: int | None = None) -> float:
    """log2 of how many states that many of the layer's units have."""
    return (layer.size if units is None else units) * math.log2(layer.states) if layer.states else math.inf


def choose(layer: Layer, terms: Sequence[Term], spec: Spec) -> Scheme:
    bent = [term for term in terms if term_degree(term, [layer.name]) > 1]
    if not bent:
        scheme = Scheme("gibbs", f"E is affine in {layer.name}, so its conditional is exact", "parallel")
    elif layer.kind.discrete:
        scheme = _discrete(layer, bent)
    else:
        scheme = _continuous(layer, bent, spec)
    return _overridden(scheme, layer, spec) if layer.name in spec.kernels else scheme


def _coloured(layer: Layer, pairs: list[Array | None], term: Term) -> Scheme:
    listed = [found for found in pairs if found is not None]
    if len(listed) < len(pairs):
        reason = f"{term} joins the units of {layer.name} densely, so they are drawn exactly, unit by unit"
        return Scheme("gibbs", reason, "colours", np.arange(layer.size))
    if not sum(map(len, listed)):
        reason = f"{term} acts on each unit of {layer.name} separately, so all are drawn exactly, at once"
        return Scheme("gibbs", reason, "parallel")
    colours = graph.colour(layer.size, np.concatenate(listed))
    if colours.max() + 1 == layer.size > 3:
        return _coloured(layer, [None], term)
    reason = (
        f"{term} joins the units of {layer.name} sparsely, so they are drawn exactly in {colours.max() + 1} colours"
    )
    return Scheme("gibbs", reason, "colours", colours)


def _discrete(layer: Layer, bent: list[Term]) -> Scheme:
    pairs: list[Array | None] = []
    for term in bent:
        if isinstance(term, Coupling) and layer.unit in ("binary", "spin", "categorical", "binomial", "poisson"):
            pairs.append(term.pairs)
            continue
        units = graph.units_read(term.summand, layer) if isinstance(term, Formula) and layer.switch else None
        if units is not None and units.shape[1] <= max(1, min(_SPARSE_WIDTH, layer.size - 1)):
            pairs.append(graph.pairs_within(units))
        elif log_states(layer) <= math.log2(FEW_STATES):
            count = round(2 ** log_states(layer))
            return Scheme("enumeration", f"{term} is not affine in {layer.name}, which has only {count} states")
        else:
            return Scheme("discrete_langevin", f"{term} is not affine in {layer.name}, which has many states")
    joining = max(zip(bent, pairs, strict=True), key=lambda pair: math.inf if pair[1] is None else len(pair[1]))[0]
    return _coloured(layer, pairs, joining)


def _continuous(layer: Layer, bent: list[Term], spec: Spec) -> Scheme:
    for term in bent:
        if term_degree(term, [layer.name]) > 2 or not layer.kind.quadratic:
            return Scheme("hmc", f"{term} is more than quadratic in {layer.name}, or outside its unit's family")
        if layer.bounds and not isinstance(term, Coupling) and not is_convex(term, [layer.name], spec):
            return Scheme("hmc", f"{layer.name} is bounded, and {term} is not known to be convex in it")
    pairs = [
        graph.pairs_joined(t.summand, layer) if isinstance(t, Formula) else getattr(t, "pairs", None) for t in bent
    ]
    joining = [term for term, found in zip(bent, pairs, strict=True) if found is None or len(found)]
    largest = LARGEST_JOINT if any(found is None for found in pairs) else _SMALL_JOINT
    if joining and layer.normal and layer.size <= largest:
        reason = f"{joining[0]} is quadratic in {layer.name} and joins its units, so they are one exact Gaussian draw"
        return Scheme("gibbs", reason, "joint")
    return _coloured(layer, pairs, (joining or bent)[0])


def is_convex(term: Term, names: Collection[str], spec: Spec) -> bool:
    """Whether a term that is quadratic in those layers is a sum of squares, each times what is never negative."""

    @functools.cache
    def sign(x: Expr) -> int:
        if x.op == "const":
            return int((x.data >= 0).all()) - int((x.data < 0).all())
        if (x.op == "pow" and whole_power(x) == 2) or (x.op == "mul" and x.args[0] is x.args[1]):
            return 1
        if x.op in (*REARRANGING, "sum", "neg", "mul", "div"):
            return math.prod(map(sign, x.args)) * (-1 if x.op == "neg" else 1)
        counts = x.op == "feature" and spec.layers[x.data].unit in _COUNTS
        return int(x.layers.isdisjoint(names) and (counts or x.op in ("exp", "softplus", "sigmoid", "abs", "relu")))

    return isinstance(term, Formula) and sign(term.summand) > 0


def _overridden(scheme: Scheme, layer: Layer, spec: Spec) -> Scheme:
    kernel, place = spec.kernels[layer.name]
    asked = f"asked for on line {place.line}"
    refusal = None
    if kernel == scheme.kernel:
        return replace(scheme, reason=f"{asked}; {scheme.reason}")
    if kernel == "gibbs":
        refusal = f"{scheme.reason}; use {scheme.kernel}"
    elif kernel == "enumeration" and log_states(layer) > 16:
        refusal = "it has too many states"
    elif kernel == "discrete_langevin" and not layer.kind.discrete:
        refusal = f"its {layer.unit} units are continuous"
    elif kernel in GRADIENT_KERNELS and layer.kind.discrete:
        refusal = f"its {layer.unit} units are discrete, so E has no gradient to follow"
    if refusal:
        raise spec.error((place, f"kernel={kernel} would be wrong for '{layer.name}': {refusal}"))
    return Scheme(kernel, asked, "parallel" if scheme.order == "parallel" else None)
