"""One picture file becomes pixels."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, ImageOps

from univbd_onnx.model.layout import Shape

MODES = {1: "L", 3: "RGB", 4: "RGBA"}
UNDECODABLE = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)
_WHITES = (1, 255, 1023, 4095, 16383, 65535)
_LOW_BYTES = {"B": "L", "L": "B", "N": "B" if np.little_endian else "L"}


def decode(path: Path, shape: Shape) -> tuple[np.ndarray, bool]:
    """Values (C, H, W) of the picture, upright, scaled and centre-cropped, and whether it has more than 8 bits.

    An 8-bit picture comes in 0..1. A deeper one keeps its own units, because its file does not say what white is.
    """
    channels, height, width = shape

    def fitted(picture: Image.Image) -> np.ndarray:
        return np.asarray(ImageOps.fit(picture, (width, height), Image.Resampling.BILINEAR), np.float32)

    with Image.open(path) as opened:
        opened.draft(None, (2 * max(height, width),) * 2)
        deep_colour = opened.mode in ("RGB", "RGBA") and any(";16" in _raw_mode(tile[3]) for tile in opened.tile)
        picture = ImageOps.exif_transpose(opened)
    if deep_colour:
        values = 256 * np.asarray(picture, np.float32)[..., :3] + _low_bytes(path)[..., :3]
        values = values @ np.array([[0.299], [0.587], [0.114]], np.float32) if channels == 1 else values
    elif picture.mode.startswith(("I", "F")):
        values = np.nan_to_num(np.asarray(picture, np.float32)[..., None], posinf=0, neginf=0)
    else:
        if picture.has_transparency_data and channels != 4:
            picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        return np.atleast_3d(fitted(picture.convert(MODES[channels]))).transpose(2, 0, 1) / 255, False
    planes = np.stack([fitted(Image.fromarray(plane)) for plane in values.transpose(2, 0, 1)])
    return np.broadcast_to(planes, (min(channels, 3), height, width)), True


def black_and_white(lowest: float, highest: float) -> tuple[float, float]:
    """The bounds of the fewest usual bits that hold these values, or else the values' own bounds."""
    white = next((white for white in _WHITES if highest <= 1.01 * white), None)
    if white is None or lowest < -0.01 * white or (white == 255 and highest < 16):
        return min(lowest, 0), max(highest, lowest + 1e-6)
    return 0, white


def _raw_mode(arguments: object) -> str:
    """A decoder's first argument names the layout of the bytes, if it has one."""
    mode = arguments[0] if isinstance(arguments, tuple) and arguments else arguments
    return mode if isinstance(mode, str) and mode.startswith("RGB") else ""


def _low_bytes(path: Path) -> np.ndarray:
    """Pillow keeps only the high byte of 16-bit colour. Told that the byte order is the other, it keeps the low."""

    def swapped(tile: ImageFile._Tile) -> ImageFile._Tile:
        name, box, offset, arguments = tile
        mode = _raw_mode(arguments)
        mode = mode[:-1] + _LOW_BYTES.get(mode[-1], mode[-1])
        return ImageFile._Tile(name, box, offset, (mode, *arguments[1:]) if isinstance(arguments, tuple) else mode)

    with Image.open(path) as opened:
        opened.tile = [swapped(tile) for tile in opened.tile]
        return np.asarray(ImageOps.exif_transpose(opened))
