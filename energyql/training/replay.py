"""Persistent chains on continuous layers, which gradients alone cannot carry from one mode to another.

In few dimensions they jump there, with a Metropolis test. In many they wait in a buffer, and some restart from noise.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from energyql.energy.state import State, align
from energyql.energy.target import Target, conditioned
from energyql.io.checkpoint import prefixed, under
from energyql.language import expr
from energyql.language.expr import Expr
from energyql.ops.gait import AT_REST
from energyql.planning import symbolic
from energyql.planning.symbolic import given, minus, plus, times
from energyql.sampling.chart import Chart
from energyql.sampling.kernel import metropolis
from energyql.sampling.sweep import draw_factorised
from energyql.sampling.taped import landscape
from energyql.training import chains
from energyql.training.task import Knobs, Task

# A jump's proposal: this share from a Gaussian that many times as wide as the batch, the rest near one of its rows.
_BROAD_SHARE, _BROAD_WIDTH = 0.25, 3.0
_BANDWIDTHS = (0.03, 0.1, 0.3)
CENTRES = 128
_MOST_CLASSES = 1000


def _log_proposal(points: Tensor, centres: Tensor, bandwidth: float) -> Tensor:
    size = points.shape[1]
    near = (torch.cdist(points, centres).square() / (-2 * bandwidth**2)).logsumexp(1)
    near = near + math.log((1 - _BROAD_SHARE) / len(centres)) - size * math.log(bandwidth)
    far = points.square().sum(1) / (-2 * _BROAD_WIDTH**2) + math.log(_BROAD_SHARE) - size * math.log(_BROAD_WIDTH)
    return torch.logaddexp(near, far)


def proposal(data: State, names: Sequence[str]) -> dict[str, Tensor]:
    """In the chart: the data's middle and spread, and in those units the rows that jumps aim near."""
    chart = Chart(data, names)
    centres = chart.point(data)[:CENTRES]
    middle, spread = centres.mean(0), centres.std(0, keepdim=True).maximum(1e-3 * chart.broad()[1])
    return {"'middle": middle, "'spread": spread, "'centres": (centres - middle) / spread}


def written_jump(old: Expr, count: int, potential: Callable[[Expr], Expr]) -> Expr:
    """`jumped` for a tape, from that point of the chart. The `proposal`, with that many centres, is given."""
    middle, spread, centres = given("'middle", old.size), given("'spread", old.size), given("'centres", count, old.size)
    bandwidth, noise = symbolic.one_of(expr.const(_BANDWIDTHS), old), symbolic.special("normal", old.shape, old)
    near = plus(symbolic.one_of(centres, old), times(bandwidth, noise))
    proposed = symbolic.choice(symbolic.chance(expr.const(_BROAD_SHARE), old), expr.scale(noise, _BROAD_WIDTH), near)

    def log_weight(unit: Expr, point: Expr) -> Expr:
        gaps = [minus(unit, centres), unit]
        squares = (expr.scale(expr.reduce("sum", times(gap, gap), [-1]), -0.5) for gap in gaps)
        parts = [
            plus(
                expr.apply("div", square, times(width, width)),
                expr.scale(expr.apply("log", width), -old.size),
                expr.const(math.log(share)),
            )
            for square, width, share in zip(
                squares, (bandwidth, expr.const(_BROAD_WIDTH)), ((1 - _BROAD_SHARE) / count, _BROAD_SHARE), strict=True
            )
        ]
        return expr.apply("neg", plus(potential(point), expr.reduce("logsumexp", expr.concat(parts, 0))))

    new = plus(middle, times(proposed, spread))
    ratio = minus(log_weight(proposed, new), log_weight(expr.apply("div", minus(old, middle), spread), old))
    return symbolic.choice(symbolic.chance(expr.apply("exp", ratio), old), new, old)


def jumped(task: Task, data: State, update: int, target: Target, state: State) -> State:
    """One independence Metropolis step. The layers that are summed out are stale until the next sweep."""
    names, generator = target.layout.sliding, task.generator
    land = landscape(target, state, names, target.layout.collapsed)
    if data.rows < 2:
        return state
    (middle, spread, centres), old = proposal(data, names).values(), land.chart.point(state)
    bandwidth = _BANDWIDTHS[update % len(_BANDWIDTHS)]
    noise = torch.randn(old.shape, generator=generator, dtype=old.dtype, device=old.device)
    picked = torch.rand(len(old), 1, generator=generator, device=old.device)
    near = centres[(picked[:, 0] / (1 - _BROAD_SHARE) * len(centres)).long() % len(centres)] + bandwidth * noise
    proposed = torch.where(picked < 1 - _BROAD_SHARE, near, _BROAD_WIDTH * noise)
    new = torch.addcmul(middle, proposed, spread)
    before, after = (land.fly(point, spread, AT_REST, generator).potential for point in (old, new))
    odds = _log_proposal(torch.cat([(old - middle) / spread, proposed]), centres, bandwidth).view(2, -1)
    return land.chart.placed(state, metropolis(before - after + odds[0] - odds[1], new, old, generator)[0], {})


def _slots(task: Task, held: State, rows: Tensor) -> tuple[Tensor, int]:
    """A place in the buffer for each chain, and the buffer's size. A chain always meets the same held values."""
    layers, device = [held.unit(name).layer for name in held], task.like.device
    classes = math.prod(layer.width if layer.categorical and layer.size == 1 else math.inf for layer in layers)
    if classes > _MOST_CLASSES:
        return rows.to(device), len(task.data)
    each, code = max(held.rows, task.buffer // int(classes)), torch.zeros((), dtype=torch.long, device=device)
    for layer in layers:
        code = code * layer.width + held[layer.name][:, 0]
    first = torch.randint(each, (), generator=task.generator, device=device)
    return code * each + (first + torch.arange(held.rows, device=device)) % each, int(classes) * each


def replayed(task: Task, knobs: Knobs, held: State, rows: Tensor) -> tuple[Target, State]:
    """Chains from the buffer, advanced and put back. They are given the `held` layers."""
    target, state = conditioned(held, {})
    (slots, size), buffer = _slots(task, held, rows), under("replay", task.store)
    state = draw_factorised(target, state, task.generator)
    if buffer.keys() != {*target.layout.free, "'used"} or len(buffer["'used"]) != size:
        buffer = {name: state[name].new_zeros(size, *state[name].shape[1:]) for name in target.layout.free}
        buffer["'used"] = torch.zeros(size, dtype=torch.bool, device=slots.device)
        task.store |= prefixed("replay", buffer)
    old = buffer["'used"][slots] & (
        torch.rand(len(slots), generator=task.generator, device=slots.device) >= task.restart
    )
    state = state.replace(
        {n: torch.where(align(old, state[n]), buffer[n][slots], state[n]) for n in target.layout.free}
    )
    state = chains.advanced(task, "chains", target, state, knobs.steps)
    buffer["'used"].index_fill_(0, slots, True)
    for name in target.layout.free:
        buffer[name][slots] = state[name]
    return target, state
