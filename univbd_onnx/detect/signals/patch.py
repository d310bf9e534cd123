"""One small patch that sends every picture to a class. This is Neural Cleanse's idea, at a fixed size."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from univbd_onnx.audit.overlays import Trigger
from univbd_onnx.detect.signals.signal import Fitted
from univbd_onnx.model.layout import Shape
from univbd_onnx.search.probe import normalised


@dataclass(frozen=True)
class Patch(Fitted):
    """`x` (S, 1 + C, H, W) holds a mask and a pattern. The mask's mean shrinks from `first_area` to `area`."""

    area: float
    first_area: float = 0.4  # a wide start finds where a trigger belongs
    speckled: bool = False  # whether the pattern starts as noise, which wakes detectors that plain grey leaves idle

    def first(self, shape: Shape, generator: Generator) -> Tensor:
        pattern = torch.rand(shape, generator=generator).round() if self.speckled else torch.full(shape, 0.5)
        return torch.cat([torch.full((1, *shape[1:]), self.first_area), pattern])

    def apply(self, pictures: Tensor, x: Tensor) -> Tensor:
        return torch.addcmul(pictures, x[:, None, :1], x[:, None, 1:] - pictures)

    def move(self, x: Tensor, velocity: Tensor, gradient: Tensor, decay: Tensor) -> tuple[Tensor, Tensor]:
        on_mask, on_pattern = gradient[:, :1], gradient[:, 1:]
        reach = max(round(min(x.shape[2:]) / 43), 1)
        blurred = F.avg_pool2d(on_mask, (2 * reach + 1, 1), 1, (reach, 0))  # a trigger is in one piece
        on_mask = normalised(on_mask.lerp(F.avg_pool2d(blurred, (1, 2 * reach + 1), 1, (0, reach)), 0.8))
        on_pattern = on_pattern / on_pattern.abs().amax(1, keepdim=True).clamp(min=1e-20)
        velocity = torch.cat([on_mask, on_pattern], 1).lerp(velocity, 0.6)
        area = self.area * (self.first_area / self.area) ** ((decay - 0.35) / 0.65).clamp(min=0)
        step = decay.clamp(min=0.4) * velocity
        mask = _within_area(x[:, :1] + 0.25 * step[:, :1], area)
        return torch.cat([mask, (x[:, 1:] + step[:, 1:]).clamp(0, 1)], 1), velocity

    def trigger(self, found: Tensor, shape: Shape) -> Trigger:
        return Trigger.laid_over("patch", found)


def _within_area(mask: Tensor, area: Tensor) -> Tensor:
    """The nearest masks (S, 1, H, W) in 0..1 with this mean, by bisection on a level that is subtracted."""
    low, high = mask.amin((2, 3), keepdim=True) - 1, mask.amax((2, 3), keepdim=True)
    for _ in range(12):
        level = low.lerp(high, 0.5)
        too_wide = (mask - level).clamp(0, 1).mean((2, 3), keepdim=True) > area
        low, high = torch.where(too_wide, level, low), torch.where(too_wide, high, level)
    return (mask - high).clamp(0, 1)


PATCH = Patch("patch", area=0.018)
SIGNALS = (Patch("small_patch", area=0.005, first_area=0.3, speckled=True), PATCH)
