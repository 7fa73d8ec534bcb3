"""Couplings in torch, with their fields in closed form, and the normaliser of a directed child."""

import torch
from torch import Tensor

from energyql.energy.expressions import convolve, convolve_back, evaluate
from energyql.energy.state import State, row_sum
from energyql.energy.terms import Term, Tilt, affine_slope
from energyql.energy.units import Natural
from energyql.language.spec import Coupling
from energyql.planning.terms import Normaliser


class CouplingTerm(Term):
    source: Coupling

    def onto_b(self, a: Tensor, weight: Tensor, state: State) -> Tensor:
        """The field on end b, in any shape with its elements in order."""
        raise NotImplementedError

    def onto_a(self, b: Tensor, weight: Tensor, state: State) -> Tensor:
        raise NotImplementedError

    def _end_field(self, state: State, onto_b: bool) -> Tensor:
        source = self.source
        start, end, carry = (source.a, source.b, self.onto_b) if onto_b else (source.b, source.a, self.onto_a)

        def compute(rows: State) -> Tensor:
            return carry(evaluate(start, rows), evaluate(source.weight, rows)[0], rows).reshape(-1, *end.shape)

        return state.rowwise((self, onto_b), start.layers, compute)

    def energy(self, state: State) -> Tensor:
        return -row_sum(self._end_field(state, True) * evaluate(self.source.b, state))

    def field(self, state: State, name: str) -> Tensor:
        onto_b = name in self.source.b.layers
        end, field = self.source.b if onto_b else self.source.a, self._end_field(state, onto_b)
        return (
            field
            if end.op == "feature"
            else affine_slope(state, name, len(field), lambda probe: evaluate(end, probe) * field)
        )

    def _curved_tilt(self, state: State, name: str, sites: Tensor | None) -> Tilt:
        """A self-coupling never joins a unit to itself, so its gradient is each unit's field."""
        return Tilt(self._end_field(state, True) + self._end_field(state, False))

    def remainder(self, state: State, name: str) -> Tensor | None:
        end = self.source.b if name in self.source.b.layers else self.source.a
        return None if end.op == "feature" else super().remainder(state, name)


class Dense(CouplingTerm):
    def onto_b(self, a: Tensor, weight: Tensor, state: State) -> Tensor:
        return a.reshape(len(a), -1) @ weight

    def onto_a(self, b: Tensor, weight: Tensor, state: State) -> Tensor:
        return b.reshape(len(b), -1) @ weight.T

    def energy(self, state: State) -> Tensor:
        return super().energy(state) if len(self.layers) == 2 else super().energy(state) / 2

    def _curved_tilt(self, state: State, name: str, sites: Tensor | None) -> Tilt:
        return Tilt(self._end_field(state, True))


class Conv(CouplingTerm):
    def onto_b(self, a: Tensor, weight: Tensor, state: State) -> Tensor:
        return convolve(a, weight, self.source.stride, self.source.padding)

    def onto_a(self, b: Tensor, weight: Tensor, state: State) -> Tensor:
        return convolve_back(b, weight, self.source.stride, self.source.padding, self.source.a.shape)


class Edges(CouplingTerm):
    def _carry(self, x: Tensor, weight: Tensor, state: State, column: int, size: int) -> Tensor:
        pairs, width = state.energy.constant(self, self.source.pairs, state.like), self.source.width
        sent = x.reshape(len(x), -1, width).index_select(1, pairs[:, column]) * weight[:, None]
        return x.new_zeros(len(x), size // width, width).index_add_(1, pairs[:, 1 - column], sent)

    def onto_b(self, a: Tensor, weight: Tensor, state: State) -> Tensor:
        return self._carry(a, weight, state, 0, self.source.b.size)

    def onto_a(self, b: Tensor, weight: Tensor, state: State) -> Tensor:
        return self._carry(b, weight, state, 1, self.source.a.size)


COUPLINGS: dict[str, type[CouplingTerm]] = {"dense": Dense, "conv": Conv, "edges": Edges}


class NormaliserTerm(Term):
    source: Normaliser

    def natural(self, state: State) -> Natural:
        """The child's conditional given its parents."""
        name = self.source.child.name
        fields = [state.energy.terms[coupling].tilt(state, name).field for coupling in self.source.couplings]
        return state.unit(name).tilt(state.unit(name).natural(), torch.stack(fields).sum(0))

    def energy(self, state: State) -> Tensor:
        return row_sum(state.unit(self.source.child.name).log_normaliser(self.natural(state)))
