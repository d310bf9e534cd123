"""From a classifier to a p-value for each class."""

from dataclasses import dataclass, field, replace

import numpy as np
from torch import Tensor

from univbd_onnx.core.options import Options
from univbd_onnx.core.results import ClassPair, Evidence, MarginNull
from univbd_onnx.core.signals import TRAINING_FILES
from univbd_onnx.detect import alpha, screening, triggers
from univbd_onnx.detect.baseline import Baseline
from univbd_onnx.detect.calibration import calibration
from univbd_onnx.detect.changes import BUDGET
from univbd_onnx.detect.gamma import LEAST_CLASSES, gamma_test
from univbd_onnx.detect.gap import gap_test
from univbd_onnx.detect.largest import CrossCheck, largest_margins
from univbd_onnx.detect.margin import Margin
from univbd_onnx.detect.measurement import Values, measure
from univbd_onnx.detect.pairs import all_to_all, one_source
from univbd_onnx.detect.pairs import sources as pair_sources
from univbd_onnx.detect.published import Published
from univbd_onnx.detect.published_test import published_test
from univbd_onnx.detect.scoring import Circumstances, Null
from univbd_onnx.detect.screening import Selection
from univbd_onnx.detect.signals import SIGNALS
from univbd_onnx.detect.signals.signal import Fitted, Found, Signal
from univbd_onnx.detect.stand_ins import PASSES as STAND_IN_PASSES
from univbd_onnx.detect.stand_ins import stand_ins
from univbd_onnx.detect.training import judging
from univbd_onnx.detect.training.survey import Survey
from univbd_onnx.inputs.folder import Folder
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
    scores: np.ndarray | None = None
    survey: Survey | None = None  # of the training files


@dataclass(frozen=True)
class _Search:
    """What the signals found. Arrays and lists have one entry for each searched class."""

    values: Values
    found: dict[Signal, Found]
    scores: np.ndarray
    z_scores: dict[str, np.ndarray]
    log_odds: dict[str, np.ndarray]  # each signal's part in the score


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
    files = 0 if options.data is None else len(Folder.of_training(options.data).scanned.names)
    return STAND_IN_PASSES * (pictures is None) + screening.passes(classes) + searching + pairs + files


def examine(
    classifier: Classifier, pictures: Tensor | None, options: Options, meter: Meter, check: CrossCheck, reported: bool
) -> Finding:
    """Search the classes and test them. Only the finding that is `reported` in full needs a trigger."""
    if options.method == "univbd":
        return _as_published(classifier, options, meter, check)
    survey = None if pictures is None or options.data is None else Survey(classifier, pictures, options, meter)
    baseline = Baseline(classifier, stand_ins(classifier, meter) if pictures is None else pictures, options.seed)
    chosen = screening.select(baseline, meter)
    finding = _margins(baseline, chosen, options, meter, check)
    search = _search(baseline, chosen, mode_of(pictures), meter)
    tests = _class_tests(baseline, chosen, search, calibration().nulls[mode_of(pictures)])

    sources, suspects = pair_sources.Sources(baseline), _ranked(baseline, chosen, search.scores)
    names = _pair_tests(classifier.classes, pictures, options) if sources.classes else []
    pairs = {name: PAIR_TESTS[name].scores(baseline, sources, suspects, meter) for name in names}
    tests |= {name: calibration().nulls[name].p_values(np.array(each.scores)) for name, each in pairs.items()}

    unknown = np.full(classifier.classes, np.nan)
    scores = _for_all(chosen, search.scores, unknown)
    z_scores = {name: _for_all(chosen, z, unknown) for name, z in search.z_scores.items()}
    if survey:
        scores, tests[TRAINING_FILES], z_scores[TRAINING_FILES] = judging.tested(survey.examine(), scores)

    finding = _decided(finding, alpha.weighted(tests), pairs, options.alpha)
    finding = replace(finding, scores=scores, z_scores=z_scores, survey=survey)
    if finding.flagged and reported:
        return replace(finding, evidence=_evidence(baseline, chosen, search, sources, finding, meter))
    return finding


def _search(baseline: Baseline, chosen: Selection, mode: str, meter: Meter) -> _Search:
    """Run every signal on the chosen classes, and score them."""
    score = calibration().scores[mode]
    values, found = measure(baseline, [SIGNALS[name] for name in score.signals], chosen.searched, meter)
    circumstances = Circumstances.of(baseline.classifier.shape, int(baseline.active.sum()))
    scores, z_scores = score(values, chosen.reference, circumstances)
    usual = zip(score.signals, *score.usual_evidence, strict=True)
    log_odds = {name: mean + deviation * z_scores[name] for name, mean, deviation in usual}
    return _Search(values, found, scores, z_scores, log_odds)


def _class_tests(baseline: Baseline, chosen: Selection, search: _Search, null: Null) -> dict[str, np.ndarray]:
    """The p-values of every class in each test of single classes, before alpha is divided."""
    active, p_values, tests = baseline.active.cpu().numpy(), null.p_values(search.scores), {}
    # A spare or masked class looks strange in every reading, so it counts only if a change really forces it.
    forced = np.max([search.values[f"{signal.name}.reach"] for signal in search.found], axis=0) > 0
    p_values[~(active[chosen.searched] | forced)] = 1
    if chosen.screening:  # among so many classes some are naturally easy, so a target must stand clear of them too
        p_values = np.maximum(p_values, gap_test(search.scores, _SEARCHED_RUNNERS_UP))
        tests["screening"] = chosen.p_values(active)
    return tests | {"score": _for_all(chosen, p_values, np.ones(len(active)))}


def _evidence(
    baseline: Baseline,
    chosen: Selection,
    search: _Search,
    sources: pair_sources.Sources,
    finding: Finding,
    meter: Meter,
) -> Evidence | None:
    """A trigger for the first flagged class, from the signal that gave most to its score."""
    target = finding.flagged[0]
    if pair := next((each for each in finding.pairs if each.target == target), None):
        return triggers.for_pair(baseline, sources, pair, finding.pairs, meter)
    if target not in chosen.searched:
        return None
    place = chosen.searched.index(target)
    signal = max(search.found, key=lambda each: search.log_odds[each.name][place])
    easiest = _ranked(baseline, chosen, search.values[f"{signal.name}.reach"])
    # Another flagged class may be another target, so it is a control only if no other is left.
    others = [each for each in easiest if each not in finding.flagged] or [each for each in easiest if each != target]
    found = dict(zip(chosen.searched, search.found[signal], strict=True))
    return triggers.for_class(baseline, signal, found, target, others)


def _ranked(baseline: Baseline, chosen: Selection, values: np.ndarray) -> list[int]:
    """The searched classes that are active, with the highest value first."""
    ranked = [chosen.searched[place] for place in np.argsort(-values, kind="stable")]
    return [index for index in ranked if baseline.active[index]]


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
    probe = Margin(baseline.classifier, options.seed)
    margins = largest_margins(probe, meter, check, chosen.searched, active, baseline.logits)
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
    finding: Finding, tests: dict[str, np.ndarray], pairs: dict[str, pair_sources.PairScores], level: float
) -> Finding:
    """Give each class the smallest p-value of all tests, and flag it if that is within alpha."""
    by_class = np.min([values for name, values in tests.items() if name not in pairs], axis=0)
    p_values, named = by_class.copy(), dict[tuple[int, int], float]()
    for name, listed in pairs.items():
        for (source, target), p_value in zip(listed.pairs, tests[name].tolist(), strict=True):
            p_values[target] = min(p_values[target], p_value)
            # A target that every class can be sent to needs no list of its sources.
            if p_value <= level and (name == "all_to_all" or level < by_class[target]):
                named[source, target] = min(p_value, named.get((source, target), 1))
    flagged = [int(index) for index in np.argsort(p_values, kind="stable") if p_values[index] <= level]
    found = sorted((ClassPair(*pair, p_value) for pair, p_value in named.items()), key=lambda pair: pair.p_value)
    tested = max((each.tested for each in pairs.values()), default=0)
    return replace(finding, p_values=p_values, flagged=flagged, pairs=found, pairs_tested=tested)


def _for_all(chosen: Selection, values: np.ndarray, rest: np.ndarray) -> np.ndarray:
    """The searched classes' values, among those of the rest."""
    whole = rest.astype(float)
    whole[chosen.searched] = values
    return whole


def _pair_tests(classes: int, pictures: Tensor | None, options: Options) -> list[str]:
    if pictures is None or classes < pair_sources.LEAST_SOURCES:
        return []
    return list(PAIR_TESTS) if options.effort == "thorough" else ["all_to_all"]
