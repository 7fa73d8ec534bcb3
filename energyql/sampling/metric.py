"""Learning the shape of a target from how positions and gradients change along trajectories.

With A and B the second moments of those changes, the covariance S that solves S B S = A is exact for a Gaussian from
any points at all, and is blind to the distance between modes, or between the means of different rows.
"""

import math

import torch
from torch import Tensor

from energyql.sampling.kernel import Aux

# Coordinates up to which the metric is a full matrix.
LARGEST_DENSE = 128
# The first updates only rescale each coordinate, from few moves.
_DIAGONAL_UPDATES, _FEW_MOVES = 3, 16
# After that many updates, each counts for less.
_BOLD_UPDATES, _LATER_SHARE = 8, 0.25
_MOST_CHANGE = 30.0


def first_metric(spread: Tensor) -> Aux:
    """`factor` maps unit coordinates to the chart's: a scale for each, or a matrix."""
    return {"factor": spread, "moves": torch.zeros(()), "reshaped": torch.zeros(()), "reach": torch.ones(())}


def _power(matrix: Tensor, exponent: float, limit: float = math.inf) -> tuple[Tensor, Tensor]:
    """That power of a positive matrix, and its eigenvalues."""
    values, vectors = torch.linalg.eigh(matrix)
    values = (values.clamp(min=1e-30) ** exponent).clamp(1 / limit, limit)
    return (vectors * values) @ vectors.T, values


def _dense_change(moved: Tensor, pushed: Tensor, count: float, share: float) -> tuple[Tensor, Tensor]:
    # Few moves leave the off-diagonal entries noisy, so they are shrunk.
    doubt = 0.2 * (len(moved) / count) ** 2
    moved, pushed = (square + doubt * square.diagonal().diag() for square in (moved, pushed))
    root = _power(moved, 0.5)[0]
    return _power(root @ _power(root @ pushed @ root, -0.5)[0] @ root, share / 2, _MOST_CHANGE)


def learn_metric(aux: Aux, moved: Tensor, pushed: Tensor, dense: bool) -> float:
    """Add each chain's change in position and in gradient. Returns the change in log step that keeps acceptance."""
    size, updates = moved.shape[1], int(aux["reshaped"])
    dense = dense and 1 < size <= LARGEST_DENSE and updates >= _DIAGONAL_UPDATES
    changes = torch.stack([moved, pushed.nan_to_num(0, 0, 0)]).double()
    squares = changes.mT @ changes if dense else changes.square().sum(1)
    fresh = not aux["moves"] or aux["squares"].shape != squares.shape
    aux["squares"] = squares if fresh else aux["squares"] + squares
    count = float(aux["moves"]) * (not fresh) + len(moved)
    aux["moves"] = torch.tensor(count)
    if count < (3 * size + _FEW_MOVES if dense else _FEW_MOVES) * (1 if updates < _BOLD_UPDATES else 8):
        return 0.0
    (first, second), share, factor = aux["squares"], 1.0 if updates < _BOLD_UPDATES else _LATER_SHARE, aux["factor"]
    aux["moves"], aux["reshaped"] = torch.zeros(()), aux["reshaped"] + 1
    spread = first.diagonal() if dense else first
    if dense and (spread > 0).all() and (second.diagonal() > 0).all():
        change, scales = _dense_change(first, second, count, share)
        aux["factor"] = ((factor if factor.dim() == 3 else factor.diag_embed()).double() @ change).to(factor.dtype)
        reach = torch.linalg.eigvalsh(torch.linalg.solve(change, torch.linalg.solve(change, first).T))[-1]
    elif not dense and spread.any():
        scales = (first / second).nan_to_num(1.0).pow(share / 4).clamp(1 / _MOST_CHANGE, _MOST_CHANGE)
        aux["factor"], reach = factor * scales.to(factor.dtype), (first / scales**2).max()
        scales = scales[spread > 0]
    else:
        return 0.0
    # Two independent draws lie the root of 2 deviations apart.
    aux["reach"] = (reach / count / 2).sqrt().float().cpu()
    # The error of a trajectory grows as the sum of (step / width)^4.
    widths = scales ** (1 / share)
    return float((widths.pow(-4).sum() / (widths / scales).pow(-4).sum()).log()) / 4
