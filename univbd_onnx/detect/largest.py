"""From a margin search to each class's largest margin, as onnxruntime computes it."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from univbd_onnx.core.errors import Inconclusive
from univbd_onnx.detect.margin import Margin
from univbd_onnx.detect.published import Published
from univbd_onnx.model.classifier import Classifier
from univbd_onnx.model.inference import predict
from univbd_onnx.search.ascent import Meter, ascend
from univbd_onnx.search.probe import margins

CrossCheck = Callable[[Classifier, Tensor], Tensor]  # onnxruntime's logits, once the converted model agrees


def checked_logits(classifier: Classifier, pixels: Tensor) -> Tensor:
    """A cross-check that keeps no record."""
    return torch.from_numpy(classifier.cross_check(pixels)[0])


def largest_margins(
    probe: Margin | Published,
    meter: Meter,
    check: CrossCheck = checked_logits,
    targets: list[int] | None = None,
    active: np.ndarray | None = None,
    seen: Tensor | None = None,
) -> np.ndarray:
    """Search these classes, or all. Raises Inconclusive if the `active` ones give the search nothing to go on.

    Exploding activations can defeat the search, so a class also counts as able to win by the logits `seen` (N, K).
    """
    active = np.ones(probe.classifier.classes, bool) if active is None else active
    targets = targets or list(range(probe.classifier.classes))
    classifier, found, extremes = probe.classifier, [], []
    for state in ascend(probe, targets, meter):
        if flat := [index for index in state["target"][state["steepest"] == 0].tolist() if active[index]]:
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
    leads = largest if seen is None else np.maximum(largest, _leads(seen.cpu())[targets])
    if isinstance(probe, Margin) and np.median(leads[active[targets]]) < 0.01:
        raise _unresponsive("The model's output hardly moves: no picture makes most of its classes win")
    return largest


def _leads(logits: Tensor) -> np.ndarray:
    """The most by which each class wins in any row of logits (N, K), or 0."""
    values, classes = logits.topk(2)
    return torch.zeros(logits.shape[1]).scatter_reduce(0, classes[:, 0], values[:, 0] - values[:, 1], "amax").numpy()


def _unresponsive(cause: str) -> Inconclusive:
    hint = "Check the input range (--range, or --mean and --std), and that the model is trained."
    return Inconclusive("unresponsive", f"{cause}.", hint)
