"""Sums over one or two continuous units, by the midpoint rule after a sinh, which converges quickly on any tail."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from energyql.energy.state import State, align
from energyql.energy.target import Target
from energyql.errors import InfinitePartitionError
from energyql.evaluation import exact
from energyql.planning.layout import integrable
from energyql.sampling.chart import Chart, free_sum

# Points along an axis, for one and for two axes: the least and the most at first, and the most of all.
_FIRST, _FINEST_FIRST, _MOST = {1: 128, 2: 64}, {1: 4096, 2: 128}, {1: 2**15, 2: 1024}
# In deviations of the starting distribution: how far the first grid reaches, without and with bounds.
_REACH, _BOUNDED_REACH = 1e7, 16.0
# Cells this many nats below the best are left out, and the ends of the first grid must be half as far below.
_NEGLIGIBLE = 25.0
_TOLERANCE = 1e-4
# A sum that is no better than this when the grid is at its finest is left to annealing.
_USABLE = 0.02
_MOST_POINTS = 2**20
# In evaluations of the energy for a row. However small the budget, refusing a sum of fewer would save nothing.
_SHORTEST_ANNEAL = 4096


class Integral(NamedTuple):
    """For each row: the log of the sum, how far off it may be, and the mean features of the wanted layers."""

    log_sum: Tensor
    error: Tensor
    means: dict[str, Tensor]


class _Grid:
    def __init__(self, target: Target, state: State, wanted: Collection[str]) -> None:
        self.target, self.state, self.wanted, self.chart = target, state, wanted, Chart(state, target.layout.sliding)
        self.free, found = self.chart.free(state, target.masks), integrable(target.layout)
        assert found
        masks = {name: mask for name, mask in target.masks.items() if name not in self.chart.units}
        self.given, self.plan = replace(target, layout=found[0], masks=masks), found[1]

    def cells(self, low: Tensor, high: Tensor, count: int) -> tuple[Tensor, dict[str, Tensor]]:
        """[rows, count, ...]: the log mass of each cell between those corners, and its mean features."""
        rows, axes = low.shape
        ticks = (torch.arange(count, dtype=low.dtype, device=low.device) + 0.5) / count
        shares = torch.cartesian_prod(*[ticks] * axes).view(1, -1, axes)
        t, (centre, spread) = torch.lerp(low[:, None], high[:, None], shares).flatten(0, 1), self.chart.broad()
        each, point = count**axes, centre + spread * t.sinh()
        masks = {name: mask.repeat_interleave(each, 0) for name, mask in self.target.masks.items()}
        state = self.chart.placed(self.state.repeat(each), point, masks)
        log_sum, means = exact.summed_out(self.given.repeat(each), state, self.plan, self.wanted)
        free = None if self.free is None else self.free.repeat_interleave(each, 0)
        widths = t.cosh() * spread * (high - low).repeat_interleave(each, 0)
        stretch = widths.log() + self.chart.log_scales() + self.chart.features(point)[1]
        # Along an axis whose cell is held, every point is the same one.
        log_mass = (log_sum + free_sum(stretch, free) - math.log(each)).nan_to_num(-math.inf, math.inf, -math.inf)
        means |= {name: state.feature(name) for name in self.chart.units if name in self.wanted}
        return log_mass.view(rows, *[count] * axes), means

    def first_corner(self) -> Tensor:
        reach = [_REACH if u.support()[1] is None else _BOUNDED_REACH for u in self.chart.units.values()]
        sizes = torch.tensor(self.chart.sizes)
        return torch.tensor(reach).asinh().repeat_interleave(sizes).to(self.state.like).expand(self.state.rows, -1)

    def check_ends(self, log_mass: Tensor) -> None:
        ends = torch.tensor([0, log_mass.shape[1] - 1], device=log_mass.device)
        for axis, open_ended in enumerate(self.first_corner()[0] > math.asinh(2 * _BOUNDED_REACH)):
            leaks = log_mass.index_select(axis + 1, ends).flatten(1).amax(1) > log_mass.flatten(1).amax(1) - 8
            if open_ended and (leaks if self.free is None else leaks & self.free[:, axis]).any():
                names = ", ".join(self.chart.units)
                raise InfinitePartitionError(f"Z is infinite: the energy does not rise in every direction of {names}")


def _narrowed(log_mass: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """The box around the cells that may matter. A narrow mode can hide between them, so peaks are extrapolated."""
    count, axes, hope = log_mass.shape[1], range(1, log_mass.dim()), log_mass.clamp(min=-1e300)
    for axis in axes:
        before, after = (log_mass.roll(shift, axis).clamp(min=-1e300) for shift in (1, -1))
        peak = (log_mass >= before.maximum(after)) & log_mass.isfinite()
        hope = hope + torch.where(peak, (2 * log_mass - before - after) / 8, 0)
    matters = hope > align(log_mass.flatten(1).amax(1), hope) - _NEGLIGIBLE
    along = torch.stack([matters.movedim(axis, 1).reshape(len(hope), count, -1).any(2) for axis in axes], 1).byte()
    first, last = (along.argmax(2) - 1.5).clamp(min=0), (count + 1.5 - along.flip(2).argmax(2)).clamp(max=count)
    return torch.lerp(low, high, first.to(low) / count), torch.lerp(low, high, last.to(low) / count)


def _integrate(grid: _Grid, points: float) -> Integral | None:
    high = grid.first_corner()
    low, (rows, axes) = -high, high.shape
    count = int(min(_FINEST_FIRST[axes], max(_FIRST[axes], (points / rows / 64) ** (1 / axes))))
    before, first = None, True
    while True:
        log_mass, means = grid.cells(low, high, count)
        if first:
            grid.check_ends(log_mass)
        first, total, points = False, log_mass.flatten(1).logsumexp(1), points - log_mass.numel()
        error = torch.full_like(total, math.inf) if before is None else (total - before).abs()
        weights = (log_mass.flatten(1) - total[:, None]).exp()
        # Two grids that both put nearly all the mass in one cell can agree by chance.
        error = error.maximum((weights.amax(1) > 0.3).to(error))
        inner = _narrowed(log_mass, low, high)
        finer = bool(((inner[1] - inner[0]) > 0.6 * (high - low)).all())
        spent = points < log_mass.numel() * 2**axes or (finer and 2 * count > _MOST[axes])
        if error.max() < _TOLERANCE or spent:
            break
        (low, high), before, count = inner, total, count * (2 if finer else 1)
    if not error.max() < _USABLE:
        return None
    for name, mean in means.items():
        mean = mean.expand(weights.numel(), *mean.shape[1:]).unflatten(0, (rows, -1))
        means[name] = torch.where(align(weights, mean) > 0, align(weights, mean) * mean, 0).sum(1)
    return Integral(total, error, means)


def integral(target: Target, state: State, microseconds: float, wanted: Collection[str] = ()) -> Integral | None:
    """The sum over all that is free, unless it has too many dimensions, or needs more work than that."""
    found = integrable(target.layout)
    if found is None:
        return None
    (features, products), state = target.layout.size, exact.in_double(state)
    axes = sum(state.unit(name).layer.size for name in target.layout.sliding)
    each = (0.2 + features / 300 + products / 50_000) * 2 ** found[1].log_states
    points = max(max(microseconds / each, 2**17) / state.rows, _SHORTEST_ANNEAL / 2 ** found[1].log_states)
    if points < 6 * _FIRST[axes] ** axes:
        return None
    parts = []
    for rows in torch.arange(state.rows, device=state.like.device).split(
        max(1, _MOST_POINTS // (16 * _FIRST[axes] ** axes))
    ):
        if (part := _integrate(_Grid(target.select(rows), state.select(rows), wanted), points * len(rows))) is None:
            return None
        parts.append(part)
    means = {name: torch.cat([part.means[name] for part in parts]) for name in parts[0].means}
    return Integral(torch.cat([part.log_sum for part in parts]), torch.cat([part.error for part in parts]), means)
