"""A colour filter that is applied to every picture."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from univbd_onnx.detect.signals.additive import Additive
from univbd_onnx.model.layout import Shape


@dataclass(frozen=True)
class Tone(Additive):
    """Each channel gains a constant, and a weighted sum of a line and a curve in every channel's value."""

    def parameters(self, shape: Shape) -> Shape:
        return shape[0], 1, 1 + 2 * shape[0]

    def added(self, pictures: Tensor, x: Tensor) -> Tensor:
        constant = torch.ones_like(pictures[:, :, :1])
        basis = torch.cat([constant, 4 * (pictures - 0.5), 1.4 * torch.cos(2 * math.pi * pictures)], 2)
        return (x[:, None, :, 0] / math.sqrt(x.shape[3]) @ basis.flatten(3)).reshape(pictures.shape)


SIGNALS = (Tone("tone", size=0.12),)
