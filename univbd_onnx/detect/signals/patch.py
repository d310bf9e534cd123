"""One small patch that sends every picture to a class: Neural Cleanse's idea, at a fixed size."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from univbd_onnx.detect.signals.ordinary import Ordinary
from univbd_onnx.detect.signals.shared import Shared, Task
from univbd_onnx.search.executor import State
from univbd_onnx.search.probe import broadcast, cosine_decay, normalised

_FIRST_AREA = 0.15  # a wide start finds where a trigger belongs


class Patch(Shared):
    """`x` (S, 1 + C, H, W) holds a mask and a pattern. The mask ends on `area`, a share of the picture."""

    steps, width = 20, 3

    def __init__(
        self,
        ordinary: Ordinary,
        tasks: Callable[[int], Task],
        steps: int = steps,
        width: int = width,
        area: float = 0.012,
    ) -> None:
        super().__init__(ordinary, tasks, steps, width)
        self.area = area

    def first(self) -> Tensor:
        channels, height, width = self.classifier.shape
        x = torch.full((1 + channels, height, width), 0.5)
        x[0] = _FIRST_AREA
        return x

    def apply(self, pictures: Tensor, changes: Tensor) -> Tensor:
        return stamp(pictures, changes)

    def move(self, state: State, gradient: Tensor) -> State:
        on_mask, on_pattern = gradient[:, :1], gradient[:, 1:]
        on_mask = normalised(on_mask.lerp(F.avg_pool2d(on_mask, 3, 1, 1), 0.3))  # triggers are in one piece
        on_pattern = on_pattern / on_pattern.abs().amax(1, keepdim=True).clamp(min=1e-20)
        velocity = torch.cat([on_mask, on_pattern], 1).lerp(state["velocity"], 0.6)
        decay = broadcast(cosine_decay(state["step"], self.steps), velocity)
        area = self.area * (_FIRST_AREA / self.area) ** ((decay - 0.35) / 0.65).clamp(min=0)
        move = decay.clamp(min=0.4) * velocity
        mask = _within_area(state["x"][:, :1] + 0.15 * move[:, :1], area)
        pattern = (state["x"][:, 1:] + 0.7 * move[:, 1:]).clamp(0, 1)
        return {"x": torch.cat([mask, pattern], 1), "velocity": velocity}


def stamp(pictures: Tensor, overlays: Tensor) -> Tensor:
    """Pictures (S, G, C, H, W), each row under its own overlay (S, 1 + C, H, W) of opacity and colour."""
    return torch.addcmul(pictures, overlays[:, None, :1], overlays[:, None, 1:] - pictures)


def _within_area(mask: Tensor, area: Tensor) -> Tensor:
    """The nearest masks (S, 1, H, W) in 0..1 with this mean, by bisection on a level that is taken off."""
    low, high = mask.amin((2, 3), keepdim=True) - 1, mask.amax((2, 3), keepdim=True)
    for _ in range(14):
        level = low.lerp(high, 0.5)
        too_wide = (mask - level).clamp(0, 1).mean((2, 3), keepdim=True) > area
        low, high = torch.where(too_wide, level, low), torch.where(too_wide, high, level)
    return (mask - high).clamp(0, 1)
