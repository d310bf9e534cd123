"""The detection methods: from a classifier to a p-value for each class."""

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from univbd_onnx.core.options import Options
from univbd_onnx.core.results import ClassPair, Evidence, MarginNull
from univbd_onnx.detect import ensemble, few_classes, pairwise
from univbd_onnx.detect.calibration import Calibration, Signals, calibration, with_gamma_test
from univbd_onnx.detect.ensemble import Probing
from univbd_onnx.detect.evidence import recover_trigger
from univbd_onnx.detect.gamma import LEAST_CLASSES, gamma_test
from univbd_onnx.detect.largest import CrossCheck, largest_margins
from univbd_onnx.detect.margin import Margin
from univbd_onnx.detect.pair_scores import PAIR_SHARE
from univbd_onnx.detect.published import Published
from univbd_onnx.detect.published_test import published_test
from univbd_onnx.detect.selection import Selection, is_screened, searched_count
from univbd_onnx.detect.signals.screen import Screen, early_margins
from univbd_onnx.model.classifier import Classifier
from univbd_onnx.search.ascent import Meter


@dataclass(frozen=True)
class Finding:
    """What one method found in one input domain. Arrays have one entry for each class, NaN where it has no value."""

    margins: np.ndarray
    gamma_p: np.ndarray
    p_values: np.ndarray
    flagged: list[int]
    null: MarginNull | None
    standing: Signals = field(default_factory=dict)
    evidence: Evidence | None = None
    pairs: list[ClassPair] = field(default_factory=list)
    pairs_tested: int = 0


def calibration_for(classes: int, pictures: Tensor | None, options: Options) -> Calibration:
    if classes < LEAST_CLASSES:
        return calibration("few")
    return calibration(mode_of(pictures) + ("_thorough" if options.effort == "thorough" else ""))


def mode_of(pictures: Tensor | None) -> str:
    return "model" if pictures is None else "images"


def planned_passes(classes: int, pictures: Tensor | None, options: Options) -> int:
    """What a method spends in one input domain, unless it stops early or has a close call."""
    if options.method == "univbd":
        return classes * Published.steps * Published.width
    searched, margin = searched_count(classes), Margin.steps * Margin.width
    if classes < LEAST_CLASSES:
        return classes * margin + classes * ensemble.passes_of(few_classes.PROBES)
    passes = searched * (margin + ensemble.passes_per_class(calibration_for(classes, pictures, options)))
    return (
        passes
        + is_screened(classes) * classes * Screen.steps
        + _tests_pairs(pictures, options) * pairwise.passes(classes)
    )


def examine(
    classifier: Classifier, pictures: Tensor | None, options: Options, meter: Meter, check: CrossCheck, reported: bool
) -> Finding:
    """Search every class and test it. Only the finding that is `reported` in full needs a trigger."""
    classes, alpha = classifier.classes, options.alpha
    if options.method == "univbd":
        margins = largest_margins(Published(classifier, options.seed), meter, check)
        p_values, median, limit = published_test(margins, alpha)
        top = int(margins.argmax())
        return Finding(margins, p_values, p_values, [top] if p_values[top] <= alpha else [], MarginNull(median, limit))

    calibrated = calibration_for(classes, pictures, options)
    chosen, probing = Selection.of_all(classes), None
    if is_screened(classes):
        early = ensemble.finite({"early_margin": early_margins(classifier, options.seed, meter)})
        probing = Probing.on(classifier, pictures, options.seed, meter)
        chosen = Selection.of_leaders(early | probing.screening(), options.seed)
    margins = largest_margins(Margin(classifier, options.seed), meter, check, chosen.searched)
    probing = probing or Probing.on(classifier, pictures, options.seed, meter)

    few = classes < LEAST_CLASSES
    signals = few_classes.few_class_signals(probing) if few else probing.signals(margins, chosen, calibrated)
    scores = calibrated.unmasked(signals, chosen.reference, classes)
    p_values = chosen.p_values(calibrated.null.p_values(scores, classes), scores)
    gamma_p, null = np.full(len(margins), np.nan), None
    if not few:
        gamma_p, median, limit = gamma_test(margins, alpha, chosen.reference, classes)
        p_values, null = with_gamma_test(p_values, gamma_p), MarginNull(median, limit)
    p_values = chosen.spread(p_values, 1)
    by_class, pairs = p_values, list[ClassPair]()
    if not few and _tests_pairs(pictures, options):
        pairs = pairwise.search_pairs(probing, sorted(chosen.searched, key=p_values.__getitem__))
        p_values = (by_class := (p_values / (1 - PAIR_SHARE)).clip(max=1)).copy()
        for pair in pairs:
            p_values[pair.target] = min(p_values[pair.target], pair.p_value)

    flagged = [int(index) for index in np.argsort(p_values, kind="stable") if p_values[index] <= alpha]
    # A target that every class can be sent to needs no list of its sources.
    named = [pair for pair in pairs if pair.p_value <= alpha < by_class[pair.target]]
    source = next((pair.source for pair in named if pair.target == flagged[0]), None)
    return Finding(
        margins=chosen.spread(margins, chosen.screening.get("early_margin", np.nan)),
        gamma_p=chosen.spread(gamma_p, 1),
        p_values=p_values,
        flagged=flagged,
        null=null,
        standing=chosen.standing(calibrated.standing(signals, chosen.reference)),
        evidence=recover_trigger(probing, flagged[0], check, source) if flagged and reported else None,
        pairs=named,
        pairs_tested=len(pairs),
    )


def _tests_pairs(pictures: Tensor | None, options: Options) -> bool:
    return pictures is not None and options.effort == "thorough"
