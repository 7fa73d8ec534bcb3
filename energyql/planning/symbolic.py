"""Units and terms as expressions, for a tape to run. `energy/units` is the reference for what they mean."""

import functools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from energyql.language import expr
from energyql.language.degree import degree
from energyql.language.expr import Expr, Shape, ShapeError
from energyql.language.spec import Layer, Spec, Term
from energyql.planning.derivative import gradient, in_order, rebuilt, spelled_out, substituted
from energyql.planning.terms import Bias, Normaliser

# Stand-in layers, with names that no layer of a model can have: for what chains carry, and for what a caller supplies.
STATE, GIVEN = "'state", "'given"
UNITS = ("binary", "spin", "categorical", "gaussian", "rectified", "drelu", "multinomial")
RANDOM = ("uniform", "normal", "half_normal", "counts")
ZERO, ONE = expr.const(0), expr.const(1)

Natural = tuple[Expr, ...]


def given(name: str, *shape: int) -> Expr:
    return replace(expr.leaf("given", GIVEN, shape), data=name)


def _is(x: Expr, number: float) -> bool:
    return x.op == "const" and not x.shape and bool(x.data == number)


def plus(*parts: Expr) -> Expr:
    return functools.reduce(functools.partial(expr.apply, "add"), [x for x in parts if not _is(x, 0)] or [ZERO])


def minus(a: Expr, b: Expr) -> Expr:
    return a if _is(b, 0) else expr.apply("sub", a, b)


def times(*parts: Expr) -> Expr:
    return functools.reduce(functools.partial(expr.apply, "mul"), [x for x in parts if not _is(x, 1)] or [ONE])


def _over(a: Expr, b: Expr) -> Expr:
    return a if _is(b, 1) else expr.apply("div", a, b)


def special(op: str, shape: Shape, *args: Expr) -> Expr:
    """An operation that only a tape has."""
    return expr.node(op, args, shape)


def detach(x: Expr) -> Expr:
    return special("detach", x.shape, x)


def merged(roots: Sequence[Expr]) -> list[Expr]:
    """With one node for each value. What depends on the chains' state has another value each time it is computed."""
    new, known = dict[Expr, Expr](), dict[Any, Expr]()
    for x in in_order(roots, lambda x: bool(x.args or x.params)):
        own = rebuilt(x, [new.get(arg, arg) for arg in x.args])
        key = own.op, own.args, own.shape, id(own.data) if isinstance(own.data, np.ndarray) else own.data
        new[x] = own if STATE in x.layers or x.op in RANDOM else known.setdefault(key, own)
    return [new.get(root, root) for root in roots]


def _parameter(layer: Layer, short: str) -> Expr:
    """In a shape that broadcasts against the features, after the two sides if the unit has them."""
    if layer.bias == "none" and short in ("bias", "mean"):
        return expr.const([0, 0]) if layer.kind.two_sided else ZERO
    lead, own = (2,) * layer.kind.two_sided, layer.feature_shape
    spread = (own[0], *[1] * (len(layer.shape) - 1), *own[len(layer.shape) :]) if layer.bias == "channel" else own
    stored = (own[0], *own[len(layer.shape) :]) if layer.bias == "channel" else own
    return expr.reshape(expr.leaf("param", f"{layer.name}.{short}", lead + stored), lead + spread)


def feature_of(layer: Layer, value: Expr) -> Expr:
    if layer.categorical:
        distance = expr.apply("abs", minus(expr.reshape(value, [*layer.shape, 1]), expr.const(np.arange(layer.width))))
        return special("less", distance.shape, distance, expr.const(0.5))
    if not layer.kind.standardised:
        return value
    return times(
        minus(value, _parameter(layer, "mean")), expr.apply("exp", expr.apply("neg", _parameter(layer, "log_scale")))
    )


def value_of(layer: Layer, feature: Expr) -> Expr:
    if layer.categorical:
        return expr.matmul(feature, expr.const(np.arange(layer.width)))
    if not layer.kind.standardised:
        return feature
    return plus(times(feature, expr.apply("exp", _parameter(layer, "log_scale"))), _parameter(layer, "mean"))


def floor(layer: Layer) -> Expr:
    """The least feature of a rectified unit."""
    return feature_of(layer, ZERO)


def own_natural(layer: Layer) -> Natural:
    if layer.kind.standardised or layer.unit == "real":
        return ZERO, ONE if layer.kind.standardised else ZERO
    if not layer.kind.two_sided:
        return (_parameter(layer, "bias"),)
    bias, gain = _parameter(layer, "bias"), expr.apply("exp", _parameter(layer, "log_gain"))
    return tuple(expr.take(x, expr.positions(x)[side]) for side in (0, 1) for x in (bias, gain))


def given_natural(layer: Layer, prefix: str) -> Natural:
    count = 4 if layer.kind.two_sided else 1 if layer.kind.discrete else 2
    return tuple(given(f"{prefix}/{layer.name}/{number}", *layer.feature_shape) for number in range(count))


def tilt(natural: Natural, field: Expr) -> Natural:
    return tuple(eta if number % 2 else plus(field, eta) for number, eta in enumerate(natural))


def as_joint(layer: Layer, natural: Natural) -> Natural:
    """A Gaussian's natural parameters, with the precisions on the diagonal of a matrix."""
    diagonal = expr.reshape(expr.broadcast(natural[1], layer.shape), [-1])
    return natural[0], times(diagonal, expr.const(np.eye(layer.size)))


def _is_joint(layer: Layer, natural: Natural) -> bool:
    return len(natural) == 2 and natural[1].size > layer.size


def log_weight(layer: Layer, natural: Natural, feature: Expr) -> Expr:
    if _is_joint(layer, natural):
        pulled = expr.reduce("sum", times(natural[1], expr.reshape(feature, [-1])), [1])
        return times(feature, minus(natural[0], expr.scale(expr.reshape(pulled, layer.shape), 0.5)))
    if len(natural) == 4:
        above = expr.apply("relu", feature)
        return plus(log_weight(layer, natural[:2], above), log_weight(layer, natural[2:], minus(feature, above)))
    if all(_is(eta, 0) for eta in natural):
        return ZERO
    return times(
        feature, natural[0] if len(natural) == 1 else minus(natural[0], times(feature, expr.scale(natural[1], 0.5)))
    )


def _half_lines(layer: Layer, natural: Natural) -> list[tuple[Expr, Expr, Expr]]:
    """For each side on which the density is exp(t y - y^2 / 2) in some y > 0: t, the feature's slope in y, the mass."""
    sides = []
    for sign, linear, precision in zip((1, -1), natural[::2], natural[1::2], strict=False):
        width = _over(ONE, expr.apply("sqrt", precision))
        linear = minus(linear, times(precision, floor(layer))) if layer.unit == "rectified" else linear
        t = expr.broadcast(times(linear, expr.scale(width, sign)), layer.shape)
        sides.append((t, expr.scale(width, sign), plus(special("half", t.shape, t), expr.apply("log", width))))
    return sides


def log_normaliser(layer: Layer, natural: Natural) -> Expr:
    """But for terms that no field changes, and that so cancel between the phases of a gradient."""
    if layer.unit not in UNITS or layer.total:
        raise ShapeError("a tape cannot sum this unit out")
    linear = expr.broadcast(natural[0], layer.feature_shape)
    if layer.categorical:
        return expr.reduce("logsumexp", linear, [-1])
    if layer.kind.discrete:
        spin = layer.unit == "spin"
        return minus(expr.apply("softplus", expr.scale(linear, 1 + spin)), linear if spin else ZERO)
    if layer.unit == "gaussian":
        return times(linear, _over(expr.scale(linear, 0.5), natural[1]))
    masses = [mass for *_, mass in _half_lines(layer, natural)]
    if layer.unit == "rectified":
        return plus(masses[0], log_weight(layer, natural, floor(layer)))
    return plus(masses[1], expr.apply("softplus", minus(*masses)))


def mean(layer: Layer, natural: Natural) -> Expr:
    linear = expr.broadcast(natural[0], layer.feature_shape)
    if layer.categorical:
        return expr.apply("exp", minus(linear, expr.reshape(log_normaliser(layer, natural), [*layer.shape, 1])))
    if layer.switch:
        return expr.apply("tanh" if layer.unit == "spin" else "sigmoid", linear)
    if layer.unit == "gaussian":
        return _over(linear, natural[1])
    # The slope of the log normaliser in the field.
    field = expr.leaf("feature", "'field", layer.feature_shape)
    slope = gradient(log_normaliser(layer, tilt(natural, field)), "'field", layer.feature_shape)
    return substituted([slope], {("feature", "'field"): expr.broadcast(ZERO, layer.feature_shape)})[0]


def chance(probability: Expr, anchor: Expr) -> Expr:
    """1 with that probability, else 0. A random number is drawn anew whenever its `anchor` is computed."""
    return special("less", probability.shape, special("uniform", probability.shape, anchor), probability)


def one_of(options: Expr, anchor: Expr) -> Expr:
    """At random along the first axis."""
    logits = expr.const(np.zeros(options.shape[0]))
    picked = special("choose", logits.shape, logits, special("uniform", (), anchor))
    return detach(expr.reduce("sum", times(expr.reshape(picked, [-1, *[1] * (len(options.shape) - 1)]), options), [0]))


def _draw(layer: Layer, natural: Natural, anchor: Expr) -> Expr:
    linear = expr.broadcast(natural[0], layer.feature_shape)
    if layer.categorical:
        return special("choose", linear.shape, linear, special("uniform", layer.shape, anchor))
    if layer.kind.discrete:
        spin = layer.unit == "spin"
        high = chance(expr.apply("sigmoid", expr.scale(linear, 1 + spin)), anchor)
        return minus(expr.scale(high, 2), ONE) if spin else high
    if _is_joint(layer, natural):
        vectors = flat([linear, special("normal", layer.shape, anchor)])
        return special("solve", layer.shape, natural[1], vectors)
    if layer.unit == "gaussian":
        return plus(
            _over(linear, natural[1]), _over(special("normal", layer.shape, anchor), expr.apply("sqrt", natural[1]))
        )
    (t, width, mass), *below = _half_lines(layer, natural)
    for other_t, other_width, other_mass in below:
        other = chance(expr.apply("sigmoid", minus(other_mass, mass)), anchor)
        t, width = choice(other, other_t, t), choice(other, other_width, width)
    drawn = times(special("half_normal", layer.shape, t, anchor), width)
    return drawn if below else plus(drawn, floor(layer))


def choice(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    """For a condition of 0 or 1. Whichever is chosen comes out exactly."""
    return plus(times(condition, then), times(minus(ONE, condition), otherwise))


class Terms:
    """The sum of some terms, as a function of the features of the named layers."""

    def __init__(self, spec: Spec, terms: Iterable[Term], names: Collection[str]) -> None:
        self.spec, layers = spec, [spec.layers[name] for name in names]
        values = {("value", layer.name): value_of(layer, layer.feature) for layer in layers if layer.kind.standardised}
        self.summands = substituted([self._summand(term) for term in terms], values)
        self._fields: dict[str, Expr] = {}

    def _summand(self, term: Term) -> Expr:
        if isinstance(term, Bias):
            return expr.apply("neg", times(term.field, self.spec.layers[term.layer].feature))
        if isinstance(term, Normaliser) and term.child.switch:
            field = Terms(self.spec, term.couplings, ()).field(term.child, {})
            return log_normaliser(term.child, tilt(own_natural(term.child), field))
        return spelled_out(term)

    def _at(self, x: Expr, features: Mapping[str, Expr]) -> Expr:
        return substituted([x], {("feature", name): feature for name, feature in features.items()})[0]

    def energy(self, features: Mapping[str, Expr], summed: Collection[str] = ()) -> Expr:
        """Less what the fields on the summed layers take up."""
        zeros = {name: expr.broadcast(ZERO, self.spec.layers[name].feature_shape) for name in summed}
        return self._at(plus(*(expr.reduce("sum", summand) for summand in self.summands)), {**features, **zeros})

    def field(self, layer: Layer, features: Mapping[str, Expr]) -> Expr:
        """On a layer in which the terms are affine."""
        if layer.name not in self._fields:
            own = [expr.reduce("sum", summand) for summand in self.summands if layer.name in summand.layers]
            slope = gradient(expr.apply("neg", plus(*own)), layer.name, layer.feature_shape) if own else ZERO
            self._fields[layer.name] = slope
        return self._at(self._fields[layer.name], features)

    def conditional(self, layer: Layer, own: Natural, features: Mapping[str, Expr], weight: Expr = ONE) -> Natural:
        """`own` under the weighted terms. They must be affine in each unit, or else quadratic in a Gaussian layer."""
        bent = [x for x in self.summands if not layer.switch and degree(x, [layer.name]) > 1]
        if not bent:
            return tilt(own, times(weight, self.field(layer, features)))
        features = {**features, layer.name: expr.broadcast(ZERO, layer.shape)}
        slope = gradient(plus(*(expr.reduce("sum", x) for x in bent)), layer.name, layer.shape)
        rows = [gradient(expr.take(slope, np.array(unit)), layer.name, layer.shape) for unit in range(layer.size)]
        hessian, (linear, precision) = self._at(flat(rows), features), as_joint(layer, own)
        precision = plus(precision, times(weight, expr.reshape(hessian, precision.shape)))
        return plus(linear, times(weight, self.field(layer, features))), precision

    def draw(self, layer: Layer, natural: Natural, features: Mapping[str, Expr], anchor: Expr) -> Expr:
        if not layer.total:
            return _draw(layer, natural, anchor)
        source = self.spec.layers[layer.total] if isinstance(layer.total, str) else None
        total = value_of(source, features.get(source.name, source.feature)) if source else expr.const(layer.total)
        return special("counts", layer.shape, expr.broadcast(natural[0], layer.shape), total, anchor)


def flat(parts: Iterable[Expr]) -> Expr:
    joined = [expr.reshape(part, [math.prod(part.shape)]) for part in parts]
    return joined[0] if len(joined) == 1 else expr.concat(joined, 0)
