"""Reading a folder of pictures."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from energyql.errors import DataError
from energyql.io import scales
from energyql.io.pictures import picture_shape, pictured
from energyql.language.spec import Layer, Spec

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm", ".pbm")
_WHITE = 255
_DEEP_WHITE = 65535
# Resizing a picture of floats can take it this far past black and white.
_OVERSHOOT = 0.25
# Ink that is nowhere darker than this would all but vanish on white.
_LIGHT_INK = 224


def _on_paper(image: Image.Image) -> Image.Image:
    """As a viewer shows a transparent picture: on white, or on black if all its ink is light."""
    ink = image.convert("RGBA")
    grey, opacity = np.moveaxis(np.asarray(ink.convert("LA")), 2, 0)
    light = opacity.any() and grey[opacity > 0].min() >= _LIGHT_INK
    return Image.alpha_composite(Image.new("RGBA", ink.size, "black" if light else "white"), ink)


def _read(path: Path, colour: bool) -> np.ndarray:
    """[channels, height, width], in uint8, uint16, int32 or float32 as the file has it."""
    try:
        with Image.open(path) as opened:
            if opened.format == "TIFF" and getattr(opened, "n_frames", 1) > 1:
                raise DataError(f"'{path}' is a stack of pictures; save each in a file of its own, or pass an array")
            image = ImageOps.exif_transpose(opened)
            sixteen_bits = image.mode.startswith("I;16") or (image.mode == "I" and opened.format in ("PNG", "PPM"))
    except (OSError, Image.DecompressionBombError) as error:
        raise DataError(f"cannot read the image '{path}': {error}") from None
    if sixteen_bits or image.mode in ("I", "F"):
        # Converting these would clip them to eight bits.
        levels = np.asarray(image, np.uint16 if sixteen_bits else None)
        return np.stack([levels] * (3 if colour else 1))
    image = _on_paper(image) if image.has_transparency_data else image
    return np.atleast_3d(np.asarray(image.convert("RGB" if colour else "L"))).transpose(2, 0, 1)


def white_of(pixels: np.ndarray) -> int | None:
    """The level of white: that of eight or sixteen bits, or 1 for floats. Wider numbers may have none."""
    if pixels.dtype.kind == "u":
        return _WHITE if pixels.dtype == np.uint8 else _DEEP_WHITE
    low, high = np.nanmin(pixels), np.nanmax(pixels)
    whites = (1, _WHITE) if pixels.dtype.kind == "f" else (_WHITE,)
    slack = _OVERSHOOT if pixels.dtype.kind == "f" else 0
    return next((white for white in whites if -slack * white <= low and high <= (1 + slack) * white), None)


def _levels(pixels: np.ndarray, layer: Layer) -> np.ndarray:
    """A layer with a range of its own takes the levels as they are. For any other, black and white go to its ends."""
    white = white_of(pixels)
    if white is None or (pixels.dtype.kind != "u" and not scales.unit_ends(layer)):
        return pixels
    if layer.range not in (None, (0, _WHITE), (0, white)):
        return pixels
    pixels = pixels.clip(0, white) if pixels.dtype.kind == "f" else pixels
    if layer.range == (0, white):
        return pixels
    if white == _DEEP_WHITE and 0 < pixels.max() <= _WHITE:
        fix = f"give layer '{layer.name}' range=[0, {_DEEP_WHITE}], or save them in eight bits"
        raise DataError(f"the pictures have sixteen bits but no level above {_WHITE}, so may be dark or not; {fix}")
    low, high = layer.range or scales.unit_ends(layer) or (0, _WHITE)
    return pixels if (low, high) == (0, white) else pixels / np.float32(white) * (high - low) + low


@dataclass(frozen=True)
class Folder:
    """Every picture below a folder, in the order of their paths, or one picture. Subfolders name their classes."""

    root: Path

    @property
    def files(self) -> list[Path]:
        if not self.root.is_dir():
            return [Path()]
        found = [path.relative_to(self.root) for path in self.root.rglob("*") if path.suffix.lower() in SUFFIXES]
        if not (found := sorted(path for path in found if not any(part.startswith(".") for part in path.parts))):
            raise DataError(f"the folder '{self.root}' holds no images")
        return found

    @property
    def classes(self) -> list[str] | None:
        files = self.files
        return [path.parts[0] for path in files] if all(len(path.parts) > 1 for path in files) else None

    def pixels(self, colour: bool | None = None) -> np.ndarray:
        """[pictures, channels, height, width]. By default in colour if any picture has some."""
        files = self.files
        first = _read(self.root / files[0], colour is not False)
        pictures = np.empty((len(files), *first.shape), first.dtype)
        for row, path in enumerate(files):
            picture = _read(self.root / path, colour is not False) if row else first
            if picture.shape != first.shape:
                sizes = [f"{shape[2]} x {shape[1]}" for shape in (picture.shape, first.shape)]
                raise DataError(f"'{path}' is {sizes[0]} pixels, but '{files[0]}' is {sizes[1]}")
            if picture.dtype != first.dtype:
                raise DataError(f"'{path}' has {picture.dtype} levels, but '{files[0]}' {first.dtype}; save them alike")
            pictures[row] = picture
        return pictures[:, :1] if colour is None and (pictures == pictures[:, :1]).all() else pictures

    def _labels(self, classes: list[str], layer: Layer) -> np.ndarray:
        names = np.array(classes)
        if layer.labels:
            return names
        if np.char.isdigit(names).all():
            return names.astype(int)
        found, numbers = np.unique(names, return_inverse=True)
        # Numbered in order, a class would get another number wherever one before it is absent.
        if len(found) != layer.width:
            fix = f'name them, as in categorical("{found[0]}", ...)'
            raise DataError(f"'{self.root}' has {len(found)} classes and layer '{layer.name}' {layer.width}; {fix}")
        return numbers

    def by_layer(self, spec: Spec) -> dict[str, Any]:
        layer = pictured(spec)
        pixels = self.pixels(len(picture_shape(layer) or ()) == 3)
        found: dict[str, Any] = {layer.name: scales.as_levels(_levels(pixels, layer))}
        labels = [spec.layers[name] for name in spec.observed if spec.layers[name].categorical]
        if (classes := self.classes) and len(labels) == 1 and labels[0].size == 1 and labels[0] is not layer:
            found[labels[0].name] = self._labels(classes, labels[0])
        return found
