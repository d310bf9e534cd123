"""Each class's largest margin, found from one start with normalised steps."""

import math

import torch
from torch import Tensor

from univbd_onnx.search.executor import State
from univbd_onnx.search.probe import Probe, broadcast, cosine_decay, normalised


class Margin(Probe):
    """Projected ascent with momentum from uniform noise, keeping the best image that each start has seen."""

    steps, width = 30, 1
    rate, momentum, tolerance = 0.5, 0.7, 1e-5

    def start(self, target: int) -> State:
        x = self.noise(target, self.width, *self.classifier.shape)
        unset = torch.full((self.width,), -math.inf)
        return {"x": x, "velocity": torch.zeros_like(x), "best": x, "record": unset, "last": unset}

    def update(self, state: State, objective: Tensor, gradient: Tensor) -> State:
        x = state["x"]
        velocity = normalised(gradient).lerp(state["velocity"], self.momentum)
        rate = broadcast(self.rate * cosine_decay(state["step"], self.steps), x)
        converged = ((objective - state["last"]).abs() <= self.tolerance * objective.abs()).all(1)
        return {
            "running": ~converged,
            "last": objective,
            "best": torch.where(broadcast(objective > state["record"], x), x, state["best"]),
            "record": torch.maximum(objective, state["record"]),
            "velocity": velocity,
            "x": torch.addcmul(x, rate, velocity).clamp(0, 1),
        }

    def final_images(self, state: State) -> Tensor:
        """The images (S, width, C, H, W) that each class's statistic is the largest margin of."""
        return state["best"]
