"""Objectives that match the gradient of the log density, and so need neither Z nor chains."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from energyql.energy.state import State, align, row_sum
from energyql.energy.terms import slope
from energyql.sampling.chart import Chart, free_sum
from energyql.training import continuous
from energyql.training.phases import free_energy
from energyql.training.task import Task

# Coordinates up to which the Laplacian is exact; above, one random direction estimates it (Hutchinson).
_EXACT_TRACE = 4


def plain_chart(data: State, names: Sequence[str]) -> Chart:
    """A chart of the values themselves. That of a Gaussian unit's features would move with its parameters."""
    return Chart(data.with_params({}), names)


def score_matching(data: State, names: Sequence[str], spread: Tensor, generator: torch.Generator) -> Tensor:
    """[rows]: Hyvärinen's loss, in a chart scaled by `spread`, so that neither bounds nor units bias it."""
    chart = plain_chart(data, names)
    shift = data.like.new_zeros(data.rows, sum(chart.sizes)).requires_grad_()
    values, stretch = chart.features(chart.point(data) + shift * spread)
    gradient = slope(free_energy(data.replace(values)) - free_sum(stretch, None), shift, True)
    size = shift.shape[1]
    if size <= _EXACT_TRACE:
        directions = torch.eye(size, dtype=shift.dtype, device=shift.device)
    else:
        directions = 2 * torch.randint(2, (1, *shift.shape), generator=generator, device=shift.device) - 1
    laplacian = sum(row_sum(slope(gradient * each, shift, True) * each) for each in directions)
    return row_sum(gradient.square()) / 2 - laplacian


def denoising(data: State, deviations: dict[str, Tensor], generator: torch.Generator) -> Tensor:
    """[rows]: how far the gradient at a noisy row is from pointing back to it (Vincent 2011).

    Each row is used twice, with opposite noise, which cancels most of the variance at small levels.
    """
    noises = {}
    for name in deviations:
        noise = torch.randn(data[name].shape, generator=generator, dtype=data.like.dtype, device=data.like.device)
        noises[name] = torch.stack([noise, -noise], 1).flatten(0, 1).requires_grad_()
    twice = data.with_rows(dict(data.repeat(2)), 2 * data.rows)
    scales = {name: deviation.expand_as(data[name]).repeat_interleave(2, 0) for name, deviation in deviations.items()}
    total = free_energy(twice.replace({name: twice[name] + scales[name] * noise for name, noise in noises.items()}))
    errors = [row_sum((slope(total, noise, True) - noise.detach()).square()) for noise in noises.values()]
    return torch.stack(errors).sum(0).view(-1, 2).mean(1) / 2


class Scores:
    def __init__(self, task: Task) -> None:
        self.task, spec = task, task.energy.spec
        self.names = [name for name in spec.named("visible") if name not in task.predict]

    @functools.cached_property
    @torch.no_grad()
    def _spread(self) -> Tensor:
        """Of the data, in score matching's chart."""
        rows = continuous.some_rows(self.task.base(), self.task.whole)[0]
        rows = continuous.smoothed(rows, self.task.smoothing, torch.Generator(rows.like.device).manual_seed(0))
        spread = plain_chart(rows, self.names).point(rows).std(0, correction=0)
        return torch.where(spread > 0, spread, 1)

    def loss(self, data: State, method: str) -> Tensor:
        task = self.task
        if method == "score_matching":
            return score_matching(data, self.names, self._spread, task.generator)
        if isinstance(task.levels, dict):
            return denoising(data, task.levels, task.generator)
        level = data[task.noise][:, 0] if task.noise else task.levels.expand(data.rows)
        return denoising(data, {name: align(level, data[name]) for name in self.names}, task.generator)
