"""Changes of a fixed, small size that are made to every picture: a pattern, stripes, a tone curve or a warp."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from univbd_onnx.detect.signals.ordinary import Ordinary
from univbd_onnx.detect.signals.shared import Shared, Task
from univbd_onnx.search.executor import State
from univbd_onnx.search.probe import broadcast, cosine_decay, normalised

_KNOTS, _WARP_GRID = 4, 6


class Shift(Shared):
    """`x` (S, C, H, W) is a pattern that is added. Its root mean square is held to `size`."""

    def __init__(self, ordinary: Ordinary, tasks: Callable[[int], Task], steps: int, width: int, size: float) -> None:
        super().__init__(ordinary, tasks, steps, width)
        self.size = size

    def first(self) -> Tensor:
        return torch.zeros(self.classifier.shape)

    def apply(self, pictures: Tensor, changes: Tensor) -> Tensor:
        return (pictures + changes[:, None]).clamp(0, 1)

    def move(self, state: State, gradient: Tensor) -> State:
        velocity = normalised(gradient).lerp(state["velocity"], 0.5)
        rate = 2 * self.size * broadcast(cosine_decay(state["step"], self.steps), velocity)
        return {"x": self.size * normalised(torch.addcmul(state["x"], rate, velocity)), "velocity": velocity}


class Stripes(Shift):
    """`x` (S, 1, 1, H + W) is a brightness for each row and each column."""

    def first(self) -> Tensor:
        return torch.zeros(1, 1, sum(self.classifier.shape[1:]))

    def apply(self, pictures: Tensor, changes: Tensor) -> Tensor:
        rows, columns = changes.split(list(pictures.shape[-2:]), -1)
        return super().apply(pictures, rows.mT + columns)


class Tone(Shift):
    """`x` (S, C, 1, knots) lifts each channel's values, linearly between evenly spaced levels."""

    def first(self) -> Tensor:
        return torch.zeros(self.classifier.shape[0], 1, _KNOTS)

    def apply(self, pictures: Tensor, changes: Tensor) -> Tensor:
        nearness = (
            1 - ((_KNOTS - 1) * pictures[..., None] - torch.arange(_KNOTS, device=pictures.device)).abs()
        ).relu()
        return (pictures + (nearness * changes[:, None, :, None]).sum(-1)).clamp(0, 1)


class Warp(Shift):
    """`x` (S, 2, grid, grid) is a smooth displacement, in units of half the picture."""

    def first(self) -> Tensor:  # between pixels, where interpolation has a slope on both sides
        return 1e-3 * torch.randn(2, _WARP_GRID, _WARP_GRID, generator=torch.Generator().manual_seed(0))

    def apply(self, pictures: Tensor, changes: Tensor) -> Tensor:
        height, width = pictures.shape[-2:]
        places = torch.meshgrid(
            [torch.linspace(-1, 1, n, device=pictures.device) for n in (width, height)], indexing="xy"
        )
        grid = torch.stack(places) + F.interpolate(changes, (height, width), mode="bicubic", align_corners=True)
        warped = F.grid_sample(pictures.flatten(1, 2), grid.movedim(1, -1), padding_mode="border", align_corners=True)
        return warped.reshape(pictures.shape)
