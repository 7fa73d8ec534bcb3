"""Expectation-maximisation for Gaussian and categorical columns that are independent given a hidden category.

It works on plain probabilities, in float64, on standardised columns. All categories share one covariance.
"""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

# Categories that are not in use get this log probability.
UNUSED = -60.0
# Each category's mean and shares are drawn towards the data's by that many imagined rows.
_PRIOR_ROWS = 1.0
# The least variance in any direction, as a share of the greatest. Weights in float32 can hold no more.
_CONDITION = 2e-5
_RIDGES, _SIZES = (1e-4, 1e-3, 0.01, 0.03, 0.1, 0.3, 1.0), (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)
_FOLDS, _ROUNDS, _RESTARTS = 3, 25, 4


@dataclass(frozen=True)
class Rows:
    # Standardised numbers, and one-hot categories side by side. Both are 0 where a cell is missing.
    numbers: Tensor
    missing: Tensor
    marks: Tensor
    weights: Tensor
    # For each column of `marks`: the unit that it belongs to.
    owners: Tensor

    def __getitem__(self, index: Tensor) -> "Rows":
        return Rows(self.numbers[index], self.missing[index], self.marks[index], self.weights[index], self.owners)


class Fit(NamedTuple):
    log_prior: Tensor
    means: Tensor
    precision: Tensor
    log_shares: Tensor


class Sums(NamedTuple):
    """Averages over rows: of each category's weight, numbers and marks, and of the numbers' outer product."""

    mass: Tensor
    numbers: Tensor
    marks: Tensor
    squares: Tensor


def within_units(values: Tensor, owners: Tensor) -> Tensor:
    """For each column, the sum over the columns of its unit."""
    return values.new_zeros(values.shape).index_add_(-1, owners, values)[..., owners]


def expect(fit: Fit, rows: Rows) -> tuple[Tensor, Sums]:
    """Each row's log-likelihood but for a constant, and the sums with missing numbers filled in."""
    (count, size), most = rows.numbers.shape, int(rows.missing.sum(1).max())
    gap, where = (part[:, :most] for part in rows.missing.sort(dim=1, descending=True, stable=True))
    both = gap[:, :, None] & gap[:, None]
    root = torch.linalg.cholesky(fit.precision[where[:, :, None], where[:, None]] * both + (~gap).diag_embed())
    unsure = torch.cholesky_inverse(root) * both
    residual = (rows.numbers[:, None] - fit.means) * ~rows.missing[:, None]
    pull, places = residual @ fit.precision, where[:, None].expand(-1, len(fit.means), -1)
    residual = residual.scatter_add(2, places, -pull.gather(2, places) @ unsure)
    volume = torch.linalg.slogdet(fit.precision)[1] / 2 - root.diagonal(0, 1, 2).log().sum(1, keepdim=True)
    joint = fit.log_prior + rows.marks @ fit.log_shares.T - (residual * pull).sum(2) / 2 + volume
    shares = joint.softmax(1) * (rows.weights / rows.weights.sum())[:, None]
    filled = (residual + fit.means).flatten(0, 1)
    weighted = filled * shares.reshape(-1, 1)
    pairs, spread = (where[:, :, None] * size + where[:, None]).flatten(), unsure * shares.sum(1)[:, None, None]
    squares = (weighted.T @ filled).flatten().index_add(0, pairs, spread.flatten()).view(size, size)
    return joint.logsumexp(1), Sums(
        shares.sum(0), weighted.view(count, len(fit.means), size).sum(0), shares.T @ rows.marks, squares
    )


def maximise(sums: Sums, owners: Tensor, count: float, ridge: float) -> Fit:
    """For data of that many rows. `ridge` times its own diagonal is added to the covariance."""
    prior, overall = _PRIOR_ROWS / count, sums.marks.sum(0) + 0.5 / count
    means = sums.numbers / (sums.mass[:, None] + prior)
    cross = means.T @ sums.numbers
    covariance = sums.squares - cross - cross.T + means.T @ (means * sums.mass[:, None])
    covariance = covariance + (ridge * covariance.diagonal() + 1e-3 * prior).diag()
    values, vectors = torch.linalg.eigh(covariance)
    floor = _CONDITION * float(values.max()) if len(values) else 0.0
    marks = sums.marks + prior * overall / within_units(overall, owners)
    return Fit(
        sums.mass.log().clamp(min=UNUSED),
        means,
        vectors / values.clamp(min=floor) @ vectors.T,
        (marks / within_units(marks, owners)).log(),
    )


def _fitted(rows: Rows, size: int, ridge: float, generator: torch.Generator) -> Fit:
    """From centres that k-means++ picks."""
    points, count = torch.cat([rows.numbers, rows.marks], 1), len(rows.weights)
    distances = points.new_ones(count, 0)
    for _ in range(size):
        far = distances.amin(1) if distances.shape[1] else torch.ones_like(rows.weights)
        centre = points[torch.multinomial(far * rows.weights + 1e-12, 1, generator=generator)]
        distances = torch.cat([distances, (points - centre).square().sum(1, keepdim=True)], 1)
    shares = (distances / (-0.2 * distances.amin(1).mean() - 1e-9)).softmax(1) / count
    sums = Sums(shares.sum(0), shares.T @ rows.numbers, shares.T @ rows.marks, rows.numbers.T @ rows.numbers / count)
    fit, score = maximise(sums, rows.owners, count, 1.0), -math.inf
    for _ in range(_ROUNDS):
        scores, sums = expect(fit, rows)
        fit, before, score = maximise(sums, rows.owners, count, ridge), score, float(scores.mean())
        if abs(score - before) < 1e-3:
            break
    return fit


def select(rows: Rows, most: int, generator: torch.Generator) -> tuple[Fit, float]:
    """The fit, and its ridge, with the count of categories and the ridge that cross-validation likes best."""
    count, known = len(rows.weights), dict[tuple[int, float], float]()
    fold = torch.randperm(count, generator=generator, device=rows.weights.device) % _FOLDS

    def score(size: int, ridge: float) -> float:
        if (size, ridge) not in known:
            fits = ((_fitted(rows[fold != k], size, ridge, generator), rows[fold == k]) for k in range(_FOLDS))
            known[size, ridge] = sum(float(expect(fit, held)[0] @ held.weights) for fit, held in fits)
        return known[size, ridge]

    size, ridge = 1, _RIDGES[-1]
    if count >= 2 * _FOLDS:
        ridges = _RIDGES if rows.numbers.shape[1] > 1 else _RIDGES[:1]
        ridge, misses = max(ridges, key=lambda ridge: score(1, ridge)), 0
        for larger in itertools.takewhile(
            lambda n: n <= count / 3, sorted({most, *(n for n in _SIZES if n < most)})[1:]
        ):
            size, misses = (larger, 0) if score(larger, ridge) > score(size, ridge) else (size, misses + 1)
            if misses == 3:
                break
        place = ridges.index(ridge)
        ridge = max(ridges[max(0, place - 1) : place + 2], key=lambda ridge: score(size, ridge))
    fits = [_fitted(rows, size, ridge, generator) for _ in range(_RESTARTS if size > 1 else 1)]
    best = max(fits, key=lambda fit: float(expect(fit, rows)[0] @ rows.weights))
    spare = torch.arange(most, device=fold.device).clamp(max=size - 1)
    log_prior = best.log_prior[spare].index_fill(0, torch.arange(size, most, device=fold.device), UNUSED)
    return Fit(log_prior, best.means[spare], best.precision, best.log_shares[spare]), ridge
