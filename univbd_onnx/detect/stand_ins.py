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
from univbd_onnx.inputs.readings import logit_readings, naturalness
from univbd_onnx.inputs.synthetic import synthetic_pictures
from univbd_onnx.model.classifier import Classifier
from univbd_onnx.model.inference import predict
from univbd_onnx.model.layout import Shape
from univbd_onnx.search.ascent import Meter, ascend
from univbd_onnx.search.executor import State
from univbd_onnx.search.probe import Probe, broadcast, normalised

COUNT = 48
_DETAIL = (48, 64, 96)  # pixels across; in sharper crops, the grain alone can fire a trigger


class Nudge(Probe):
    """Adds a smooth pattern to each picture until the model puts it in its class with confidence."""

    steps, width = 8, 1
    confident = 4.0  # a margin

    def __init__(self, classifier: Classifier, pictures: Tensor, classes: Tensor, grid: int, rate: float) -> None:
        super().__init__(classifier, seed=0)
        self.pictures, self.classes, self.grid, self.rate = pictures, classes, grid, rate

    def start(self, target: int) -> State:
        x = torch.zeros(1, self.classifier.shape[0], self.grid, self.grid)
        return {"target": self.classes[target], "picture": self.pictures[target][None], "x": x}

    def images(self, state: State) -> Tensor:
        return (state["picture"] + enlarged(state["x"], *self.classifier.shape[1:])).clamp(0, 1)

    def update(self, state: State, objective: Tensor, gradient: Tensor) -> State:
        return {"x": state["x"] + self.rate * broadcast(objective < self.confident, gradient) * normalised(gradient)}


PASSES = COUNT * Nudge.steps


def stand_ins(classifier: Classifier, meter: Meter) -> Tensor:
    """Pixels (COUNT, C, H, W), of which each class gets an equal share."""
    kinds = [(photographs(COUNT, classifier.shape), 6, 0.04)]
    if classifier.shape[0] == 1:  # a reader of digits answers pen strokes more naturally, and needs finer nudges
        kinds.append((synthetic_pictures(2 * COUNT, classifier.shape, seed=0)[1::2], 16, 0.015))
    answers = [(finite(predict(classifier.steering, kind[0])).cpu(), *kind) for kind in kinds]
    logits, pictures, grid, rate = max(
        answers, key=lambda each: naturalness(*logit_readings(each[0][:, active_classes(each[0])].numpy()))
    )
    places = active_classes(logits).nonzero()[:, 0]
    places = places.repeat(-(-COUNT // len(places)))[: max(COUNT, len(places))]
    classes = places[linear_sum_assignment((logits - logits.mean(0))[:, places], maximize=True)[1]]
    probe = Nudge(classifier, pictures, classes, grid, rate)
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
        for size in (min(_DETAIL[number % len(_DETAIL)], side), shape[1:]):
            crop = F.interpolate(crop, size, mode="bilinear", antialias=True)
        crops.append(crop.flip(3) if rng.random() < 0.5 else crop)
    return torch.cat(crops)[:, torch.arange(shape[0]) % 3].clamp(0, 1)
