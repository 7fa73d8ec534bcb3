"""Writing samples and posteriors as arrays or as a grid of pictures."""

import math
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np
from torch import Tensor

from energyql.errors import EnergyQLError
from energyql.io.files import PathLike, write_atomically
from energyql.language.expr import show
from energyql.language.spec import Layer, Spec

_CELL_PIXELS = 64


def _picture_shape(layer: Layer) -> tuple[int, ...] | None:
    """[height, width] or [3, height, width], if the layer can be seen as a picture."""
    shape, side = tuple(n for n in layer.shape if n != 1), math.isqrt(layer.size)
    if len(shape) == 2 or (len(shape) == 3 and shape[0] == 3):
        return shape
    return (side, side) if len(shape) == 1 and side * side == layer.size else None


def _pictured(spec: Spec) -> Layer:
    layers = [spec.layers[name] for name in spec.named("visible") or spec.modelled]
    return max(layers, key=lambda layer: (_picture_shape(layer) is not None, layer.size))


def check_output(path: PathLike, spec: Spec) -> None:
    """Refuse before the work is done."""
    suffix, layer = Path(path).suffix.lower(), _pictured(spec)
    if suffix not in (".png", ".npz"):
        raise EnergyQLError(f"cannot write '{path}': the output must end in .png or .npz")
    if suffix == ".png" and len([n for n in layer.shape if n != 1]) > 1 and not _picture_shape(layer):
        raise EnergyQLError(f"layer '{layer.name}', of shape {show(layer.shape)}, is not a picture; write a .npz")


def _grid(values: np.ndarray, layer: Layer) -> np.ndarray:
    low, high = layer.bounds or ((-1, 1) if layer.unit == "spin" else (0, (layer.states or 0) - 1))
    low, high = (low, high) if high > low else (values.min(), values.max())
    levels = np.rint(255 * (values - low) / max(high - low, 1e-30)).clip(0, 255).astype(np.uint8)
    shape = _picture_shape(layer)
    # A layer that is no picture is shown as one row of pixels for each sample.
    tiles = levels.reshape(len(levels), -1, *shape[-2:]) if shape else levels.reshape(1, 1, len(levels), -1)
    zoom = max(1, _CELL_PIXELS // min(tiles.shape[2:])) if shape else 4
    tiles = np.pad(tiles.repeat(zoom, 2).repeat(zoom, 3), ((0, 0), (0, 0), (1, 1), (1, 1)), constant_values=96)
    columns = math.ceil(math.sqrt(len(tiles)))
    tiles = np.pad(tiles, ((0, -len(tiles) % columns), (0, 0), (0, 0), (0, 0)), constant_values=96)
    _, channels, height, width = tiles.shape
    grid = (
        tiles.reshape(-1, columns, channels, height, width)
        .transpose(0, 3, 1, 4, 2)
        .reshape(-1, columns * width, channels)
    )
    return grid if channels == 3 else grid[..., 0]


def write_layers(path: PathLike, layers: Mapping[str, Tensor], spec: Spec) -> None:
    check_output(path, spec)
    arrays = {name: value.detach().cpu().numpy() for name, value in layers.items()}
    if Path(path).suffix.lower() == ".npz":
        write_atomically(path, lambda stream: _write_archive(stream, arrays))
        return
    from PIL import Image

    layer = _pictured(spec)
    image = Image.fromarray(_grid(arrays[layer.name].astype(np.float64), layer))
    write_atomically(path, lambda stream: image.save(stream, "PNG"))


def _write_archive(stream: BinaryIO, arrays: Mapping[str, np.ndarray]) -> None:
    # np.savez takes arrays as keywords, so it could not write a layer named `file`.
    with zipfile.ZipFile(stream, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
