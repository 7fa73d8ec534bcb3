"""Posteriors, sweeps and losses as expressions, for a tape to run. Their versions in torch are the reference."""

import functools
import itertools
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from energyql.language import expr
from energyql.language.expr import Array, Expr, ShapeError
from energyql.language.spec import Layer, Spec, Term
from energyql.planning import depth, symbolic
from energyql.planning.derivative import gradient, in_order, rebuilt, substituted
from energyql.planning.layout import Layout, Structure
from energyql.planning.schemes import log_states
from energyql.planning.symbolic import detach, given, minus, plus, times

Features = dict[str, Expr]

# log2 of the states that a tape lists.
_LISTED = 5


class Phase(NamedTuple):
    free_energy: Expr
    # With the summed layers at their means.
    features: Features


def can_list(spec: Spec, names: Collection[str]) -> bool:
    layers = [spec.layers[name] for name in names]
    return all(layer.switch for layer in layers) and sum(map(log_states, layers)) <= _LISTED


def held(layer: Layer, feature: Expr) -> Expr:
    """A draw as a gradient must see it: its value is fixed, though its feature may depend on parameters."""
    if not layer.kind.standardised:
        return detach(feature)
    return symbolic.feature_of(layer, detach(symbolic.value_of(layer, feature)))


def _renamed(x: Expr, prefix: str) -> Expr:
    """With each parameter replaced by the one that has the prefix before its name."""
    new = dict[Expr, Expr]()
    for node in in_order([x], lambda node: bool(node.params)):
        args = [new.get(arg, arg) for arg in node.args]
        new[node] = rebuilt(node, args) if args else expr.leaf("param", prefix + node.data, node.shape)
    return new.get(x, x)


class Writer:
    def __init__(self, structure: Structure) -> None:
        self.structure, self.spec = structure, structure.spec
        self._terms: dict[tuple[Term, ...], symbolic.Terms] = {}
        # Of the given leaves that it has made.
        self.values: dict[str, Array] = {}

    def terms(self, terms: Collection[Term]) -> symbolic.Terms:
        if (key := tuple(terms)) not in self._terms:
            self._terms[key] = symbolic.Terms(self.spec, terms, self.spec.layers)
        return self._terms[key]

    def natural(self, terms: Collection[Term], name: str, features: Features, boost: float = 1) -> symbolic.Natural:
        layer, many = self.spec.layers[name], [term for term in terms if len(term.layers) > 1 and boost != 1]
        rest = self.terms([term for term in terms if term not in many])
        natural = rest.conditional(layer, symbolic.own_natural(layer), features)
        return self.terms(many).conditional(layer, natural, features, expr.const(boost))

    def drawn(self, name: str, natural: symbolic.Natural, features: Features, anchor: Expr) -> Expr:
        return self.terms(()).draw(self.spec.layers[name], natural, features, anchor)

    def phase(self, layout: Layout, features: Features, summed: Collection[str]) -> Phase:
        parts, means = [self.terms(layout.terms).energy(features, summed)], dict(features)
        for layer in map(self.spec.layers.__getitem__, layout.modelled):
            if layer.name in summed:
                natural = self.natural(layout.terms, layer.name, features)
                weight, means[layer.name] = symbolic.log_normaliser(layer, natural), symbolic.mean(layer, natural)
            else:
                weight = symbolic.log_weight(layer, symbolic.own_natural(layer), features[layer.name])
            if layer.presence:
                present = expr.reshape(
                    features[layer.presence], [*layer.shape, *[1] * (len(weight.shape) - len(layer.shape))]
                )
                weight = times(weight, present)
            parts.append(expr.apply("neg", expr.reduce("sum", weight)))
        return Phase(plus(*parts), means)

    def swept(self, layout: Layout, features: Features, anchor: Expr) -> Features:
        features = dict(features)
        for name in (name for block in layout.blocks for name in block.layers):
            colours, layer = layout.scheme(name).colours, self.spec.layers[name]
            for sites in [None] if colours is None else colours == np.unique(colours)[:, None]:
                new = self.drawn(name, self.natural(layout.terms, name, features), features, anchor)
                own = None if sites is None else expr.const(sites.reshape(layer.shape + (1,) * layer.categorical))
                features[name] = symbolic.choice(own, new, features[name]) if own else new
        return features

    def _boosted(self, layout: Layout, data: Features) -> tuple[Features, dict[str, symbolic.Natural]]:
        """Mean field's first pass."""
        means, naturals = dict(data), {}
        for name in depth.upward_order(layout):
            terms, boost = depth.heard(layout, name, means)
            naturals[name] = self.natural(terms, name, means, boost)
            means[name] = symbolic.mean(self.spec.layers[name], naturals[name])
        return means, naturals

    def mean_field(self, layout: Layout, data: Features, iterations: int) -> Features:
        means = self._boosted(layout, data)[0]
        for name in depth.upward_order(layout) * iterations:
            means[name] = symbolic.mean(self.spec.layers[name], self.natural(layout.terms, name, means))
        return data | {name: detach(means[name]) for name in layout.free}

    def refined(self, layout: Layout, data: Features, sweeps: int, anchor: Expr) -> Phase:
        naturals = self._boosted(layout, data)[1]
        features = data | {name: self.drawn(name, natural, data, anchor) for name, natural in naturals.items()}
        for _ in range(sweeps):
            features = self.swept(layout, features, anchor)
        features |= {name: held(self.spec.layers[name], features[name]) for name in layout.free}
        return self.phase(layout, features, layout.summed)

    def upward(self, layout: Layout, data: Features) -> Features:
        """The means of a belief network's upward pass. It reads each corrected parameter as `recognition/NAME`."""
        means, leaves = dict(data), {name: layer.feature for name, layer in self.spec.layers.items()}
        for name in depth.upward_order(layout):
            exact = name in layout.summed and layout.neighbours[name] <= means.keys()
            natural = self.natural(layout.terms if exact else depth.recognised_by(layout, name, means), name, leaves)
            mean = symbolic.mean(self.spec.layers[name], natural)
            mean = mean if exact else _renamed(mean, "recognition/")
            (means[name],) = substituted([mean], {("feature", other): x for other, x in means.items()})
        return means

    def _recognition(self, layout: Layout, name: str, below: Features) -> symbolic.Natural:
        """The corrections add to the parameters, so their field adds to the field. Only they get a gradient."""
        terms = depth.recognised_by(layout, name, below)
        if not (self.spec.layers[name].switch and all(expr.parameter_in(term.weight) for term in terms)):
            raise ShapeError("this layer's field is not linear in its parameters")
        leaves = {other: self.spec.layers[other].feature for other in below}
        (field,) = self.natural(terms, name, leaves)
        both = plus(detach(field), _renamed(field, "recognition/"))
        return tuple(substituted([both], {("feature", other): detach(x) for other, x in below.items()}))

    def wake(self, layout: Layout, data: Features, anchor: Expr) -> Phase:
        features = dict(data)
        for name in depth.recognised(layout):
            features[name] = detach(self.drawn(name, self._recognition(layout, name, features), features, anchor))
        return self.phase(layout, features, layout.summed)

    def dream(self, layout: Layout, chains: Features, anchor: Expr) -> Features:
        """The chains with every layer drawn."""
        features = dict(chains)
        for name in (*layout.summed, *layout.barren):
            terms = layout.terms if name in layout.summed else depth.parent_couplings(self.structure, name)
            drawn = self.drawn(name, self.natural(terms, name, features), features, anchor)
            features[name] = held(self.spec.layers[name], drawn)
        return features

    def sleep(self, layout: Layout, dream: Features) -> Expr:
        """-log of the chance that the upward pass gives the dream's hidden layers."""
        below, parts = {name: dream[name] for name in self.spec.observed}, []
        for name in depth.recognised(layout):
            layer, natural = self.spec.layers[name], self._recognition(layout, name, below)
            sides = symbolic.log_normaliser(layer, natural), symbolic.log_weight(layer, natural, dream[name])
            parts.append(minus(*(expr.reduce("sum", side) for side in sides)))
            below[name] = dream[name]
        return plus(*parts)

    def listed(self, layout: Layout, data: Features, names: Collection[str]) -> tuple[Expr, list[Phase]]:
        """The free energy with those layers summed out too, and the phase at each of their states."""
        layers, phases = [self.spec.layers[name] for name in names], []
        for states in itertools.product(*(itertools.product(range(n.states or 0), repeat=n.size) for n in layers)):
            features = dict(data)
            for layer, state in zip(layers, map(np.array, states), strict=True):
                features[layer.name] = given(key := f"'{layer.name}={state}", *layer.feature_shape)
                spins = 2 * state - 1 if layer.unit == "spin" else state
                self.values[key] = np.eye(layer.width)[state] if layer.categorical else spins
            phases.append(self.phase(layout, features, layout.summed))
        logits = expr.apply("neg", expr.concat([phase.free_energy for phase in phases], 0))
        return expr.apply("neg", expr.reduce("logsumexp", logits)), phases

    def denoising(self, layout: Layout, data: Features, deviations: Mapping[str, Expr]) -> Expr:
        noises = {name: symbolic.special("normal", data[name].shape, data[name]) for name in deviations}
        probes = {name: expr.leaf("feature", f"'noise/{name}", x.shape) for name, x in noises.items()}
        noisy = dict(data)
        for name, probe in probes.items():
            layer = self.spec.layers[name]
            value = plus(detach(symbolic.value_of(layer, data[name])), times(deviations[name], probe))
            noisy[name] = symbolic.feature_of(layer, value)
        energy = self.phase(layout, noisy, layout.summed).free_energy
        errors = [minus(gradient(energy, probe.data, probe.shape), probe) for probe in probes.values()]
        loss = expr.scale(plus(*(expr.reduce("sum", times(error, error)) for error in errors)), 0.25)
        at = functools.partial(substituted, [loss])
        signed = [{("feature", probes[n].data): expr.scale(detach(x), s) for n, x in noises.items()} for s in (1, -1)]
        return plus(*(at(leaves)[0] for leaves in signed))
