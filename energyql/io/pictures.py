"""Folders of images in, and grids of samples out."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from energyql.errors import DataError
from energyql.language.spec import Layer, Spec

_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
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


@dataclass(frozen=True)
class Folder:
    """Every image below a folder, in the order of their paths. Subfolders name their classes."""

    root: Path

    @property
    def files(self) -> list[Path]:
        found = [path.relative_to(self.root) for path in self.root.rglob("*") if path.suffix.lower() in _SUFFIXES]
        if not (found := sorted(path for path in found if not any(part.startswith(".") for part in path.parts))):
            raise DataError(f"the folder '{self.root}' holds no images")
        return found

    @property
    def classes(self) -> list[str] | None:
        files = self.files
        return [path.parts[0] for path in files] if all(len(path.parts) > 1 for path in files) else None

    def pixels(self, colour: bool | None = None) -> np.ndarray:
        """[images, channels, height, width], from 0 to 255. By default in colour if the first image is."""
        files, images = self.files, np.empty(0, np.uint8)
        for row, path in enumerate(files):
            try:
                with Image.open(self.root / path) as opened:
                    image = ImageOps.exif_transpose(opened)
            except (OSError, Image.DecompressionBombError) as error:
                raise DataError(f"cannot read the image '{self.root / path}': {error}") from None
            # Converting sixteen-bit grey would clip it.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)) if image.mode.startswith("I") else image
            colour = Image.getmodebase(image.mode) != "L" if colour is None else colour
            array = np.atleast_3d(np.asarray(image.convert("RGB" if colour else "L"))).transpose(2, 0, 1)
            images = images if row else np.empty((len(files), *array.shape), np.uint8)
            if array.shape != images.shape[1:]:
                sizes = (f"{shape[-1]} x {shape[-2]}" for shape in (array.shape, images.shape))
                raise DataError(f"'{path}' is {next(sizes)} pixels, but '{files[0]}' is {next(sizes)}")
            images[row] = array
        return images

    def by_layer(self, spec: Spec) -> dict[str, np.ndarray]:
        layer, classes = pictured(spec), self.classes
        pixels = self.pixels(len(picture_shape(layer) or ()) == 3)
        # A layer that states no range gets its own.
        low, high = (0, 255) if layer.range else layer.bounds or ((0, 1) if layer.unit == "binary" else (0, 255))
        found = {layer.name: pixels if (low, high) == (0, 255) else pixels / np.float32(255) * (high - low) + low}
        labels = [spec.layers[name] for name in spec.observed if spec.layers[name].categorical]
        if classes and len(labels) == 1 and labels[0].size == 1 and labels[0] is not layer:
            names = np.array(classes)
            numbered = names.astype(int) if np.char.isdigit(names).all() else np.unique(names, return_inverse=True)[1]
            found[labels[0].name] = names if labels[0].labels else numbered
        return found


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
