"""All that comes before the search: reading, converting, choosing the input domain and checking."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from onnx import ModelProto
from torch import Tensor

from univbd_onnx.audit.batches import quantises_dynamically
from univbd_onnx.audit.findings import audit
from univbd_onnx.commands import verdicts
from univbd_onnx.core.errors import ScanError
from univbd_onnx.core.options import Options
from univbd_onnx.core.results import Alternative, ClassResult, CrossCheck, InputDomain, Reason, ScanResult, Verdict
from univbd_onnx.detect.baseline import LEAST_PICTURES
from univbd_onnx.export.files import exported
from univbd_onnx.files import exportable, reading
from univbd_onnx.files.digests import model_digest
from univbd_onnx.inputs import sizes, usable
from univbd_onnx.inputs.conventions import Candidate
from univbd_onnx.inputs.domain import Choice, choose_domain
from univbd_onnx.inputs.folder import Folder
from univbd_onnx.inputs.labels import given_labels
from univbd_onnx.inputs.pictures import Pictures, common_size, read_pictures
from univbd_onnx.inputs.stated import Statement, stated_in_files, statements
from univbd_onnx.inputs.synthetic import synthetic_pictures
from univbd_onnx.model.classifier import Classifier
from univbd_onnx.model.inference import batch_size
from univbd_onnx.model.layout import has_open_size
from univbd_onnx.model.network import Network, load
from univbd_onnx.model.reference import TOLERANCES, Mismatch

_CHECKED_PICTURES = 32


class Draft:
    """A result that fills in as the scan goes, so that an error keeps what was learnt before it."""

    def __init__(self, result: ScanResult) -> None:
        self.result = result
        self._objection: Reason | None = None

    def update(self, **fields: Any) -> None:
        """Set fields of the result. After an objection, a pass is recorded as inconclusive, for that reason."""
        self.result = result = replace(self.result, **fields)
        # A model with few classes needs pictures, and the objection says why those that were given are of no use.
        explains = self._objection and self._objection.code in usable.CODES
        explains = explains and result.reason and result.reason.code == "too_few_classes"
        if self._objection and (result.verdict == Verdict.NOT_DETECTED or explains):
            self.result = replace(result, verdict=Verdict.INCONCLUSIVE, reason=self._objection)

    def rule_out_pass(self, reason: Reason | None) -> None:
        """Rule out a pass, if there is a reason. The scan goes on, because a backdoor that it finds still counts."""
        if reason:
            self._objection = self._objection or reason
            self.note(reason.message)

    def note(self, text: str) -> None:
        """Add a remark for the report."""
        self.update(notes=[*self.result.notes, text])

    def cross_check(self, classifier: Classifier, pixels: Tensor) -> Tensor:
        """onnxruntime's logits for these pixels, once the converted model has been found to agree."""
        precision, before = classifier.network.reference.precision, self.result.cross_check
        try:
            logits, error = classifier.cross_check(pixels)
        except Mismatch as mismatch:
            self.update(cross_check=CrossCheck(False, mismatch.error, TOLERANCES[precision], precision))
            raise
        worst = max(error, before.max_error or 0) if before else error
        self.update(cross_check=CrossCheck(True, worst, TOLERANCES[precision], precision))
        return torch.from_numpy(logits)


@dataclass(frozen=True)
class Subject:
    """A model that is ready to be searched."""

    network: Network
    candidates: list[Candidate]  # the plausible input domains, likeliest first
    pictures: Tensor | None


def prepare(model: Path | ModelProto, options: Options, draft: Draft) -> Subject:
    """Raises ScanError if the model cannot be scanned as asked."""
    device = _device(options.device)
    model = exportable.model_file(model) if isinstance(model, Path) else model
    file = _read(model, options, draft)
    draft.update(device=str(device))
    stated = statements(model if isinstance(model, Path) else None, file.proto)
    folder = Folder.at(options.images) if options.images is not None else None
    size, size_source = _size(options, stated, folder)
    shape = (options.shape[0], options.shape[1], options.shape[2]) if options.shape else None
    convert = partial(load, file, order=options.layout, output=options.output_name)
    on_cpu = convert(shape=shape, size=size)
    network = on_cpu.to(device)

    names = next((each.labels for each in stated if len(each.labels or ()) == network.classes), None)
    if options.labels is not None:
        names = given_labels(options.labels, network.classes)
    classes = [ClassResult(index, names[index] if names else None) for index in range(network.classes)]
    draft.update(classes=classes, output=network.output_kind, output_name=network.output_name)

    feed = _feed(network, options, stated, folder, names)
    if has_open_size(file.proto.graph, network.layout):
        classifier, rival = Classifier(network, feed.choice.candidates[0].domain), None
        if folder:
            rival = sizes.better_size(classifier, lambda side: convert(size=(side, side)).to(device), folder, names)
        labelled = feed.pictures and feed.pictures.labellings(network.classes, names)
        if rival:
            draft.rule_out_pass(sizes.objection(network, size_source, rival.evidence))
            if not shape:
                on_cpu, network = convert(shape=rival.network.layout.shape), rival.network
                feed = _feed(network, options, stated, folder, names)
        elif not (shape or labelled) and sizes.shrinks_to_a_point(network):
            draft.rule_out_pass(sizes.objection(network, size_source, "the model's layers shrink it to a single pixel"))

    choice, layout = feed.choice, network.layout
    first, domain = choice.candidates[0], choice.candidates[0].domain
    draft.update(
        input=InputDomain(
            shape=list(layout.shape),
            layout=layout.name,
            channels_last=layout.channels_last,
            dtype=layout.dtype.name,
            lower=list(domain.lower),
            upper=list(domain.upper),
            bgr=domain.bgr,
            name=first.name,
            source=choice.source,
            why=choice.why,
        ),
        alternatives=[Alternative(other.name, other.flags) for other in choice.candidates[1:]],
    )
    draft.rule_out_pass(choice.objection)
    for note in filter(None, [*feed.notes, *(each.failure for each in stated)]):
        draft.note(note)

    _check(Classifier(network, domain), Classifier(on_cpu, domain), draft)
    return Subject(network, choice.candidates, _for_probes(Classifier(network, domain), feed, names, draft))


def _read(model: Path | ModelProto, options: Options, draft: Draft) -> reading.ModelFile:
    """An ONNX model, or the export of a model in another format. Either way the digest is that of the user's files."""
    if not (isinstance(model, Path) and (kind := exportable.source_format(model))):
        file = reading.read(model)
        draft.update(digest=file.digest)
        return file
    draft.update(digest=(digest := model_digest(model)))
    size = options.shape or _size(options, list(stated_in_files(model)), None)[0]
    file, record = exported(model, kind, digest, size)
    draft.update(export=record.export, notes=[*draft.result.notes, *record.notes])
    return file


def _size(options: Options, stated: list[Statement], folder: Folder | None) -> tuple[tuple[int, int] | None, str]:
    """The height and width to use if the model and the flags leave them open, and in words where the size is from."""
    if options.shape:
        return None, "given by flags"
    if statement := next((each for each in stated if each.size), None):
        return statement.size, f"stated in {statement.origin}"
    return common_size(folder) if folder else None, "that of your pictures"


@dataclass(frozen=True)
class _Feed:
    """The input domain and the informative pictures, for a model at one size."""

    choice: Choice
    pictures: Pictures | None
    read: int  # pictures, with the blank and the repeated ones
    notes: list[str]


def _feed(
    network: Network, options: Options, stated: list[Statement], folder: Folder | None, names: list[str] | None
) -> _Feed:
    pictures, read, notes = None, 0, []
    if folder:
        decoded = read_pictures(folder, network.layout.shape)
        kept, read = usable.informative(decoded), len(decoded.pixels)
        pictures = decoded.only(kept) if kept else None
        if decoded.skipped:
            notes.append(f"Skipped {len(decoded.skipped)} unreadable picture(s), such as {decoded.skipped[0]}.")
        if len(kept) < read:
            notes.append(f"Left out {read - len(kept)} blank or repeated picture(s).")
    return _Feed(choose_domain(network, options, stated, pictures, names), pictures, read, notes)


def _for_probes(classifier: Classifier, feed: _Feed, names: list[str] | None, draft: Draft) -> Tensor | None:
    """The pictures that the search may rely on. If they are of no use, it looks at the model alone and cannot pass."""
    left = len(feed.pictures.pixels) if feed.pictures else 0
    if feed.pictures and left >= LEAST_PICTURES:
        fault = usable.check_answers(classifier, feed.pictures, names)
        draft.rule_out_pass(fault)
        return None if fault else feed.pictures.pixels
    if feed.read >= LEAST_PICTURES or 2 * left < feed.read:
        draft.rule_out_pass(usable.too_alike(feed.read, left))
    elif left:
        draft.note(f"The probes need {LEAST_PICTURES} pictures, so your {left} only helped to find the range.")
    return None


def _check(classifier: Classifier, on_cpu: Classifier, draft: Draft) -> None:
    """Audit the graph and cross-check the conversion. A finding in the graph outranks a failed cross-check."""
    found = audit(on_cpu)
    draft.update(graph_audited=True, graph_findings=found.nodes)
    if quantises_dynamically(on_cpu.network):
        draft.note("Dynamic quantisation makes a picture's output depend slightly on its batch. That is not a finding.")
    trial = synthetic_pictures(max(min(batch_size(classifier), _CHECKED_PICTURES), 4), classifier.shape, seed=1).clone()
    trial[::3] = torch.rand(trial[::3].shape, generator=torch.Generator().manual_seed(1))
    if found.code:
        with suppress(ScanError):
            draft.cross_check(classifier, trial)
        draft.update(evidence=found.evidence, flagged=[found.evidence.target] if found.evidence else [])
        raise verdicts.wired_in(found.code, found.nodes)
    draft.cross_check(classifier, trial)


def _device(name: str) -> torch.device:
    count = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    if name == "cpu" or (name == "auto" and not count):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or (torch.cuda.current_device() if count else 0))
    if index >= count:
        raise ScanError("no_device", f"Device {name} is not there: torch sees {count} GPU(s).", "Use --device cpu.")
    return torch.device("cuda", index)
