"""The phases of an update as expressions, for a tape to run. `Phases` and `Scores` are their reference."""

import functools
import itertools
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from energyql.io.values import Column
from energyql.language import expr
from energyql.language.expr import Expr, ShapeError
from energyql.language.spec import Layer, Term
from energyql.planning import depth, symbolic
from energyql.planning.derivative import gradient, in_order, rebuilt, substituted
from energyql.planning.layout import Layout, Structure
from energyql.planning.symbolic import detach, given, minus, plus, times

Features = dict[str, Expr]


class Phase(NamedTuple):
    free_energy: Expr
    # With the summed layers at their means.
    features: Features


def read(column: Column, cells: Expr) -> Expr:
    """As `unit_values`, but giving features."""
    value = plus(expr.scale(cells, column.scale), expr.const(column.shift))
    value = symbolic.chance(value, cells) if column.fractional else value
    value = minus(expr.scale(value, 2), symbolic.ONE) if column.layer.unit == "spin" else value
    return symbolic.feature_of(column.layer, value)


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

    def terms(self, terms: Collection[Term]) -> symbolic.Terms:
        if (key := tuple(terms)) not in self._terms:
            self._terms[key] = symbolic.Terms(self.spec, terms, self.spec.layers)
        return self._terms[key]

    def natural(self, terms: Collection[Term], name: str, features: Features, boost: float = 1) -> symbolic.Natural:
        layer, many = self.spec.layers[name], [term for term in terms if len(term.layers) > 1 and boost != 1]
        field = self.terms([term for term in terms if term not in many]).field(layer, features)
        field = plus(field, expr.scale(self.terms(many).field(layer, features), boost)) if many else field
        return symbolic.tilt(symbolic.own_natural(layer), field)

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
            parts.append(expr.apply("neg", expr.reduce("sum", weight)))
        return Phase(plus(*parts), means)

    def swept(self, layout: Layout, features: Features, anchor: Expr) -> Features:
        features = dict(features)
        for name in (name for block in layout.blocks for name in block.layers):
            features[name] = self.drawn(name, self.natural(layout.terms, name, features), features, anchor)
        return features

    def _upward(self, layout: Layout, data: Features) -> tuple[Features, dict[str, symbolic.Natural]]:
        """Mean field's first pass."""
        means, naturals = dict(data), {}
        for name in depth.upward_order(layout):
            terms, boost = depth.heard(layout, name, means)
            naturals[name] = self.natural(terms, name, means, boost)
            means[name] = symbolic.mean(self.spec.layers[name], naturals[name])
        return means, naturals

    def mean_field(self, layout: Layout, data: Features, iterations: int) -> Phase:
        means = self._upward(layout, data)[0]
        for name in depth.upward_order(layout) * iterations:
            means[name] = symbolic.mean(self.spec.layers[name], self.natural(layout.terms, name, means))
        return self.phase(layout, data | {name: detach(means[name]) for name in layout.free}, ())

    def refined(self, layout: Layout, data: Features, sweeps: int, anchor: Expr) -> Phase:
        naturals = self._upward(layout, data)[1]
        features = data | {name: self.drawn(name, natural, data, anchor) for name, natural in naturals.items()}
        for _ in range(sweeps):
            features = self.swept(layout, features, anchor)
        features |= {name: held(self.spec.layers[name], features[name]) for name in layout.free}
        return self.phase(layout, features, layout.summed)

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

    def unlabelled(self, layout: Layout, data: Features, names: list[str]) -> tuple[Expr, dict[str, np.ndarray]]:
        """The free energy with those layers summed out by listing their states, and the values of its given leaves."""
        layers, values, energies = [self.spec.layers[name] for name in names], {}, []
        for states in itertools.product(*(itertools.product(range(n.states or 0), repeat=n.size) for n in layers)):
            features = dict(data)
            for layer, state in zip(layers, map(np.array, states), strict=True):
                features[layer.name] = given(key := f"'{layer.name}={state}", *layer.feature_shape)
                spins = 2 * state - 1 if layer.unit == "spin" else state
                values[key] = np.eye(layer.width)[state] if layer.categorical else spins
            energies.append(expr.apply("neg", self.phase(layout, features, layout.summed).free_energy))
        return expr.apply("neg", expr.reduce("logsumexp", expr.concat(energies, 0))), values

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
