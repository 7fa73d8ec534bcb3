"""Layers that are jointly Gaussian given the rest: their exact draw, mean and integral."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from energyql.energy.state import State, row_sum
from energyql.energy.target import Target
from energyql.energy.terms import scaled, slope
from energyql.energy.units.truncated import LOG_ROOT_TWO_PI
from energyql.errors import InfinitePartitionError
from energyql.planning.terms import term_degree


def split(flat: Tensor, names: Sequence[str], state: State) -> dict[str, Tensor]:
    """[rows, all features] to one tensor a layer."""
    layers = [state.energy.spec.layers[name] for name in names]
    parts = flat.split([layer.size for layer in layers], 1)
    return {layer.name: part.reshape(len(flat), *layer.shape) for layer, part in zip(layers, parts, strict=True)}


def curvature_along(
    energy: Callable[[State], Tensor], state: State, names: Sequence[str], directions: Tensor, differentiable: bool
) -> Tensor:
    """Each row's Hessian of a quadratic energy, times that row's direction."""
    with torch.enable_grad():
        probe = torch.zeros_like(directions, requires_grad=True)
        gradient = slope(energy(state.probe(split(probe, names, state))), probe, True)
        return slope(gradient * directions, probe, differentiable)


def hessian(target: Target, state: State, names: Sequence[str]) -> Tensor:
    """Of the terms, in the features of those layers: [rows, n, n], with one row if no other layer changes it."""
    spec = state.energy.spec
    size = sum(spec.layers[name].size for name in names)
    curved = [term for term in target.layout.terms if term_degree(term, names) == 2]
    moving = {name for term in curved if term_degree(term, spec.layers) > 2 for name in term.layers} - set(names)

    def compute() -> Tensor:
        rows = state if moving else state.select(torch.zeros(1, dtype=torch.long, device=state.like.device))
        axes = torch.eye(size, dtype=state.like.dtype, device=state.like.device).repeat(rows.rows, 1)

        def energy(probe: State) -> Tensor:
            return sum((state.energy.terms[term].energy(probe) for term in curved), state.like.new_zeros(()))

        return curvature_along(energy, rows.repeat(size), names, axes, torch.is_grad_enabled()).view(-1, size, size)

    return state.given((target.layout, "hessian", *names), moving, compute)


class JointGaussian:
    def __init__(self, target: Target, state: State, names: Sequence[str]) -> None:
        self.target, self.state, self.names = target, state, names
        self.free = None
        features = torch.cat([state.feature(name).flatten(1) for name in names], 1)
        if any(name in target.masks for name in names):
            masks = [target.masks.get(name, torch.ones_like(state[name], dtype=torch.bool)) for name in names]
            self.free = torch.cat([mask.flatten(1) for mask in masks], 1)
        # The potential is expanded about this point: free features at zero, held ones as they are.
        self.origin = torch.zeros_like(features) if self.free is None else features * ~self.free
        terms = hessian(target, state, names)
        self.factor = state.remember(("factor", *names), [target, terms], functools.partial(self._factorise, terms))
        differentiable = torch.is_grad_enabled()
        with torch.enable_grad():
            shift = torch.zeros_like(features, requires_grad=True)
            probe = state.probe(split(self.origin + shift, names, state))
            gradient = slope(target.potential(probe, near=names), shift, differentiable)
        self.whitened = self._solve(-gradient if self.free is None else -gradient * self.free, upper=False)

    def _factorise(self, terms: Tensor) -> Tensor:
        own = [self.target.tempered(name, self.state.unit(name).natural())[1].flatten(1) for name in self.names]
        rows = max(map(len, own))
        precision = scaled(terms, self.target.weight) + torch.cat([p.expand(rows, -1) for p in own], 1).diag_embed()
        if self.free is not None:
            precision = precision * (self.free[:, :, None] & self.free[:, None, :]) + (~self.free).diag_embed()
        factor, failed = torch.linalg.cholesky_ex(precision)
        if not factor.is_cpu:
            # Asking would make the host wait. The NaN is caught where the draws or the parameters are next checked.
            return torch.where(failed[:, None, None] > 0, torch.nan, factor)
        if failed.any():
            raise InfinitePartitionError(
                f"Z is infinite: the energy does not rise in every direction of {', '.join(self.names)}"
            )
        result: Tensor = factor
        return result

    def _solve(self, vectors: Tensor, upper: bool) -> Tensor:
        factor = self.factor.mT if upper else self.factor
        if len(factor) == 1:
            solved: Tensor = torch.linalg.solve_triangular(factor[0], vectors.T, upper=upper).T
        else:
            solved = torch.linalg.solve_triangular(factor, vectors[..., None], upper=upper)[..., 0]
        return solved

    def features(self, generator: torch.Generator | None = None) -> dict[str, Tensor]:
        """A draw, or without a generator the mean."""
        whitened = self.whitened
        if generator is not None:
            noise = torch.randn(whitened.shape, generator=generator, dtype=whitened.dtype, device=whitened.device)
            whitened = whitened + (noise if self.free is None else noise * self.free)
        return split(self.origin + self._solve(whitened, upper=True), self.names, self.state)

    def at_origin(self) -> State:
        return self.state.probe(split(self.origin, self.names, self.state))

    def log_volume(self) -> Tensor:
        """[rows]: the log of the integral over x, relative to the density at the origin."""
        scales = [
            self.state.unit(name).params.get("log_scale", self.state.unit(name).natural()[0]) for name in self.names
        ]
        width = torch.cat([scale.flatten(1) for scale in scales], 1) + LOG_ROOT_TWO_PI
        width = width if self.free is None else width * self.free
        return row_sum(self.whitened.square()) / 2 + row_sum(width) - row_sum(self.factor.diagonal(0, 1, 2).log())
