"""A trigger for a flagged class, which a person can look at and try."""

from collections.abc import Callable, Iterable

from torch import Tensor

from univbd_onnx.audit.overlays import judge
from univbd_onnx.core.results import Evidence
from univbd_onnx.detect.baseline import Baseline, Task
from univbd_onnx.detect.changes import BUDGET
from univbd_onnx.detect.signals.signal import Fitted

_MOST_PICTURES, _MOST_TRIED = 40, 3


def best_trigger(
    baseline: Baseline, task: Task, changes: Iterable[tuple[Fitted, Tensor]], logits: Callable[[Tensor], Tensor]
) -> Evidence | None:
    """The best of the first few changes that can be shown as an overlay, judged on pictures that did not shape it."""
    unseen = [*task.held_out.unique().tolist(), *task.fitted_on[BUDGET.passes :].tolist()][:_MOST_PICTURES]
    overlays = [found for signal, x in changes if (found := signal.overlay(x, baseline.classifier.shape))]
    judged = [
        judge(each, kind, task.target, baseline.pictures[unseen], logits) for kind, each in overlays[:_MOST_TRIED]
    ]
    return max(judged, key=lambda evidence: evidence.share, default=None)
