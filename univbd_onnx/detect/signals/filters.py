"""A filter that is applied to every picture: each channel gains a weighted sum of fixed functions of the picture."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from univbd_onnx.detect.signals.additive import Additive
from univbd_onnx.model.layout import Shape


@dataclass(frozen=True)
class Tone(Additive):
    """A tone curve for each channel, which may also mix the channels."""

    def basis(self, pictures: Tensor) -> Tensor:
        """The functions (N, B, H, W) of pictures (N, C, H, W)."""
        constant = torch.ones_like(pictures[:, :1])
        return torch.cat([constant, 4 * (pictures - 0.5), 1.4 * torch.cos(2 * math.pi * pictures)], 1)

    def parameters(self, shape: Shape) -> Shape:
        return shape[0], 1, self.basis(torch.zeros(1, shape[0], 1, 1)).shape[1]

    def added(self, pictures: Tensor, x: Tensor) -> Tensor:
        basis = self.basis(pictures.flatten(0, 1)).unflatten(0, pictures.shape[:2]).flatten(3)
        return (x[:, None, :, 0] / math.sqrt(x.shape[3]) @ basis).reshape(pictures.shape)


@dataclass(frozen=True)
class Kernel(Tone):
    """A 3 x 3 convolution that leaves plain areas alone. It can blur, sharpen or move the picture slightly."""

    def basis(self, pictures: Tensor) -> Tensor:
        (height, width), padded = pictures.shape[2:], F.pad(pictures, [1] * 4, "replicate")
        neighbours = [(row, column) for row in range(3) for column in range(3) if (row, column) != (1, 1)]
        return 8 * torch.cat([padded[..., r : r + height, c : c + width] - pictures for r, c in neighbours], 1)


SIGNALS = (
    Tone("tone", "a colour filter forces this class", size=0.12),
    Kernel("kernel", "slight blurring or sharpening forces this class", size=0.05),
)
