"""The ascent for a change that is added to the picture, and whose parameters have a fixed root mean square."""

from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from univbd_onnx.detect.signals.signal import Fitted
from univbd_onnx.model.layout import Shape
from univbd_onnx.search.probe import normalised


@dataclass(frozen=True)
class Additive(Fitted):
    """`x` starts at zero, and then has a root mean square of 1. `size` scales what is added."""

    size: float

    @abstractmethod
    def parameters(self, shape: Shape) -> Shape:
        """The shape of one class's `x`."""

    @abstractmethod
    def added(self, pictures: Tensor, x: Tensor) -> Tensor:
        """What is added to pictures (S, G, C, H, W), in a shape that broadcasts to theirs."""

    def first(self, shape: Shape, generator: Generator) -> Tensor:
        return torch.zeros(self.parameters(shape))

    def apply(self, pictures: Tensor, x: Tensor) -> Tensor:
        return (pictures + self.added(pictures, self.size * x)).clamp(0, 1)

    def move(self, x: Tensor, velocity: Tensor, gradient: Tensor, decay: Tensor) -> tuple[Tensor, Tensor]:
        velocity = normalised(gradient).lerp(velocity, 0.5)
        return normalised(torch.addcmul(x, 1.2 * decay + 0.05, velocity)), velocity
