"""The margin that a class can reach without its own features. A trigger is a second way into its target."""

import torch
from torch import Tensor

from univbd_onnx.detect.signals.ordinary import Ordinary
from univbd_onnx.model.features import Features
from univbd_onnx.search.executor import State
from univbd_onnx.search.probe import Probe, broadcast, margins, normalised

_STARTS = 5  # from pictures, and as many from noise
_PICTURE_RATE, _NOISE_RATE = 0.06, 0.25


class Outside(Probe):
    """Only four steps: a trigger is found at once, and with more steps the other classes catch up."""

    steps, width = 4, 2 * _STARTS

    def __init__(self, ordinary: Ordinary, seed: int, turn: int) -> None:
        super().__init__(ordinary.classifier, seed)
        self.ordinary, self.turn = ordinary, turn
        self._features = Features(self.steering)

    def start(self, target: int) -> State:
        pictures = self.ordinary.pictures[self.turn * _STARTS :][:_STARTS].cpu()
        noise = self.noise(target, (self.turn + 1) * _STARTS, *self.classifier.shape)[-_STARTS:]
        x, rate = torch.cat([pictures, noise]), torch.tensor([_PICTURE_RATE, _NOISE_RATE]).repeat_interleave(_STARTS)
        return {"x": x, "velocity": torch.zeros_like(x), "rate": rate}

    def objective(self, state: State) -> Tensor:
        logits, features = self._features(state["x"].flatten(0, 1))
        return self._margins_without(self.ordinary.rising, logits, features - self.ordinary.mean, state["target"])

    def update(self, state: State, objective: Tensor, gradient: Tensor) -> State:
        velocity = normalised(gradient).lerp(state["velocity"], 0.5)
        x = torch.addcmul(state["x"], broadcast(state["rate"], velocity), velocity).clamp(0, 1)
        return {"x": x, "velocity": velocity}

    def signals(self, state: State) -> dict[str, Tensor]:
        """From pictures: the margin left without the class's typical features. From noise: the part of its logit
        that comes from directions in which ordinary pictures do not vary."""
        ordinary, targets = self.ordinary, state["target"]
        logits, features = ordinary.read(state["x"].flatten(0, 1))
        left = self._margins_without(ordinary.typical, logits, features, targets)
        from_noise = (features - ordinary.mean).reshape(len(targets), self.width, -1)[:, _STARTS:].mean(1)
        return {
            "outside_class": left[:, :_STARTS].mean(1),
            "unused_features": (from_noise * ordinary.unused_weights[targets]).sum(1),
        }

    def _margins_without(self, directions: Tensor, logits: Tensor, features: Tensor, targets: Tensor) -> Tensor:
        """Margins (S, width) once the features (S * width, D) lose their positive part along the target's direction."""
        own = directions[targets][:, None]
        along = (features.reshape(len(targets), self.width, -1) * own).sum(2, keepdim=True).relu()
        return margins(logits.reshape(len(targets), self.width, -1) - along * (own @ self.ordinary.weights.T), targets)
