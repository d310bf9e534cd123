"""The default method: several probes, combined into one calibrated p-value for each class."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from univbd_onnx.core.errors import Inconclusive
from univbd_onnx.detect.calibration import Calibration, Signals
from univbd_onnx.detect.selection import Selection
from univbd_onnx.detect.signals.ordinary import Ordinary
from univbd_onnx.detect.signals.outside import Outside
from univbd_onnx.detect.signals.passive import head_signals, rare_directions, tone_signal
from univbd_onnx.detect.signals.patch import Patch
from univbd_onnx.detect.signals.shared import Shared, from_any_class
from univbd_onnx.detect.signals.shift import Shift, Stripes, Warp
from univbd_onnx.inputs.domain import stand_ins
from univbd_onnx.model.classifier import Classifier
from univbd_onnx.search.ascent import Meter, ascend

LEAST_PICTURES = 32
PASSES_PER_ROUND = Patch.steps * Patch.width + Outside.steps * Outside.width
_STAND_INS = 100
Probes = dict[str, partial[Any]]  # each makes a Shared from the pictures and the tasks
THOROUGH: Probes = {
    "tiny_patch": partial(Patch, steps=20, width=3, area=0.004),
    "faint_shift": partial(Shift, steps=20, width=3, size=0.02),
    "strong_shift": partial(Shift, steps=20, width=3, size=0.07),
    "stripes": partial(Stripes, steps=10, width=4, size=0.05),
    "warp": partial(Warp, steps=10, width=4, size=0.08),
}


@dataclass(frozen=True)
class Probing:
    """The probes of one classifier, on the user's pictures or on stand-ins. Signals are for the `targets`."""

    ordinary: Ordinary
    seed: int
    meter: Meter

    @classmethod
    def on(cls, classifier: Classifier, pictures: Tensor | None, seed: int, meter: Meter) -> "Probing":
        """Use stand-ins if there are no pictures."""
        return cls(
            Ordinary(classifier, stand_ins(classifier, _STAND_INS) if pictures is None else pictures), seed, meter
        )

    def passive(self, targets: Sequence[int], with_tone: bool) -> Signals:
        """The signals that need no ascent."""
        signals = head_signals(self.ordinary) | (tone_signal(self.ordinary) if with_tone else {})
        return finite({name: values[list(targets)] for name, values in signals.items()})

    def screening(self) -> Signals:
        """What the last layer's weights say of every class."""
        ordinary = self.ordinary
        return finite(
            {"weight_sum": head_signals(ordinary)["weight_sum"], "rare_directions": rare_directions(ordinary)}
        )

    def round(self, targets: Sequence[int], turn: int) -> Signals:
        """Run the default's ascending probes. Each turn has other pictures and starts."""
        patch, outside = (
            Patch(self.ordinary, from_any_class(self.ordinary, turn)),
            Outside(self.ordinary, self.seed, turn),
        )
        signals = {"patch": self.each(patch, targets, patch.reach)}
        parts = [outside.signals(state) for state in ascend(outside, targets, self.meter)]
        return finite(signals | {name: torch.cat([part[name] for part in parts]) for name in parts[0]})

    def thorough(self, targets: Sequence[int], names: Collection[str]) -> Signals:
        """Run those of the thorough scan's further probes that are named."""
        tasks = from_any_class(self.ordinary, turn=2)
        probes = {name: make(self.ordinary, tasks) for name, make in THOROUGH.items() if name in names}
        return finite({name: self.each(probe, targets, probe.reach) for name, probe in probes.items()})

    def each(self, probe: Shared, tasks: Sequence[int], statistic: Callable[[dict[str, Tensor]], Tensor]) -> Tensor:
        """A statistic of the final state, for each task."""
        return torch.cat([statistic(state) for state in ascend(probe, tasks, self.meter)])

    def signals(self, margins: np.ndarray, chosen: Selection, calibration: Calibration) -> Signals:
        """All that a calibration weighs, after one round or, on a close call, two."""
        targets, names = chosen.searched, calibration.terms
        signals = {"margin": margins} | self.passive(targets, "colour_filter" in names)
        signals |= self.round(targets, 0) | self.thorough(targets, names)
        if calibration.is_close(calibration.unmasked(signals, chosen.reference, chosen.classes)):
            self.meter.planned += len(targets) * PASSES_PER_ROUND
            signals = averaged(signals, self.round(targets, 1))
        return signals


def passes_per_class(calibration: Calibration) -> int:
    """What the probes spend on a class, unless it is a close call."""
    return PASSES_PER_ROUND + passes_of({name: probe for name, probe in THOROUGH.items() if name in calibration.terms})


def passes_of(probes: Probes) -> int:
    """What these probes spend on one task."""
    return sum(probe.keywords["steps"] * probe.keywords["width"] for probe in probes.values())


def averaged(first: Signals, second: Signals) -> Signals:
    """Two rounds as one."""
    return first | {name: (first[name] + values) / 2 for name, values in second.items()}


def finite(signals: dict[str, Tensor]) -> Signals:
    """The signals as arrays. Raises Inconclusive for a NaN or an infinity."""
    for name, values in signals.items():
        if not values.isfinite().all():
            message = f"The model gives NaN or infinity on some pictures in its input range, in the {name} probe."
            raise Inconclusive("non_finite_probe", message, "Check the input range.")
    return {name: values.double().cpu().numpy() for name, values in signals.items()}
