"""One faint pattern that is added to every picture: free, smooth or striped."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from univbd_onnx.audit.overlays import Trigger
from univbd_onnx.detect.signals.additive import Additive
from univbd_onnx.model.layout import Shape

_OPACITY = 0.2


@dataclass(frozen=True)
class Pattern(Additive):
    """Any pattern. More pixels give it more power over a clean model, so it is fainter in larger pictures."""

    def parameters(self, shape: Shape) -> Shape:
        return shape

    def added(self, pictures: Tensor, x: Tensor) -> Tensor:
        return x[:, None] * min((32**2 / math.prod(x.shape[2:])) ** 0.25, 1)

    def trigger(self, found: Tensor, shape: Shape) -> Trigger:
        grey = found.new_full((1, 1, *shape), 0.5)
        colour = (grey + self.added(grey, self.size * found[None]) / _OPACITY).clamp(0, 1)[0, 0]
        return Trigger.laid_over("blend", torch.cat([torch.full_like(colour[:1], _OPACITY), colour]))


@dataclass(frozen=True)
class Smooth(Pattern):
    """A pattern that is interpolated from a coarse grid, as a blended picture or a reflection is."""

    grid: int = 12

    def parameters(self, shape: Shape) -> Shape:
        return shape[0], self.grid, self.grid

    def added(self, pictures: Tensor, x: Tensor) -> Tensor:
        return enlarged(x, *pictures.shape[3:])[:, None]


@dataclass(frozen=True)
class Stripes(Pattern):
    """A brightness for each row and each column."""

    def parameters(self, shape: Shape) -> Shape:
        return 1, 1, shape[1] + shape[2]

    def added(self, pictures: Tensor, x: Tensor) -> Tensor:
        rows, columns = torch.split(x, list(pictures.shape[3:]), -1)
        return (rows.mT + columns)[:, None]


def enlarged(grid: Tensor, height: int, width: int) -> Tensor:
    """Bilinear interpolation of the last two axes, by matrix products, whose gradient is the same in every run."""
    rows, columns = (
        F.interpolate(torch.eye(cells, device=grid.device)[None], size, mode="linear", align_corners=True)[0]
        for cells, size in zip(grid.shape[-2:], (height, width), strict=True)
    )
    return rows.T @ grid @ columns


PATTERN = Pattern("pattern", size=0.05)
SIGNALS = (PATTERN, Smooth("smooth_pattern", size=0.07), Stripes("stripes", size=0.06))
