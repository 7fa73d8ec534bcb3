"""Factorised approximations to a posterior: mean field, and the upward pass of a directed model."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from energyql.energy.state import State, row_sum
from energyql.energy.target import Conditional, Target
from energyql.energy.units import Natural
from energyql.errors import EnergyQLError
from energyql.planning.depth import heard, not_multilinear, recognised_by, upward_order

ITERATIONS = 10


def _heard_from(target: Target, state: State, name: str, known: set[str]) -> Natural:
    unit, (terms, boost) = state.unit(name), heard(target.layout, name, known)
    natural = unit.natural()
    for term in terms:
        field = state.energy.terms[term].tilt(state, name).field
        natural = unit.tilt(natural, boost * field if len(term.layers) > 1 else field)
    return natural


def mean_field(target: Target, state: State, iterations: int = ITERATIONS) -> tuple[State, dict[str, Natural]]:
    """The state with each free layer at its mean-field mean, and the distributions that have those means."""
    if term := not_multilinear(target.layout):
        raise EnergyQLError(f"mean field would be wrong here: {term} is not linear in each unit")
    order, naturals = upward_order(target.layout), {}
    known = set(state.energy.spec.layers).difference(order) | set(target.masks)
    for name in sorted(order, key=lambda name: name not in target.masks):
        natural = state.unit(name).start() if name in target.masks else _heard_from(target, state, name, known)
        naturals[name] = natural
        state = state.probe({name: Conditional(state, name, natural, target.masks.get(name)).mean()})
        known.add(name)
    joined = any(target.layout.neighbours[name] or not target.layout.summable(name) for name in order)
    for _ in range(iterations if joined else 1):
        for name in order:
            everywhere = None if target.layout.summable(name) else torch.ones_like(state[name][:1], dtype=torch.bool)
            natural = target.natural(state, name, everywhere)
            if everywhere is not None:
                # Units that are coupled and move at once overshoot, so they go half way.
                natural = tuple((new + old) / 2 for new, old in zip(natural, naturals[name], strict=True))
            naturals[name] = natural
            state = state.probe({name: Conditional(state, name, natural, target.masks.get(name)).mean()})
    return state, naturals


def recognising(state: State, corrections: Mapping[str, Tensor]) -> State:
    """The state under the recognition parameters, which are the model's plus learned corrections."""
    return state.with_params({name: value + corrections.get(name, 0) for name, value in state.params.items()})


def recognition(target: Target, state: State, name: str, known: set[str]) -> Conditional:
    """A layer of a directed model given the known layers below it."""
    below = recognised_by(target.layout, name, known)
    skip = [term for term in target.layout.touching[name] if term not in below]
    return Conditional(state, name, target.natural(state, name, skip=skip), None)


def upward(
    target: Target, state: State, corrections: Mapping[str, Tensor], generator: torch.Generator | None = None
) -> tuple[State, Tensor]:
    """One pass from the data to the top: draws, with their log probability, or without a generator means.

    When drawing, the layers that the layout sums out are left as they are.
    """
    order = upward_order(target.layout)
    known, log_q = set(state.energy.spec.layers).difference(order), state.like.new_zeros(state.rows)
    reader = recognising(state, corrections)
    for name in order:
        if generator is not None and name in target.layout.summed:
            continue
        exact = name in target.layout.summed and target.layout.neighbours[name] <= known
        conditional = target.conditional(state, name) if exact else recognition(target, reader, name, known)
        if generator is None:
            mean = {name: conditional.mean()}
            state, reader = state.probe(mean), reader.probe(mean)
        else:
            drawn = {name: conditional.draw(generator)}
            state, reader = state.replace(drawn), reader.replace(drawn)
            log_q = log_q + log_probability(conditional, reader)
        known.add(name)
    return state, log_q


def log_probability(conditional: Conditional, state: State) -> Tensor:
    """[rows]: of the layer's value in that state."""
    weight = state.unit(conditional.name).log_weight(conditional.whole, state.feature(conditional.name))
    return row_sum(weight) - conditional.log_normaliser()


def log_weights(
    target: Target, state: State, corrections: Mapping[str, Tensor] | None, draws: int, generator: torch.Generator
) -> Tensor:
    """[rows, draws]: log p*(data, h) - log q(h) for draws from the upward pass, or with no corrections mean field."""
    summed, many = target.layout.summed, target.repeat(draws)
    if corrections is not None:
        drawn, log_q = upward(many, state.repeat(draws), corrections, generator)
    else:
        naturals = replace(target, reference=mean_field(target, state, 2 * ITERATIONS)[1]).repeat(draws).reference or {}
        drawn, log_q = state.repeat(draws), state.like.new_zeros(())
        for name in [name for name in naturals if name not in summed]:
            conditional = Conditional(drawn, name, naturals[name], many.masks.get(name))
            drawn = drawn.replace({name: conditional.draw(generator)})
            log_q = log_q + log_probability(conditional, drawn)
    return (-many.potential(drawn, summed).double() - log_q).view(state.rows, draws)
