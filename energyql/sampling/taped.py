"""A landscape on the tuned path: its potential and gradient as expressions, assembled once and run in compiled code."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from energyql import ops
from energyql.energy.expressions import evaluate
from energyql.energy.state import State
from energyql.energy.target import Target
from energyql.language import expr
from energyql.language.expr import Expr, ShapeError
from energyql.language.spec import Layer
from energyql.ops.gait import Gait
from energyql.ops.instructions import INPUT
from energyql.ops.program import Program, assemble
from energyql.planning import symbolic
from energyql.planning.derivative import gradient
from energyql.planning.layout import Layout
from energyql.planning.symbolic import GIVEN, STATE, given, minus, plus, times
from energyql.sampling.chart import INSIDE
from energyql.sampling.landscape import Flight, Landscape


def loaded(program: Program, state: State, values: Mapping[str, Tensor]) -> Any:
    """The program as a Tape: with the `given` leaves at those values, and its other inputs evaluated on the state."""
    from energyql.ops import tape

    def value(x: Expr) -> Any:
        return (values[x.data] if x.op == "given" else evaluate(x, state)).detach().numpy()

    def packed() -> Any:
        return tape.packed(
            np.concatenate([*map(value, program.weights), np.zeros(1, np.float32)], axis=None), program.packing
        )

    # A weight that is not given is the state's own, and lasts as long as its memory does.
    weights = state.remember(id(program), [values[x.data] for x in program.weights if x.op == "given"], packed)
    parts, inputs, done = [value(x) for x, _ in program.inputs], [], 0
    for part, (_, buffer) in zip(parts, program.inputs, strict=True):
        inputs.append((buffer.address, buffer.size, done, buffer.size * (len(part) > 1)))
        done += part.size
    return tape.Tape(
        program.code,
        program.tables,
        weights,
        np.array(inputs, INPUT),
        np.concatenate([*parts, np.zeros(1)], axis=None, dtype=np.float32),
    )


def charted(layers: Sequence[Layer], point: Expr) -> tuple[dict[str, Expr], list[Expr]]:
    """As `Chart.features`: the features, and minus the logs of their slopes but for a constant."""
    features, stretches, done = {}, [], 0
    for layer in layers:
        if layer.unit not in ("real", "gaussian", "rectified"):
            raise ShapeError("a tape has no chart for this unit")
        own, done = expr.take(point, done + expr.positions(layer.feature)), done + layer.size
        above, features[layer.name] = expr.apply("softplus", own), own
        if layer.bounds:
            low, high = layer.bounds
            features[layer.name] = plus(expr.scale(expr.apply("sigmoid", own), high - low), expr.const(low))
            stretches.append(expr.reduce("sum", minus(expr.scale(above, 2), own)))
        elif layer.unit == "rectified":
            features[layer.name] = plus(above, symbolic.floor(layer))
            stretches.append(expr.reduce("sum", minus(above, own)))
    return features, stretches


def uncharted(layer: Layer, feature: Expr) -> Expr:
    """As `Chart.point`."""
    if layer.unit == "rectified":
        raise ShapeError("a tape cannot undo this chart")
    if not layer.bounds:
        return feature
    (low, high), least = map(expr.const, layer.bounds), expr.const(INSIDE * (layer.bounds[1] - layer.bounds[0]))
    sides = (expr.apply("relu", minus(gap, least)) for gap in (minus(feature, low), minus(high, feature)))
    return minus(*(expr.apply("log", plus(side, least)) for side in sides))


def displaced(origin: Expr, position: Expr, dense: bool) -> Expr:
    """By the given `factor`. All chains share a dense one, which makes it a product's weight."""
    matrix = replace(given("factor", position.size, position.size), layers=frozenset()) if dense else None
    return plus(origin, expr.matmul(matrix, position) if matrix else times(given("factor", position.size), position))


def _potential(layout: Layout, names: Sequence[str], summed: Sequence[str], point: Expr) -> Expr:
    """As `Landscape.potential`. Terms that are affine in the layers together arrive as natural parameters."""
    layers = layout.spec.layers
    (features, stretches), parts = charted([layers[name] for name in names], point), []
    for name, feature in features.items():
        parts.append(symbolic.log_weight(layers[name], symbolic.given_natural(layers[name], "natural"), feature))
    terms, weight = symbolic.Terms(layout.spec, layout.curved((*names, *summed)), (*names, *summed)), given("weight")
    for layer in map(layers.__getitem__, summed):
        natural = symbolic.tilt(symbolic.given_natural(layer, "natural"), times(weight, terms.field(layer, features)))
        parts.append(symbolic.log_normaliser(layer, natural))
    own = plus(*(expr.reduce("sum", part) for part in parts))
    return minus(plus(times(weight, terms.energy(features, summed)), *stretches), own)


def program(layout: Layout, names: tuple[str, ...], summed: tuple[str, ...], dense: bool) -> Program | None:
    """Its places are those of the position, the gradient and the potential. None where no tape suits."""
    key = "landscape", names, summed, dense
    if key not in layout.derived:
        size, found = sum(layout.spec.layers[name].size for name in names), None
        position = expr.leaf("feature", STATE, (size,))
        with contextlib.suppress(ShapeError):
            total = _potential(layout, names, summed, displaced(given("origin", size), position, dense))
            found = assemble([[symbolic.detach(gradient(total, STATE, (size,)))], [total]], [position], {STATE, GIVEN})
        layout.derived[key] = found
    result: Program | None = layout.derived[key]
    return result


class Taped(Landscape):
    def __init__(self, target: Target, state: State, names: tuple[str, ...], summed: tuple[str, ...] = ()) -> None:
        super().__init__(target, state, names, summed)
        self.key = target.layout, names, summed
        curved = target.layout.curved(names + summed)
        self.given = {"weight": torch.as_tensor(target.weight, dtype=torch.float32).reshape(-1)}
        for name in names + summed:
            natural = target.tempered(name, target.natural(state, name, skip=curved))
            self.given |= {f"natural/{name}/{number}": eta for number, eta in enumerate(natural)}

    def fly(self, origin: Tensor, factor: Tensor, gait: Gait, generator: torch.Generator) -> Flight:
        from energyql.ops import leapfrog

        found = program(*self.key, factor.dim() == 3)
        if found is None:
            return super().fly(origin, factor, gait, generator)
        whole = loaded(found, self.state, self.given | {"origin": origin, "factor": factor})
        (position, slope, potential), (to_gradient, last) = found.places.values(), found.ends
        places = leapfrog.Places(position, slope, potential, 0, to_gradient, last, found.memory, origin.shape[1])
        gait = gait._replace(log_step=float(gait.log_step))
        key = ops.new_key(generator) if gait.turns else 0
        ends, tallies = leapfrog.glide(whole, places, gait, len(origin), sum(found.work), key)
        return Flight(*map(torch.from_numpy, (*ends, *tallies)))


def landscape(target: Target, state: State, names: tuple[str, ...], summed: tuple[str, ...] = ()) -> Landscape:
    tuned = ops.tuned(state.like.device, state.like.dtype)
    return (Taped if tuned else Landscape)(target, state, names, summed)
