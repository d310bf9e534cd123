"""One model in, one result out."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from os import PathLike
from pathlib import Path

from onnx import ModelProto

from univbd_onnx.commands import outputs, verdicts
from univbd_onnx.commands.outputs import Progress
from univbd_onnx.commands.prepare import Draft, Subject, prepare
from univbd_onnx.commands.scores import check_scores
from univbd_onnx.core.errors import Inconclusive, ScanError, SeveralOutputs, Suspected, brief
from univbd_onnx.core.options import Options
from univbd_onnx.core.results import PicturesUsed, Reason, ScanResult, Verdict
from univbd_onnx.core.signals import TRAINING_FILES
from univbd_onnx.detect import detector, rates, screening
from univbd_onnx.detect.baseline import LEAST_PICTURES
from univbd_onnx.detect.detector import Finding
from univbd_onnx.detect.gamma import LEAST_CLASSES
from univbd_onnx.detect.margin import Margin
from univbd_onnx.detect.pairs.sources import LEAST_MEMBERS, LEAST_SOURCES
from univbd_onnx.detect.published import Published
from univbd_onnx.inputs.folder import Folder
from univbd_onnx.inputs.folder_names import names_from_folders
from univbd_onnx.model.classifier import Classifier
from univbd_onnx.model.inference import is_out_of_memory
from univbd_onnx.model.torch_settings import standard_settings
from univbd_onnx.search.ascent import Meter, seconds_per_pass

Model = str | PathLike[str] | ModelProto
# What to do with one prepared output. It is also told how many outputs share alpha, and whom to tell of its progress.
Work = Callable[[Subject, Options, Draft, int, Progress | None], object]


def scan(model: Model, options: Options, progress: Progress | None = None) -> ScanResult:
    """Search every class in each plausible input domain, and weigh what is found."""
    return run(model, options, search, progress)


def search(subject: Subject, options: Options, draft: Draft, searches: int, observer: Progress | None) -> Finding:
    """Give a prepared output its verdict, and return what was found in the likeliest input domain."""
    share = replace(options, alpha=options.alpha / searches)
    meter, findings = Meter(observer, planned=_planned_passes(subject, options)), []
    for candidate in subject.candidates:
        classifier = Classifier(subject.network, candidate.domain)
        reported = candidate is subject.candidates[0]
        findings.append(detector.examine(classifier, subject.pictures, share, meter, draft.cross_check, reported))
    meter.report(max(meter.planned - meter.done, 0))  # the plan is an upper bound
    _record(findings, meter, draft)
    draft.result = outputs.corrected(draft.result, searches)
    verdict, reason = verdicts.decide(draft.result, subject.candidates[0].flags)
    draft.update(verdict=verdict, reason=reason)
    return findings[0]


def inspect(model: Model, options: Options) -> ScanResult:
    """Prepare the model, and estimate how long its search would take."""

    def estimate(subject: Subject, options: Options, draft: Draft, *_: object) -> None:
        kind = Published if options.method == "univbd" else Margin
        probe = kind(Classifier(subject.network, subject.candidates[0].domain), options.seed)
        draft.update(estimated_seconds=round(seconds_per_pass(probe) * _planned_passes(subject, options), 1))
        if reason := verdicts.blind_spot(draft.result):
            draft.update(verdict=Verdict.INCONCLUSIVE, reason=reason)

    return run(model, options, estimate)


def _record(findings: list[Finding], meter: Meter, draft: Draft) -> None:
    """The numbers come from the likeliest input domain, and the others give a verdict each."""
    first, classes = findings[0], []
    for index, each in enumerate(draft.result.classes):
        probes = {name: round(float(z[index]), 2) for name, z in first.z_scores.items() if math.isfinite(z[index])}
        margin, gamma_p, p_value = (_number(each[index]) for each in (first.margins, first.gamma_p, first.p_values))
        score = None if first.scores is None else _number(first.scores[index])
        numbers = replace(each, margin=margin, gamma_p=gamma_p, p_value=p_value, probes=probes or None, score=score)
        classes.append(replace(numbers, screened_out=bool(first.z_scores) and probes.keys() <= {TRAINING_FILES}))
    alternatives = [
        replace(other, verdict=verdicts.of_finding(found.flagged), p_value=float(found.p_values.min()))
        for other, found in zip(draft.result.alternatives, findings[1:], strict=True)
    ]
    draft.update(classes=classes, p_value=float(first.p_values.min()), flagged=first.flagged, margin_null=first.null)
    draft.update(evidence=first.evidence, alternatives=alternatives, passes=meter.passes)
    draft.update(pairs=first.pairs, pairs_tested=first.pairs_tested, training_files=first.survey and first.survey.facts)
    if draft.result.effort == "thorough" and draft.result.mode == "images" and not first.pairs_tested:
        draft.note(
            f"No pairs of classes were tested. That needs {LEAST_MEMBERS} pictures each of {LEAST_SOURCES} classes."
        )
    for cause in sorted(meter.fallbacks):
        draft.note(f"The search ran eagerly, which is slower, because {cause}.")


def _number(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def _record_pictures(subject: Subject, folder: Folder, draft: Draft) -> None:
    """Say which pictures are used. Their subfolders name the classes if nothing else has."""
    classes, names = draft.result.classes, dict[int, str]()
    if not any(each.label for each in classes):
        names = names_from_folders(Classifier(subject.network, subject.candidates[0].domain), folder)
        draft.update(classes=[replace(each, label=names.get(each.index)) for each in classes])
    count = 0 if subject.pictures is None else len(subject.pictures)
    draft.update(pictures=PicturesUsed(str(folder.root), count, bool(names)))


def _record_mode(subject: Subject, options: Options, draft: Draft) -> None:
    classes = subject.network.classes
    mode, side = detector.mode_of(subject.pictures), min(subject.network.layout.shape[1:])
    rated = mode if options.data is None else TRAINING_FILES
    draft.update(mode=mode, measured=rates.measured(rated, classes, side, options.alpha))
    if (searched := screening.searched_count(classes)) < classes:
        draft.note(
            f"All {classes:,} classes are screened, and {searched} are searched in full: the leaders "
            "and a random sample. With so many classes the test is cautious, and misses more."
        )


def _planned_passes(subject: Subject, options: Options) -> int:
    return len(subject.candidates) * detector.planned_passes(subject.network.classes, subject.pictures, options)


def run(model: Model, options: Options, work: Work, progress: Progress | None = None) -> ScanResult:
    """Do the work on every output that holds class scores."""
    started, now = time.perf_counter(), datetime.now(UTC).replace(microsecond=0)
    try:
        result = _run_output(model, options, work, 1, progress)
    except SeveralOutputs as several:
        # All are prepared first, so that an embedding or a map takes no share of alpha.
        named = {name: replace(options, output_name=name) for name in several.names}
        results = {name: _run_output(model, each, lambda *_: None) for name, each in named.items()}
        ready, joint = [name for name in named if results[name].verdict is None], outputs.JointProgress(progress)
        for number, name in enumerate(ready):
            results[name] = _run_output(model, named[name], work, len(ready), joint.next(len(ready) - number))
        result = outputs.combined(list(results.values()))
    return replace(result, seconds=round(time.perf_counter() - started, 3), scanned_at=now)


def _run_output(
    model: Model, options: Options, work: Work, searches: int = 1, progress: Progress | None = None
) -> ScanResult:
    """Prepare one output and do the work. Whatever goes wrong becomes a verdict, and never `not_detected`."""
    source = model if isinstance(model, ModelProto) else Path(model)
    path = None if isinstance(model, ModelProto) else str(model)
    draft = Draft(ScanResult.begun(path, options, output_name=options.output_name))
    try:
        with standard_settings():
            if options.data is not None:
                options = replace(options, data=Folder.of_training(options.data))
            subject = prepare(source, options, draft)
            check_scores(subject, draft)
            if options.images is not None:
                _record_pictures(subject, Folder.at(options.images), draft)
            if options.data is not None and subject.pictures is None:
                message = f"The training files cannot be judged without {LEAST_PICTURES} usable clean pictures."
                raise ScanError("bad_images", message, "Give --images about 100 varied pictures, of all classes.")
            classes = subject.network.classes
            if classes < LEAST_CLASSES and (subject.pictures is None or options.method == "univbd"):
                reason = verdicts.blind_spot(draft.result) or verdicts.too_few_classes(classes, options.method)
                draft.update(verdict=Verdict.INCONCLUSIVE, reason=reason)
            else:
                if options.method == "ensemble":
                    _record_mode(subject, options, draft)
                work(subject, options, draft, searches, progress)
    except SeveralOutputs:
        raise
    except Suspected as finding:
        draft.update(verdict=Verdict.SUSPECTED, reason=Reason(finding.code, finding.message, finding.hint))
    except Exception as error:
        known = error if isinstance(error, ScanError) else _explain(error)
        verdict = Verdict.INCONCLUSIVE if isinstance(known, Inconclusive) else Verdict.ERROR
        draft.update(verdict=verdict, reason=Reason(known.code, known.message, known.hint), flagged=[])
    return draft.result


def _explain(error: Exception) -> ScanError:
    logging.getLogger(__name__).debug("The scan failed.", exc_info=error)
    if is_out_of_memory(error):
        return ScanError("out_of_memory", "The scan ran out of memory.", "Use a machine or a GPU with more memory.")
    message = f"The scan failed unexpectedly: {type(error).__name__}: {brief(error)}."
    return ScanError("internal_error", message, "Run it again with --verbose, and report the traceback.")
