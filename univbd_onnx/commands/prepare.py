"""All that comes before the search: reading, converting, choosing the input domain and checking."""

from contextlib import suppress
from dataclasses import dataclass, replace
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
from univbd_onnx.core.results import Alternative, ClassResult, CrossCheck, InputDomain, ScanResult
from univbd_onnx.detect.ensemble import LEAST_PICTURES
from univbd_onnx.files import reading
from univbd_onnx.inputs.conventions import Candidate
from univbd_onnx.inputs.domain import choose_domain
from univbd_onnx.inputs.folder import Folder
from univbd_onnx.inputs.labels import given_labels
from univbd_onnx.inputs.pictures import MOST_PICTURES, common_size, read_pictures
from univbd_onnx.inputs.stated import statements
from univbd_onnx.inputs.synthetic import synthetic_pictures
from univbd_onnx.model.classifier import Classifier
from univbd_onnx.model.inference import batch_size
from univbd_onnx.model.network import Network, load
from univbd_onnx.model.reference import TOLERANCES, Mismatch

_CHECKED_PICTURES = 32
_THOROUGH_PICTURES, _PER_CLASS = 512, 24


class Draft:
    """A result that fills in as the scan goes, so that an error keeps what was learnt before it."""

    def __init__(self, result: ScanResult) -> None:
        self.result = result

    def update(self, **fields: Any) -> None:
        """Set fields of the result."""
        self.result = replace(self.result, **fields)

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
    file = reading.read(model)
    draft.update(digest=file.digest, device=str(device))
    stated = statements(model if isinstance(model, Path) else None, file.proto)
    folder = Folder.at(options.images) if options.images is not None else None
    size = next((each.size for each in stated if each.size), None) or (common_size(folder) if folder else None)
    shape = (options.shape[0], options.shape[1], options.shape[2]) if options.shape else None
    on_cpu = load(file, shape=shape, size=size, order=options.layout, output=options.output_name)
    network, layout = on_cpu.to(device), on_cpu.layout

    names = next((each.labels for each in stated if len(each.labels or ()) == network.classes), None)
    if options.labels is not None:
        names = given_labels(options.labels, network.classes)
    classes = [ClassResult(index, names[index] if names else None) for index in range(network.classes)]
    draft.update(classes=classes, output=network.output_kind)
    wanted = min(_PER_CLASS * network.classes, _THOROUGH_PICTURES) if options.effort == "thorough" else 0
    pictures = read_pictures(folder, layout.shape, max(wanted, MOST_PICTURES)) if folder else None
    if pictures and pictures.skipped:
        draft.note(f"Skipped {len(pictures.skipped)} unreadable picture(s), such as {pictures.skipped[0]}.")

    choice = choose_domain(network, options, stated, pictures, names)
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
    for note in filter(None, [choice.note, *(each.failure for each in stated)]):
        draft.note(note)

    _check(Classifier(network, domain), Classifier(on_cpu, domain), draft)
    if pictures and len(pictures.pixels) < LEAST_PICTURES:
        draft.note(
            f"The probes need {LEAST_PICTURES} pictures, so your {len(pictures.pixels)} only helped to find the range."
        )
        pictures = None
    return Subject(network, choice.candidates, pictures.pixels if pictures else None)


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
