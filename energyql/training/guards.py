"""What keeps a net's energy one that chains can sample. None of it moves a model that already is the data's density."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from energyql.energy.state import State, align
from energyql.energy.target import Target
from energyql.planning.layout import Layout
from energyql.sampling.chart import Chart
from energyql.sampling.sweep import draw_factorised

# Deviations above the data's median energy at which a chain counts for half, and the least deviation, in nats a unit.
_LAG, _LEAST_SPREAD = 2.0, 0.15
# Deviations below it at which a row counts for half, and a normal deviation in median absolute ones.
_SUNK, _DEVIATION = 5.0, 1.48
# An update checks that many paths from noise to the data, between a share of noise from the second number up and the
# third times that. There the energy must fall by the last number times the log of the volume.
_PATHS, _NEAREST, _STRIDE, _STEEPNESS = 16, 0.3, 0.75, 1.5
# How many deviations from the data the energy must have begun to rise, and in how many directions an update checks.
_FAR, _RAYS = 20.0, 32


def unconfined(layout: Layout) -> list[str]:
    """The visible layers that only a net may be holding in."""
    layers = [layout.spec.layers[name] for name in layout.sliding if layout.neural]
    return [layer.name for layer in layers if (layer.role, layer.unit) == ("visible", "real") and not layer.bounds]


def leak(layout: Layout, state: State, names: Sequence[str], generator: torch.Generator) -> Tensor:
    """How much the energy fails to rise along rays far from the data. It is zero wherever Z is safely finite."""
    state = state.select(torch.arange(_RAYS, device=state.like.device).repeat(2) % state.rows)
    chart = Chart(state, names)
    centre, spread = chart.broad()
    rays = torch.randn(_RAYS, centre.shape[1], generator=generator, dtype=centre.dtype, device=centre.device)
    rays = _FAR * spread * rays / rays.square().mean(1, keepdim=True).sqrt()
    near, far = (
        Target(layout)
        .potential(chart.placed(state, centre + torch.cat([rays, 4 * rays]), {}), layout.collapsed)
        .view(2, -1)
    )
    return torch.relu((near - far) / (3 * _FAR) + 0.5).mean()


def without_laggards(data: Tensor, chains: Tensor, size: int, paired: bool) -> Tensor:
    """[rows]: the data's energies less the chains', leaving out chains that are still descending from noise.

    Raising their energy teaches nothing, and has no end. Both sides are weighed by the same function of the energy.
    A chain that is `paired` with a row shares its label. They get one weight, or a label with many laggards would sink.
    """
    with torch.no_grad():
        # Medians, so that a few rows that run away cannot widen the window and follow it.
        middle = data.median(0)[0]
        spread = (_DEVIATION * (data - middle).abs().median(0)[0]).clamp(min=max(1, _LEAST_SPREAD * size))
        own, theirs = (((middle - side) / spread + _LAG).sigmoid() for side in (data, chains))
        own = own * ((data - middle) / spread + _SUNK).sigmoid()
    if paired:
        return own * theirs * (data - chains)
    return own * theirs.mean() / own.mean() * data - (theirs * chains).mean()


def plateau(layout: Layout, data: State, generator: torch.Generator) -> Tensor:
    """How much the energy fails to fall on the way from noise to a row, faster than the volume shrinks.

    Where it does not, noise is a stable phase, and chains that start there stay. The true density has no such place.
    """
    count, device = min(data.rows, _PATHS), data.like.device
    rows = data.select(torch.arange(count, device=device).repeat(2))
    with torch.no_grad():
        noise = draw_factorised(
            Target(layout), rows.select(torch.arange(count, device=device)), generator, [*layout.sliding]
        )
        outer = (_NEAREST + 1.2 * (1 - _NEAREST) * torch.rand(count, generator=generator, device=device)).clamp(max=1)
        shares = torch.cat([outer, outer * _STRIDE]).to(data.like)
    mixed = {
        n: rows[n].lerp(noise[n].repeat(2, *[1] * (rows[n].dim() - 1)), align(shares, rows[n])) for n in layout.sliding
    }
    hidden = [name for name in layout.collapsed if layout.spec.layers[name].role == "hidden"]
    far, near = Target(layout).potential(rows.replace(mixed), hidden).view(2, -1)
    size = sum(layout.spec.layers[name].size for name in layout.sliding)
    return torch.relu(near - far - _STEEPNESS * size * math.log(_STRIDE)).mean()
