"""Two to four classes leave none for a null. So each is measured on its own, and compared with clean models' classes.

The question is that of expected transferability (Xiang, Miller and Kesidis, ICLR 2022): does a small change that is
fitted on some pictures carry others into the class too?
"""

from functools import partial

import torch
from torch import Tensor

from univbd_onnx.core.errors import Inconclusive
from univbd_onnx.detect.calibration import Signals
from univbd_onnx.detect.ensemble import Probes, Probing, finite
from univbd_onnx.detect.signals.ordinary import Ordinary
from univbd_onnx.detect.signals.patch import Patch
from univbd_onnx.detect.signals.shared import HELD_OUT, Shared, Task
from univbd_onnx.detect.signals.shift import Shift, Stripes, Tone, Warp
from univbd_onnx.search.executor import State
from univbd_onnx.search.probe import margins

PROBES: Probes = {
    "tiny_patch": partial(Patch, steps=30, width=4, area=0.004),
    "wide_patch": partial(Patch, steps=30, width=4, area=0.025),
    "faint_shift": partial(Shift, steps=15, width=4, size=0.015),
    "stripes": partial(Stripes, steps=10, width=4, size=0.05),
    "tone_curve": partial(Tone, steps=10, width=4, size=0.12),
    "warp": partial(Warp, steps=10, width=4, size=0.08),
}
_LEAST_OTHERS = 8


def few_class_signals(probing: Probing) -> Signals:
    """How well each kind of change carries over, for each class."""
    ordinary = probing.ordinary
    probes = {name: make(ordinary, partial(_task, ordinary)) for name, make in PROBES.items()}
    classes = range(ordinary.classifier.classes)
    return finite({name: probing.each(probe, classes, partial(_carried_over, probe)) for name, probe in probes.items()})


def _task(ordinary: Ordinary, target: int) -> Task:
    others = (ordinary.logits.argmax(1) != target).nonzero()[:, 0].cpu()
    if len(others) < _LEAST_OTHERS:
        raise Inconclusive(
            "too_few_pictures",
            f"The model puts all but {len(others)} of your {len(ordinary.logits)} pictures in class {target}. "
            f"Testing that class needs {_LEAST_OTHERS} of other classes.",
            "Give --images pictures of every class, and check the input range.",
        )
    judges = min(len(others) // 2, HELD_OUT)
    return Task(target, others[judges:], others[torch.arange(HELD_OUT) % judges])


def _carried_over(probe: Shared, state: State) -> Tensor:
    """The margin that three quarters of the held-out pictures reach, and the part of their logit that comes from
    features which ordinary pictures do not use. Both are in units of the usual distance between classes."""
    ordinary, targets = probe.ordinary, state["target"]
    changed = probe.apply(ordinary.pictures[state["held_out"]], state["x"])
    logits, features = (each.unflatten(0, changed.shape[:2]) for each in ordinary.read(changed.flatten(0, 1)))
    behind = -margins(ordinary.logits[state["held_out"]], targets).median(1).values
    everywhere = margins(ordinary.logits.expand(len(targets), -1, -1), targets)
    ahead = everywhere.quantile(1 - 0.5 / ordinary.classifier.classes, 1).relu()
    unit = (ahead + behind) / 2 + 0.5
    unused = ((features.mean(1) - ordinary.mean) * ordinary.unused_weights[targets]).sum(1)
    carried: Tensor = (margins(logits, targets).quantile(0.25, 1) / unit).asinh() + 0.5 * (5 * unused / unit).asinh()
    return carried.sinh()  # signals are compressed again later
