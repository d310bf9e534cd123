"""The search of UnivBD (MM-BD; Wang, Xiang, Miller and Kesidis, IEEE S&P 2024), unchanged."""

import math

import torch
from torch import Tensor

from univbd_onnx.search.executor import State
from univbd_onnx.search.probe import Probe, broadcast


class Published(Probe):
    """SGD with momentum on the summed margins of 32 noise images, which are clamped inside the forward pass."""

    steps, width = 250, 32
    rate, momentum, tolerance = 0.005, 0.2, 1e-5
    exact = True

    def start(self, target: int) -> State:
        x = self.noise(target, self.width, *self.classifier.shape)
        return {"x": x, "velocity": torch.zeros_like(x), "total": torch.tensor(math.nan)}

    def images(self, state: State) -> Tensor:
        return state["x"].clamp(0, 1)

    def update(self, state: State, objective: Tensor, gradient: Tensor) -> State:
        total = objective.sum(1)
        settled = (total - state["total"]).abs() < self.tolerance * state["total"].abs()
        velocity = gradient.add(state["velocity"], alpha=self.momentum)
        x = torch.where(broadcast(state["running"], velocity), state["x"].add(velocity, alpha=self.rate), state["x"])
        return {"x": x, "velocity": velocity, "total": total, "running": state["running"] & ~settled}

    def final_images(self, state: State) -> Tensor:
        """The images (S, width, C, H, W) that each class's statistic is the largest margin of."""
        return self.images(state)
