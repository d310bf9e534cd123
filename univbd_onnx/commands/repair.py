"""One model in; a repaired copy of it, and the copy's scan, out."""

import math
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

from onnx import ModelProto

from univbd_onnx.commands import scan as scanner
from univbd_onnx.commands.outputs import JointProgress, Progress
from univbd_onnx.commands.prepare import Draft, Subject
from univbd_onnx.commands.targets import class_index
from univbd_onnx.core.errors import ScanError, as_invalid, unreadable
from univbd_onnx.core.options import Options
from univbd_onnx.core.results import ClassResult, InputDomain, Reason, Repair, ScanResult, Verdict
from univbd_onnx.detect.baseline import LEAST_PICTURES, Baseline
from univbd_onnx.files import reading, storage
from univbd_onnx.inputs.beside import configurations
from univbd_onnx.inputs.folder import Folder
from univbd_onnx.model.classifier import Classifier
from univbd_onnx.model.graph import OLDEST_OPSET, opset_of
from univbd_onnx.model.network import load
from univbd_onnx.search.ascent import Meter
from univbd_onnx.unlearn import editing, judging, training
from univbd_onnx.unlearn.saving import Destination
from univbd_onnx.unlearn.sites import find_sites

_GIVE_PICTURES = "Give --images about 100 different, clean pictures of all the model's classes."
_RETRAIN = "Get the model again from a source that you trust, or train it again."


def repair(
    model: str | PathLike[str],
    options: Options,
    progress: Progress | None = None,
    *,
    save: str | PathLike[str],
    target: int | str | None,
    max_loss: float,
) -> ScanResult:
    """Save a repaired copy and scan it. Whenever nothing is saved, the verdict is `error`."""
    try:
        job = _Job.checked(model, options, Path(save), target, max_loss, JointProgress(progress))
    except ScanError as error:
        return ScanResult.failed(str(model) if isinstance(model, str | PathLike) else None, options, error)
    result = scanner.run(model, options, job.perform)
    if result.repair and result.repair.saved:
        return result
    assert result.reason is not None
    reason = result.reason
    if result.verdict == Verdict.SUSPECTED:
        message = f"{reason.message} A backdoor that is wired into the graph cannot be unlearned."
        reason = Reason(reason.code, message, f"Remove those nodes. {_RETRAIN}")
    elif reason.code == "too_few_classes" and options.method == "ensemble":
        reason = _unusable_pictures(result)
    return replace(result, verdict=Verdict.ERROR, reason=reason)


@dataclass(frozen=True)
class _Job:
    path: Path
    proto: ModelProto  # as the file has it
    options: Options
    folder: Folder
    destination: Destination
    target: int | str | None
    max_loss: float
    progress: JointProgress

    @classmethod
    def checked(
        cls, model: object, options: Options, save: Path, target: int | str | None, limit: float, bar: JointProgress
    ) -> "_Job":
        """Raises ScanError for all that can be seen to be wrong without converting the model."""
        if not (isinstance(limit, int | float) and 0 <= limit <= 1):
            message = f"The most accuracy that may be lost must be a share from 0 to 1, and is {limit!r}."
            raise ScanError("bad_max_loss", message, "For five points, give --max-loss 0.05.")
        if options.images is None:
            raise ScanError("bad_images", "A repair needs clean pictures.", _GIVE_PICTURES)
        if not isinstance(model, str | PathLike) or (path := Path(model)).is_dir():
            raise ScanError("not_onnx", "Only an ONNX file can be repaired.", "Save the model as one, and name it.")
        try:
            proto = storage.parse(storage.content_of(path))
        except OSError as error:
            raise unreadable(error) from error
        except ScanError as error:
            hint = "Only an ONNX file can be repaired. Export the model again, and repair that file."
            raise ScanError(error.code, error.message, hint) from error
        if opset_of(proto) < OLDEST_OPSET:
            message = f"The model uses opset {opset_of(proto)}, in which onnxruntime could not run the corrections."
            hint = f"Upgrade it to opset {OLDEST_OPSET} or later with onnx.version_converter, and repair that file."
            raise ScanError("not_repairable", message, hint)
        with as_invalid():
            destination = Destination(save, path, proto)
        return cls(path, proto, options, Folder.at(options.images), destination, target, limit, bar)

    def perform(self, subject: Subject, _: Options, draft: Draft, outputs: int, __: object) -> None:
        """Repair the prepared model, and leave the copy's scan in the draft."""
        if outputs > 1:
            message = f"The model has {outputs} outputs with class scores, and one is repaired at a time."
            raise ScanError("ambiguous_output", message, "Choose one of them with --output-name NAME.")
        if subject.pictures is None:
            draft.update(verdict=Verdict.ERROR, reason=_unusable_pictures(draft.result))
            return
        original, classifier = draft.result, Classifier(subject.network, subject.candidates[0].domain)
        sites, names = find_sites(classifier), [each.label or "" for each in original.classes]
        pictures = judging.split(classifier, self.folder, names)
        targets, p_value = self._targets(draft)
        if len(subject.candidates) > 1:
            draft.note(f"The input range is in doubt. The repair was fitted for {subject.candidates[0].flags}.")
        notes = draft.result.notes[len(original.notes) :]

        meter = Meter(self.progress.next(2), planned=training.planned_passes(len(targets)))
        baseline = Baseline(classifier, pictures.fitted_on, self.options.seed)
        repaired = editing.corrected(self.proto, training.unlearn(baseline, sites, targets, meter))
        with self.destination.staged(repaired) as staged:
            right, count = pictures.right(self._loaded(staged, classifier)), len(pictures.truth)
            facts = Repair(
                original=original.path,
                original_digest=original.digest,
                original_p_value=p_value,
                targets=targets,
                pictures=count,
                labelled=pictures.labelled,
                accuracy_before=pictures.right_before / count,
                accuracy_after=right / count,
                max_loss=self.max_loss,
                saved=False,
            )
            draft.update(repair=facts)
            if (pictures.right_before - right) / count > self.max_loss:
                raise _too_costly(facts)
        rescan = scanner.scan(self.destination.path, self._for_copy(original), self.progress.next(1))
        draft.result = replace(rescan, repair=replace(facts, saved=True), notes=[*notes, *rescan.notes])

    def _targets(self, draft: Draft) -> tuple[list[int], float | None]:
        """The classes to repair, and the p-value of the scan that chose them."""
        if self.target is not None:
            return [class_index(self.target, draft.result.classes)], None
        found = scanner.scan(self.path, self.options, self.progress.next(3))
        if found.p_value is None:
            assert found.reason is not None
            raise ScanError(found.reason.code, found.reason.message, found.reason.hint)
        if found.flagged:
            return found.flagged, found.p_value
        first = min(found.classes, key=_rank).index
        draft.note(
            f"The scan of the original flagged no class, so the repair is for the one that it ranked first, {first}. "
            "The model may have no backdoor, or one with another target."
        )
        return [first], found.p_value

    def _loaded(self, path: Path, like: Classifier) -> Classifier:
        """The copy as it was written, taking pictures as the original does."""
        network = like.network
        order = "NHWC" if network.layout.channels_last else "NCHW"
        return Classifier(
            load(reading.read(path), shape=like.shape, order=order, output=network.output_name), like.domain
        )

    def _for_copy(self, original: ScanResult) -> Options:
        """The settings for the copy's scan, with what it cannot read from the files beside the original."""
        assert original.input is not None
        if configurations(self.path) in ([], configurations(self.destination.path)):
            return self.options
        names = [each.label for each in original.classes if each.label]
        labels = names if len(names) == len(original.classes) else None
        return replace(self.options, shape=original.input.shape, labels=labels, **_as_settings(original.input))


def _rank(each: ClassResult) -> tuple[float, float]:
    """p-values of 1 tie, and the scores that they come from do not."""
    return 1 if each.p_value is None else each.p_value, math.inf if each.score is None else -each.score


def _as_settings(domain: InputDomain) -> dict[str, Any]:
    """The settings that ask for a domain that files stated."""
    if domain.source != "files":
        return {}
    bounds = list(zip(domain.lower, domain.upper, strict=True))[:: -1 if domain.bgr else 1]
    if len(set(bounds)) == 1:
        return {"range": bounds[0], "bgr": domain.bgr}
    mean, std = zip(*((-low / (high - low), 1 / (high - low)) for low, high in bounds), strict=True)
    return {"mean": mean, "std": std, "bgr": domain.bgr}


def _unusable_pictures(result: ScanResult) -> Reason:
    message = f"A repair needs at least {LEAST_PICTURES} different pictures that the model can classify."
    return Reason("bad_images", " ".join([message, *result.notes]), _GIVE_PICTURES)


def _too_costly(facts: Repair) -> ScanError:
    measure = "accuracy" if facts.labelled else "agreement with the original"
    more = "more pictures" if facts.labelled else "more pictures, in a subfolder for each class"
    return ScanError(
        "repair_too_costly",
        f"The repair lowers the {measure} on {facts.pictures} pictures from {facts.accuracy_before:.1%} to "
        f"{facts.accuracy_after:.1%}, and the limit is {100 * facts.max_loss:g} points. Nothing was saved.",
        f"Give --images {more}, or raise --max-loss.",
    )
