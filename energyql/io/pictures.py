"""Layers as pictures, and grids of them."""

import math

import numpy as np

from energyql.language.spec import Layer, Spec

_CELL_PIXELS = 64


def picture_shape(layer: Layer) -> tuple[int, ...] | None:
    """[height, width] or [3, height, width], if the layer can be seen as a picture."""
    shape, side = tuple(n for n in layer.shape if n != 1), math.isqrt(layer.size)
    if len(shape) == 2 or (len(shape) == 3 and shape[0] == 3):
        return shape
    return (side, side) if len(shape) == 1 and side * side == layer.size and not layer.columns else None


def pictured(spec: Spec) -> Layer:
    layers = [spec.layers[name] for name in spec.named("visible") or spec.modelled]
    return max(layers, key=lambda layer: (picture_shape(layer) is not None, layer.size))


def grid(values: np.ndarray, layer: Layer, ends: tuple[float, float] | None = None) -> np.ndarray:
    """Rows of a layer as one image, from black to white between the `ends`; by default, those of its unit."""
    low, high = ends or layer.bounds or ((-1, 1) if layer.unit == "spin" else (0, (layer.states or 0) - 1))
    low, high = (low, high) if high > low else (values.min(), values.max())
    levels = np.rint(255 * (values - low) / max(high - low, 1e-30)).clip(0, 255).astype(np.uint8)
    shape = picture_shape(layer)
    # A layer that is no picture is shown as one row of pixels for each sample.
    tiles = levels.reshape(len(levels), -1, *shape[-2:]) if shape else levels.reshape(1, 1, len(levels), -1)
    zoom = max(1, _CELL_PIXELS // min(tiles.shape[2:])) if shape else 4
    tiles = np.pad(tiles.repeat(zoom, 2).repeat(zoom, 3), ((0, 0), (0, 0), (1, 1), (1, 1)), constant_values=96)
    columns = math.ceil(math.sqrt(len(tiles)))
    tiles = np.pad(tiles, ((0, -len(tiles) % columns), (0, 0), (0, 0), (0, 0)), constant_values=96)
    _, channels, height, width = tiles.shape
    whole = (
        tiles.reshape(-1, columns, channels, height, width)
        .transpose(0, 3, 1, 4, 2)
        .reshape(-1, columns * width, channels)
    )
    return whole if channels == 3 else whole[..., 0]
