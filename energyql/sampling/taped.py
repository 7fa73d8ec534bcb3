"""A landscape on the tuned path: its potential and gradient as expressions, assembled once and run in compiled code."""

import functools
from collections.abc import Sequence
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
from energyql.language.spec import Layer, Term
from energyql.ops.assembler import Program, assemble
from energyql.ops.instructions import INPUT
from energyql.planning.derivative import gradient, spelled_out, substituted
from energyql.planning.layout import Layout
from energyql.sampling.landscape import Flight, Gait, Landscape

# Stand-in layers, with names that no layer of a model can have. Whatever depends on them is computed on the tape.
_POSITION, _GIVEN = "'position", "'given"


def _given(name: str, *shape: int) -> Expr:
    """A value that `Taped` supplies for each run."""
    return replace(expr.leaf("given", _GIVEN, shape), data=name)


def _plus(*parts: Expr) -> Expr:
    return functools.reduce(functools.partial(expr.apply, "add"), parts)


def _times(*parts: Expr) -> Expr:
    return functools.reduce(functools.partial(expr.apply, "mul"), parts)


def _charted(layer: Layer, point: Expr) -> tuple[Expr, list[Expr]]:
    """As `Chart.features`: the feature, and minus the log of its slope but for a constant."""
    if layer.bounds:
        low, high = layer.bounds
        feature = _plus(expr.scale(expr.apply("sigmoid", point), high - low), expr.const(low))
        return feature, [expr.apply("sub", expr.scale(expr.apply("softplus", point), 2), point)]
    if layer.unit == "rectified":
        above = expr.apply("softplus", point)
        return _plus(above, _given(f"{layer.name}/low", *layer.shape)), [expr.apply("sub", above, point)]
    return point, []


def _log_normaliser(layer: Layer, field: Expr) -> Expr:
    if layer.categorical:
        return expr.reduce("logsumexp", field, [-1])
    if layer.unit == "spin":
        return expr.apply("sub", expr.apply("softplus", expr.scale(field, 2)), field)
    return expr.apply("softplus", field)


def _potential(layout: Layout, names: Sequence[str], summed: Sequence[str], curved: list[Term], point: Expr) -> Expr:
    """As `Landscape.potential`. Terms that are not `curved` arrive as natural parameters."""
    spec, parts, leaves, done = layout.spec, list[Expr](), dict[tuple[str, str], Expr](), 0
    for layer in map(spec.layers.__getitem__, names):
        feature, stretch = _charted(layer, expr.take(point, done + expr.positions(layer.feature)))
        given = {key: _given(f"{layer.name}/{key}", *layer.shape) for key in ("linear", "half", "mean", "scale")}
        leaves["feature", layer.name], done = feature, done + layer.size
        leaves["value", layer.name] = _plus(_times(feature, given["scale"]), given["mean"])
        parts += [_times(feature, expr.apply("sub", _times(feature, given["half"]), given["linear"])), *stretch]
    summands = [spelled_out(term) for term in curved]
    terms = _plus(expr.const(0), *(expr.reduce("sum", summand) for summand in summands))
    layers = [spec.layers[name] for name in summed]
    fields = [gradient(terms, layer.name, layer.feature_shape) for layer in layers]
    leaves |= {("feature", layer.name): expr.broadcast(expr.const(0), layer.feature_shape) for layer in layers}
    terms, *fields = substituted([terms, *fields], leaves)
    weight = _given("weight")
    for layer, field in zip(layers, fields, strict=True):
        natural = expr.apply("sub", _given(f"{layer.name}/linear", *layer.feature_shape), _times(weight, field))
        parts.append(expr.apply("neg", _log_normaliser(layer, natural)))
    return _plus(_times(weight, terms), *(expr.reduce("sum", part) for part in parts))


def program(layout: Layout, names: tuple[str, ...], summed: tuple[str, ...], dense: bool) -> Program | None:
    """None where a unit, a term or a size does not suit a tape."""
    key = "tape", names, summed, dense
    if key not in layout.derived:
        layers, curved = [layout.spec.layers[name] for name in names], layout.curved(names + summed)
        size, found = sum(layer.size for layer in layers), None
        position, origin = expr.leaf("feature", _POSITION, (size,)), _given("origin", size)
        factor = replace(_given("factor", size, size), layers=frozenset())
        plain = all(layer.unit in ("real", "gaussian", "rectified") for layer in layers)
        try:
            if plain:
                shift = expr.matmul(factor, position) if dense else _times(_given("factor", size), position)
                total = _potential(layout, names, summed, curved, _plus(origin, shift))
                found = assemble(position, [gradient(total, _POSITION, (size,)), total], {_POSITION, _GIVEN})
        except ShapeError:
            pass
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
            self.given[f"{name}/linear"], *rest = target.tempered(name, target.natural(state, name, skip=curved))
            if name in names:
                unit = self.chart.units[name]
                self.given[f"{name}/half"] = rest[0] / 2
                if unit.layer.kind.standardised:
                    self.given |= {f"{name}/mean": unit.params["mean"], f"{name}/scale": unit.params["log_scale"].exp()}
                    self.given[f"{name}/low"] = unit.feature(state.like.new_zeros(()))

    def fly(self, origin: Tensor, factor: Tensor, gait: Gait, generator: torch.Generator) -> Flight:
        from energyql.ops import leapfrog, tape

        found = program(*self.key, factor.dim() == 3)
        if found is None:
            return super().fly(origin, factor, gait, generator)
        given = self.given | {"origin": origin, "factor": factor}

        def value(x: Expr) -> Any:
            return (given[x.data] if x.op == "given" else evaluate(x, self.state)).detach().numpy()

        def packed() -> Any:
            return tape.packed(
                np.concatenate([np.zeros(0, np.float32), *map(value, found.weights)], axis=None), found.packing
            )

        # Every weight but a dense factor is the state's own, and lasts as long as its memory does.
        weights = self.state.remember(id(found), [factor if factor.dim() == 3 else None], packed)
        values, inputs, done = [value(x) for x, _ in found.inputs], [], 0
        for part, (_, buffer) in zip(values, found.inputs, strict=True):
            inputs.append((buffer.address, buffer.size, done, buffer.size * (len(part) > 1)))
            done += part.size
        whole = tape.Tape(found.code, found.tables, weights, np.array(inputs, INPUT), np.concatenate(values, axis=None))
        (gradient_at, to_gradient), (potential_at, _) = found.results
        places = leapfrog.Places(found.position, gradient_at, potential_at, to_gradient, found.memory, origin.shape[1])
        gait = gait._replace(log_step=float(gait.log_step))
        key = ops.new_key(generator) if gait.turns else 0
        ends, tallies = leapfrog.glide(whole, places, gait, len(origin), found.work, key)
        return Flight(*map(torch.from_numpy, (*ends, *tallies)))


def landscape(target: Target, state: State, names: tuple[str, ...], summed: tuple[str, ...] = ()) -> Landscape:
    tuned = ops.tuned(state.like.device, state.like.dtype)
    return (Taped if tuned else Landscape)(target, state, names, summed)
