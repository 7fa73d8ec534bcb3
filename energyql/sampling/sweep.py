"""One kernel for each block of a layout, run in turn."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from energyql import ops
from energyql.energy.couplings import NormaliserTerm
from energyql.energy.state import State
from energyql.energy.target import Conditional, Target
from energyql.ops import graphs
from energyql.planning.schemes import log_states
from energyql.sampling.discrete_langevin import DiscreteLangevin
from energyql.sampling.enumeration import Enumeration
from energyql.sampling.gibbs import Gibbs
from energyql.sampling.hamiltonian import Glide, Hamiltonian, Langevin, Mala
from energyql.sampling.kernel import Aux, Kernel
from energyql.sampling.nuts import Nuts
from energyql.sampling.taped import program
from energyql.sampling.tiled import TiledGibbs, tiled_kernel
from energyql.sampling.tuned import TunedGibbs, tuned_kernel

KERNELS: dict[str, type[Kernel]] = {
    "gibbs": Gibbs,
    "enumeration": Enumeration,
    "discrete_langevin": DiscreteLangevin,
    "langevin": Langevin,
    "mala": Mala,
    "hmc": Hamiltonian,
    "nuts": Nuts,
    "glide": Glide,
}
# What stands in for a kernel in estimates, which need batched and exact moves.
EXACT = {"langevin": "mala", "nuts": "hmc"}
# Sweeps between exact readings of the energy, which the tuned path otherwise tracks by its changes.
_TRACKED = 256
_WORTH_RECORDING = 32


class Sweep:
    def __init__(
        self, target: Target, state: State, generator: torch.Generator, swaps: Mapping[str, str] = EXACT
    ) -> None:
        self.generator, layout = generator, target.layout
        tuned = ops.tuned(state.like.device, state.like.dtype) and not target.greedy
        whole = tuned_kernel(layout, tuple(name for block in layout.blocks for name in block.layers)) if tuned else None
        whole = whole or (tiled_kernel(target, state) if tuned else None)
        self.kernels: list[Kernel] = [whole] if whole else []
        for block in () if whole else layout.blocks[bool(layout.collapsed and not target.greedy) :]:
            kind: Any = state.energy.plugins.get(block.kernel) or KERNELS[swaps.get(block.kernel, block.kernel)]
            if issubclass(kind, Hamiltonian):
                self.kernels.append(kind(block.layers, () if target.greedy else layout.collapsed))
            else:
                self.kernels.append((tuned and tuned_kernel(layout, block.layers)) or kind(block.layers))
        self.tuned = tuned
        self.aux: list[Aux] = [kernel.init(target, state) for kernel in self.kernels]

    @property
    def compiled(self) -> TunedGibbs | None:
        """The kernel, if one compiled kernel does the whole sweep."""
        return self.kernels[0] if len(self.kernels) == 1 and isinstance(self.kernels[0], TunedGibbs) else None

    def readapt(self) -> None:
        """The target has changed, so step sizes and metrics should follow as quickly as they did at first."""
        for aux in self.aux:
            for key in aux.keys() & {"adapted", "reshaped"}:
                aux[key] = aux[key].clamp(max=3)

    def cost(self, target: Target, chains: int) -> float:
        """About how many microseconds a sweep takes. It comes from counts, never a clock, so seeded runs repeat."""
        features, products = target.layout.size
        if isinstance(self.compiled, TiledGibbs) and (tiled := self.compiled.sweeps(target.masks, True)):
            return 0.2 + -(-chains // 16) * tiled.program.work[1] / 12_000
        if self.compiled:
            return 0.2 + chains * (features / 2500 + products / 250_000)
        each, total = 60 + chains * (features / 500 + products / 100_000), 0.0
        for kernel, aux in zip(self.kernels, self.aux, strict=True):
            if not isinstance(kernel, Hamiltonian):
                total += _passes(kernel, target) * each
            elif self.tuned and (taped := program(target.layout, kernel.layers, kernel.summed, False)):
                total += 3 * each + -(-chains // 16) * (1 + kernel.leaps(aux)) * sum(taped.work) / 12_000
            else:
                total += 4 * (1 + kernel.leaps(aux)) * each
        return total

    def run(self, target: Target, state: State, steps: int) -> State:
        # A gradient kernel reads its step size in Python, and a plugin may do anything there.
        simple = all(type(kernel) in (Gibbs, Enumeration, DiscreteLangevin) for kernel in self.kernels)
        if (
            steps < _WORTH_RECORDING
            or not (graphs.wanted(state.like.device) and simple)
            or (target.adapt and any(self.aux))
        ):
            return self._run(target, state, steps)
        fixed = {name: state[name].clone(memory_format=torch.contiguous_format) for name in target.layout.free}

        def sweep() -> None:
            # New views, or the state's memory would take them for values that it has seen.
            after = self._run(target, state.replace({name: value.detach() for name, value in fixed.items()}), 1)
            for name, value in fixed.items():
                value.copy_(after[name])

        graphs.Repeated(sweep, self.generator).take(steps)
        return state.replace(fixed)

    def _run(self, target: Target, state: State, steps: int) -> State:
        at_once = len(self.kernels) == 1 or any(isinstance(kernel, Glide) for kernel in self.kernels)
        rounds, each = (1, steps) if at_once and steps else (steps, 1)
        for _ in range(rounds):
            for kernel, aux in zip(self.kernels, self.aux, strict=True):
                state = kernel.run(target, state, aux, self.generator, each)
        return state

    def trace(self, target: Target, state: State, betas: Tensor) -> tuple[State, Tensor]:
        """One sweep at each row of `betas` [steps, chains or 1]. Returns `Target.gap` after each, [steps, chains]."""
        gaps = []
        if kernel := self.compiled:
            for chunk in betas.split(_TRACKED):
                falls = np.zeros((len(chunk), state.rows))
                state = kernel.advance(target, state, self.generator, chunk.float(), falls, len(chunk))
                fallen = torch.from_numpy(falls).cumsum(0)
                gaps.append(target.gap(state) + fallen[-1] - fallen)
            return state, torch.cat(gaps)
        for beta in betas:
            state = self.run(target.at(beta), state, 1)
            gaps.append(target.gap(state))
        return state, torch.stack(gaps)


def _passes(kernel: Kernel, target: Target) -> float:
    """About how many times a kernel's step evaluates the model."""
    scheme, layer = target.layout.scheme(kernel.layers[0]), target.layout.spec.layers[kernel.layers[0]]
    if isinstance(kernel, Gibbs | TunedGibbs):
        colours = int(scheme.colours.max()) + 1 if scheme.colours is not None and isinstance(kernel, Gibbs) else 1
        return len(kernel.layers) * (1 if layer.switch else 3) * colours
    if isinstance(kernel, Enumeration):
        return 3 + float(2 ** log_states(layer)) / 4
    return 12


def from_parents(state: State, name: str) -> Conditional:
    """A directed child's conditional given its parents."""
    terms = state.energy.terms.values()
    normaliser = next(term for term in terms if isinstance(term, NormaliserTerm) and term.source.child.name == name)
    return Conditional(state, name, normaliser.natural(state), None)


def draw_children(target: Target, state: State, generator: torch.Generator) -> State:
    """Draw the layers that the target leaves out, from the top down."""
    for name in target.layout.barren:
        state = state.replace({name: from_parents(state, name).draw(generator)})
    return state


def draw_factorised(target: Target, state: State, generator: torch.Generator, names: list[str] | None = None) -> State:
    """Draw free layers from the reference, or if there is none from their own energies."""
    for name in target.layout.free if names is None else names:
        natural = target.reference[name] if target.reference else state.unit(name).start()
        state = state.replace({name: Conditional(state, name, natural, target.masks.get(name)).draw(generator)})
    return state
