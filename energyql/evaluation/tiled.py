"""Posterior means on a tape, straight from the user's array. `posterior_means` is the reference."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from energyql import ops
from energyql.energy.state import State
from energyql.evaluation.variational import ITERATIONS
from energyql.io.data import Dataset
from energyql.io.feed import feed, read, reading
from energyql.language import expr
from energyql.language.expr import Expr, ShapeError
from energyql.ops.program import Program, assemble
from energyql.planning import symbolic
from energyql.planning.depth import is_belief_network
from energyql.planning.layout import Layout
from energyql.planning.symbolic import GIVEN, given, plus, times
from energyql.planning.written import Features, Writer, can_list
from energyql.sampling.taped import loaded
from energyql.sampling.tiled import can_tile, moves

# For fewer rows, packing a large model's weights takes longer than torch's products.
_FEWEST_ROWS, _FEW_PRODUCTS = 64, 2**15


class _Means(NamedTuple):
    program: Program
    route: Any
    cells: dict[str, Expr]
    values: dict[str, Tensor]


def _means(writer: Writer, layout: Layout, data: Features, method: str | None) -> Features:
    plan = layout.elimination()
    if can_tile(layout) and {*layout.summed} == {*layout.free}:
        return writer.phase(layout, data, layout.summed).features
    if method == "mean_field" and is_belief_network(layout):
        return writer.upward(layout, data)
    if method == "mean_field" and can_tile(layout):
        return writer.mean_field(layout, data, ITERATIONS)
    if method == "mean_field" or not (plan and not plan.gaussian and can_list(layout.spec, plan.enumerated)):
        raise ShapeError("a tape has no such posterior")
    rest = layout.structure.layout([*plan.summed, *layout.barren], layout.barren)
    if plan.summed and not can_tile(rest):
        raise ShapeError("a tape cannot sum those layers out")
    whole, phases = writer.listed(rest, data, plan.enumerated)
    chances = [expr.apply("exp", symbolic.minus(whole, phase.free_energy)) for phase in phases]
    return {n: plus(*(times(p, x.features[n]) for p, x in zip(chances, phases, strict=True))) for n in layout.free}


def _assembled(layout: Layout, data: Dataset, names: Sequence[str], method: str | None) -> _Means | None:
    from energyql.ops.rounds import STILL

    writer, cells = Writer(layout.structure), {n: given(n, *column.layer.shape) for n, column in data.columns.items()}
    means = _means(writer, layout, {n: read(column, cells[n], False) for n, column in data.columns.items()}, method)
    layers = [layout.spec.layers[name] for name in names]
    roots = symbolic.merged([means[n.name] if n.categorical else symbolic.value_of(n, means[n.name]) for n in layers])
    program = assemble([roots], [*cells.values()], {GIVEN})
    if program is None:
        return None
    values = {name: torch.tensor(value, dtype=torch.float32)[None] for name, value in writer.values.items()}
    return _Means(program, STILL._replace(end=program.ends[0], results=moves(program, roots)), cells, values)


def tiled_means(
    base: State, data: Dataset, names: Sequence[str], method: str | None, corrections: Mapping[str, Tensor]
) -> dict[str, Tensor] | None:
    """In the units of x. None where no tape serves."""
    spec = base.energy.spec
    absent = [name for name in spec.modelled if name not in data.columns]
    if method == "sampled" or data.has_unknowns or not names or not {*names} <= {*absent} or torch.is_grad_enabled():
        return None
    layout = base.energy.structure.layout(absent, set(absent).difference(names))
    worthwhile = len(data) >= _FEWEST_ROWS or layout.size[1] < _FEW_PRODUCTS * len(data)
    if not (worthwhile and ops.tuned(base.like.device, base.like.dtype)):
        return None
    if (key := ("means", method, tuple(names), reading(data))) not in layout.derived:
        layout.derived[key] = None
        with contextlib.suppress(ShapeError):
            layout.derived[key] = _assembled(layout, data, names, method)
    if layout.derived[key] is None:
        return None
    from energyql.ops import rounds

    program, route, cells, values = layout.derived[key]
    if method == "mean_field" and layout.structure.parents:
        corrected = {f"recognition/{n}": x + corrections[n] if n in corrections else x for n, x in base.params.items()}
        base = base.with_params({**base.params, **corrected})
    tape, shapes = loaded(program, base, values), [spec.layers[name].feature for name in names]
    targets = {name: program.places[x] for name, x in cells.items()}
    out = torch.empty(len(data), sum(x.size for x in shapes), dtype=torch.float32)
    for span, tables, index in feed(data, targets, data.index[:, None]):
        rows = rounds.NO_ROWS._replace(tables=tables, index=index.reshape(1, -1), out=out.numpy()[span])
        rounds.rounds(tape, route, rows, program.memory, program.work[0])
    parts = out.split([x.size for x in shapes], 1) if len(shapes) > 1 else [out]
    return {x.data: part.contiguous().view(-1, *x.shape) for x, part in zip(shapes, parts, strict=True)}
