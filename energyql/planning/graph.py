"""Which units of a layer a term joins, and colourings of that graph."""

import itertools
import math

import numpy as np

from energyql.language import expr, limits
from energyql.language.degree import LINEAR
from energyql.language.expr import REARRANGING, Array, Expr
from energyql.language.spec import Layer

# An element that reads more units than this counts as reading all of them.
_WIDEST = 32


class _Dense(Exception):
    pass


class _Reader:
    """For each element of an expression, the units of one layer that it reads: [shape, width], padded with -1."""

    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        self.known: dict[Expr, Array] = {}

    def read(self, x: Expr) -> Array:
        if self.layer.name not in x.layers:
            return np.empty((*x.shape, 0), np.int32)
        if x not in self.known:
            if x.size > limits.CONSTANT_ELEMENTS:
                raise _Dense
            self.known[x] = _distinct(self._combine(x, [self.read(arg) for arg in x.args]))
        return self.known[x]

    def _combine(self, x: Expr, parts: list[Array]) -> Array:
        if not parts:
            return (np.arange(x.size, dtype=np.int32) // self.layer.width).reshape(*x.shape, 1)
        if x.op in REARRANGING:
            return expr.rearranged(x, parts[0])
        if x.op in ("sum", "logsumexp"):
            return np.moveaxis(parts[0], x.data, range(-len(x.data), 0)).reshape(*x.shape, -1)
        if x.op == "concat":
            width = max(part.shape[-1] for part in parts)
            pads = [[(0, 0)] * (part.ndim - 1) + [(0, width - part.shape[-1])] for part in parts]
            return np.concatenate([np.pad(*pair, constant_values=-1) for pair in zip(parts, pads, strict=True)], x.data)
        if x.op == "einsum":
            pairs = zip(parts, x.data[0], strict=True)
            parts = [_contracted(part, labels, x.data[1]) for part, labels in pairs if part.size]
        elif x.op not in expr.ELEMENTWISE:
            raise _Dense
        return np.concatenate([np.broadcast_to(part, (*x.shape, part.shape[-1])) for part in parts], -1)


def _contracted(part: Array, labels: tuple[int, ...], output: tuple[int, ...]) -> Array:
    if len(set(labels)) < len(labels):
        raise _Dense
    kept = [labels.index(label) for label in output if label in labels]
    shape = [part.shape[labels.index(label)] if label in labels else 1 for label in output]
    return _distinct(np.moveaxis(part, kept, range(len(kept))).reshape(*shape, -1))


def _distinct(units: Array) -> Array:
    if units.shape[-1] < 2:
        return units
    units = np.sort(units, -1)
    units[..., 1:][units[..., 1:] == units[..., :-1]] = -1
    width = int((units >= 0).sum(-1).max())
    if width > _WIDEST:
        raise _Dense
    return np.sort(units, -1)[..., units.shape[-1] - width :]


def units_read(summand: Expr, layer: Layer) -> Array | None:
    """The units that each element reads, [elements, width] padded with -1; None where an element reads many."""
    try:
        return _Reader(layer).read(summand).reshape(summand.size, -1)
    except _Dense:
        return None


def pairs_within(units: Array) -> Array:
    """Every two units that share a row."""
    pairs = [units[:, columns] for columns in itertools.combinations(range(units.shape[1]), 2)]
    joined = np.concatenate([np.empty((0, 2), units.dtype), *pairs])
    kept: Array = joined[(joined >= 0).all(1)]
    return kept


def pairs_joined(summand: Expr, layer: Layer) -> Array | None:
    """The pairs of units that meet in a nonlinear operation, or None where they are too many to list."""
    reader, seen, waiting, pairs = _Reader(layer), {summand}, [summand], [np.empty((0, 2), np.int32)]
    try:
        while waiting:
            x = waiting.pop()
            moving = [arg for arg in x.args if layer.name in arg.layers]
            scaling = len(moving) == 1 and (x.op in ("mul", "einsum") or (x.op == "div" and moving[0] is x.args[0]))
            if x.op in LINEAR or scaling or not moving:
                waiting += [arg for arg in moving if arg not in seen]
                seen.update(moving)
            elif x.op == "einsum" and len(moving) == 2:
                pairs.append(_pairs_multiplied(x, reader))
            else:
                pairs.append(pairs_within(reader.read(x).reshape(x.size, -1)))
    except _Dense:
        return None
    return np.concatenate(pairs)


def _pairs_multiplied(x: Expr, reader: _Reader) -> Array:
    """Two operands of an einsum meet only where the indices that they share agree."""
    moving = [(arg, labels) for arg, labels in zip(x.args, x.data[0], strict=True) if reader.layer.name in arg.layers]
    shared = tuple(label for label in moving[0][1] if label in moving[1][1])
    units = np.concatenate([_contracted(reader.read(arg), labels, shared) for arg, labels in moving], -1)
    return pairs_within(_distinct(units.reshape(math.prod(units.shape[:-1]), -1)))


def colour(units: int, pairs: Array) -> Array:
    """A colour for each unit, different at the two ends of every pair. Greedy, in linear time."""
    later, earlier = pairs.max(1), pairs.min(1)
    neighbours = earlier[np.argsort(later, kind="stable")].tolist()
    colours, start = [0] * units, 0
    for unit, end in enumerate(np.cumsum(np.bincount(later, minlength=units)).tolist()):
        taken = 0
        for neighbour in neighbours[start:end]:
            taken |= 1 << colours[neighbour]
        colours[unit], start = (~taken & (taken + 1)).bit_length() - 1, end
    return np.array(colours)
