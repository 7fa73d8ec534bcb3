"""Laying an assembler's steps out in a tile's memory."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from energyql.language.expr import Array, Expr, ShapeError
from energyql.ops import instructions as ops
from energyql.ops.assembler import LANES, Assembler, Buffer, Step
from energyql.ops.rewrites import MOST_NUMBERS


@dataclass(frozen=True)
class Program:
    code: Array
    tables: Array
    # The expressions to evaluate: inputs with their places, and weights, which `packing` reorders once joined. Its
    # index past their end stands for zero.
    inputs: list[tuple[Expr, Buffer]]
    weights: list[Expr]
    packing: Array
    # Where the roots and the caller's own leaves lie, and at which instruction each segment ends.
    places: dict[Expr, int]
    ends: list[int]
    # Sums over chains: for each, its owner, where in that each of its floats belongs or -1, and where it lies.
    totals: list[tuple[Expr, Array, int]]
    memory: int
    # About how many vector operations each segment takes.
    work: list[int]


def _allocate(steps: list[Step], lasting: list[Buffer]) -> int:
    """Give each buffer an address, reusing those of its size that are no longer read. Returns the floats in all."""
    last_read = {buffer: number for number, step in enumerate(steps) for buffer in (step.a, step.b)}
    free: dict[int, list[int]] = {}
    top, kept = 0, set(lasting)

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
            if last_read[buffer] == number and buffer not in kept:
                free.setdefault(buffer.size, []).append(buffer.address)
        if step.out.address < 0:
            place(step.out)
    return top


def _work(step: Step) -> int:
    sizes = step.details
    if step.op in (ops.MIX, ops.OUTER):
        return 20 + sizes["size"] * sizes["sites"] * (8 + sizes["channels"] * sizes["taps"])
    return 20 + 8 * max(step.out.size, step.a.size)


def assemble(segments: Sequence[Sequence[Expr]], own: Sequence[Expr], moving: Collection[str]) -> Program | None:
    """Each segment computes its roots, and may be run again and again after those before it. None if no tape can.

    Whatever depends on the `moving` layers is computed on the tape. The caller itself writes the leaves in `own`.
    """
    assembler, ends = Assembler(own, moving), []
    try:
        for segment in segments:
            for root in segment:
                assembler.buffer(root)
            ends.append(len(assembler.steps))
    except ShapeError:
        return None
    named = {x: assembler.buffers[x] for x in (*own, *(root for segment in segments for root in segment))}
    needed, numbers = set(named.values()), list[int]()
    for number, step in reversed(list(enumerate(assembler.steps))):
        if step.out in needed:
            needed |= {step.a, step.b}
            numbers.insert(0, number)
    steps, segment_of = [assembler.steps[number] for number in numbers], np.searchsorted(ends, numbers, "right")
    made = {step.out: segment for step, segment in zip(steps, segment_of, strict=True)}
    inputs = [(x, buffer) for x, buffer in assembler.inputs if buffer in needed]
    carried = [
        b for step, now in zip(steps, segment_of, strict=True) for b in (step.a, step.b) if made.get(b, now) < now
    ]
    totals = [buffer for *_, buffer in assembler.totals.values()]
    # The totals come last and together, to be cleared at once.
    for buffer in totals:
        buffer.address = 0
    lasting = [b for b in (*named.values(), *(buffer for _, buffer in inputs), *carried) if b not in totals]
    memory = _allocate(steps, lasting)
    # An outer product reads whole blocks of outputs.
    memory += max((step.details["sites"] for step in steps if step.op == ops.OUTER), default=0) * LANES * LANES
    if memory > MOST_NUMBERS * LANES:
        return None
    for buffer in totals:
        buffer.address, memory = memory, memory + buffer.size * LANES
    code: Any = np.zeros(len(steps), ops.INSTRUCTION)
    for record, step in zip(code, steps, strict=True):
        places = {"op": step.op, "out": step.out.address, "a": step.a.address, "b": step.b.address}
        for key, value in (places | step.details).items():
            record[key] = value
    packing = np.concatenate(assembler.packing)
    return Program(
        code=code,
        tables=np.concatenate(assembler.tables),
        inputs=inputs,
        weights=list(assembler.weights),
        packing=np.where(packing < 0, sum(weight.size for weight in assembler.weights), packing).astype(np.uint32),
        places={x: buffer.address for x, buffer in named.items()},
        ends=[int((segment_of <= number).sum()) for number in range(len(segments))],
        totals=[(owner, index, buffer.address) for owner, index, buffer in assembler.totals.values()],
        memory=memory,
        work=[
            sum(_work(s) for s, now in zip(steps, segment_of, strict=True) if now == n) for n in range(len(segments))
        ],
    )
