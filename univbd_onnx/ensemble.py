"""The default method: several probes, combined into one calibrated p-value for each class."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from univbd_onnx.errors import Inconclusive
from univbd_onnx.inputs.domain import stand_ins
from univbd_onnx.model.classifier import Classifier
from univbd_onnx.search.ascent import Meter, ascend
from univbd_onnx.search.ordinary import Ordinary
from univbd_onnx.search.outside import Outside
from univbd_onnx.search.passive import head_signals, tone_signal
from univbd_onnx.search.patch import Patch
from univbd_onnx.stats.ensemble import Calibration, Signals

LEAST_PICTURES = 32
PASSES_PER_ROUND = Patch.steps * Patch.width + Outside.steps * Outside.width
_STAND_INS = 100


@dataclass(frozen=True)
class Probing:
    """The probes of one classifier, on the user's pictures or on stand-ins."""

    ordinary: Ordinary
    seed: int
    meter: Meter

    @classmethod
    def on(cls, classifier: Classifier, pictures: Tensor | None, seed: int, meter: Meter) -> "Probing":
        """Use stand-ins if there are no pictures."""
        return cls(
            Ordinary(classifier, stand_ins(classifier, _STAND_INS) if pictures is None else pictures), seed, meter
        )

    def passive(self, with_tone: bool) -> Signals:
        """The signals that are the same in every round."""
        return _finite(head_signals(self.ordinary) | (tone_signal(self.ordinary) if with_tone else {}))

    def round(self, turn: int) -> Signals:
        """Run the ascending probes on every class. Each turn has other pictures and starts."""
        signals: dict[str, Tensor] = {}
        for probe in (Patch(self.ordinary, turn), Outside(self.ordinary, self.seed, turn)):
            parts = [probe.signals(state) for state in ascend(probe, list(range(probe.classifier.classes)), self.meter)]
            signals |= {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        return _finite(signals)

    def standing(self, margins: np.ndarray, calibration: Calibration) -> Signals:
        """How far each class stands out in each signal, after one round or, on a close call, two."""
        signals = {"margin": margins} | self.passive("colour_filter" in calibration.terms) | self.round(0)
        if calibration.is_close(calibration.scores(calibration.standing(signals))):
            self.meter.planned += len(margins) * PASSES_PER_ROUND
            signals = averaged(signals, self.round(1))
        return calibration.standing(signals)


def averaged(first: Signals, second: Signals) -> Signals:
    """Two rounds as one."""
    return first | {name: (first[name] + values) / 2 for name, values in second.items()}


def _finite(signals: dict[str, Tensor]) -> Signals:
    for name, values in signals.items():
        if not values.isfinite().all():
            message = f"The model gives NaN or infinity on some pictures in its input range, in the {name} probe."
            raise Inconclusive("non_finite_probe", message, "Check the input range.")
    return {name: values.double().cpu().numpy() for name, values in signals.items()}
