"""Pictures as short vectors, so that thousands of them can be compared."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from univbd_onnx.detect.baseline import Baseline, finite
from univbd_onnx.model.classifier import Classifier
from univbd_onnx.model.inference import in_batches
from univbd_onnx.model.layers import read

_DEPTHS = (0.25, 0.5, 0.7, 1.0)  # a faint trigger shows best early, and a patch late
_SIZES = (160, 64, 32)  # of the views after reduction
_THUMBNAIL = 8


@dataclass(frozen=True)
class Points:
    """N pictures on the CPU: the class that the model gives each, and three views (N, D) of it."""

    predicted: Tensor
    layers: Tensor  # all the feature maps that are read
    early: Tensor  # one map from before the model has decided
    colours: Tensor  # a thumbnail

    def __getitem__(self, chosen: Tensor) -> "Points":
        return Points(self.predicted[chosen], *(view[chosen] for view in self.views))

    @property
    def views(self) -> tuple[Tensor, ...]:
        return self.layers, self.early, self.colours

    @classmethod
    def joined(cls, parts: Sequence["Points"]) -> "Points":
        return cls(*map(torch.cat, zip(*((part.predicted, *part.views) for part in parts), strict=True)))


class Describer:
    """Makes points in which the clean pictures are centred, and vary about equally in every direction and layer."""

    def __init__(self, classifier: Classifier, pictures: Tensor, seed: int) -> None:
        self.baseline = Baseline(classifier, pictures, seed, _DEPTHS)
        self._whiteners = [torch.linalg.cholesky(each.precision) for each in self.baseline.statistics[:-1]]
        predicted, *parts = self._measured(self.baseline.pictures)
        self._centres = [part.mean(0) for part in parts]
        self._spreads = [(part - part.mean(0)).norm(dim=1).median() + 1e-9 for part in parts]
        self.clean = self._points(predicted, *parts)

    def __call__(self, pixels: Tensor) -> Points:
        return self._points(*self._measured(pixels))

    def _measured(self, pixels: Tensor) -> list[Tensor]:
        def summaries(batch: Tensor) -> list[Tensor]:
            logits, *maps = read(self.baseline.model, batch, self.baseline.layers[:-1])
            layers = list(zip(self.baseline.statistics, self._whiteners, maps, strict=False))
            means = [clean.centred(each.mean(1)) @ whitener for clean, whitener, each in layers]
            clean, whitener, last = layers[-1]
            peaks = clean.centred(last.amax(1)) @ whitener  # a patch is lost in the mean
            return [logits.argmax(1), F.adaptive_avg_pool2d(batch, _THUMBNAIL).flatten(1), *means, peaks]

        parts = in_batches(self.baseline.model, summaries, pixels)
        return [finite(torch.cat(each)).cpu() for each in zip(*parts, strict=True)]

    def _points(self, predicted: Tensor, *parts: Tensor) -> Points:
        colours, *layers = ((x - c) / s for x, c, s in zip(parts, self._centres, self._spreads, strict=True))
        return Points(predicted, torch.cat(layers, 1), layers[1], colours)


class Reduction:
    """Keeps the directions of each view in which some points vary most."""

    def __init__(self, points: Points) -> None:
        generator = torch.Generator().manual_seed(0)
        self._limits = [2 * view.norm(dim=1).median() + 1e-9 for view in points.views]
        self._bases = []
        for view, size in zip(self._tamed(points), _SIZES, strict=True):
            mixes = torch.randn(len(view), min(size, len(view) // 4), generator=generator)
            basis = torch.linalg.qr(view.T @ mixes)[0]
            self._bases.append(torch.linalg.qr(view.T @ (view @ basis))[0])

    def __call__(self, points: Points) -> Points:
        return Points(points.predicted, *map(torch.matmul, self._tamed(points), self._bases))

    def _tamed(self, points: Points) -> list[Tensor]:
        """Some networks' activations explode on a few pictures, so lengths beyond a limit grow logarithmically."""
        lengths = [
            view.norm(dim=1, keepdim=True) / limit for view, limit in zip(points.views, self._limits, strict=True)
        ]
        excess = [length.clamp(min=1) for length in lengths]
        return [view * (1 + each.log()) / each for view, each in zip(points.views, excess, strict=True)]
