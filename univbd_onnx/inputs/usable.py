"""Whether a user's pictures can support a pass."""

import torch
import torch.nn.functional as F

from univbd_onnx.core.results import Reason
from univbd_onnx.inputs.agreement import beats_chance
from univbd_onnx.inputs.pictures import Pictures
from univbd_onnx.model.classifier import Classifier
from univbd_onnx.model.inference import predict

CODES = ("unusable_pictures", "too_few_pictures")
_LEAST_CONTRAST, _BLACK = 2 / 255, 8 / 255
_THUMBNAIL, _SAME_WITHIN = 32, 1 / 255
_PART = 64
_LEAST_OTHERS = 3
_HINT = "Give --images about 100 different, clean pictures of all the model's classes, or leave the flag out."


def informative(pictures: Pictures) -> list[int]:
    """The indices of the pictures that are neither blank nor a copy of an earlier one."""
    pixels = pictures.pixels
    brightest, darkest = pixels.amax((2, 3)), pixels.amin((2, 3))
    blank = ((brightest - darkest).amax(1) <= _LEAST_CONTRAST) | (brightest.amax(1) <= _BLACK)
    small = F.adaptive_avg_pool2d(pixels, min(_THUMBNAIL, *pixels.shape[2:])).flatten(1).double()
    same = torch.cdist(small, small) < _SAME_WITHIN * small.shape[1] ** 0.5
    kept: list[int] = (~blank & ~same.tril(-1).any(1)).nonzero()[:, 0].tolist()
    return kept


def too_alike(read: int, left: int) -> Reason:
    """Why a folder with so few informative pictures is of no use."""
    return Reason("unusable_pictures", f"Of your {read} pictures, {read - left} are blank or repeat another.", _HINT)


def check_answers(classifier: Classifier, pictures: Pictures, names: list[str] | None) -> Reason | None:
    """Why the model's answers show that these pictures, as it is fed them, are not what it classifies."""
    answers, others = torch.empty(0, dtype=torch.long), 0
    for part in pictures.pixels.split(_PART):
        answers = torch.cat([answers, predict(classifier, part).argmax(1).cpu()])
        if (others := len(answers) - int(answers.bincount().max())) >= _LEAST_OTHERS:
            break
    hint = f"{_HINT} If they are such pictures, check --range, or --mean and --std, and --shape."
    if others < _LEAST_OTHERS:
        message = f"The model puts {len(answers) - others} of your {len(answers)} pictures in one class"
        return Reason("too_few_pictures", f"{message}, {int(answers.mode().values)}.", hint)
    if (labels := pictures.first(len(answers)).named_labels(names)) is not None:
        right = (answers == labels)[labels >= 0]
        if not beats_chance(right, classifier.classes) and right.float().mean() < 0.6:
            message = f"The model gets {int(right.sum())} of {len(right)} labelled pictures right, as a guess would."
            return Reason("unusable_pictures", message, hint)
    return None
