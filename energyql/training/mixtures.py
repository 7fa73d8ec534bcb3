"""Expectation-maximisation for Gaussian and categorical columns that are independent given a hidden category.

It works on plain probabilities, in float64, on standardised columns. All categories share one covariance.
"""

import itertools
import math
from collections.abc import Callable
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
# An infinite ridge leaves the numbers uncorrelated, so that one category is the independent marginals.
_RIDGES = (1e-4, 1e-3, 0.01, 0.03, 0.1, 0.3, 1.0, math.inf)
_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)
_FOLDS = 3
_RESTARTS = 4
# Fits that only choose the size and the ridge stop at this gain for each cell of the emptiest column, or after so many
# accelerated steps.
_ROUGH_GAIN = 3e-3
_ROUGH_STEPS = 8
# The longest extrapolation, in plain steps. A column that has one cell in a thousand needs about that many.
_LONGEST_STRIDE = 3000.0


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

    def of(self, categories: Tensor) -> "Fit":
        return Fit(self.log_prior[categories], self.means[categories], self.precision, self.log_shares[categories])

    def padded(self, count: int) -> "Fit":
        """With that many categories, the spare ones not in use."""
        numbers = torch.arange(count, device=self.log_prior.device)
        spare = self.of(numbers.clamp(max=len(self.log_prior) - 1))
        return spare._replace(log_prior=spare.log_prior.masked_fill(numbers >= len(self.log_prior), UNUSED))


class Sums(NamedTuple):
    """Averages over rows: of each category's weight, numbers and marks, and of the numbers' outer product."""

    mass: Tensor
    numbers: Tensor
    marks: Tensor
    squares: Tensor
    # The share of rows in which each pair of numbers is present.
    present: Tensor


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
    numbers = weighted.view(count, len(fit.means), size).sum(0)
    there = (~rows.missing).double()
    present = there.T @ (there * shares.sum(1, keepdim=True))
    return joint.logsumexp(1), Sums(shares.sum(0), numbers, shares.T @ rows.marks, squares, present)


def _inverse(covariance: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(covariance)
    floor = _CONDITION * float(values.max()) if len(values) else 0.0
    inverse: Tensor = vectors / values.clamp(min=floor) @ vectors.T
    return inverse


def maximise(sums: Sums, owners: Tensor, count: float, ridge: float) -> Fit:
    """For data of that many rows. `ridge` shrinks the correlations: in complete data, by a factor of 1 + ridge."""
    prior, overall = _PRIOR_ROWS / count, sums.marks.sum(0) + 0.5 / count
    means = sums.numbers / (sums.mass[:, None] + prior)
    cross = means.T @ sums.numbers
    covariance = sums.squares - cross - cross.T + means.T @ (means * sums.mass[:, None])
    # Filled cells bring the last step's shrinkage with them, so a pair gets more only as far as it is present.
    shrinkage = (1 + (ridge * sums.present).nan_to_num(math.inf)).fill_diagonal_(1)
    covariance = covariance / shrinkage + 1e-3 * prior * torch.eye(len(covariance)).to(covariance)
    marks = sums.marks + prior * overall / within_units(overall, owners)
    log_shares = (marks / within_units(marks, owners)).log()
    return Fit(sums.mass.log().clamp(min=UNUSED), means, _inverse(covariance), log_shares)


def _coordinates(fit: Fit) -> list[Tensor]:
    """In these, the steps of EM lie nearly on a line."""
    return [fit.log_prior.exp(), fit.means, torch.linalg.inv(fit.precision), fit.log_shares.exp()]


def _extrapolated(fits: list[Fit], owners: Tensor, longest: float) -> tuple[Fit, float]:
    """Where three fits in succession are heading, and the stride that leads there. Its covariance is positive."""
    start, middle, end = map(_coordinates, fits)
    steps = [b - a for a, b in zip(start, middle, strict=True)]
    bends = [c - b - step for b, c, step in zip(middle, end, steps, strict=True)]
    step_size, bend_size = (math.sqrt(sum(float(x.square().sum()) for x in part)) for part in (steps, bends))
    stride = min(longest, max(1.0, step_size / (bend_size + 1e-300)))
    prior, means, covariance, shares = (
        a + 2 * stride * step + stride**2 * bend for a, step, bend in zip(start, steps, bends, strict=True)
    )
    if stride > 1 and torch.linalg.cholesky_ex(covariance)[1]:
        return _extrapolated(fits, owners, max(1.0, stride / 2))
    # EM never revives a probability of zero, so none falls by more than a tenth at once.
    prior = prior.maximum(end[0] / 10)
    shares = shares.maximum(end[3] / 10)
    log_shares = (shares / within_units(shares, owners)).log()
    return Fit((prior / prior.sum()).log(), means, _inverse(covariance), log_shares), stride


def accelerated(fit: Fit, step: Callable[[Fit], tuple[float, Fit]], owners: Tensor) -> tuple[Fit, float]:
    """One step of SQUAREM (Varadhan, Roland 2008), and how much it changed the mean log-likelihood.

    `step` gives a fit's mean log-likelihood, and the fit after one step of EM. Alone, those close only as much of the
    gap to the optimum as the share of a column that is present.
    """
    before, once = step(fit)
    between, twice = step(once)
    longest = _LONGEST_STRIDE
    while True:
        guess, stride = _extrapolated([fit, once, twice], owners, longest)
        after, result = step(guess)
        # A stride of one is two plain steps, which are always safe.
        if after >= between or stride == 1:
            return result, abs(after - before)
        longest = max(1.0, stride / 4)


def cells_present(rows: Rows) -> Tensor:
    """For each number and each mark: how many rows have a cell in its column."""
    return torch.cat([(~rows.missing).double().sum(0), within_units(rows.marks.sum(0), rows.owners)])


def fewest(present: Tensor) -> float:
    """Of those counts, leaving out empty columns."""
    return float(present[present > 0].min()) if present.any() else 1.0


def _fitted(rows: Rows, size: int, ridge: float, generator: torch.Generator) -> Fit:
    """From centres that k-means++ picks."""
    points, count = torch.cat([rows.numbers, rows.marks], 1), len(rows.weights)
    distances = points.new_ones(count, 0)
    for _ in range(size):
        far = distances.amin(1) if distances.shape[1] else torch.ones_like(rows.weights)
        centre = points[torch.multinomial(far * rows.weights + 1e-12, 1, generator=generator)]
        distances = torch.cat([distances, (points - centre).square().sum(1, keepdim=True)], 1)
    shares = (distances / (-0.2 * distances.amin(1).mean() - 1e-9)).softmax(1) / count
    squares = rows.numbers.T @ rows.numbers / count
    # The zeros that stand for missing numbers would narrow their columns.
    squares = squares + rows.missing.double().mean(0).diag()
    sums = Sums(shares.sum(0), shares.T @ rows.numbers, shares.T @ rows.marks, squares, torch.ones_like(squares))
    fit = maximise(sums, rows.owners, count, 1.0)

    def step(fit: Fit) -> tuple[float, Fit]:
        scores, sums = expect(fit, rows)
        return float(scores @ rows.weights / rows.weights.sum()), maximise(sums, rows.owners, count, ridge)

    enough = _ROUGH_GAIN * fewest(cells_present(rows)) / count
    for _ in range(_ROUGH_STEPS):
        fit, gain = accelerated(fit, step, rows.owners)
        if gain < enough:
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
    return best.padded(most), ridge
