"""The test for a trigger that acts on the pictures of one class only."""

import math

import numpy as np
import torch
from torch import Tensor

from univbd_onnx.detect.baseline import HELD_OUT, Baseline, Task, finite
from univbd_onnx.detect.changes import Budget, ChangeSearch, fit
from univbd_onnx.detect.pairs.sources import SIGNALS, PairScores, Sources
from univbd_onnx.model.inference import predict
from univbd_onnx.search.ascent import Meter
from univbd_onnx.search.executor import State

BUDGET = Budget(16, 3)
_PAIRS_PER_CLASS, _MOST_PAIRS = 12, 1000


class _Contrast(ChangeSearch):
    """Moves two pictures of the source towards the target, and a third class away. What helps all alike cancels out."""

    def objective(self, state: State) -> Tensor:
        logits = self.logits(self.images(state))
        ends = state["target"][:, None, None], self.classes_in_hand(state)[:, :1]
        towards = torch.sub(*(logits.gather(2, end.expand(-1, self.width, 1))[..., 0] for end in ends))
        return torch.where(torch.arange(self.width, device=logits.device) % 3 < 2, towards, -towards)


def passes(classes: int) -> int:
    """An upper bound on the passes that the test spends."""
    return min(classes * min(classes - 1, _PAIRS_PER_CLASS), _MOST_PAIRS) * BUDGET.passes * len(SIGNALS)


def scores(baseline: Baseline, sources: Sources, suspects: list[int], meter: Meter) -> PairScores:
    """How far each pair's gain in margin stands above what its source and its target show in other pairs.

    Of too many targets, the first suspects are taken.
    """
    targets = suspects[: min(_PAIRS_PER_CLASS, max(_MOST_PAIRS // len(sources.classes), 4))]
    measured = np.not_equal.outer(sources.classes, targets)
    pairs = [(source, target) for source in sources.classes for target in targets if source != target]
    tasks, found = [_task(sources, *pair) for pair in pairs], []
    for signal, fitted in fit(baseline, SIGNALS, tasks, meter, BUDGET, _Contrast):
        gains = []
        for task, x in zip(tasks, fitted, strict=True):
            held_out = task.held_out[: HELD_OUT // 2 + 2]
            after = predict(baseline.model, signal.apply(baseline.pictures[held_out][None], x[None])[0])
            both = torch.stack([after, baseline.logits[held_out]])
            gains.append(torch.sub(*baseline.margins(both, torch.tensor([task.target] * 2, device=both.device))).mean())
        table = np.full(measured.shape, np.nan)
        table[measured] = finite(torch.stack(gains)).cpu().numpy()
        found.append(_outstanding(table)[measured])
    return PairScores(pairs, (np.max(found, axis=0) - 0.5 * math.log(len(pairs))).tolist(), len(pairs))


def _task(sources: Sources, source: int, target: int) -> Task:
    own, third, turns = sources.fitted_on[source], sources.mixed(source, target), torch.arange(BUDGET.steps)
    queue = torch.stack([own[2 * turns % len(own)], own[(2 * turns + 1) % len(own)], third[turns % len(third)]], 1)
    return Task(target, queue.flatten(), sources.held_out[source])


def _outstanding(gains: np.ndarray) -> np.ndarray:
    """Robust z scores after subtracting row and column medians (Tukey's median polish). Unmeasured cells hold NaN."""
    for axis in (0, 1) * 4:
        gains = gains - np.nanmedian(gains, axis, keepdims=True)
    return np.asarray(gains / (1.48 * np.nanmedian(np.abs(gains)) + 0.03))
