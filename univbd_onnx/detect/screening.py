"""A short look at every class of a model that has too many to search in full."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from univbd_onnx.detect.baseline import Baseline, finite
from univbd_onnx.detect.gap import gap_test
from univbd_onnx.detect.margin import Margin
from univbd_onnx.model.inference import predict
from univbd_onnx.search.ascent import Meter, ascend
from univbd_onnx.search.executor import State
from univbd_onnx.search.probe import margins

MOST_CLASSES = 100  # that are all searched in full
_LEADERS = {"margin_from_noise": 8, "margin_from_grey": 4, "weight_sum": 1, "rare_directions": 1}
_AT_RANDOM = 12
_RUNNERS_UP = 30


class Screen(Margin):
    """Three steps from noise and from nearly plain grey. A target rises at once, and with more steps others catch up.

    Noise wakes the detector of a large trigger, and would drown the slope of a small one. All classes start from the
    same images, so that their margins can be compared.
    """

    steps, width = 3, 2

    def start(self, target: int) -> State:
        state = super().start(0)
        return state | {"x": torch.stack([state["x"][0], 0.45 + 0.1 * state["x"][1]])}


@dataclass(frozen=True)
class Selection:
    """The classes that are searched in full. `reference` marks those of them that the rest are compared with."""

    searched: list[int]
    reference: np.ndarray
    screening: dict[str, np.ndarray] = field(default_factory=dict)  # each statistic, for every class

    def p_values(self, active: np.ndarray) -> np.ndarray:
        """For every class, whether it stands clear of all others in one of the screening's statistics."""
        tests = [gap_test(np.where(active, each, -np.inf), _RUNNERS_UP) for each in self.screening.values()]
        # A class that was never trained has odd weights too, but it cannot be forced.
        early = self.screening["margin_from_grey"]
        tests[1:] = [np.where(early > np.median(early[active]), each, 1) for each in tests[1:]]
        return np.asarray(np.min(tests, axis=0) * len(tests))


def searched_count(classes: int) -> int:
    """How many of so many classes are searched in full."""
    return classes if classes <= MOST_CLASSES else sum(_LEADERS.values()) + _AT_RANDOM


def passes(classes: int) -> int:
    """The passes that screening spends."""
    return 0 if classes <= MOST_CLASSES else classes * Screen.steps * Screen.width


def select(baseline: Baseline, meter: Meter) -> Selection:
    """All classes or, of too many, the leaders of a screening and a sample that is drawn without regard to it."""
    active = baseline.active.cpu().numpy()
    if len(active) <= MOST_CLASSES:
        return Selection(list(range(len(active))), active)
    screening = {name: finite(each).double().cpu().numpy() for name, each in _statistics(baseline, meter).items()}
    sample = np.random.default_rng(baseline.seed).permutation(np.flatnonzero(active))[:_AT_RANDOM].tolist()
    searched = list(sample)
    for name, count in _LEADERS.items():
        ranked = np.argsort(-screening[name], kind="stable")
        searched += ranked[~np.isin(ranked, searched)][:count].tolist()
    return Selection(sorted(searched), np.isin(sorted(searched), sample), screening)


def _statistics(baseline: Baseline, meter: Meter) -> dict[str, Tensor]:
    classifier, found = baseline.classifier, []
    for state in ascend(Screen(classifier, baseline.seed), range(classifier.classes), meter):
        logits = predict(baseline.model, state["x"].flatten(0, 1)).unflatten(0, (-1, Screen.width))
        found.append(margins(logits, state["target"], baseline.active))
    noise, grey = torch.cat(found).T
    features = baseline.statistics[-1]  # in units of each feature's spread, the weights do not depend on its scale
    rows = baseline.head * baseline.active[:, None] * features.pooled.std(0) / features.scale
    return dict(zip(_LEADERS, (noise, grey, rows.sum(1), _rare_directions(rows)), strict=True))


def _rare_directions(rows: Tensor) -> Tensor:
    """Each class's share in the eighth of the last layer's directions that its rows use least.

    Training leaves many rows with a common structure. A row that was fine-tuned for a trigger has left it.
    """
    shares, sizes, _ = torch.linalg.svd(rows, full_matrices=False)
    rank = int((sizes > 1e-5 * sizes[0]).sum())
    rare: Tensor = shares[:, rank * 7 // 8 : rank]
    return rare.square().sum(1)
