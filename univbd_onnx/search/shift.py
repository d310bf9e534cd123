"""One faint pattern that is added to every picture."""

from collections.abc import Callable

import torch
from torch import Tensor

from univbd_onnx.search.executor import State
from univbd_onnx.search.ordinary import Ordinary
from univbd_onnx.search.probe import broadcast, cosine_decay, normalised
from univbd_onnx.search.shared import Shared, Task


class Shift(Shared):
    """`x` (S, C, H, W) is the pattern, whose root mean square is held to `size`."""

    def __init__(
        self, ordinary: Ordinary, tasks: Callable[[int], Task], steps: int = 12, width: int = 3, size: float = 0.03
    ) -> None:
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
