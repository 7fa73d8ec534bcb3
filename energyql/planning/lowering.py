"""Rewriting hand-written terms as the couplings and biases that they are, so both get the same fast paths."""

import math
from dataclasses import replace

import numpy as np

from energyql.language import expr
from energyql.language.expr import Array, Expr, Labels, ShapeError
from energyql.language.spec import Coupling, Formula, Spec, Term
from energyql.planning.derivative import spelled_out, substituted
from energyql.planning.polynomial import Factor, Monomial, TooComplex, contract, monomials, selection
from energyql.planning.terms import Bias, Normaliser

_MOST_PIECES = 256
# A factorised or shared weight is multiplied out only up to this many entries.
_MOST_ENTRIES = 2**23
_SPARSE_SHARE = 0.05


def lower(spec: Spec) -> list[Term]:
    """Terms with the same sum as the model's, each as plain as can be shown."""
    terms: list[Term] = []
    for term in (_gated(term, spec) for term in spec.terms):
        if isinstance(term, Formula):
            for piece in _pieces(term.summand, {}):
                terms += _recognise(replace(term, summand=_summand(piece)), spec)
        else:
            terms.append(term)
    for layer in spec.layers.values():
        if parents := tuple(term for term in spec.terms if isinstance(term, Coupling) and term.child == layer.name):
            terms.append(Normaliser(text=parents[0].text, place=parents[0].place, child=layer, couplings=parents))
    return terms


def _gated(term: Term, spec: Spec) -> Term:
    """A dropped cell reaches no term. It is then independent of the rest, and summing it out cancels against Z."""
    leaves = {}
    for layer in map(spec.layers.__getitem__, term.layers):
        if layer.presence:
            present = expr.reshape(spec.layers[layer.presence].feature, [*layer.shape, *[1] * layer.categorical])
            for op in ("feature", "value"):
                leaves[op, layer.name] = expr.apply("mul", expr.leaf(op, layer.name, layer.feature_shape), present)
    if not leaves:
        return term
    return Formula(text=term.text, place=term.place, summand=substituted([spelled_out(term)], leaves)[0])


def _with_argument(x: Expr, position: int, argument: Expr) -> Expr:
    return expr.node(x.op, (*x.args[:position], argument, *x.args[position + 1 :]), x.shape, x.data)


def _linear_argument(x: Expr) -> int | None:
    """The one argument that depends on layers, if `x` is proportional to it."""
    moving = [position for position, arg in enumerate(x.args) if arg.layers]
    proportional = x.op in (*expr.REARRANGING, "neg", "sum", "mul", "einsum") or (x.op == "div" and moving == [0])
    return moving[0] if proportional and len(moving) == 1 else None


def _pieces(x: Expr, known: dict[Expr, list[Expr]]) -> list[Expr]:
    """Expressions of x's shape that add up to it."""
    if x not in known:
        found = [x]
        # A number added to the whole tells the planner nothing.
        if x.layers and x.op in ("add", "sub") and (x.size > 1 or all(arg.layers for arg in x.args)):
            first, second = (_pieces(arg, known) for arg in x.args)
            second = [expr.apply("neg", piece) for piece in second] if x.op == "sub" else second
            found = [expr.broadcast(piece, x.shape) for piece in first + second]
        elif (position := _linear_argument(x)) is not None and len(inner := _pieces(x.args[position], known)) > 1:
            found = [_with_argument(x, position, piece) for piece in inner]
        known[x] = found if len(found) <= _MOST_PIECES else [x]
    return known[x]


def _summand(x: Expr) -> Expr:
    """An expression with the same sum of elements, opened up as far as it goes to show what each element reads."""
    if x.op in ("sum", "reshape", "permute") and x.layers:
        return _summand(x.args[0])
    position = _linear_argument(x)
    if position is not None and x.op in ("neg", "mul", "div") and all(arg.size == 1 or arg.layers for arg in x.args):
        return expr.apply(x.op, *(_summand(arg) if arg.layers else expr.reshape(arg, []) for arg in x.args))
    if x.op == "einsum" and x.size == 1 and len(x.args) == 2 and x.data[0][0] == x.data[0][1] == (0,):
        return expr.apply("mul", *x.args)
    return x


def _recognise(term: Formula, spec: Spec) -> list[Term]:
    try:
        expanded = monomials(term.summand)
        # Expanding a square loses precision on unbounded values, and hides that it is convex.
        switches = all(spec.layers[name].switch for name in term.layers)
        if not switches and len(expanded) > 1:
            return [term]
        return [found for monomial in expanded for found in _from_monomial(monomial, term, spec)]
    except (TooComplex, ShapeError):
        return [term]


def _spread(factor: Factor, labels: Labels, sizes: dict[int, int]) -> tuple[Expr, Array]:
    """A factor's layer, and its position in that layer for each value of the labels."""
    chosen = selection(factor.value)
    assert chosen
    number = {label: i for i, label in enumerate(labels)}
    present = [number[label] for label in labels if label in factor.labels]
    index = np.einsum(chosen[1], [number[label] for label in factor.labels], present)
    index = index.reshape([sizes[label] if label in factor.labels else 1 for label in labels])
    return chosen[0], np.broadcast_to(index, [sizes[label] for label in labels]).reshape(-1)


def _whole(factor: Factor) -> Expr | None:
    """The factor's layer, if the factor is all of it, in order."""
    chosen = selection(factor.value)
    assert chosen
    in_order = np.array_equal(chosen[1].reshape(-1), np.arange(chosen[0].size))
    return chosen[0] if in_order and len(set(factor.labels)) == len(factor.labels) else None


def _from_monomial(monomial: Monomial, term: Formula, spec: Spec) -> list[Term]:
    moving = [factor for factor in monomial.factors if factor.value.layers]
    labels = tuple(dict.fromkeys(label for factor in moving for label in factor.labels))
    if len(moving) == 2:
        return _from_pair(monomial, moving[0], moving[1], term, spec)
    if moving and (layer := _whole(moving[0])) and layer.op == "feature":
        field = expr.reshape(contract(monomial, labels, -1), layer.shape)
        return [Bias(text=term.text, place=term.place, layer=layer.data, field=field)]
    rest = (contract(monomial, labels, 1), labels)
    return [replace(term, summand=expr.einsum([rest, *moving], labels))]


def _from_pair(monomial: Monomial, first: Factor, second: Factor, term: Formula, spec: Spec) -> list[Term]:
    one, other = (spec.layers[min(factor.value.layers)] for factor in (first, second))
    if one is other and not one.switch:
        raise TooComplex
    labels = tuple(dict.fromkeys(first.labels + second.labels))
    stored = sum(factor.value.size for factor in monomial.factors)
    if math.prod(monomial.sizes[label] for label in labels) > max(_MOST_ENTRIES, stored):
        raise TooComplex
    weight = contract(monomial, labels, -1)
    a, b = _whole(first), _whole(second)
    dense = a and b and set(first.labels).isdisjoint(second.labels)
    scalar_units = not (one.categorical or other.categorical)
    used = np.flatnonzero(weight.data) if weight.op == "const" else None
    if a and b and dense and not (scalar_units and used is not None and len(used) < _SPARSE_SHARE * weight.size):
        mirror = contract(monomial, second.labels + first.labels, -1)
        if mirror.depth < weight.depth:
            a, b, weight = b, a, mirror
        return _dense(a, b, expr.reshape(weight, [a.size, b.size]), one.width, term, spec)
    if not scalar_units:
        raise TooComplex
    (a, i), (b, j) = (_spread(factor, labels, monomial.sizes) for factor in (first, second))
    used = np.arange(weight.size) if used is None else used
    own = (i[used] == j[used]) & (one is other)
    terms: list[Term] = []
    if len(edges := used[~own]):
        pairs = np.stack([i[edges], j[edges]], axis=1)
        terms.append(_coupling("edges", a, b, expr.take(weight, edges), term, pairs))
    if len(loops := used[own]):
        terms.append(_squares(expr.take(a, i[loops]), expr.take(weight, loops), term, spec))
    return terms


def _coupling(kind: str, a: Expr, b: Expr, weight: Expr, term: Term, pairs: Array | None = None) -> Coupling:
    return Coupling(text=term.text, place=term.place, name="", kind=kind, a=a, b=b, weight=weight, pairs=pairs)


def _dense(a: Expr, b: Expr, weight: Expr, width: int, term: Formula, spec: Spec) -> list[Term]:
    if a.layers != b.layers:
        return [_coupling("dense", a, b, weight, term)]
    squares = _squares(expr.reshape(a, [-1]), expr.take(weight, np.arange(a.size) * (a.size + 1)), term, spec)
    if a.size == width:
        return [squares]
    return [_coupling("dense", a, b, expr.symmetric(expr.scale(weight, 2), width), term), squares]


def _squares(features: Expr, weight: Expr, term: Formula, spec: Spec) -> Term:
    """-sum(weight * features^2), where a spin's square is 1 and any other switch's is itself."""
    spin = spec.layers[min(features.layers)].unit == "spin"
    return replace(term, summand=expr.apply("neg", weight if spin else expr.apply("mul", weight, features)))
