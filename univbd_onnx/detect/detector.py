"""From a classifier to a p-value for each class."""

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from torch import Tensor

from univbd_onnx.core.options import Options
from univbd_onnx.core.results import ClassPair, Evidence, MarginNull
from univbd_onnx.detect import alpha, screening
from univbd_onnx.detect.baseline import Baseline
from univbd_onnx.detect.calibration import calibration
from univbd_onnx.detect.changes import BUDGET, fit
from univbd_onnx.detect.gamma import LEAST_CLASSES, gamma_test
from univbd_onnx.detect.gap import gap_test
from univbd_onnx.detect.largest import CrossCheck, largest_margins
from univbd_onnx.detect.margin import Margin
from univbd_onnx.detect.measurement import measure
from univbd_onnx.detect.pairs import all_to_all, one_source
from univbd_onnx.detect.pairs import sources as pair_sources
from univbd_onnx.detect.published import Published
from univbd_onnx.detect.published_test import published_test
from univbd_onnx.detect.scoring import Circumstances
from univbd_onnx.detect.screening import Selection
from univbd_onnx.detect.signals import SIGNALS
from univbd_onnx.detect.signals.signal import Fitted
from univbd_onnx.detect.stand_ins import PASSES as STAND_IN_PASSES
from univbd_onnx.detect.stand_ins import stand_ins
from univbd_onnx.detect.triggers import best_trigger
from univbd_onnx.model.classifier import Classifier
from univbd_onnx.search.ascent import Meter

PAIR_TESTS = {"all_to_all": all_to_all, "one_source": one_source}
_SEARCHED_RUNNERS_UP = 10


@dataclass(frozen=True)
class Finding:
    """What one method found in one input domain. Arrays have one entry for each class, NaN where it has no value."""

    margins: np.ndarray
    gamma_p: np.ndarray
    p_values: np.ndarray
    flagged: list[int]
    null: MarginNull | None
    z_scores: dict[str, np.ndarray] = field(default_factory=dict)  # by signal
    evidence: Evidence | None = None
    pairs: list[ClassPair] = field(default_factory=list)
    pairs_tested: int = 0


def mode_of(pictures: Tensor | None) -> str:
    """The name of the calibration for a scan with or without the user's pictures."""
    return "model" if pictures is None else "images"


def planned_passes(classes: int, pictures: Tensor | None, options: Options) -> int:
    """An upper bound on the passes that a method spends in one input domain."""
    if options.method == "univbd":
        return classes * Published.steps * Published.width
    fitted = sum(isinstance(SIGNALS[name], Fitted) for name in calibration().scores[mode_of(pictures)].signals)
    searching = screening.searched_count(classes) * (Margin.steps * Margin.width + fitted * BUDGET.passes)
    pairs = sum(PAIR_TESTS[name].passes(classes) for name in _pair_tests(classes, pictures, options))
    return STAND_IN_PASSES * (pictures is None) + screening.passes(classes) + searching + pairs


def examine(
    classifier: Classifier, pictures: Tensor | None, options: Options, meter: Meter, check: CrossCheck, reported: bool
) -> Finding:
    """Search the classes and test them. Only the finding that is `reported` in full needs a trigger."""
    if options.method == "univbd":
        return _as_published(classifier, options, meter, check)
    baseline = Baseline(classifier, stand_ins(classifier, meter) if pictures is None else pictures, options.seed)
    chosen, active = screening.select(baseline, meter), baseline.active.cpu().numpy()
    finding, tests = _margins(baseline, chosen, options, meter, check), dict[str, np.ndarray]()

    score, nulls = calibration().scores[mode_of(pictures)], calibration().nulls
    values, changes = measure(baseline, [SIGNALS[name] for name in score.signals], chosen.searched, meter)
    circumstances = Circumstances.of(classifier.shape, int(active.sum()))
    scores, z_scores = score(values, chosen.reference, circumstances)
    p_values = nulls[mode_of(pictures)].p_values(scores)
    # A spare or masked class looks strange in every reading, so it counts only if a change really forces it.
    forced = np.max([values[f"{name}.reach"] for name in z_scores], axis=0) > 0
    p_values[~(active[chosen.searched] | forced)] = 1
    if chosen.screening:  # among so many classes some are naturally easy, so a target must stand clear of them too
        p_values = np.maximum(p_values, gap_test(scores, _SEARCHED_RUNNERS_UP))
        tests["screening"] = chosen.p_values(active)
    tests["score"] = _for_all(chosen, p_values, np.ones(len(active)))

    sources, pairs, tested = pair_sources.Sources(baseline), dict[str, list[tuple[int, int]]](), 0
    suspects = [chosen.searched[n] for n in np.argsort(-scores, kind="stable") if active[chosen.searched[n]]]
    for name in _pair_tests(len(active), pictures, options) if sources.classes else ():
        found = PAIR_TESTS[name].scores(baseline, sources, suspects, meter)
        pairs[name], tested = found.pairs, max(tested, found.tested)
        tests[name] = nulls[name].p_values(np.array(found.scores))

    finding = replace(_decided(finding, alpha.weighted(tests), pairs, options.alpha), pairs_tested=tested)
    unknown = np.full(len(active), np.nan)
    finding = replace(finding, z_scores={name: _for_all(chosen, z, unknown) for name, z in z_scores.items()})
    if not (finding.flagged and reported):
        return finding
    target = finding.flagged[0]
    if source := [pair.source for pair in finding.pairs if pair.target == target]:
        task = sources.pair(source[0], target)
        candidates = [(signal, x[0]) for signal, x in fit(baseline, pair_sources.SIGNALS, [task], meter)]
    else:
        task, place = baseline.task(target), chosen.searched.index(target)
        candidates = [(s, changes[s][place]) for s in sorted(changes, key=lambda s: -z_scores[s.name][place])]
    return replace(finding, evidence=best_trigger(baseline, task, candidates, partial(check, classifier)))


def _as_published(classifier: Classifier, options: Options, meter: Meter, check: CrossCheck) -> Finding:
    margins = largest_margins(Published(classifier, options.seed), meter, check)
    p_values, median, limit = published_test(margins, options.alpha)
    top = int(margins.argmax())
    return Finding(
        margins, p_values, p_values, [top] if p_values[top] <= options.alpha else [], MarginNull(median, limit)
    )


def _margins(baseline: Baseline, chosen: Selection, options: Options, meter: Meter, check: CrossCheck) -> Finding:
    """A finding that holds each class's largest margin and, with enough classes, its gamma test.

    Neither decides the verdict, because a search from noise makes the activations of some clean networks explode.
    """
    active = baseline.active.cpu().numpy()
    margins = largest_margins(Margin(baseline.classifier, options.seed), meter, check, chosen.searched, active)
    unknown = np.full(len(active), np.nan)
    finding = Finding(
        _for_all(chosen, margins, chosen.screening.get("margin_from_noise", unknown)), unknown, unknown, [], None
    )
    if chosen.reference.sum() < LEAST_CLASSES:
        return finding
    p_values, median, limit = gamma_test(margins, options.alpha, chosen.reference, int(active.sum()))
    p_values = _for_all(chosen, p_values, np.ones(len(active)))
    return replace(finding, gamma_p=p_values, null=MarginNull(median, limit))


def _decided(
    finding: Finding, tests: dict[str, np.ndarray], pairs: dict[str, list[tuple[int, int]]], level: float
) -> Finding:
    """Give each class the smallest p-value of all tests, and flag it if that is within alpha."""
    by_class = np.min([values for name, values in tests.items() if name not in pairs], axis=0)
    p_values, named = by_class.copy(), dict[tuple[int, int], float]()
    for name, listed in pairs.items():
        for (source, target), p_value in zip(listed, tests[name].tolist(), strict=True):
            p_values[target] = min(p_values[target], p_value)
            # A target that every class can be sent to needs no list of its sources.
            if p_value <= level and (name == "all_to_all" or level < by_class[target]):
                named[source, target] = min(p_value, named.get((source, target), 1))
    flagged = [int(index) for index in np.argsort(p_values, kind="stable") if p_values[index] <= level]
    found = sorted((ClassPair(*pair, p_value) for pair, p_value in named.items()), key=lambda pair: pair.p_value)
    return replace(finding, p_values=p_values, flagged=flagged, pairs=found)


def _for_all(chosen: Selection, values: np.ndarray, rest: np.ndarray) -> np.ndarray:
    """The searched classes' values, among those of the rest."""
    whole = rest.astype(float)
    whole[chosen.searched] = values
    return whole


def _pair_tests(classes: int, pictures: Tensor | None, options: Options) -> list[str]:
    if pictures is None or classes < pair_sources.LEAST_SOURCES:
        return []
    return list(PAIR_TESTS) if options.effort == "thorough" else ["all_to_all"]
