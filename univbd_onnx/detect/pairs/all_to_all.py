"""The test for one trigger that sends each class to a different one."""

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from univbd_onnx.detect.baseline import HELD_OUT, Baseline, Task, finite
from univbd_onnx.detect.changes import Budget, ChangeSearch, fit
from univbd_onnx.detect.pairs.sources import SIGNALS, PairScores, Sources
from univbd_onnx.model.inference import predict
from univbd_onnx.search.ascent import Meter
from univbd_onnx.search.executor import State

BUDGET = Budget(30, 8)


class _Away(ChangeSearch):
    """Moves every picture out of its own class. Only a change that acts on each class differently can do that."""

    def objective(self, state: State) -> Tensor:
        logits = self.baseline.centred(self.logits(self.images(state)))
        return -logits.gather(2, self.classes_in_hand(state))[..., 0]


def passes(classes: int) -> int:
    """The passes that the test spends, which do not depend on the number of classes."""
    return BUDGET.passes * len(SIGNALS)


def scores(baseline: Baseline, sources: Sources, suspects: list[int], meter: Meter) -> PairScores:
    """Where the better of a patch and a pattern sends each source. All pairs share one score."""
    held_out = torch.cat([sources.held_out[index] for index in sources.classes])

    def by_source(logits: Tensor) -> np.ndarray:
        return finite(logits[:, baseline.active]).reshape(len(sources.classes), HELD_OUT, -1).mean(1).cpu().numpy()

    before, found = by_source(baseline.logits[held_out]), []
    distinct, places = held_out.unique(return_inverse=True)
    for signal, x in fit(baseline, SIGNALS, [Task(0, sources.mixed(), held_out)], meter, BUDGET, _Away):
        changed = signal.apply(baseline.pictures[distinct][None], x)[0]
        found.append(_matched(before, by_source(predict(baseline.model, changed)[places])))
    columns, support = max(found, key=lambda each: each[1].mean())
    moves = zip(sources.classes, baseline.active.nonzero()[columns, 0].tolist(), support, strict=True)
    pairs = [(source, target) for source, target, each in moves if each >= min(support.mean() / 2, support.max())]
    return PairScores(pairs, [float(support.mean())] * len(pairs), len(sources.classes) * (before.shape[1] - 1))


def _matched(before: np.ndarray, after: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From mean logits (sources, K) without and with a change: a distinct new class for each source, and its support.

    In a clean model a change can favour one class and weaken the evidence for all, and both are taken out here. What
    remains is measured in twentieths of the evidence that the sources had for their own classes.
    """
    own = np.arange(len(before)), before.argmax(1)
    before, after = (each - each.mean(0) - each.mean(1, keepdims=True) + each.mean() for each in (before, after))
    left = 20 * (after - before * (after * before).sum() / (before**2).sum()) / before[own].mean()
    left[own] = -np.inf
    rows, targets = linear_sum_assignment(left, maximize=True)
    return targets, left[rows, targets]
