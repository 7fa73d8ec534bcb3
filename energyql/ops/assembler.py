"""Expressions to the steps of a tape. What moves is computed there; all else is an input, given by the caller."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from energyql.language import expr
from energyql.language.expr import REARRANGING, Array, Expr
from energyql.ops import instructions as ops
from energyql.ops.rewrites import MOST_NUMBERS, shared, simpler, weight_of
from energyql.planning.derivative import in_order
from energyql.planning.symbolic import RANDOM

LANES = 16


@dataclass(eq=False)
class Buffer:
    size: int
    address: int = -1


@dataclass(eq=False)
class Step:
    op: int
    out: Buffer
    a: Buffer
    b: Buffer
    details: dict[str, int] = field(default_factory=dict)


def _lists(keys: Array, entries: Array, count: int) -> Array:
    """A table of `count` lists: where each starts, and then the rows of `entries` grouped by key."""
    width = entries.size // max(1, len(keys))
    starts = count + 1 + width * np.concatenate([[0], np.cumsum(np.bincount(keys, minlength=count))])
    return np.concatenate([starts, entries[np.argsort(keys, kind="stable")].reshape(-1)])


def _taps(wide: Sequence[int], narrow: Sequence[int], window: Sequence[int], stride: int, padding: int) -> Array:
    """[3, links]: each site of a convolution's output, the site of its input, and the tap that joins them."""
    expr.check_size([math.prod(narrow), math.prod(window)], 16 * MOST_NUMBERS)
    sites, taps = (np.indices(shape).reshape(len(shape), -1) for shape in (narrow, window))
    reached = sites[:, :, None] * stride - padding + taps[:, None]
    site, tap = np.nonzero(((reached >= 0) & (reached < np.array(wide)[:, None, None])).all(0))
    return np.stack([site, np.ravel_multi_index(tuple(reached[:, site, tap]), tuple(wide)), tap])


class Assembler:
    def __init__(self, own: Sequence[Expr], moving: Collection[str]) -> None:
        self.moving, self.steps = moving, list[Step]()
        self.buffers = {leaf: Buffer(leaf.size) for leaf in own}
        self.inputs: list[tuple[Expr, Buffer]] = []
        self.weights: dict[Expr, int] = {}
        self.tables, self.packing = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        self.zero, self.packed = expr.const(0), dict[Any, int]()
        self.products: dict[Expr, tuple[Step, Expr, Array, Sequence[int]]] = {}
        self.totals: dict[Any, tuple[Expr, Array, Buffer]] = {}

    def moves(self, x: Expr) -> bool:
        return not x.layers.isdisjoint(self.moving)

    def buffer(self, root: Expr) -> Buffer:
        for x in in_order([root], lambda x: x not in self.buffers and self.moves(x) and bool(x.args)):
            if x not in self.buffers:
                expr.check_size([x.size], MOST_NUMBERS)
                self.buffers[x] = self._compute(x)
        if root not in self.buffers:
            self.buffers[root] = Buffer(root.size)
            self.inputs.append((root, self.buffers[root]))
        return self.buffers[root]

    def _emit(self, op: int, size: int, a: Buffer, b: Buffer | None = None, table: Array | None = None) -> Buffer:
        b = b or a
        details = {"size": size, "a_step": LANES * (a.size > 1), "b_step": LANES * (b.size > 1)}
        if table is not None:
            details["table"] = sum(map(len, self.tables))
            self.tables.append(table.reshape(-1))
        self.steps.append(Step(op, Buffer(size), a, b, details))
        return self.steps[-1].out

    def _operand(self, x: Expr, like: Expr) -> Buffer:
        """One number serves every element as it is."""
        while x.op == "broadcast" and x.args[0].size == 1:
            x = x.args[0]
        return self.buffer(x if x.size in (1, like.size) else expr.broadcast(x, like.shape))

    def _reduced(self, op: int, x: Expr, places: Array, size: int) -> Buffer:
        return self._emit(op, size, self.buffer(x), table=_lists(places.reshape(-1), np.arange(x.size) * LANES, size))

    def _compute(self, x: Expr) -> Buffer:
        first = x.args[0]
        if x.op == "add" and (fused := self._with_bias(x)):
            return fused
        if x.op in ops.ELEMENTWISE or x.op == "slope":
            op = ops.SLOPE + ops.ELEMENTWISE.index(x.data) if x.op == "slope" else ops.ELEMENTWISE.index(x.op)
            operands = [self._operand(arg, x) for arg in x.args]
            if op > ops.LESS or max(operand.size for operand in operands) < x.size:
                operands[-1] = self.buffer(expr.broadcast(x.args[-1], x.shape))
            return self._emit(op, x.size, operands[0], operands[-1])
        if x.op in ("reshape", "detach") or (x.op == "sum" and x.size == first.size):
            return self.buffer(first)
        if x.op in REARRANGING:
            index = expr.rearranged(x, expr.positions(first)[..., None]).reshape(-1)
            same = x.size == first.size and np.array_equal(index, np.arange(x.size))
            return (
                self.buffer(first) if same else self._emit(ops.GATHER, x.size, self.buffer(first), table=index * LANES)
            )
        if x.op in ("sum", "peak"):
            places = np.broadcast_to(np.expand_dims(expr.positions(x), x.data), first.shape)
            return self._reduced(ops.SUM if x.op == "sum" else ops.PEAK, first, places, x.size)
        if x.op == "scatter":
            return self._reduced(ops.SUM, first, x.data, x.size)
        if x.op in ("total", "outer"):
            return self._total(x)
        if x.op in (*RANDOM, "choose", "solve"):
            return self._draw(x)
        if (position := weight_of(x)) is None:
            return self.buffer(simpler(x))
        return self._product(x, position) if x.op == "einsum" else self._convolution(x)

    def _with_bias(self, x: Expr) -> Buffer | None:
        """A product plus one number for each of its outputs, as one instruction."""
        product, bias = self.buffer(x.args[0]), x.args[1]
        if x.args[0] not in self.products:
            return None
        step = self.steps[-1] if self.steps else None
        if not step or step.op != ops.MIX or step.out is not product or step.b is not self.buffers[self.zero]:
            return None
        if x.size != product.size or bias.shape != (step.details["size"], *[1] * (len(x.shape) - 1)):
            return None
        # The plain product is dropped later, unless something else reads it.
        self.steps.append(Step(ops.MIX, Buffer(x.size), step.a, self.buffer(bias), step.details | {"b_step": LANES}))
        return self.steps[-1].out

    def _pack(self, weight: Expr, layout: Array) -> int:
        """Where the weight starts, in blocks of sixteen outputs. Past the last block, outputs are taken one by one."""
        key = weight, layout.shape, hash(layout.tobytes())
        if key not in self.packed:
            self.packed[key] = sum(map(len, self.packing))
            layout = layout + self.weights.setdefault(weight, sum(known.size for known in self.weights))
            whole = len(layout) // LANES * LANES
            self.packing += [_blocks(layout[:whole]), layout[whole:].reshape(-1), np.full(-layout.size % LANES, -1)]
        return self.packed[key]

    def _mix(self, x: Expr, source: Buffer, weight: Expr, layout: Array, links: Array, order: Sequence[int]) -> Buffer:
        """`layout` is the weight's positions as [outputs, taps, channels], and `links` are sites, sources and taps.

        `order` takes the axes of `x` to those of the result, which has the outputs first.
        """
        (outputs, taps, channels), sites = layout.shape, x.size // len(layout)
        table = _lists(links[0], np.stack([links[1] * LANES, links[2]], 1), sites)
        out, step = self._emit(ops.MIX, x.size, source, self.buffer(self.zero), table), self.steps[-1]
        step.details |= {"size": outputs, "sites": sites, "channels": channels, "taps": taps}
        step.details |= {"weights": self._pack(weight, layout), "a_step": source.size // channels * LANES}
        self.products[x] = step, weight, layout, order
        self.buffers[product := expr.node("mix", [x], tuple(x.shape[axis] for axis in order))] = out
        return self.buffer(expr.permute(product, np.argsort(order).tolist()))

    def _convolution(self, x: Expr) -> Buffer:
        (source, weight), back = x.args, x.op == "conv_back"
        wide, narrow = (x, source) if back else (source, x)
        links = _taps(wide.shape[1:], narrow.shape[1:], weight.shape[2:], *x.data)
        layout = expr.positions(weight).reshape(*weight.shape[:2], -1).transpose((1, 2, 0) if back else (0, 2, 1))
        return self._mix(
            x, self.buffer(source), weight, layout, links[[1, 0, 2]] if back else links, range(len(x.shape))
        )

    def _product(self, x: Expr, position: int) -> Buffer:
        a, weight, left, right = x.args[1 - position], x.args[position], x.data[0][1 - position], x.data[0][position]
        inner, sites, outputs = shared(left, right), shared(left, x.data[1]), shared(right, x.data[1])
        count = math.prod(a.shape[left.index(label)] for label in sites)
        layout = expr.positions(weight).transpose([right.index(label) for label in outputs + inner])
        source = self.buffer(expr.permute(a, [left.index(label) for label in inner + sites]))
        links = np.stack([np.arange(count), np.arange(count), np.zeros(count, np.int64)])
        order = [x.data[1].index(label) for label in outputs + sites]
        return self._mix(x, source, weight, layout.reshape(-1, 1, a.size // count), links, order)

    def _total(self, x: Expr) -> Buffer:
        """Add a gradient, summed over the chains, to its owner's: an input, or the weight of a product."""
        gradient, owner = x.args
        if x.op == "total":
            source, index, details = self.buffer(gradient), np.arange(owner.size), {"size": owner.size}
            op, pulled = ops.TOTAL, source
        else:
            step, owner, layout, order = self.products[owner]
            op, source, pulled, details = ops.OUTER, step.a, self.buffer(expr.permute(gradient, order)), step.details
            index = _blocks(np.pad(layout, ((0, -len(layout) % LANES), (0, 0), (0, 0)), constant_values=-1))
        made = owner, index, Buffer(-(-len(index) // LANES))
        out = self.totals.setdefault((owner, hash(index.tobytes())), made)[2]
        self.steps.append(Step(op, out, source, pulled, dict(details)))
        return out

    def _draw(self, x: Expr) -> Buffer:
        """The first argument only ties a random number to the segment that it is drawn in."""
        first = self.buffer(x.args[0])
        if x.op in ("uniform", "normal"):
            # They come four vectors at a time.
            self._emit(ops.UNIFORM if x.op == "uniform" else ops.NORMAL, x.size, first).size += -x.size % 4
        elif x.op == "counts":
            # The running sums and four vectors of uniforms follow the counts.
            self._emit(ops.COUNTS, x.size, first, self.buffer(x.args[1])).size += x.size + 4
        elif x.op == "solve":
            # Cholesky's factor follows the result.
            self._emit(ops.SOLVE, x.size, first, self.buffer(x.args[1])).size += x.size**2
        elif x.op == "half_normal":
            self._emit(ops.HALF_NORMAL, x.size, first)
        else:
            self._emit(ops.CHOOSE, x.size, first, self.buffer(x.args[1]))
            self.steps[-1].details["channels"] = x.shape[-1]
        return self.steps[-1].out


def _blocks(layout: Array) -> Array:
    return layout.reshape(-1, LANES, *layout.shape[1:]).transpose(0, 2, 3, 1).reshape(-1)
