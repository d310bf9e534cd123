"""The two detection methods: from a classifier to a p-value for each class."""

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from univbd_onnx.ensemble import PASSES_PER_ROUND, Probing
from univbd_onnx.evidence import recover_trigger
from univbd_onnx.model.classifier import Classifier
from univbd_onnx.options import Options
from univbd_onnx.results import Evidence, MarginNull
from univbd_onnx.search.ascent import Meter
from univbd_onnx.search.largest import CrossCheck, largest_margins
from univbd_onnx.search.margin import Margin
from univbd_onnx.search.published import Published
from univbd_onnx.stats.ensemble import Signals, calibration, with_gamma_test
from univbd_onnx.stats.gamma import gamma_test
from univbd_onnx.stats.published import published_test


@dataclass(frozen=True)
class Finding:
    """What one method found in one input domain. Arrays have one entry for each class."""

    margins: np.ndarray
    gamma_p: np.ndarray
    p_values: np.ndarray
    flagged: list[int]
    null: MarginNull
    standing: Signals = field(default_factory=dict)
    evidence: Evidence | None = None


def passes_per_class(options: Options) -> int:
    """What a method spends on a class, unless it stops early or has a close call."""
    if options.method == "univbd":
        return Published.steps * Published.width
    return Margin.steps * Margin.width + PASSES_PER_ROUND


def mode_of(pictures: Tensor | None) -> str:
    """Which calibration applies."""
    return "model" if pictures is None else "images"


def examine(
    classifier: Classifier, pictures: Tensor | None, options: Options, meter: Meter, check: CrossCheck, reported: bool
) -> Finding:
    """Search every class and test it. Only the finding that is `reported` in full needs a trigger."""
    if options.method == "univbd":
        margins = largest_margins(Published(classifier, options.seed), meter, check)
        p_values, median, limit = published_test(margins, options.alpha)
        top = int(margins.argmax())
        return Finding(
            margins, p_values, p_values, [top] if p_values[top] <= options.alpha else [], MarginNull(median, limit)
        )

    margins = largest_margins(Margin(classifier, options.seed), meter, check)
    gamma_p, median, limit = gamma_test(margins, options.alpha)
    probing, calibrated = Probing.on(classifier, pictures, options.seed, meter), calibration(mode_of(pictures))
    standing = probing.standing(margins, calibrated)
    p_values = with_gamma_test(calibrated.p_values(calibrated.scores(standing)), gamma_p)
    flagged = [int(index) for index in np.argsort(p_values, kind="stable") if p_values[index] <= options.alpha]
    evidence = recover_trigger(probing, flagged[0], check) if flagged and reported else None
    return Finding(margins, gamma_p, p_values, flagged, MarginNull(median, limit), standing, evidence)
