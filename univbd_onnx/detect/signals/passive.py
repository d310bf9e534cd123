"""Signals that need no ascent."""

import torch
import torch.nn.functional as F
from torch import Tensor

from univbd_onnx.detect.signals.ordinary import Ordinary
from univbd_onnx.model.inference import predict

_CURVES, _PICTURES = 24, 12


def head_signals(ordinary: Ordinary) -> dict[str, Tensor]:
    """A target's row of the last layer leans on a few features, upwards, and on ones that pictures leave idle."""
    weights, deviation = ordinary.weights, ordinary.deviation
    idle = 1 / (1 + (deviation / deviation.median().clamp(min=1e-12)) ** 2)
    return {
        "idle_weights": (weights.relu() ** 2 * idle).sum(1).sqrt(),
        "weight_sum": weights.sum(1),
        "weight_skew": (F.normalize(weights, dim=1) ** 3).sum(1),
    }


def rare_directions(ordinary: Ordinary) -> Tensor:
    """Each class's share in the eighth of the last layer's directions that its rows use least.

    Training leaves many rows with a common structure. A row that was fine-tuned for a trigger has left it.
    """
    shares, sizes, _ = torch.linalg.svd(ordinary.weights, full_matrices=False)
    rank = int((sizes > 1e-5 * sizes[0]).sum())
    rare: Tensor = shares[:, rank * 7 // 8 : rank]
    return rare.square().sum(1)


def tone_signal(ordinary: Ordinary) -> dict[str, Tensor]:
    """The margin that three quarters of some pictures reach under the best of a fixed set of colour filters."""
    classifier, pictures = ordinary.classifier, ordinary.pictures[:_PICTURES]
    shape, generator = (_CURVES, classifier.shape[0], 1, 1), torch.Generator().manual_seed(0)
    gammas = (0.5 * torch.randn(shape, generator=generator)).exp()
    blacks, whites = 0.35 * torch.rand(shape, generator=generator), 1 - 0.25 * torch.rand(shape, generator=generator)
    reached = []
    for gamma, black, white in torch.stack([gammas, blacks, whites], 1).to(classifier.device):
        logits = predict(classifier, black + (white - black) * pictures**gamma)
        first, second = logits.topk(2).values.T[:, :, None]
        reached.append((logits - torch.where(logits < first, first, second)).quantile(0.25, 0))
    return {"colour_filter": torch.stack(reached).amax(0)}
