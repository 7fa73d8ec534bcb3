"""A model's terms and units in torch. It holds no parameters: a State does."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from energyql.energy.couplings import COUPLINGS, NormaliserTerm
from energyql.energy.expressions import evaluate
from energyql.energy.state import State
from energyql.energy.terms import BiasTerm, FormulaTerm, Term
from energyql.energy.units import UNITS, Unit
from energyql.language import spec
from energyql.language.expr import REARRANGING, Array, Expr, parameter_in
from energyql.planning.layout import Structure
from energyql.planning.proper import inhibitory
from energyql.planning.terms import Bias, Normaliser

_NOISE = 0.01


def _build(term: spec.Term) -> Term:
    if isinstance(term, spec.Coupling):
        return COUPLINGS[term.kind](term)
    return {spec.Formula: FormulaTerm, Bias: BiasTerm, Normaliser: NormaliserTerm}[type(term)](term)


def stored_in(weight: Expr) -> str | None:
    """The parameter whose entries, at most rearranged or symmetrised, are the weight's."""
    return parameter_in(weight, (*REARRANGING, "symmetric"))


class Energy:
    def __init__(self, structure: Structure, plugins: Mapping[str, Any] | None = None) -> None:
        self.structure, self.spec, self.plugins = structure, structure.spec, dict(plugins or {})
        self.terms = {term: _build(term) for term in structure.terms}
        self.inhibitory = inhibitory(structure)
        # What training saw of the data, which says where to start and never changes E: `spread/LAYER` has the mean
        # and deviation of a real layer, and `levels/INPUT` the noise levels of denoising.
        self.hints: dict[str, Tensor] = {}
        if {"noise", "levels"} <= self.spec.train.keys():
            self.hints[f"levels/{self.spec.train['noise']}"] = torch.tensor(self.spec.train["levels"])
        self._constants: dict[Any, Tensor] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_constants": {}}

    def state(self, params: Mapping[str, Tensor], like: Tensor) -> State:
        """A state with no layers yet. Gradients reach the parameters only if they are tracked now."""
        tracked = torch.is_grad_enabled()
        return State(self, params if tracked else {name: value.detach() for name, value in params.items()}, like)

    def constant(self, key: Any, array: Array | Callable[[], Any] | None, like: Tensor) -> Tensor:
        """An array of the model's, kept on the device."""
        key = key, like.dtype, like.device
        if key not in self._constants:
            value = torch.tensor(array() if callable(array) else array, device=like.device)
            self._constants[key] = value.to(like.dtype if value.is_floating_point() else torch.long)
        return self._constants[key]

    def unit(self, name: str, state: State) -> Unit:
        layer = self.spec.layers[name]
        lead = (2,) * layer.kind.two_sided
        params = {}
        for short in layer.kind.parameters:
            value = state.params.get(f"{name}.{short}")
            if value is None:
                value = state.like.new_zeros(())
            elif layer.bias == "channel":
                value = value.reshape(
                    *lead, layer.shape[0], *[1] * (len(layer.shape) - 1), *layer.feature_shape[len(layer.shape) :]
                )
            params[short] = value.expand(1, *lead, *layer.feature_shape)
        if (spread := self.hints.get(f"spread/{name}")) is not None:
            params["centre"], params["spread"] = spread.to(state.like)[:, None]
        total = None
        if layer.total is not None:
            total = state[layer.total] if isinstance(layer.total, str) else state.like.new_full((1,), layer.total)
        family: type[Unit] = self.plugins.get(layer.unit) or UNITS[layer.unit]
        return family(layer, params, state.like, total)

    def initial_params(self, like: Tensor, generator: torch.Generator) -> dict[str, Tensor]:
        params: dict[str, Tensor] = {}
        negative = {stored_in(term.weight) for term in self.inhibitory}
        for name, param in self.spec.params.items():
            if param.init is None and param.net in self.plugins:
                params[name] = self.plugins[param.net].tensors[name[len(param.net or "") + 1 :]]
            elif isinstance(param.init, Expr):
                params[name] = evaluate(param.init, self.state(params, like))[0].clone(
                    memory_format=torch.contiguous_format
                )
            elif param.init is None and (param.layer or param.net):
                params[name] = like.new_zeros(param.shape)
            else:
                noise = torch.randn(param.shape, generator=generator, dtype=like.dtype, device=like.device)
                params[name] = (-noise.abs() if name in negative else noise) * (
                    param.init.std if param.init else _NOISE
                )
        return params
