"""Exact Gibbs on the tuned primitives, for any binary, spin or categorical layers that plain couplings join."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from energyql import ops
from energyql.energy.expressions import evaluate
from energyql.energy.state import State, align
from energyql.energy.target import Target
from energyql.energy.terms import scaled
from energyql.language.spec import Coupling, Layer
from energyql.planning.layout import Layout
from energyql.sampling.kernel import Aux, Kernel

# Sparse couplings beside dense ones are written out in full, up to this many entries.
_LARGEST_DENSIFIED = 2**22
_MOST_SPARSE_STATES = 127


def low_value(layer: Layer) -> float:
    return -1.0 if layer.unit == "spin" else 0.0


def to_cells(state: State, names: Sequence[str], dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.cat([state[name].flatten(1).to(dtype) for name in names], 1)


def from_cells(cells: Tensor, names: Sequence[str], state: State) -> dict[str, Tensor]:
    parts = cells.split([state.energy.spec.layers[name].size for name in names], 1)
    return {
        name: part.to(state[name].dtype).reshape(state[name].shape) for name, part in zip(names, parts, strict=True)
    }


class TunedGibbs(Kernel):
    """Couplings among its layers are followed in compiled code. Any other term is a field that a run keeps fixed."""

    def __init__(self, layers: tuple[str, ...], inner: Sequence[Any]) -> None:
        super().__init__(layers)
        self.inner = inner

    def run(self, target: Target, state: State, aux: Aux, generator: torch.Generator, steps: int) -> State:
        betas = torch.as_tensor(target.beta, dtype=torch.float32).reshape(1, -1)
        return self.advance(target, state, generator, betas, np.zeros((0, 0)), steps)

    def advance(
        self, target: Target, state: State, generator: torch.Generator, betas: Tensor, falls: Any, steps: int
    ) -> State:
        """`betas` is [steps or 1, chains or 1]. `falls`, unless empty, gains each sweep's fall in `Target.gap`."""
        raise NotImplementedError

    def _tables(self, target: Target, state: State) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """For each layer: the fixed field, the reference and the free cells."""
        bias = [scaled(target.natural(state, name, skip=self.inner)[0], target.coldness) for name in self.layers]
        reference = [
            target.reference[name][0] if target.reference else torch.zeros_like(field[:1])
            for name, field in zip(self.layers, bias, strict=True)
        ]
        free = [target.masks.get(name, torch.ones_like(state[name][:1])) for name in self.layers]
        return bias, reference, free


class DenseGibbs(TunedGibbs):
    def _network(self, state: State, coldness: float) -> Any:
        from energyql.ops.network import Edge, Network, Shape

        layers = [state.energy.spec.layers[name] for name in self.layers]
        matrices: dict[tuple[int, int], Tensor] = {}
        for term in self.inner:
            a, b = map(self.layers.index, term.ends)
            matrix = evaluate(term.weight, state)[0]
            if term.pairs is not None:
                pairs = state.energy.constant(state.energy.terms[term], term.pairs, state.like)
                matrix = matrix.new_zeros(layers[a].size, layers[b].size).index_put_(tuple(pairs.T), matrix, True)
                matrix = torch.kron(matrix + matrix.T if a == b else matrix, torch.eye(term.width, dtype=matrix.dtype))
            matrices[a, b] = matrices[a, b] + matrix if (a, b) in matrices else matrix
        shapes = [Shape(layer.size, layer.width, low_value(layer)) for layer in layers]
        network = Network(shapes, [Edge(*ends, number) for number, ends in enumerate(matrices)])
        for number, matrix in enumerate(matrices.values()):
            network.pack(number, scaled(matrix, coldness))
        return network

    def advance(
        self, target: Target, state: State, generator: torch.Generator, betas: Tensor, falls: Any, steps: int
    ) -> State:
        from energyql.ops import dense

        network = state.remember(self, [target.temperature], lambda: self._network(state, target.coldness))
        bias, reference, free = self._tables(target, state)
        free = [align(mask, field).expand(-1, *field.shape[1:]) for mask, field in zip(free, bias, strict=True)]
        tilt, cells = dense.Tilt(*map(network.table, (bias, reference, free))), to_cells(state, self.layers)
        dense.sweep(network, tilt, cells.numpy(), betas.contiguous().numpy(), falls, steps, ops.new_key(generator))
        return state.replace(from_cells(cells, self.layers, state))


class SparseGibbs(TunedGibbs):
    def __init__(self, layers: tuple[str, ...], inner: list[Coupling], layout: Layout) -> None:
        super().__init__(layers, inner)
        self.layer = layout.spec.layers[layers[0]]
        first: dict[str, int] = {}
        colours: list[Any] = []
        for name in layers:
            own = layout.scheme(name).colours
            first[name] = sum(len(earlier) for earlier in colours)
            own = np.zeros(layout.spec.layers[name].size, np.int64) if own is None else own
            colours.append(own + (colours[-1].max() + 1 if colours else 0))
        colour = np.concatenate(colours)
        self.order = np.argsort(colour, kind="stable")
        self.rank = np.empty_like(self.order)
        self.rank[self.order] = np.arange(len(colour))
        pairs = self.rank[np.concatenate([term.pairs + np.array([first[end] for end in term.ends]) for term in inner])]
        sites = pairs.T.reshape(-1)
        by_site = np.argsort(sites, kind="stable")
        self.edges = by_site % len(pairs)
        starts = np.concatenate([[0], np.cumsum(np.bincount(sites, minlength=len(colour)))]).astype(np.uint64)
        self.table = np.cumsum(np.bincount(colour)), starts, pairs.T[::-1].reshape(-1)[by_site].astype(np.uint32)

    def _in_order(self, parts: list[Tensor]) -> Any:
        rows = max(map(len, parts))
        joined = torch.cat([part.expand(rows, *part.shape[1:]).flatten(1) for part in parts], 1).numpy()
        return joined.reshape(rows, len(self.order), -1).take(self.order, 1).reshape(rows, -1)

    def advance(
        self, target: Target, state: State, generator: torch.Generator, betas: Tensor, falls: Any, steps: int
    ) -> State:
        from energyql.ops import sparse

        def weights() -> Any:
            return (
                torch.cat([evaluate(term.weight, state)[0] for term in self.inner])
                .mul(target.coldness)
                .numpy()[self.edges]
            )

        graph = sparse.Graph(
            *self.table, state.remember(self, [target.temperature], weights), self.layer.width, low_value(self.layer)
        )
        tables = map(self._in_order, ([to_cells(state, self.layers, torch.int8)], *self._tables(target, state)))
        cells = sparse.sweep(graph, sparse.Sites(*tables), betas.numpy(), falls, steps, ops.new_key(generator))
        return state.replace(from_cells(torch.from_numpy(cells.take(self.rank, 1)), self.layers, state))


def tuned_kernel(layout: Layout, names: tuple[str, ...]) -> TunedGibbs | None:
    """One compiled kernel for those layers, if their structure allows."""
    if ("tuned", names) not in layout.derived:
        layout.derived["tuned", names] = _build(layout, names)
    kernel: TunedGibbs | None = layout.derived["tuned", names]
    return kernel


def _build(layout: Layout, names: tuple[str, ...]) -> TunedGibbs | None:
    layers = [layout.spec.layers[name] for name in names]
    if not all(layer.switch and layout.scheme(layer.name).kernel == "gibbs" for layer in layers):
        return None
    joining = layout.curved(names)
    inner = [term for term in joining if isinstance(term, Coupling) and term.plain and term.kind != "conv"]
    if not inner or len(inner) < len(joining):
        return None
    sparse = [term for term in inner if term.kind == "edges"]
    alike = len({(layer.unit, layer.width) for layer in layers}) == 1 and layers[0].width <= _MOST_SPARSE_STATES
    if sparse == inner and alike:
        return SparseGibbs(names, inner, layout)
    small = all(term.a.size * term.b.size <= _LARGEST_DENSIFIED for term in sparse)
    return DenseGibbs(names, inner) if small else None
