"""Showing that the present weights make Z infinite, and keeping them where it is finite."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from energyql.energy.expressions import evaluate
from energyql.energy.gaussian import curvature_along
from energyql.energy.graph import Energy, stored_in
from energyql.energy.state import State
from energyql.energy.target import completed
from energyql.language.spec import Term
from energyql.planning.schemes import is_convex
from energyql.planning.terms import term_degree

_DIRECTLY = 512


class Properness:
    def __init__(self, energy: Energy) -> None:
        self.energy, spec = energy, energy.spec
        terms = energy.structure.layout(spec.modelled).terms
        unbounded = [n for n in spec.modelled if spec.layers[n].kind.quadratic and not spec.layers[n].bounds]
        # A layer under a term that is more than quadratic may be confined by it, so nothing is shown of that layer.
        # Nor of one whose curvature the inputs set.
        inputs = spec.named("input")
        gated = [term for term in terms if term_degree(term, unbounded) > 1 and term_degree(term, spec.layers) > 2]
        wild = {n for t in gated if term_degree(t, unbounded) > 2 or not t.layers.isdisjoint(inputs) for n in t.layers}
        tame = [name for name in unbounded if name not in wild]
        self.curved = [term for term in terms if term_degree(term, tame) == 2]
        own = all(spec.layers[name].unit != "real" for name in tame)
        # Squares only add to the confinement that those layers have of their own.
        self.curved = [] if own and all(is_convex(term, tame, spec) for term in self.curved) else self.curved
        self.gates = {name for term in gated if term in self.curved for name in term.layers if spec.layers[name].states}
        self.names = [name for name in tame if any(name in term.layers for term in self.curved)]

    @property
    def at_risk(self) -> bool:
        return bool(self.curved or self.energy.inhibitory)

    def clamp(self, params: Mapping[str, Tensor]) -> None:
        for term in self.energy.inhibitory:
            if (name := stored_in(term.weight) or "") in params:
                params[name].clamp_(max=0)

    @torch.no_grad()
    def violation(self, state: State, margin: float = 0.0) -> tuple[Term, str] | None:
        """A term that makes Z infinite, and why. Gates are tried all at their lowest and all at their highest."""
        for term in self.energy.inhibitory:
            if (evaluate(term.weight, state) > 0).any():
                return term, f"Z is infinite: {term} has a positive weight between unbounded counts or values"
        if self.curved and min(map(self._flattest, self._extremes(state))) <= margin + 1e-6:
            why = f"Z is infinite: {self.curved[-1]} outweighs what confines {', '.join(self.names)}"
            return self.curved[-1], f"{why}; between gaussian units the spectral norm of the weights must be below 1"
        return None

    def _extremes(self, state: State) -> list[State]:
        state = state.with_rows({}, 1)
        for name in self.energy.spec.named("input"):
            state = state.replace({name: state.unit(name).blank()})
        state = completed(state)
        highest = {
            name: torch.full_like(state[name], (self.energy.spec.layers[name].states or 1) - 1) for name in self.gates
        }
        return [state, state.replace(highest)] if highest else [state]

    def _flattest(self, state: State) -> float:
        """The least curvature found in any direction that stays in the support, relative to the units' own."""
        units = [state.unit(name) for name in self.names]
        above, below = (torch.cat([u.natural()[side].flatten() for u in units]) for side in (1, -1))
        one_sided = torch.cat([torch.full((u.layer.size,), u.layer.unit == "rectified") for u in units]).to(
            above.device
        )

        def energy(probe: State) -> Tensor:
            return sum((self.energy.terms[term].energy(probe) for term in self.curved), state.like.new_zeros(()))

        def bend(directions: Tensor) -> Tensor:
            return curvature_along(energy, state.repeat(len(directions)), self.names, directions, False)

        weakest = above.minimum(below)
        scale = torch.where(weakest > 0, weakest, 1).rsqrt()
        if len(scale) <= _DIRECTLY:
            matrix = (bend(scale.diag()) * scale + (weakest * scale**2).diag()).double()
            if not matrix.isfinite().all():
                return -np.inf
            # Layers with no energy of their own have no natural scale, so each direction gets unit curvature.
            size = torch.where(weakest > 0, 1, matrix.diagonal().abs().clamp(min=1e-30).rsqrt())
            matrix, scale = matrix * size * size[:, None], scale * size.to(scale.dtype)
            # Inhibition between one-sided units cannot be exploited by changing a sign.
            inhibits = one_sided & one_sided[:, None] & (matrix > 0) & (torch.eye(len(scale), device=scale.device) == 0)
            vector = torch.linalg.eigh(matrix.masked_fill(inhibits, 0))[1][:, 0].to(scale.dtype)
        else:
            from scipy.sparse.linalg import LinearOperator, eigsh

            def multiply(flat: np.ndarray) -> np.ndarray:
                direction = scale * scale.new_tensor(flat).reshape(1, -1)
                return (scale * (bend(direction) + weakest * direction))[0].double().cpu().numpy()

            start = np.random.default_rng(0).normal(size=len(scale))
            operator = LinearOperator((len(scale),) * 2, multiply, dtype=np.float64)
            vector = scale.new_tensor(eigsh(operator, 1, which="SA", v0=start, tol=1e-3)[1][:, 0])
        witnesses = torch.stack([vector, -vector])
        witnesses = torch.where(one_sided, witnesses.clamp(min=0), witnesses)
        directions = witnesses * scale
        curvature = (directions * (bend(directions) + torch.where(directions > 0, above, below) * directions)).sum(1)
        return float((curvature / witnesses.square().sum(1)).nan_to_num(np.inf).min())
