"""Drawing states from probabilities for scoring, so that a row scores the same in every batch and every call.

The noise is SplitMix64 (Steele, Lea, Flood 2014), seeded by the row's own cells.
"""

import zlib
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from energyql.energy.state import State, repeat_rows
from energyql.io.cells import take
from energyql.io.data import Dataset, Masks
from energyql.io.values import Column

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
# Equal rows get equal draws, so their errors do not average out. A row of few cells, which is likely to recur, is
# therefore drawn several times: about this many cells in all.
_CELLS_A_ROW = 256
_MOST_DRAWS = 64


def _mixed(words: np.ndarray) -> np.ndarray:
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(words ^ (words >> np.uint64(31)))


def _noise(cells: Tensor, name: str, rows: np.ndarray, units: np.ndarray) -> Tensor:
    """Uniform from 0 to 1, at those places. The layer's name keeps two layers with equal cells independent."""
    # Adding zero turns -0.0 into 0.0.
    bits = (cells.detach().cpu().float().nan_to_num(-1.0) + 0.0).numpy().view(np.uint32)
    steps = _GOLDEN * np.arange(1, bits.shape[1] + 1, dtype=np.uint64)
    seeds = _mixed(np.einsum("ru,u->r", bits, _mixed(steps) | np.uint64(1)) + np.uint64(zlib.crc32(name.encode())))
    return torch.from_numpy((_mixed(seeds[rows] + steps[units]) >> np.uint64(40)).astype(np.float32) / 2**24)


def draws_a_row(data: Dataset) -> int:
    cells = sum(column.layer.size for column in data.columns.values() if column.fractional)
    return max(1, min(_MOST_DRAWS, _CELLS_A_ROW // cells)) if cells else 1


def _drawn(means: Tensor, column: Column, rows: Tensor, draws: int) -> Tensor:
    """[rows * draws, shape]. A cell's draws are spread evenly over the noise's range."""
    spin = column.layer.unit == "spin"
    chances = ((means + 1) / 2 if spin else means).flatten(1)
    # Most cells of a picture are black or white, and need no noise.
    own, units = ((chances > 0) & (chances < 1)).nonzero().T
    noise = _noise(take(column.cells, rows), column.layer.name, own.cpu().numpy(), units.cpu().numpy()).to(means)
    shifts = torch.arange(draws, device=means.device) / draws
    on = chances.clamp(0, 1)[:, None].repeat(1, draws, 1)
    on[own, :, units] = ((noise[:, None] + shifts) % 1 < chances[own, units, None]).to(on)
    on = on.view(-1, *column.layer.shape)
    return 2 * on - 1 if spin else on


def binarised_batches(data: Dataset, base: State) -> Iterator[tuple[State, Masks]]:
    """Each row comes `draws_a_row` times in succession."""
    draws = draws_a_row(data)
    fractional = {name: column for name, column in data.columns.items() if column.fractional}
    for positions in data.spans(base.energy.spec, draws):
        state, masks = data.batch(base, positions)
        states = {name: _drawn(state[name], own, data.index[positions], draws) for name, own in fractional.items()}
        yield state.repeat(draws).replace(states), {name: repeat_rows(mask, draws) for name, mask in masks.items()}
