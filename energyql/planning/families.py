"""Recognising the two structures that have a quicker way to train than the general one."""

from typing import NamedTuple

from energyql.language.spec import Coupling, Layer, Spec


class Bipartite(NamedTuple):
    """A layer with `missing=drop` under one hidden layer, so that only the cells that a row has need be touched."""

    visible: Layer
    hidden: Layer
    coupling: Coupling


class Mixture(NamedTuple):
    """One hidden category, given which the visible layers are independent and at most one is a joint Gaussian."""

    hidden: Layer
    # Each visible layer's weight to the category, and the Gaussian layer's weight to itself.
    weights: dict[str, Coupling]
    gaussian: Layer | None
    lateral: str | None


def _dense(spec: Spec) -> list[Coupling]:
    """The terms, if all are plain dense couplings and nothing else shapes the loss."""
    terms = [t for t in spec.terms if isinstance(t, Coupling) and t.kind == "dense" and t.plain and not t.child]
    return terms if len(terms) == len(spec.terms) and not spec.penalties else []


def bipartite(spec: Spec) -> Bipartite | None:
    visible, hidden, terms = spec.named("visible"), spec.named("hidden"), _dense(spec)
    if not len(visible) == len(hidden) == len(terms) == len(spec.observed) == 1 or not spec.layers[visible[0]].presence:
        return None
    joined = terms[0].layers == {*visible, *hidden} and spec.layers[hidden[0]].unit not in ("real", "multinomial")
    return Bipartite(spec.layers[visible[0]], spec.layers[hidden[0]], terms[0]) if joined else None


def mixture(spec: Spec) -> Mixture | None:
    terms, hidden = _dense(spec), [spec.layers[name] for name in spec.named("hidden")]
    visible = [spec.layers[name] for name in spec.named("visible")]
    gaussian = [layer for layer in visible if layer.unit == "gaussian"]
    free = all(param.learn and not (param.l1 or param.l2) for param in spec.params.values())
    if not (
        terms and free and len(hidden) == 1 and hidden[0].categorical and hidden[0].size == 1 and len(gaussian) < 2
    ):
        return None
    weights = {
        min(term.layers - {hidden[0].name}): term
        for term in terms
        if len(term.layers) == 2 and hidden[0].name in term.layers
    }
    lateral = [term.name for term in terms if gaussian and term.layers == {gaussian[0].name}]
    fits = (
        all(layer.unit in ("gaussian", "binary", "categorical") and not layer.range for layer in visible)
        and all(layer.bias == "unit" and layer.role != "input" for layer in spec.layers.values())
        and all(term.name in spec.params for term in terms)
        and len(weights) == len(visible) == len(terms) - len(lateral)
        and len(lateral) == sum(layer.size > 1 for layer in gaussian)
    )
    return Mixture(hidden[0], weights, next(iter(gaussian), None), next(iter(lateral), None)) if fits else None
