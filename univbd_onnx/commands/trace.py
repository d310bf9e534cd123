"""Which of a model's training files look poisoned."""

from dataclasses import replace
from functools import partial

import torch

from univbd_onnx.audit.overlays import thumbnail
from univbd_onnx.commands import scan
from univbd_onnx.commands.outputs import Progress
from univbd_onnx.commands.prepare import Draft, Subject
from univbd_onnx.commands.targets import class_index
from univbd_onnx.core.errors import ScanError
from univbd_onnx.core.options import Options
from univbd_onnx.core.results import Reason, ScanResult, SuspectFile, Verdict
from univbd_onnx.detect.training.judging import CUT_OFF
from univbd_onnx.detect.training.survey import Survey
from univbd_onnx.inputs.folder import Folder
from univbd_onnx.model.classifier import Classifier
from univbd_onnx.search.ascent import Meter

_THUMBNAILS = 48


def trace(
    model: scan.Model, options: Options, progress: Progress | None = None, *, target: int | str | None = None
) -> ScanResult:
    """Rank the files of the target or, without one, of the classes that a scan flags or suspects most."""
    if options.data is None:
        error = ScanError("bad_data", "There are no training files to trace.", "Give --data and --images.")
        return ScanResult.failed(None, options, error)
    return scan.run(model, options, partial(_trace, target), progress)


def _trace(
    target: int | str | None, subject: Subject, options: Options, draft: Draft, searches: int, observer: Progress | None
) -> None:
    assert options.data is not None and subject.pictures is not None
    if target is None:
        finding = scan.search(subject, options, draft, searches, observer)
        survey, targets = finding.survey, finding.flagged or [int(finding.p_values.argmin())]
    else:
        targets = [class_index(target, draft.result.classes)]
        meter = Meter(observer, planned=len(Folder.of_training(options.data).scanned.names))
        survey = Survey(Classifier(subject.network, subject.candidates[0].domain), subject.pictures, options, meter)
    assert survey is not None
    scores = survey.trace(targets)
    worst = torch.argsort(scores, descending=True, stable=True)[: int((scores > CUT_OFF).sum())]
    suspects = [SuspectFile(str(survey.folder.root / survey.names[n]), round(float(scores[n]), 3)) for n in worst]
    thumbnails = list(map(thumbnail, survey.pixels(worst[:_THUMBNAILS])))
    facts = replace(survey.facts, traced=targets, cut_off=CUT_OFF, thumbnails=thumbnails)
    draft.update(suspect_files=suspects, training_files=facts)
    # Whatever rules out a pass also rules out calling the files honest. Otherwise a trace gives the model no verdict.
    draft.update(verdict=Verdict.SUSPECTED if suspects else Verdict.NOT_DETECTED, reason=_reason(draft.result, targets))
    if draft.result.verdict == Verdict.NOT_DETECTED:
        draft.update(verdict=None)


def _reason(result: ScanResult, targets: list[int]) -> Reason:
    classes = f"class{'es' * (len(targets) > 1)} {', '.join(map(result.class_name, targets))}"
    if result.suspect_files:
        message = (
            f"{len(result.suspect_files):,} training files of {classes} share something that no clean picture has, "
            "and that sends pictures to their class."
        )
        hint = "Look at them for a common mark or wrong labels. If they are poisoned, remove them and train again."
        return Reason("suspect_files", message, hint)
    message = f"No training file of {classes} looks poisoned" + ", although the scan flags the model" * bool(
        result.flagged
    )
    hint = "That speaks against a backdoor only if these are all the files that the model was really trained on."
    return Reason("no_suspect_files", f"{message}.", hint)
