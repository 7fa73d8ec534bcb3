"""Reading a model as a stack: what lies above what, and which approximations that allows."""

from collections.abc import Collection, Iterable

from energyql.language.spec import Coupling, Term
from energyql.planning.layout import Layout, Structure
from energyql.planning.terms import Normaliser, term_degree


def depths(terms: Iterable[Term], sources: Collection[str], others: Collection[str]) -> dict[str, int]:
    """How many terms lie between each of `others` and the nearest source. Layers out of reach are left out."""
    links = [term.layers for term in terms if not isinstance(term, Normaliser)]
    depth, level = dict.fromkeys(sources, 0), set(sources)
    while level:
        level = {name for link in links if link & level for name in link if name in others and name not in depth}
        depth |= dict.fromkeys(sorted(level), max(depth.values()) + 1)
    return depth


def upward_order(layout: Layout) -> list[str]:
    """The free layers, nearest to the data first; in a directed model, children before their parents."""
    observed = [name for name in layout.spec.layers if name not in layout.free and name not in layout.barren]
    children = [name for name in observed if name in layout.structure.parents]
    depth = depths(layout.terms, children or observed, layout.free)
    return sorted(layout.free, key=lambda name: depth.get(name, len(layout.spec.layers)))


def heard(layout: Layout, name: str, known: Collection[str]) -> tuple[list[Term], float]:
    """The terms that put a field on the layer from known layers alone, and a factor for those of several layers.

    With it they stand in for the ones not yet heard from, as a DBM's doubled weights do.
    """
    terms = layout.touching[name]
    usable = [term for term in terms if term_degree(term, [name]) == 1 and term.layers <= {name, *known}]
    some, everyone = ({other for term in part for other in term.layers} - {name} for part in (usable, terms))
    return usable, len(everyone) / max(1, len(some))


def recognised(layout: Layout) -> list[str]:
    """The layers that a directed model's upward pass draws, in order."""
    return [name for name in upward_order(layout) if name not in layout.summed]


def recognised_by(layout: Layout, name: str, known: Collection[str]) -> list[Coupling]:
    """The couplings through which the upward pass reaches a layer from the known ones below it."""
    couplings = [term for term in layout.touching[name] if isinstance(term, Coupling)]
    return [term for term in couplings if term.child != name and term.layers <= {name, *known}]


def parent_couplings(structure: Structure, child: str) -> list[Coupling]:
    return [term for term in structure.terms if isinstance(term, Coupling) and term.child == child]


def not_multilinear(layout: Layout) -> Term | None:
    """A term in which means cannot stand in for the free units, if there is one."""
    bent = (term for name in layout.free for term in layout.touching[name] if term_degree(term, [name]) > 1)
    return next((term for term in bent if not isinstance(term, Coupling)), None)


def is_belief_network(layout: Layout) -> bool:
    """Whether the free layers are hidden, joined by couplings alone, and reach the data through directed ones."""
    terms = [term for name in layout.free for term in layout.touching[name]]
    simple = all(
        isinstance(term, Normaliser) or (isinstance(term, Coupling) and len(term.layers) == 2) for term in terms
    )
    hidden = all(layout.spec.layers[name].role == "hidden" for name in layout.free)
    return simple and hidden and any(isinstance(term, Normaliser) for term in terms)
