"""Finding, for each class and each signal, the one change that best sends other pictures to the class."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from univbd_onnx.detect.baseline import Baseline, Task
from univbd_onnx.detect.signals.signal import Fitted, Listed
from univbd_onnx.model.inference import batch_size, predict
from univbd_onnx.model.layers import read
from univbd_onnx.search.ascent import Meter, ascend
from univbd_onnx.search.executor import State
from univbd_onnx.search.probe import Probe, cosine_decay

_TRIED_ON = 6  # pictures on which a list's edits are compared


@dataclass(frozen=True)
class Budget:
    """The steps of one ascent, and the pictures in each."""

    steps: int
    pictures: int

    @property
    def passes(self) -> int:
        return self.steps * self.pictures


BUDGET = Budget(16, 2)  # with more, the search forces clean classes too


class ChangeSearch(Probe):
    """Fits several signals' changes in one ascent. `x` holds all their parameters, and each step sees new pictures.

    It raises the target's margin without the class's own features, because a trigger is a second way into a class.
    """

    def __init__(
        self, baseline: Baseline, signals: Sequence[Fitted], tasks: Callable[[int], Task], budget: Budget
    ) -> None:
        super().__init__(baseline.classifier, baseline.seed)
        self.baseline, self.signals, self.tasks, self.budget = baseline, signals, tasks, budget
        self.steps, self.width = budget.steps, budget.pictures * len(signals)
        self._first = [each.first(self.classifier.shape, torch.Generator().manual_seed(self.seed)) for each in signals]

    def split(self, x: Tensor) -> list[Tensor]:
        """Each signal's part of `x`."""
        parts = x.split([first.numel() for first in self._first], 1)
        return [part.reshape(-1, *first.shape) for part, first in zip(parts, self._first, strict=True)]

    def start(self, target: int) -> State:
        task, x = self.tasks(target), torch.cat([first.flatten() for first in self._first])
        queue = task.fitted_on[torch.arange(self.budget.passes) % len(task.fitted_on)]
        direction, effect = (each.cpu() for each in self.baseline.own_direction(task.target))
        own = {"target": torch.tensor(task.target), "direction": direction, "effect": effect}
        return own | {"x": x, "velocity": torch.zeros_like(x), "queue": queue}

    def images(self, state: State) -> Tensor:
        pictures = self.baseline.pictures[state["queue"][:, : self.budget.pictures]]
        return torch.cat([s.apply(pictures, x) for s, x in zip(self.signals, self.split(state["x"]), strict=True)], 1)

    def classes_in_hand(self, state: State) -> Tensor:
        """The classes (S, width, 1) of the clean pictures behind this step's images."""
        logits = self.baseline.logits[state["queue"][:, : self.budget.pictures]]
        return logits.argmax(2, keepdim=True).repeat(1, len(self.signals), 1)

    def objective(self, state: State) -> Tensor:
        images, features = self.images(state), self.baseline.statistics[-1]
        logits, activations = read(self.steering, images.flatten(0, 1), [features.layer])
        logits, pooled = (each.unflatten(0, images.shape[:2]) for each in (logits, activations.mean(1)))
        along = (features.centred(pooled) * state["direction"][:, None]).sum(2, keepdim=True).relu()
        return self.baseline.margins(logits - along * state["effect"][:, None], state["target"])

    def update(self, state: State, objective: Tensor, gradient: Tensor) -> State:
        decay = cosine_decay(state["step"], self.steps)[:, None, None, None]
        parts = zip(self.signals, *map(self.split, (state["x"], state["velocity"], gradient)), strict=True)
        moved = [signal.move(*tensors, decay) for signal, *tensors in parts]
        x, velocity = (torch.cat([part.flatten(1) for part in each], 1) for each in zip(*moved, strict=True))
        return {"x": x, "velocity": velocity, "queue": state["queue"].roll(-self.budget.pictures, 1)}


def fit(
    baseline: Baseline,
    signals: Sequence[Fitted],
    tasks: Sequence[Task],
    meter: Meter,
    budget: Budget = BUDGET,
    search: type[ChangeSearch] = ChangeSearch,
) -> Iterator[tuple[Fitted, Tensor]]:
    """Each signal with its parameters for all tasks. As many signals share an ascent as fit in one batch."""
    together = max(batch_size(baseline.model) // budget.pictures, 1)
    for first in range(0, len(signals), together):
        probe = search(baseline, signals[first : first + together], tasks.__getitem__, budget)
        x = torch.cat([state["x"] for state in ascend(probe, range(len(tasks)), meter)])
        yield from zip(probe.signals, probe.split(x), strict=True)


def best_edits(baseline: Baseline, signal: Listed, targets: Sequence[int]) -> list[Callable[[Tensor], Tensor]]:
    """For each class, the edit that raises its margin most on a few pictures of other classes."""
    edits, tried = signal.edits(baseline.pictures), baseline.pictures[:_TRIED_ON]
    logits = predict(baseline.model, torch.cat([edit(tried).clamp(0, 1) for edit in edits]))
    logits, found = logits.unflatten(0, (len(edits), -1)), []
    for target in targets:
        reached = baseline.margins(logits, torch.full((len(edits),), target, device=logits.device))
        found.append(edits[int(reached[:, baseline.predicted[:_TRIED_ON] != target].sum(1).argmax())])
    return found
