"""The two detection methods: from a classifier to a p-value for each class."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from univbd_onnx.errors import Inconclusive
from univbd_onnx.model.classifier import Classifier
from univbd_onnx.options import Options
from univbd_onnx.results import MarginNull
from univbd_onnx.search.ascent import Meter, ascend
from univbd_onnx.search.margin import Margin
from univbd_onnx.search.memory import predict
from univbd_onnx.search.probe import margins
from univbd_onnx.search.published import Published
from univbd_onnx.stats.gamma import gamma_test
from univbd_onnx.stats.published import published_test

CrossCheck = Callable[[Classifier, Tensor], Tensor]


@dataclass(frozen=True)
class Finding:
    """What one method found in one input domain. Arrays have one entry for each class."""

    margins: np.ndarray
    gamma_p: np.ndarray
    p_values: np.ndarray
    flagged: list[int]
    null: MarginNull


def passes_per_class(options: Options) -> int:
    """The most passes that a method spends on a class."""
    probe = Published if options.method == "univbd" else Margin
    return probe.steps * probe.width


def examine(classifier: Classifier, options: Options, meter: Meter, check: CrossCheck) -> Finding:
    """Search every class and test it."""
    published = options.method == "univbd"
    found = largest_margins((Published if published else Margin)(classifier, options.seed), meter, check)
    p_values, median, limit = (published_test if published else gamma_test)(found, options.alpha)
    order = np.argsort(-found)[: 1 if published else None]
    flagged = [int(index) for index in order if p_values[index] <= options.alpha]
    return Finding(found, p_values, p_values, flagged, MarginNull(median, limit))


def largest_margins(probe: Margin | Published, meter: Meter, check: CrossCheck) -> np.ndarray:
    """Each class's largest margin, as onnxruntime computes it on the best image found."""
    classifier, found, extremes = probe.classifier, [], []
    for state in ascend(probe, list(range(classifier.classes)), meter):
        if flat := state["target"][state["steepest"] == 0].tolist():
            raise _unresponsive(f"The gradient for class {flat[0]} is zero everywhere that the search looked")
        images = probe.final_images(state)
        logits = predict(classifier, images.flatten(0, 1)).unflatten(0, images.shape[:2])
        best = images[torch.arange(len(images)), margins(logits, state["target"]).argmax(1)]
        checked = check(classifier, best)
        found.append(margins(checked[:, None], state["target"].cpu())[:, 0])
        extremes += [float(checked.min()), float(checked.max())]
    largest = torch.cat(found).double().numpy()
    if min(extremes) >= 0 and max(extremes) <= 1 + 1e-3:
        raise Inconclusive(
            "no_logits",
            "The model's outputs stay between 0 and 1, like probabilities, and no logits can be found behind them.",
            "Export the model without its final normalisation or averaging.",
        )
    if isinstance(probe, Margin) and np.median(largest) < 0.01:
        raise _unresponsive("The model's output hardly moves: no picture makes most of its classes win")
    return largest


def _unresponsive(cause: str) -> Inconclusive:
    hint = "Check the input range (--range, or --mean and --std), and that the model is trained."
    return Inconclusive("unresponsive", f"{cause}.", hint)
