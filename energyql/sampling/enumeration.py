"""An exact draw of a layer with few states, from the energy of each."""

import math

import torch
from torch import Tensor

from energyql import ops
from energyql.energy.state import State, repeat_rows
from energyql.energy.target import Target
from energyql.energy.units.discrete import Discrete
from energyql.sampling.kernel import Aux, Kernel

_MOST_ROWS = 2**16


def digits(numbers: Tensor, base: int, count: int) -> Tensor:
    """[numbers, count]: the numbers written in that base."""
    return numbers[:, None] // base ** torch.arange(count, device=numbers.device) % base


def potentials(target: Target, state: State, name: str, candidates: Tensor) -> Tensor:
    """[rows, choices]: the potential at each of [rows or 1, choices, shape], infinite if a held cell moves."""
    parts = []
    for chunk in candidates.split(max(1, _MOST_ROWS // state.rows), 1):
        count = chunk.shape[1]
        values = chunk.expand(state.rows, *chunk.shape[1:]).flatten(0, 1)
        potential = target.repeat(count).potential(state.repeat(count).replace({name: values}), near=[name])
        if name in target.masks:
            moved = (values != repeat_rows(state[name], count)) & ~repeat_rows(target.masks[name], count)
            potential = potential.masked_fill(moved.flatten(1).any(1), math.inf)
        parts.append(potential.view(state.rows, count))
    return torch.cat(parts, 1)


class Enumeration(Kernel):
    def step(self, target: Target, state: State, aux: Aux, generator: torch.Generator) -> State:
        (name,) = self.layers
        unit = state.unit(name)
        assert isinstance(unit, Discrete) and unit.layer.states
        numbers = torch.arange(unit.layer.states**unit.layer.size, device=state.like.device)
        values = unit.from_index(digits(numbers, unit.layer.states, unit.layer.size)).view(-1, *unit.layer.shape)
        if target.greedy:
            options = potentials(target, state, name, values[None])
            return state.replace({name: values[options.argmin(1)]})
        others = {other for term in target.layout.touching[name] for other in term.layers} - {name}
        inputs = [target, *(state[other] for other in sorted(others))]
        logits = state.remember(self, inputs, lambda: -potentials(target, state, name, values[None]))
        return state.replace({name: values[ops.draw_softmax(logits, generator)]})
