"""Pyro's NUTS, one chain at a time, in coordinates that batched HMC has whitened."""

from typing import Any

import torch
from torch import Tensor

from energyql.energy.state import State
from energyql.energy.target import Target
from energyql.errors import EnergyQLError
from energyql.ops.gait import AT_REST
from energyql.sampling.hamiltonian import Hamiltonian
from energyql.sampling.kernel import Aux
from energyql.sampling.landscape import Landscape, displaced
from energyql.sampling.taped import landscape

_PILOT_CHAINS = 32


class _Potential(torch.autograd.Function):
    """The landscape's potential, with the gradient that it computes itself."""

    @staticmethod
    def forward(
        context: Any, position: Tensor, land: Landscape, origin: Tensor, factor: Tensor, generator: torch.Generator
    ) -> Tensor:
        with torch.no_grad():
            found = land.fly(displaced(origin, factor, position[None]), factor, AT_REST, generator)
        context.gradient = found.gradient[0]
        return found.potential[0].to(position.dtype)

    @staticmethod
    def backward(context: Any, outer: Tensor) -> tuple[Tensor, None, None, None, None]:
        return outer * context.gradient, None, None, None, None


class Nuts(Hamiltonian):
    """Pyro's own chains would pickle the model, and it has no batched ones."""

    def run(self, target: Target, state: State, aux: Aux, generator: torch.Generator, steps: int) -> State:
        if not target.adapt or target.greedy or not steps:
            return super().run(target, state, aux, generator, steps)
        # Batched HMC warms up: with extra chains it learns the metric sooner and better than a few chains of NUTS.
        times = -(-_PILOT_CHAINS // state.rows) if steps > 1 else 1
        ends = Hamiltonian(self.layers, self.summed).run(
            target.repeat(times), state.repeat(times), aux, generator, steps
        )
        return ends.select(times * torch.arange(state.rows, device=state.like.device))

    def advance(self, land: Landscape, point: Tensor, aux: Aux, generator: torch.Generator, steps: int) -> Tensor:
        return self.trace(land, point, aux, generator, steps)[:, -1]

    def visit(self, target: Target, state: State, aux: Aux, generator: torch.Generator, steps: int) -> State:
        """Every state of each chain in turn."""
        land = landscape(target, state, self.layers, self.summed)
        points = self.trace(land, land.chart.point(state), aux, generator, steps)
        return self.arrived(target.repeat(steps), state.repeat(steps), points.flatten(0, 1), generator)

    def trace(self, land: Landscape, point: Tensor, aux: Aux, generator: torch.Generator, steps: int) -> Tensor:
        """[chains, steps, size]"""
        from pyro.infer.mcmc import NUTS

        from energyql.sampling.pyro_draws import drawing_from

        chains = []
        with drawing_from(generator), torch.enable_grad():
            for row in torch.arange(len(point), device=point.device)[:, None]:
                own = landscape(land.target.select(row), land.state.select(row), self.layers, self.summed)
                origin, factor = point[row], self.factor(own, aux)
                if not own.fly(origin, factor, AT_REST, generator).potential.isfinite().all():
                    raise EnergyQLError("the energy is undefined where a chain stands, so NUTS cannot start")
                # A held cell moves nothing, so it gets a unit well of its own for its momentum to turn in.
                idle = None if own.free is None else ~own.free[0]

                def potential(
                    at: dict[str, Tensor], given: Any = (own, origin, factor, generator), idle: Any = idle
                ) -> Tensor:
                    found: Tensor = _Potential.apply(at["x"], *given)  # type: ignore[no-untyped-call]
                    return found if idle is None else found + (at["x"] * idle).square().sum() / 2

                step = float(aux["log_stride"].exp()) * 0.7
                kernel: Any = NUTS(
                    potential_fn=potential, step_size=step, adapt_step_size=False, adapt_mass_matrix=False
                )
                start = torch.zeros_like(origin[0])
                if idle is not None:
                    start = start.normal_(generator=generator) * idle
                kernel.initial_params = at = {"x": start}
                kernel.setup(0)
                visited = []
                for _ in range(steps):
                    at = kernel.sample(at)
                    visited.append(at["x"].detach())
                chains.append(displaced(origin, factor, torch.stack(visited)))
        return torch.stack(chains)
