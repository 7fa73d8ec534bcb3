"""The memory layout of a densely coupled network of binary, spin and categorical layers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from energyql.ops.simd import LANES
from energyql.ops.threads import zeros

# Weights are stored as [panel, source feature, PANEL], so one panel stays in cache while many chains use it.
PANEL = 4 * LANES

_LAYER = np.dtype(
    [(name, np.int64) for name in ("start", "padded", "units", "width", "cell", "lateral")] + [("low", np.float64)]
)
_LINK = np.dtype([(name, np.int64) for name in ("source", "target", "offset", "seen")])


class Shape(NamedTuple):
    units: int
    # Features a unit: K if categorical, else 1, and then the values are `low` and 1.
    width: int
    low: float


class Edge(NamedTuple):
    """Layers a and b, joined by a matrix of shape [features a, features b]. Edges may share a matrix."""

    a: int
    b: int
    matrix: int


class Net(NamedTuple):
    layers: Any
    # One link for each direction of an edge.
    links: Any
    weights: Any


class Work(NamedTuple):
    """One row a chain. Each row's fields are kept, and brought up to date from the features that changed."""

    x: Any
    field: Any
    # For each link, the source's features as last added to the target's field.
    seen: Any
    changed: Any
    delta: Any
    count: Any
    uniform: Any
    logits: Any


class Network:
    def __init__(self, shapes: Sequence[Shape], edges: Sequence[Edge]) -> None:
        layers = np.zeros(len(shapes), _LAYER)
        self.features = self.cells = 0
        for number, (units, width, low) in enumerate(shapes):
            # A softmax reads whole lanes, so it may look past a categorical layer's end.
            padded = -(-(units * width + LANES * (width > 1)) // PANEL) * PANEL
            layers[number] = self.features, padded, units, width, self.cells, -1, low
            self.features += padded
            self.cells += units
        self.edges = list(edges)
        self._offsets: dict[tuple[int, bool], int] = {}
        links: list[tuple[int, ...]] = []
        size = self._seen = 0
        for a, b, matrix in edges:
            if a == b:
                layers[a]["lateral"] = len(links)
            for source, target, mirrored in [(a, b, False), (b, a, True)][: 1 + (a != b)]:
                if (matrix, mirrored) not in self._offsets:
                    self._offsets[matrix, mirrored] = size
                    size += int(layers[a]["padded"] * layers[b]["padded"])
                links.append((source, target, self._offsets[matrix, mirrored], self._seen))
                self._seen += int(layers[source]["padded"])
        self.net = Net(layers, np.array(links, _LINK), zeros(size))
        # About how many vector operations one sweep of one chain takes.
        self.row_work = self.features + size / 100

    def offset(self, matrix: int, mirrored: bool = False) -> int:
        return self._offsets.get((matrix, mirrored), -1)

    def span(self, layer: int) -> slice:
        start, units, width = (int(self.net.layers[layer][key]) for key in ("start", "units", "width"))
        return slice(start, start + units * width)

    def _panels(self, buffer: Any, matrix: int, mirrored: bool) -> Tensor:
        a, b, _ = next(edge for edge in self.edges if edge.matrix == matrix)
        rows, columns = (int(self.net.layers[end]["padded"]) for end in ((b, a) if mirrored else (a, b)))
        start = self._offsets[matrix, mirrored]
        return torch.from_numpy(buffer[start : start + rows * columns]).view(-1, rows, PANEL)

    def pack(self, matrix: int, value: Tensor, buffer: Any = None) -> None:
        """Store a matrix in the weights, both ways round, or once in another buffer of their layout."""
        for mirrored in (False, True)[: 1 + (buffer is None and (matrix, True) in self._offsets)]:
            source = value.detach().T if mirrored else value.detach()
            panels = self._panels(self.net.weights if buffer is None else buffer, matrix, mirrored)
            whole, rest = divmod(source.shape[1], PANEL)
            panels[:whole, : len(source)] = source[:, : whole * PANEL].unflatten(1, (whole, PANEL)).transpose(0, 1)
            if rest:
                panels[whole, : len(source), :rest] = source[:, whole * PANEL :]

    def unpack(self, matrix: int, shape: Sequence[int], buffer: Any = None) -> Tensor:
        panels = self._panels(self.net.weights if buffer is None else buffer, matrix, False)
        return panels.transpose(0, 1).flatten(1)[: shape[0], : shape[1]]

    def table(self, parts: Sequence[Tensor | float]) -> Any:
        """One value a feature, from one part a layer: [rows, features], with one row if no part has more."""
        rows = max((len(part) for part in parts if isinstance(part, Tensor)), default=1)
        table = torch.from_numpy(zeros(rows, self.features))
        for layer, part in enumerate(parts):
            table[:, self.span(layer)] = part.detach().flatten(1) if isinstance(part, Tensor) else part
        return table.numpy()

    def work(self, rows: int) -> Work:
        widest = int(self.net.layers["padded"].max())
        x, field, seen = (zeros(rows, size) for size in (self.features, self.features, self._seen))
        changed, delta = np.empty((rows, widest + LANES), np.int32), np.empty((rows, widest + LANES), np.float32)
        # Counts are a cache line apart, as neighbouring rows may belong to different threads.
        count = np.zeros((rows, 8), np.int64)
        return Work(x, field, seen, changed, delta, count, zeros(rows, widest), zeros(rows, 2 * widest))
