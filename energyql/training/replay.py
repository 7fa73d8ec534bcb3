"""Persistent chains on continuous layers, which gradients alone cannot carry from one mode to another.

In few dimensions they jump there, with a Metropolis test. In many they wait in a buffer, and some restart from noise.
"""

import math

import torch
from torch import Tensor

from energyql.energy.state import State, align
from energyql.energy.target import Target, conditioned
from energyql.io.checkpoint import prefixed, under
from energyql.ops.gait import AT_REST
from energyql.sampling.chart import Chart
from energyql.sampling.kernel import metropolis
from energyql.sampling.sweep import draw_factorised
from energyql.sampling.taped import landscape
from energyql.training import chains
from energyql.training.task import Knobs, Task

# A jump's proposal: this share from a Gaussian that many times as wide as the batch, the rest near one of its rows.
_BROAD_SHARE, _BROAD_WIDTH = 0.25, 3.0
_BANDWIDTHS = (0.03, 0.1, 0.3)
_MOST_CENTRES = 128
_MOST_CLASSES = 1000


def _log_proposal(points: Tensor, centres: Tensor, bandwidth: float) -> Tensor:
    size = points.shape[1]
    near = (torch.cdist(points, centres).square() / (-2 * bandwidth**2)).logsumexp(1)
    near = near + math.log((1 - _BROAD_SHARE) / len(centres)) - size * math.log(bandwidth)
    far = points.square().sum(1) / (-2 * _BROAD_WIDTH**2) + math.log(_BROAD_SHARE) - size * math.log(_BROAD_WIDTH)
    return torch.logaddexp(near, far)


def jumped(task: Task, data: State, update: int, target: Target, state: State) -> State:
    """One independence Metropolis step. The layers that are summed out are stale until the next sweep."""
    names, generator = target.layout.sliding, task.generator
    land = landscape(target, state, names, target.layout.collapsed)
    if data.rows < 2 or not all(name in data for name in names):
        return state
    old, centres = land.chart.point(state), Chart(data, names).point(data)[:_MOST_CENTRES]
    middle, spread = centres.mean(0), centres.std(0, keepdim=True).maximum(1e-3 * land.chart.broad()[1])
    centres, bandwidth = (centres - middle) / spread, _BANDWIDTHS[update % len(_BANDWIDTHS)]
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
