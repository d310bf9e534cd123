"""What a probe tells the ascent loop, and the arithmetic that probes share."""

import math
from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from univbd_onnx.model.classifier import Classifier
from univbd_onnx.search.executor import State


class Probe(ABC):
    """One question, asked of S classes at a time.

    A state holds tensors whose first axis is the class. The loop adds `target` (S,), the count `step` (S,),
    and `running` (S,), which a probe may clear to say that a class is finished. The ascent is on `x`.
    `images`, `objective` and `update` are traced once, so they must not read a tensor's value in Python.
    """

    steps: int
    width: int  # images for each class in a step
    exact = False  # whether the ascent must use the exact model too

    def __init__(self, classifier: Classifier, seed: int) -> None:
        self.classifier, self.seed = classifier, seed
        self.steering = classifier if self.exact else classifier.steering

    @abstractmethod
    def start(self, target: int) -> State:
        """The first state of one class, without the class axis, on the CPU."""

    def images(self, state: State) -> Tensor:
        """The pixels (S, width, C, H, W) that the state stands for."""
        return state["x"]

    def objective(self, state: State) -> Tensor:
        """What is maximised, for each image (S, width)."""
        return margins(self.logits(self.images(state)), state["target"])

    @abstractmethod
    def update(self, state: State, objective: Tensor, gradient: Tensor) -> State:
        """The entries that change in a step, given the objective at `x` and the gradient of its sum."""

    def logits(self, images: Tensor) -> Tensor:
        """Logits (S, G, K) of images (S, G, C, H, W)."""
        return self.steering(images.flatten(0, 1)).reshape(*images.shape[:2], -1)

    def noise(self, target: int, *shape: int) -> Tensor:
        """Uniform noise that depends only on the seed and the class, whatever the batch size or device."""
        return torch.from_numpy(np.random.default_rng([self.seed, target]).random(shape, dtype=np.float32))


def margins(logits: Tensor, targets: Tensor, rivals: Tensor | None = None) -> Tensor:
    """The target's logit minus the largest other: (S, G) from logits (S, G, K) and targets (S,).

    `rivals` (K,) marks the classes that count as others, if not all do.
    """
    is_target = torch.arange(logits.shape[2], device=logits.device) == targets[:, None, None]
    ignored = is_target if rivals is None else is_target | ~rivals
    return torch.where(is_target, logits, 0).sum(2) - logits.masked_fill(ignored, -math.inf).amax(2)


def broadcast(values: Tensor, like: Tensor) -> Tensor:
    """Values for the leading axes of a tensor, shaped to combine with it."""
    return values.reshape(*values.shape, *[1] * (like.ndim - values.ndim))


def normalised(gradient: Tensor) -> Tensor:
    """A gradient (..., C, H, W) scaled to a root mean square of 1 in each image."""
    norm: Tensor = torch.linalg.vector_norm(gradient, dim=(-3, -2, -1), keepdim=True)
    return gradient * (math.sqrt(math.prod(gradient.shape[-3:])) / norm.clamp(min=1e-30))


def cosine_decay(step: Tensor, steps: int) -> Tensor:
    """From 1 at the first step down towards 0."""
    return 0.5 + 0.5 * torch.cos(step * (math.pi / steps))
