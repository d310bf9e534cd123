"""The pictures that a repair is fitted on, and the others, on which its cost is measured."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from univbd_onnx.inputs import usable
from univbd_onnx.inputs.agreement import beats_chance
from univbd_onnx.inputs.folder import Folder
from univbd_onnx.inputs.pictures import read_pictures
from univbd_onnx.model.classifier import Classifier


@dataclass(frozen=True)
class Split:
    """Pictures (N, C, H, W). Without labels, the original model's answers count as right."""

    fitted_on: Tensor
    held_out: Tensor
    truth: Tensor  # the classes of those that are held out
    labelled: bool
    right_before: int

    def right(self, classifier: Classifier) -> int:
        """How many held-out pictures a model gets right in onnxruntime."""
        return int((_answers(classifier, self.held_out) == self.truth).sum())


def split(classifier: Classifier, folder: Folder, names: Sequence[str] | None) -> Split:
    """Hold out two in five of each class. Subfolders are labels if the model agrees with them beyond chance."""
    pictures = read_pictures(folder, classifier.shape)
    pictures = pictures.only(usable.informative(pictures))
    answers = _answers(classifier, pictures.pixels)
    readings = pictures.labellings(classifier.classes, names)
    labels = max(readings, key=lambda each: int((answers == each).sum()), default=None)
    if labels is not None and not beats_chance((answers == labels)[labels >= 0], classifier.classes):
        labels = None
    truth = answers if labels is None else labels
    turn = truth.argsort(stable=True).argsort() % 5
    held = (turn % 2 == 1) & (truth >= 0)
    right = int((answers == truth)[held].sum())
    return Split(pictures.pixels[~held], pictures.pixels[held], truth[held], labels is not None, right)


def _answers(classifier: Classifier, pixels: Tensor) -> Tensor:
    return torch.cat([classifier.reference(part) for part in pixels.split(32)]).argmax(1)
