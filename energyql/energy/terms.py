"""Terms in torch: each gives its energy, and how it tilts a layer. Autograd is the default for the tilt."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from energyql.energy.expressions import evaluate
from energyql.energy.state import State, align, row_sum
from energyql.energy.units.discrete import Discrete
from energyql.language import spec
from energyql.planning import graph
from energyql.planning.terms import Bias, term_degree


class Tilt(NamedTuple):
    """The energy -field u + precision u^2 / 2 of each feature u, with the other units held."""

    field: Tensor
    precision: Tensor | None = None


def slope(total: Tensor, by: Tensor, differentiable: bool) -> Tensor:
    """The gradient of a sum, zero where it does not depend on `by`."""
    assert not torch.is_inference_mode_enabled(), "every gradient would be zero; see torch_modes.py"
    if not total.requires_grad:
        return torch.zeros_like(by)
    return torch.autograd.grad(total.sum(), by, create_graph=differentiable, retain_graph=True, materialize_grads=True)[
        0
    ]


def affine_slope(state: State, name: str, rows: int, total: Callable[[State], Tensor]) -> Tensor:
    """The gradient of a function that is affine in a layer's features."""
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        probe = state.like.new_zeros(rows, *state.energy.spec.layers[name].feature_shape).requires_grad_()
        return slope(total(state.probe({name: probe})), probe, differentiable)


class Term:
    def __init__(self, source: spec.Term) -> None:
        self.source, self.layers = source, source.layers
        self.affine = {name for name in self.layers if term_degree(source, [name]) == 1}

    def energy(self, state: State) -> Tensor:
        """[rows], or [1] if no layer is involved."""
        raise NotImplementedError

    def field(self, state: State, name: str) -> Tensor:
        """-dE/d(features) of a layer in which the term is affine."""
        return -affine_slope(state, name, state.rows if len(self.layers) > 1 else 1, self.energy)

    def tilt(self, state: State, name: str, sites: Tensor | None = None) -> Tilt:
        """Right at `sites`, units that the term does not join; by default at all, if it joins none."""
        if name in self.affine:
            return Tilt(state.rowwise((self, name), self.layers - {name}, lambda rows: self.field(rows, name)))
        if sites is None:
            return state.given((self, name), self.layers - {name}, lambda: self._curved_tilt(state, name, None))
        return self._curved_tilt(state, name, sites)

    def _curved_tilt(self, state: State, name: str, sites: Tensor | None) -> Tilt:
        """For a term that is quadratic in a continuous layer."""
        differentiable, feature = torch.is_grad_enabled(), state.feature(name).detach()
        if sites is None and len(self.layers) == 1:
            feature = feature[:1]
        with torch.enable_grad():
            probe = (torch.zeros_like(feature) if sites is None else feature * ~sites).requires_grad_()
            gradient = slope(self.energy(state.probe({name: probe})), probe, True)
            precision = slope(gradient if sites is None else gradient * sites, probe, differentiable)
        return Tilt(-gradient if differentiable else -gradient.detach(), precision)

    def remainder(self, state: State, name: str) -> Tensor | None:
        """The energy that the tilt leaves out, or None for zero."""
        (field, precision), feature = self.tilt(state, name), state.feature(name)
        return self.energy(state) + row_sum(feature * (field if precision is None else field - precision * feature / 2))


class FormulaTerm(Term):
    source: spec.Formula

    def energy(self, state: State) -> Tensor:
        return row_sum(evaluate(self.source.summand, state))

    def _curved_tilt(self, state: State, name: str, sites: Tensor | None) -> Tilt:
        unit = state.unit(name)
        if not isinstance(unit, Discrete):
            return super()._curved_tilt(state, name, sites)
        # Each element of the summand reads at most one of the sites, so one evaluation a state serves them all.
        layer, value = unit.layer, state[name][: 1 if sites is None and len(self.layers) == 1 else None]
        read = state.energy.constant((self, name), lambda: graph.units_read(self.source.summand, layer), state.like)
        chosen = read >= 0 if sites is None else (read >= 0) & sites.reshape(-1)[read]
        owner = torch.where(chosen, read, -1).amax(1) % (layer.size + 1)
        columns = []
        for index in range(layer.states or 0):
            trial = unit.from_index(torch.full_like(value, index, dtype=torch.long))
            trial = trial if sites is None else torch.where(sites, trial, value)
            elements = evaluate(self.source.summand, state.replace({name: trial})).reshape(len(value), -1)
            columns.append(-elements.new_zeros(len(value), layer.size + 1).index_add(1, owner, elements)[:, :-1])
        field = torch.stack(columns, -1) if layer.categorical else columns[1] - columns[0]
        return Tilt(field.reshape(len(value), *layer.feature_shape) / (2 if layer.unit == "spin" else 1))


class BiasTerm(Term):
    source: Bias

    def energy(self, state: State) -> Tensor:
        return -row_sum(self.field(state, self.source.layer) * state.feature(self.source.layer))

    def field(self, state: State, name: str) -> Tensor:
        return evaluate(self.source.field, state)

    def remainder(self, state: State, name: str) -> None:
        return None


def scaled(value: Tensor, factor: float | Tensor) -> Tensor:
    """`value` times a number, or one number a row."""
    if isinstance(factor, Tensor):
        return value * align(factor.to(value.dtype), value)
    return value if factor == 1 else value * factor
