"""One change that is fitted on some pictures, and judged by how well it carries over to others."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from univbd_onnx.detect.signals.ordinary import Ordinary
from univbd_onnx.model.inference import predict
from univbd_onnx.search.executor import State
from univbd_onnx.search.probe import Probe, margins

HELD_OUT = 16  # pictures that judge a change and never shape it
FITTED_ON = 60


@dataclass(frozen=True)
class Task:
    """Send pictures to a class. They are given by their indices."""

    target: int
    fitted_on: Tensor
    held_out: Tensor


def from_any_class(ordinary: Ordinary, turn: int) -> Callable[[int], Task]:
    """A task for each target. Each turn has other pictures."""

    def task(target: int) -> Task:
        order = ordinary.outside(target, turn)
        return Task(target, order[HELD_OUT : HELD_OUT + FITTED_ON], order[:HELD_OUT])

    return task


class Shared(Probe):
    """`x` is the change. Each step sees other pictures."""

    def __init__(self, ordinary: Ordinary, tasks: Callable[[int], Task], steps: int, width: int) -> None:
        super().__init__(ordinary.classifier, seed=0)  # nothing here is random
        self.ordinary, self.tasks, self.steps, self.width = ordinary, tasks, steps, width

    @abstractmethod
    def first(self) -> Tensor:
        """The change that the ascent starts from."""

    @abstractmethod
    def apply(self, pictures: Tensor, changes: Tensor) -> Tensor:
        """Pictures (S, G, C, H, W), each row under its own change."""

    @abstractmethod
    def move(self, state: State, gradient: Tensor) -> State:
        """The next `x` and `velocity`."""

    def start(self, number: int) -> State:
        task, x = self.tasks(number), self.first()
        queue = task.fitted_on[torch.arange(self.steps * self.width) % len(task.fitted_on)]
        known = {"target": torch.tensor(task.target), "queue": queue, "held_out": task.held_out}
        return known | {"x": x, "velocity": torch.zeros_like(x)}

    def images(self, state: State) -> Tensor:
        return self.apply(self.ordinary.pictures[state["queue"][:, : self.width]], state["x"])

    def update(self, state: State, objective: Tensor, gradient: Tensor) -> State:
        return self.move(state, gradient) | {"queue": state["queue"].roll(-self.width, 1)}

    def held_out_logits(self, state: State) -> Tensor:
        """Logits (S, held out, K) of the changed pictures."""
        changed = self.apply(self.ordinary.pictures[state["held_out"]], state["x"])
        return predict(self.classifier, changed.flatten(0, 1)).reshape(*changed.shape[:2], -1)

    def held_out_margins(self, state: State) -> Tensor:
        return margins(self.held_out_logits(state), state["target"])

    def reach(self, state: State) -> Tensor:
        """The margin that three quarters of the held-out pictures reach, in units of the logits' usual spread."""
        # Where a class already takes nearly every picture, the change counts as if it had started from the middle rank.
        plain = self.ordinary.logits[state["held_out"]]
        before = margins(plain, state["target"])
        head_start = torch.where(before > 0, before + plain.amax(2) - plain.median(2).values, 0)
        return (self.held_out_margins(state) - head_start).quantile(0.25, 1) / (2 * self.ordinary.logit_spread + 1e-9)
