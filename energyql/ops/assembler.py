"""Expressions to a tape. What moves is computed there; all else is an input, which the caller evaluates."""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from energyql.language import expr
from energyql.language.expr import REARRANGING, Array, Expr, Labels, ShapeError
from energyql.ops import instructions as ops
from energyql.planning.derivative import in_order

LANES = 16
# The most numbers that a tile may hold; each takes 64 bytes for each thread.
_MOST_NUMBERS = 2**21
_LARGEST_POWER = 64


@dataclass(eq=False)
class Buffer:
    size: int
    address: int = -1


@dataclass(eq=False)
class _Step:
    op: int
    out: Buffer
    a: Buffer
    b: Buffer
    details: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Program:
    code: Array
    tables: Array
    # The expressions to evaluate: inputs with their places, and weights, which `packing` reorders once joined.
    inputs: list[tuple[Expr, Buffer]]
    weights: list[Expr]
    packing: Array
    # For each root, its place and how many instructions it needs.
    results: list[tuple[int, int]]
    position: int
    memory: int
    # About how many vector operations a run takes.
    work: int


def _lists(keys: Array, entries: Array, count: int) -> Array:
    """A table of `count` lists: where each starts, and then the rows of `entries` grouped by key."""
    width = entries.size // max(1, len(keys))
    starts = count + 1 + width * np.concatenate([[0], np.cumsum(np.bincount(keys, minlength=count))])
    return np.concatenate([starts, entries[np.argsort(keys, kind="stable")].reshape(-1)])


def _taps(wide: Sequence[int], narrow: Sequence[int], window: Sequence[int], stride: int, padding: int) -> Array:
    """[3, links]: each site of a convolution's output, the site of its input, and the tap that joins them."""
    expr.check_size([math.prod(narrow), math.prod(window)], 16 * _MOST_NUMBERS)
    sites, taps = (np.indices(shape).reshape(len(shape), -1) for shape in (narrow, window))
    reached = sites[:, :, None] * stride - padding + taps[:, None]
    site, tap = np.nonzero(((reached >= 0) & (reached < np.array(wide)[:, None, None])).all(0))
    return np.stack([site, np.ravel_multi_index(tuple(reached[:, site, tap]), tuple(wide)), tap])


class _Assembler:
    def __init__(self, position: Expr, moving: Collection[str]) -> None:
        self.moving, self.steps = moving, list[_Step]()
        self.buffers = {position: Buffer(position.size)}
        self.inputs: list[tuple[Expr, Buffer]] = []
        self.weights: dict[Expr, int] = {}
        self.tables, self.packing = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        self.zero = expr.const(0)

    def moves(self, x: Expr) -> bool:
        return not x.layers.isdisjoint(self.moving)

    def buffer(self, root: Expr) -> Buffer:
        for x in in_order([root], lambda x: x not in self.buffers and self.moves(x) and bool(x.args)):
            if x not in self.buffers:
                expr.check_size([x.size], _MOST_NUMBERS)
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
        self.steps.append(_Step(op, Buffer(size), a, b, details))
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
            if op > ops.DIV or max(operand.size for operand in operands) < x.size:
                operands[-1] = self.buffer(expr.broadcast(x.args[-1], x.shape))
            return self._emit(op, x.size, operands[0], operands[-1])
        if x.op == "reshape" or (x.op == "sum" and x.size == first.size):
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
        if x.op in ("conv", "conv_back") and not x.args[1].layers:
            return self._convolution(x)
        return self._einsum(x) if x.op == "einsum" else self.buffer(_simpler(x))

    def _with_bias(self, x: Expr) -> Buffer | None:
        """A product plus one number for each of its outputs, as one instruction."""
        product, bias = self.buffer(x.args[0]), x.args[1]
        step = self.steps[-1] if self.steps else None
        if not step or step.op != ops.MIX or step.out is not product or step.b is not self.buffers[self.zero]:
            return None
        if x.size != product.size or bias.shape != (step.details["size"], *[1] * (len(x.shape) - 1)):
            return None
        # The plain product is dropped later, unless something else reads it.
        self.steps.append(_Step(ops.MIX, Buffer(x.size), step.a, self.buffer(bias), step.details | {"b_step": LANES}))
        return self.steps[-1].out

    def _mix(self, x: Buffer, weight: Expr, layout: Array, links: Array, sites: int) -> Buffer:
        """`layout` is the weight's positions as [outputs, taps, channels]; `links` are sites, sources and taps."""
        outputs, taps, channels = layout.shape
        layout = layout + self.weights.setdefault(weight, sum(known.size for known in self.weights))
        whole = outputs // LANES * LANES
        table = _lists(links[0], np.stack([links[1] * LANES, links[2]], 1), sites)
        out = self._emit(ops.MIX, outputs * sites, x, self.buffer(self.zero), table)
        self.steps[-1].details |= {"size": outputs, "sites": sites, "channels": channels, "taps": taps}
        self.steps[-1].details |= {"weights": sum(map(len, self.packing)), "a_step": x.size // channels * LANES}
        blocks = layout[:whole].reshape(-1, LANES, taps, channels).transpose(0, 2, 3, 1)
        self.packing += [blocks.reshape(-1), layout[whole:].reshape(-1), np.zeros(-layout.size % LANES, np.int64)]
        return out

    def _convolution(self, x: Expr) -> Buffer:
        (source, weight), back = x.args, x.op == "conv_back"
        wide, narrow = (x, source) if back else (source, x)
        links = _taps(wide.shape[1:], narrow.shape[1:], weight.shape[2:], *x.data)
        layout = expr.positions(weight).reshape(*weight.shape[:2], -1).transpose((1, 2, 0) if back else (0, 2, 1))
        return self._mix(self.buffer(source), weight, layout, links[[1, 0, 2]] if back else links, x.size // x.shape[0])

    def _einsum(self, x: Expr) -> Buffer:
        operands, output = list(zip(x.args, x.data[0], strict=True)), x.data[1]
        sizes = {label: n for arg, labels in operands for label, n in zip(labels, arg.shape, strict=True)}
        if len(operands) > 2:
            return self.buffer(_first_pair_joined(operands, output, sizes))
        (a, left), (b, right) = sorted(operands * (3 - len(operands)), key=lambda pair: not self.moves(pair[0]))
        inner, sites, outputs = _shared(left, right), _shared(left, output), _shared(right, output)
        if (
            b.layers
            or sorted(left) != sorted(inner + sites)
            or sorted(right) != sorted(inner + outputs)
            or (set(inner) & set(output) or len(set(left)) < len(left) or len(set(right)) < len(right))
        ):
            return self.buffer(_multiplied_out(operands, output, sizes))
        count = math.prod(sizes[label] for label in sites)
        layout = expr.positions(b).transpose([right.index(label) for label in outputs + inner])
        source = self.buffer(expr.permute(a, [left.index(label) for label in inner + sites]))
        links = np.stack([np.arange(count), np.arange(count), np.zeros(count, np.int64)])
        product = expr.node("mix", [a], tuple(sizes[label] for label in outputs + sites))
        self.buffers[product] = self._mix(source, b, layout.reshape(-1, 1, a.size // count), links, count)
        return self.buffer(expr.permute(product, [(outputs + sites).index(label) for label in output]))


def _shared(labels: Labels, others: Labels) -> Labels:
    return tuple(label for label in labels if label in others)


def _first_pair_joined(operands: list[tuple[Expr, Labels]], output: Labels, sizes: dict[int, int]) -> Expr:
    """The same contraction with one operand fewer, from the pair whose result is smallest."""
    options = []
    for pair in itertools.combinations(range(len(operands)), 2):
        rest = [operand for number, operand in enumerate(operands) if number not in pair]
        own = tuple(dict.fromkeys(operands[pair[0]][1] + operands[pair[1]][1]))
        kept = _shared(own, (*output, *(label for _, labels in rest for label in labels)))
        options.append((math.prod(sizes[label] for label in kept), pair, kept, rest))
    _, pair, kept, rest = min(options, key=lambda option: option[:2])
    return expr.einsum([(expr.einsum([operands[number] for number in pair], kept), kept), *rest], output)


def _multiplied_out(operands: list[tuple[Expr, Labels]], output: Labels, sizes: dict[int, int]) -> Expr:
    order = (*output, *(label for label in sizes if label not in output))
    expr.check_size([sizes[label] for label in order], _MOST_NUMBERS)
    grid = np.indices([sizes[label] for label in order], sparse=True)
    parts = [expr.take(x, expr.positions(x)[tuple(grid[order.index(n)] for n in labels)]) for x, labels in operands]
    product = parts[0] if len(parts) == 1 else expr.apply("mul", *parts)
    return expr.reduce("sum", product, range(len(output), len(order)))


def _power(x: Expr, n: int) -> Expr:
    if n < 2:
        return x if n == 1 else expr.apply("div", expr.const(1), _power(x, -n)) if n else expr.const(1)
    half = _power(x, n // 2)
    square = expr.apply("mul", half, half)
    return expr.apply("mul", square, x) if n % 2 else square


def _simpler(x: Expr) -> Expr:
    """An operation that has no instruction, in terms of those that do."""
    first, last = x.args[0], x.args[-1]
    if x.op == "neg":
        return expr.scale(first, -1)
    if x.op == "pow" and last.op == "const" and last.size == 1:
        power = float(last.data.item())
        if power.is_integer() and abs(power) <= _LARGEST_POWER:
            return expr.broadcast(_power(first, int(power)), x.shape)
    # A logarithm cannot serve a negative base, which whole exponents allow.
    if x.op == "pow" and (last.layers or (last.op == "const" and (last.data % 1).all())):
        return expr.apply("exp", expr.apply("mul", last, expr.apply("log", first)))
    if x.op == "logsumexp":
        peak = expr.node("peak", [first], x.shape, x.data)
        below = expr.apply("sub", first, expr.reshape(peak, np.expand_dims(expr.positions(x), x.data).shape))
        return expr.apply("add", peak, expr.apply("log", expr.reduce("sum", expr.apply("exp", below), x.data)))
    if x.op == "concat":
        places = np.split(expr.positions(x), np.cumsum([arg.shape[x.data] for arg in x.args[:-1]]), x.data)
        total, *rest = (expr.node("scatter", [a], x.shape, p.reshape(-1)) for a, p in zip(x.args, places, strict=True))
        for part in rest:
            total = expr.apply("add", total, part)
        return total
    raise ShapeError(f"a tape has no '{x.op}'")


def _allocate(steps: list[_Step], lasting: list[Buffer]) -> int:
    """Give each buffer an address, reusing those of its size that are no longer read. Returns the floats in all."""
    last_read = {buffer: number for number, step in enumerate(steps) for buffer in (step.a, step.b)}
    free: dict[int, list[int]] = {}
    top = 0

    def place(buffer: Buffer) -> None:
        nonlocal top
        spare = free.get(buffer.size)
        buffer.address, top = (spare.pop(), top) if spare else (top, top + buffer.size * LANES)

    for buffer in dict.fromkeys(lasting):
        place(buffer)
    for number, step in enumerate(steps):
        # Only an elementwise step may write over its operands.
        if step.op >= ops.MIX and step.out.address < 0:
            place(step.out)
        for buffer in dict.fromkeys([step.a, step.b]):
            if last_read[buffer] == number and buffer not in lasting:
                free.setdefault(buffer.size, []).append(buffer.address)
        if step.out.address < 0:
            place(step.out)
    return top


def assemble(position: Expr, roots: Sequence[Expr], moving: Collection[str]) -> Program | None:
    """The roots in turn, as functions of `position` and other `moving` leaves; None if no tape can hold them."""
    assembler = _Assembler(position, moving)
    try:
        ends = [(assembler.buffer(root), len(assembler.steps)) for root in roots]
    except ShapeError:
        return None
    needed, numbers = {buffer for buffer, _ in ends}, list[int]()
    for number, step in reversed(list(enumerate(assembler.steps))):
        if step.out in needed:
            needed |= {step.a, step.b}
            numbers.append(number)
    steps = [assembler.steps[number] for number in numbers[::-1]]
    inputs = [(x, buffer) for x, buffer in assembler.inputs if buffer in needed]
    start = assembler.buffers[position]
    memory = _allocate(steps, [start, *(buffer for buffer, _ in ends), *(buffer for _, buffer in inputs)])
    if memory > _MOST_NUMBERS * LANES:
        return None
    code: Any = np.zeros(len(steps), ops.INSTRUCTION)
    for record, step in zip(code, steps, strict=True):
        places = {"op": step.op, "out": step.out.address, "a": step.a.address, "b": step.b.address}
        for key, value in (places | step.details).items():
            record[key] = value
    return Program(
        code=code,
        tables=np.concatenate(assembler.tables),
        inputs=inputs,
        weights=list(assembler.weights),
        packing=np.concatenate(assembler.packing).astype(np.uint32),
        results=[(buffer.address, sum(number < end for number in numbers)) for buffer, end in ends],
        position=start.address,
        memory=memory,
        work=sum(20 + step.out.size * (8 + step.a.size // max(1, step.out.size)) for step in steps)
        + int((code["size"] * code["sites"] * code["channels"] * code["taps"]).sum()),
    )
