"""Checking the height and width of a model whose file leaves them open."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

from torch import Tensor

from univbd_onnx.core.errors import ScanError
from univbd_onnx.core.results import Reason
from univbd_onnx.inputs.agreement import agree, beats_chance, clearly_better, correct, kappa
from univbd_onnx.inputs.folder import Folder
from univbd_onnx.inputs.pictures import read_pictures
from univbd_onnx.model.classifier import Classifier
from univbd_onnx.model.inference import predict
from univbd_onnx.model.network import Network

_SIDES = (32, 64, 128, 224)
_LEAST_RATIO = 1.4
_PICTURES, _LEAST_PICTURES = 64, 16
_GOOD_ACCURACY = 0.85
_DISAGREE = 0.35  # Cohen's kappa
_LEAST_STRIDE = 32


@dataclass(frozen=True)
class Rival:
    """A size at which the model clearly works better, and the evidence in words."""

    network: Network
    evidence: str


def better_size(
    classifier: Classifier, at_side: Callable[[int], Network], folder: Folder, names: list[str] | None
) -> Rival | None:
    """Try the user's pictures at the usual sizes.

    With labels, the size that gets the most right wins. Without, a model gives much the same answers at two sizes near
    its own, so two that agree with each other and not with the present one speak against it.
    """
    pictures, (channels, height, width) = read_pictures(folder, classifier.shape, _PICTURES), classifier.shape
    labellings = pictures.labellings(classifier.classes, names)
    if len(pictures.pixels) < _LEAST_PICTURES:
        return None
    present = predict(classifier, pictures.pixels).argmax(1).cpu()
    right = correct(present, labellings)
    if right.float().mean() >= _GOOD_ACCURACY:
        return None

    tried: list[tuple[Network, Tensor]] = []
    for side in _SIDES:
        if max(side / min(height, width), max(height, width) / side) >= _LEAST_RATIO:
            with suppress(ScanError):  # its dense layers may allow one size only
                network = at_side(side)
                pixels = read_pictures(folder, network.layout.shape, _PICTURES).pixels
                if (network.layout.shape[0], network.classes, len(pixels)) == (
                    channels,
                    classifier.classes,
                    len(right),
                ):
                    tried.append((network, predict(Classifier(network, classifier.domain), pixels).argmax(1).cpu()))

    rivals = [(network, correct(answers, labellings)) for network, answers in tried]
    network, best = max([(classifier.network, right), *rivals], key=lambda each: int(each[1].sum()))
    if beats_chance(best, classifier.classes):
        counts = f"{int(right.sum())} of {len(right)} labelled pictures right at it, and {int(best.sum())}"
        return Rival(network, f"the model gets {counts} at {_text(network)}") if clearly_better(best, right) else None
    for (smaller, first), (larger, second) in pairwise(tried):
        if agree(first, second) and max(kappa(present, first), kappa(present, second)) < _DISAGREE:
            sizes = f"{_text(smaller)} and {_text(larger)}"
            return Rival(smaller, f"the model's answers at it differ from those at {sizes}, which agree")
    return None


def shrinks_to_a_point(network: Network) -> bool:
    """Whether a backbone with ImageNet's strides leaves a wide kernel one pixel to look at, and padding all round."""
    program = network.program
    return min(network.layout.shape[1:]) <= _LEAST_STRIDE and any(
        program.live[step.inputs[0]][0, 0].numel() == 1 < program.constants[step.inputs[1]][0, 0].numel()
        for step in program.steps
        if step.node.op_type == "Conv" and step.inputs[0] in program.live and step.inputs[1] in program.constants
    )


def objection(network: Network, why: str, evidence: str) -> Reason:
    """Why a pass at this size would not hold."""
    hint = f"Give the size that the model was trained on, such as --shape {network.layout.shape[0]} 224 224."
    return Reason("input_size_contradicted", f"The size {_text(network)} is {why}, but {evidence}.", hint)


def _text(network: Network) -> str:
    return "x".join(map(str, network.layout.shape[1:]))
