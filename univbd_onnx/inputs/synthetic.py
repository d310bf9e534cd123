"""Pictures to try a model on when there are no real ones."""

from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from univbd_onnx.model.layout import Shape

_LARGEST_CANVAS = 128
_LEAVES = 60


@lru_cache(maxsize=3)
def synthetic_pictures(count: int, shape: Shape, seed: int) -> Tensor:
    """Pixels (count, C, H, W) with the rough statistics of photographs. Every other grey one is handwriting."""
    channels, height, width = shape
    rng = np.random.default_rng(seed)
    rows, columns = (torch.linspace(0, 1, min(2 * side, _LARGEST_CANVAS)) for side in (height, width))
    canvas = _dead_leaves(rng, count, channels, rows, columns)
    if channels == 1:
        canvas[1::2] = _strokes(rng, count // 2, rows, columns)
    return F.interpolate(canvas, (height, width), mode="bilinear", antialias=True).clamp(0, 1)


def _uniform(rng: np.random.Generator, *shape: int) -> Tensor:
    return torch.from_numpy(rng.random(shape, dtype=np.float32))


def _dead_leaves(rng: np.random.Generator, count: int, channels: int, rows: Tensor, columns: Tensor) -> Tensor:
    """Overlapping ellipses of all sizes, which give edges and a spectrum like those of natural scenes."""
    shades = torch.from_numpy(rng.standard_normal((_LEAVES + 1, count, channels + 1, 1, 1), dtype=np.float32))
    colours = 0.22 * shades[:, :, :1] + 0.08 * shades[:, :, 1:]
    colours = colours[1:] + 0.46 + 0.5 * colours[:1]
    canvas = colours[0].expand(-1, -1, len(rows), len(columns))
    for colour, radius in zip(colours[1:], np.geomspace(0.6, 0.03, _LEAVES - 1), strict=True):
        top, left, stretch, shear = _uniform(rng, 4, count, 1, 1, 1)
        down, across = rows[:, None] - top, columns - left
        stretch = 4 ** (stretch - 0.5)
        inside = (down * stretch) ** 2 + ((across + (2 * shear - 1) * down) / stretch) ** 2 < radius**2
        canvas = torch.where(inside, colour, canvas)
    return canvas.contiguous()


def _strokes(rng: np.random.Generator, count: int, rows: Tensor, columns: Tensor) -> Tensor:
    """One white curve on black."""
    knots = 0.2 + 0.6 * _uniform(rng, count, 2, 1, 5)
    curve = F.interpolate(knots, (1, 64), mode="bicubic", align_corners=True)[:, :, 0, :, None, None]
    ink = torch.zeros(count, len(rows), len(columns), dtype=torch.bool)
    for point in curve.unbind(2):
        ink |= (rows[:, None] - point[:, 0]) ** 2 + (columns - point[:, 1]) ** 2 < 0.045**2
    return ink[:, None].float()
