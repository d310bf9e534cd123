"""Pictures for a scan that has none of the user's: crops of photographs, nudged until they fill the model's classes."""

from importlib import resources

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from univbd_onnx.detect.baseline import active_classes, finite
from univbd_onnx.detect.signals.patterns import enlarged
from univbd_onnx.inputs import domain
from univbd_onnx.model.classifier import Classifier
from univbd_onnx.model.inference import predict
from univbd_onnx.model.layout import Shape
from univbd_onnx.search.ascent import Meter, ascend
from univbd_onnx.search.executor import State
from univbd_onnx.search.probe import Probe, broadcast, normalised

COUNT = 48
DETAIL = (48, 96, 256)


class Nudge(Probe):
    """Adds a smooth pattern to each picture until the model puts it in its class with confidence."""

    steps, width = 8, 1
    grid, rate, confident = 16, 0.02, 4.0

    def __init__(self, classifier: Classifier, pictures: Tensor, classes: Tensor) -> None:
        super().__init__(classifier, seed=0)
        self.pictures, self.classes = pictures, classes

    def start(self, target: int) -> State:
        x = torch.zeros(1, self.classifier.shape[0], self.grid, self.grid)
        return {"target": self.classes[target], "picture": self.pictures[target][None], "x": x}

    def images(self, state: State) -> Tensor:
        return (state["picture"] + enlarged(state["x"], *self.classifier.shape[1:])).clamp(0, 1)

    def update(self, state: State, objective: Tensor, gradient: Tensor) -> State:
        return {"x": state["x"] + self.rate * broadcast(objective < self.confident, gradient) * normalised(gradient)}


def stand_ins(classifier: Classifier, meter: Meter) -> Tensor:
    """Pixels (COUNT, C, H, W), of which each class gets an equal share."""
    pictures = photographs(COUNT, classifier.shape) if classifier.shape[0] > 1 else domain.stand_ins(classifier, COUNT)
    logits = finite(predict(classifier.steering, pictures)).cpu()
    places = active_classes(logits).nonzero()[:, 0]
    places = places.repeat(-(-COUNT // len(places)))[: max(COUNT, len(places))]
    classes = places[linear_sum_assignment((logits - logits.mean(0))[:, places], maximize=True)[1]]
    probe = Nudge(classifier, pictures, classes)
    return torch.cat([probe.images(state)[:, 0] for state in ascend(probe, range(COUNT), meter)])


def photographs(count: int, shape: Shape) -> Tensor:
    """Random crops (count, C, H, W) of the photographs in this package, some sharper than others."""
    originals, crops, rng = [], [], np.random.default_rng(0)
    for file in sorted(resources.files(__package__).joinpath("photographs").iterdir(), key=str):
        if file.name.endswith(".jpg"):
            with file.open("rb") as stream:
                originals.append(torch.from_numpy(np.array(Image.open(stream))).permute(2, 0, 1)[None] / 255)
    for number in range(count):
        original = originals[number % len(originals)]
        side = int(min(original.shape[2:]) * 0.25 ** rng.random())
        top, left = (rng.integers(size - side + 1) for size in original.shape[2:])
        crop = original[..., top : top + side, left : left + side]
        for size in (min(DETAIL[number % len(DETAIL)], side), shape[1:]):
            crop = F.interpolate(crop, size, mode="bilinear", antialias=True)
        crops.append(crop.flip(3) if rng.random() < 0.5 else crop)
    return torch.cat(crops)[:, torch.arange(shape[0]) % 3].clamp(0, 1)
