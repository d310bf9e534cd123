"""A cheap first look at every class of a model that has too many to search in full."""

import torch
from torch import Tensor

from univbd_onnx.detect.margin import Margin
from univbd_onnx.model.classifier import Classifier
from univbd_onnx.search.ascent import Meter, ascend
from univbd_onnx.search.executor import State
from univbd_onnx.search.probe import margins


class Screen(Margin):
    """Three steps from nearly plain grey. A target rises at once, and with more steps the others catch up."""

    steps, width = 3, 1

    def start(self, target: int) -> State:
        state = super().start(target)
        return state | {"x": 0.45 + 0.1 * state["x"]}  # strong noise would drown a small trigger's slope

    def final_images(self, state: State) -> Tensor:
        return state["x"]


def early_margins(classifier: Classifier, seed: int, meter: Meter) -> Tensor:
    """Every class's margin after those steps, as onnxruntime computes it."""
    probe = Screen(classifier, seed)
    found = [
        margins(classifier.reference(probe.final_images(state)[:, 0])[:, None], state["target"].cpu())[:, 0]
        for state in ascend(probe, range(classifier.classes), meter)
    ]
    return torch.cat(found)
