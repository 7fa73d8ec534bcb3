"""Starting the weights of a `missing=drop` layer at the factors that its cells' covariances show.

Small random weights are a saddle, and a unit that few rows have is updated too seldom to leave it.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from energyql.energy.state import State
from energyql.evaluation.sparse import Sparse, stored
from energyql.io.data import Dataset
from energyql.planning.families import Bipartite
from energyql.training.initial import LEANING, STORED_ROWS, moments_of, starting_values
from energyql.training.optimiser import plain_matrix

_MOST_FACTORS, _MOST_NUMBERS = 32, 2**24
_LEAST_VARIANCE = 0.01


def _standardised(base: State, data: Dataset, parts: Bipartite) -> tuple[Any, Tensor]:
    """The stored cells' features as a block matrix [rows, features], and the deviations that they were divided by."""
    from scipy.sparse import bsr_array

    layer, model = parts.visible, Sparse(parts, base)
    mean = base.like.new_zeros(layer.size, layer.width)
    deviation = mean + 1
    if layer.kind.discrete:
        moments = moments_of(base, data, layer.name)
        mean, variance = (x.expand(1, *layer.feature_shape).reshape(mean.shape).to(mean) for x in moments[:2])
        deviation = variance.clamp(min=_LEAST_VARIANCE).sqrt()
    blocks, units, lengths = list[Tensor](), [], [torch.zeros(1, dtype=torch.long)]
    order = torch.randperm(len(data), generator=torch.Generator().manual_seed(0))
    for rows in order.split(max(1, STORED_ROWS // layer.width)):
        cells = stored(data, layer.name, rows, base.like)
        features = model.unit_at(cells.units).feature(cells.values).view(-1, layer.width)
        blocks.append(((features - mean[cells.units]) / deviation[cells.units]).float().cpu())
        units.append(cells.units.int().cpu())
        lengths.append(cells.rows.bincount(minlength=len(rows)).cpu())
        if sum(map(torch.numel, blocks)) > _MOST_NUMBERS:
            break
    arrays = torch.cat(blocks)[:, None], torch.cat(units), torch.cat(lengths).cumsum(0).int()
    return bsr_array(tuple(x.numpy() for x in arrays), (len(arrays[2]) - 1, mean.numel())), deviation.view(-1)


def _leading(cells: Any, scale: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Eigenvalues and vectors of the scaled sums of products, less their diagonal, which holds each cell's noise."""
    from scipy.sparse.linalg import LinearOperator, eigsh

    cells = cells.tocsr()
    diagonal = np.bincount(cells.indices, cells.data**2, len(scale))

    def product(vector: np.ndarray) -> np.ndarray:
        vector = (scale * vector).astype(np.float32)
        # Adding the identity keeps the operator from vanishing where no two cells share a row.
        return np.asarray(scale * (cells.T @ (cells @ vector) - diagonal * vector) + vector / scale)

    start = np.random.default_rng(0).normal(size=len(scale))
    values, vectors = eigsh(LinearOperator((len(scale),) * 2, product), count, which="LA", v0=start, tol=0.1)
    return values - 1, vectors


def _loadings(cells: Any, most: int) -> np.ndarray:
    """[features, factors], each over the root of one plus its strength, as hidden units echo what they pass on."""
    width, lengths = cells.blocksize[1], np.diff(cells.indptr)
    # A long row counts as an average one, or it would be a factor by itself.
    weights = np.minimum(1, lengths.mean() / lengths.clip(min=1))
    cells.data *= np.sqrt(weights, dtype=np.float32).repeat(lengths)[:, None, None]
    scale = (np.bincount(cells.indices, minlength=cells.shape[1] // width).repeat(width) + LEANING) ** -0.5
    strengths, vectors = _leading(cells, scale, most)
    # With random signs the cells keep their sizes and lose their factors, which shows how strong chance is.
    cells.data *= np.random.default_rng(0).choice(np.array([-1, 1], np.int8), (len(cells.data), 1, 1))
    chance = abs(_leading(cells, scale, 1)[0][0])
    real = strengths > 1.1 * chance + 0.01
    strengths = np.sqrt(strengths[real] ** 2 - chance**2)
    meeting = max(1, (weights * lengths) @ (lengths - 1)) / max(1, int(lengths.sum())) ** 2
    return np.asarray(scale[:, None] * vectors[:, real] * np.sqrt(strengths / (1 + strengths) / meeting))


@torch.no_grad()
def factored_start(base: State, data: Dataset, parts: Bipartite, open_names: Collection[str]) -> dict[str, Tensor]:
    """As `starting_values`, with the weight too if the units suit."""
    values, (visible, hidden, coupling) = starting_values(base, data, open_names), parts
    matrix, most = plain_matrix(coupling), min(_MOST_FACTORS, hidden.size - 1, visible.feature.size - 1)
    suits = hidden.unit in ("binary", "spin") and (visible.unit == "gaussian" or visible.switch or visible.states)
    if not (suits and most and matrix and matrix.name in open_names):
        return values
    base = base.with_params({**base.params, **values})
    cells, deviation = _standardised(base, data, parts)
    loadings = torch.from_numpy(_loadings(cells, most)).to(base.like) / deviation[:, None]
    unit = base.unit(hidden.name)
    mean = unit.mean(unit.natural()).reshape(-1, 1)
    spread = ((1 - mean) * (mean + (hidden.unit == "spin"))).clamp(min=_LEAST_VARIANCE).sqrt()
    # Each factor is shared among all hidden units, in a direction that leaves the visible means where they are.
    random = torch.randn(hidden.size, loadings.shape[1], generator=torch.Generator().manual_seed(0)).to(base.like)
    weight = loadings @ (torch.linalg.qr(torch.cat([mean / spread, random], 1))[0][:, 1:] / spread).T
    noise = base.params[matrix.name]
    return values | {matrix.name: noise + (weight if matrix.a == visible.name else weight.T).reshape(noise.shape)}
