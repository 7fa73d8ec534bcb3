"""Refusing models whose Z is infinite for any weights, and naming the weights that must stay negative."""

import itertools

from energyql.language.degree import LINEAR
from energyql.language.expr import Expr
from energyql.language.spec import Coupling, Formula, Place, Term
from energyql.planning.layout import Structure
from energyql.planning.terms import term_degree


def _bounded(x: Expr, layer: str, known: dict[Expr, bool]) -> bool:
    """Whether `x` stays bounded as the layer grows."""
    if layer not in x.layers or x.op in ("sin", "cos", "tanh", "sigmoid"):
        return True
    if x not in known:
        keeps = x.op in (*LINEAR, "mul", "einsum", "conv", "abs", "exp", "softplus", "relu", "silu")
        known[x] = keeps and all(_bounded(arg, layer, known) for arg in x.args)
    return known[x]


def may_confine(term: Term, layer: str) -> bool:
    if isinstance(term, Formula):
        return term_degree(term, [layer]) > 1 and not _bounded(term.summand, layer, {})
    return False


def _count_couplings(structure: Structure) -> list[tuple[Coupling, str]]:
    """Undirected couplings of a Poisson layer that no formula may hold in check, each with the other end's unit."""
    spec, found = structure.spec, []
    for term in structure.terms:
        if not isinstance(term, Coupling) or term.child or not term.layers <= set(spec.modelled):
            continue
        units = sorted((spec.layers[name].unit for name in term.ends), key="poisson".__ne__)
        held = any(may_confine(other, name) for other, name in itertools.product(structure.terms, term.layers))
        if units[0] == "poisson" and not held:
            found.append((term, units[1]))
    return found


def inhibitory(structure: Structure) -> list[Coupling]:
    """The couplings in which a positive weight makes Z infinite."""
    return [term for term, unit in _count_couplings(structure) if unit in ("poisson", "rectified") and term.plain]


def refuse_improper(structure: Structure) -> None:
    spec = structure.spec
    mistakes: list[tuple[Place, str]] = []
    for name in spec.modelled:
        layer = spec.layers[name]
        if layer.unit == "real" and not layer.bounds and not any(may_confine(term, name) for term in structure.terms):
            advice = f"give it bounds, make it gaussian, or add a term such as energy sum({name}^2) / 2"
            mistakes.append((layer.place, f"Z is infinite: no term confines the real layer '{name}'; {advice}"))
    for term, unit in _count_couplings(structure):
        if unit in ("gaussian", "drelu") and not (term.weight.op == "const" and not term.weight.data.any()):
            advice = "use binomial counts, or a directed coupling"
            mistakes.append(
                (term.place, f"Z is infinite: any weight between poisson and {unit} units diverges; {advice}")
            )
    if mistakes:
        raise spec.error(*mistakes)
