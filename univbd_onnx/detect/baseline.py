"""What a model does on clean pictures. Every reading of a changed picture is a comparison with this."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from univbd_onnx.core.errors import Inconclusive
from univbd_onnx.model.classifier import Classifier
from univbd_onnx.model.inference import batch_size, in_batches
from univbd_onnx.model.layers import Layer, find_layers, logits_from, read
from univbd_onnx.search.probe import margins

DEPTHS = {"middle": 0.7, "last": 1.0}  # the feature maps that are read, by their share of the way to the last one
HELD_OUT = 12  # pictures that judge a change and never shape it
LEAST_PICTURES, _LEAST_OTHERS = 32, 8
_MAPPED = 48  # pictures whose whole feature maps are kept
_POSITIONS = 32  # of each picture's map, for the covariance


@dataclass(frozen=True)
class Task:
    """Send pictures to a class. They are given by their indices."""

    target: int
    fitted_on: Tensor
    held_out: Tensor


@dataclass(frozen=True)
class LayerStatistics:
    """One layer on clean pictures.

    All vectors are in scaled units, in which each channel is multiplied by its influence on the logits. So nothing
    changes if a file rescales a channel and undoes that in the next layer.
    """

    layer: Layer
    scale: Tensor  # (C,)
    mean: Tensor  # (C,)
    maps: Tensor  # (pictures, positions, C), centred, for the first pictures only
    pooled: Tensor  # (N, C), centred and averaged over the positions
    precision: Tensor  # (C, C), the inverse of the regularised covariance over all positions
    regression: Tensor  # (N, C); centred logits (N,) times this are their ridge regression on `pooled`

    def centred(self, activations: Tensor) -> Tensor:
        return activations * self.scale - self.mean

    def uncentred(self, centred: Tensor) -> Tensor:
        """The inverse of `centred`."""
        return (centred + self.mean) / self.scale

    def distance(self, vectors: Tensor) -> Tensor:
        """The Mahalanobis length of vectors (..., C)."""
        return (vectors @ self.precision * vectors).sum(-1).clamp(min=1e-24).sqrt()


class Baseline:
    """N clean pictures, in an order that takes from each predicted class in turn, and the model's response to them."""

    def __init__(
        self, classifier: Classifier, pictures: Tensor, seed: int, depths: Iterable[float] = DEPTHS.values()
    ) -> None:
        self.classifier, self.model, self.seed = classifier, classifier.steering, seed
        self.layers = find_layers(classifier, list(depths))
        generator = torch.Generator().manual_seed(seed)
        pictures = pictures[torch.randperm(len(pictures), generator=generator)].to(classifier.device)
        sampled = [torch.randperm(layer.positions, generator=generator)[:_POSITIONS] for layer in self.layers]
        parts = in_batches(self.model, partial(self._summaries, sampled), pictures)
        logits, *summaries = (finite(torch.cat(each)) for each in zip(*parts, strict=True))

        predicted = logits.argmax(1)
        order = (predicted[:, None] == predicted).tril().sum(1).argsort(stable=True)
        self.pictures, self.logits, self.predicted = pictures[order], logits[order], predicted[order].cpu()
        self.active = active_classes(logits)
        self.lead = self.centred(self.logits) - self.centred(self.logits).mean(0)
        self.unit = 2 * float(self.lead[:, self.active].std(0).mean()) + 1e-9  # about the distance between classes

        maps = self.read(self.pictures[:_MAPPED])[1:]
        self.head = self.centred(self._slopes(maps[-1][:1]).T).T  # (K, C), a linear last layer's weights
        scales = [*map(self._influence, self.layers[:-1], maps), self.head[self.active].norm(dim=0)]
        self.statistics = [
            _statistics(layer, scale, whole, summary[order])
            for layer, scale, whole, summary in zip(self.layers, scales, maps, summaries, strict=True)
        ]

    def read(self, pixels: Tensor, layers: Sequence[Layer] = ()) -> list[Tensor]:
        """The logits of any number of pictures, followed by the activations of these layers, or else of its own."""
        parts = in_batches(self.model, lambda part: read(self.model, part, layers or self.layers), pixels)
        return [torch.cat(each) for each in zip(*parts, strict=True)]

    def centred(self, logits: Tensor) -> Tensor:
        """Logits (..., K) less the mean of the active classes, which moves no prediction."""
        return logits - torch.where(self.active, logits, 0).sum(-1, keepdim=True) / self.active.sum()

    def margins(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Margins (S, G) over the active classes, in units of the usual distance between classes."""
        return margins(logits, targets, self.active) / self.unit

    def own_direction(self, target: int) -> tuple[Tensor, Tensor]:
        """The direction in the features that rises with a class's logit on clean pictures, and its effect (K,)."""
        features = self.statistics[-1]
        direction = F.normalize(self.lead[:, target] @ features.pooled, dim=0)
        return direction, self.head @ (direction / features.scale)

    def task(self, target: int) -> Task:
        """Send the pictures of all other classes to this one."""
        others = (self.predicted != target).nonzero()[:, 0]
        if len(others) < _LEAST_OTHERS:
            raise Inconclusive(
                "too_few_pictures",
                f"The model puts all but {len(others)} of the {len(self.pictures)} pictures in class {target}. "
                f"Testing that class needs {_LEAST_OTHERS} of other classes.",
                "Give --images pictures of every class, and check the input range.",
            )
        return Task(target, *split_pictures(others))

    def _summaries(self, sampled: list[Tensor], pixels: Tensor) -> list[Tensor]:
        """The logits, and for each layer its mean over the positions followed by some of the positions."""
        logits, *maps = read(self.model, pixels, self.layers)
        pairs = zip(maps, sampled, strict=True)
        return [logits, *(torch.cat([each.mean(1, keepdim=True), each[:, places]], 1) for each, places in pairs)]

    def _gradient(self, layer: Layer, activations: Tensor, weights: Tensor) -> Tensor:
        """The gradient of each picture's weighted sum of logits in a layer's activations."""
        with torch.enable_grad():
            logits = logits_from(self.model, layer, activations := activations.clone().requires_grad_())
            return torch.autograd.grad((logits * weights).sum(), activations)[0].nan_to_num(0, 0, 0)

    def _slopes(self, features: Tensor) -> Tensor:
        classes, layer = self.classifier.classes, self.layers[-1]
        parts = torch.arange(classes, device=features.device).split(math.ceil(256 / layer.positions))
        return torch.cat(
            [self._gradient(layer, features.expand(len(p), -1, -1), F.one_hot(p, classes)).sum(1) for p in parts]
        )

    def _influence(self, layer: Layer, activations: Tensor) -> Tensor:
        """The root mean square of each channel's gradient, for random differences between the active logits."""
        count, generator = 8, torch.Generator().manual_seed(0)
        weights = self.logits.new_zeros(count, self.classifier.classes)
        drawn = torch.randn(count, int(self.active.sum()), generator=generator).to(weights.device)
        weights[:, self.active] = drawn - drawn.mean(1, keepdim=True)
        parts = zip(*(each.split(batch_size(self.model)) for each in (activations[:count], weights)), strict=True)
        return torch.cat([self._gradient(layer, *part) for part in parts]).square().mean((0, 1)).sqrt()


def split_pictures(indices: Tensor) -> tuple[Tensor, Tensor]:
    """The pictures to fit a change on, and those that judge it. At most half judge, repeated if they are too few."""
    judges = min(len(indices) // 2, HELD_OUT)
    return indices[judges:], indices[torch.arange(HELD_OUT) % judges]


def active_classes(logits: Tensor) -> Tensor:
    """Which classes (K,) compete for pictures. A spare class hardly responds, and a masked one is far out of reach.

    The others are still tested, but they are nobody's rival and no part of any comparison.
    """
    spreads = logits.std(0)
    usual = spreads.topk(2).values[1]
    behind = (logits.amax(1, keepdim=True) - logits).amin(0)
    active = (spreads >= 0.15 * usual) & (behind <= 15 * spreads.max())
    return active if active.sum() >= 2 else torch.ones_like(active)


def finite(values: Tensor) -> Tensor:
    """Raises Inconclusive for a NaN or an infinity."""
    if not values.isfinite().all():
        message = "The model gives NaN or infinity on some pictures in its input range."
        raise Inconclusive("non_finite_probe", message, "Check the input range.")
    return values


def _statistics(layer: Layer, scale: Tensor, maps: Tensor, summary: Tensor) -> LayerStatistics:
    spread = (summary[:, 1:] * scale).std((0, 1)).mean()
    scale = scale.clamp(min=1e-3 * float(scale.mean()) + 1e-20) / spread.clamp(min=1e-12)
    mean = summary[:, 0].mean(0) * scale
    pooled, samples = summary[:, 0] * scale - mean, (summary[:, 1:] * scale - mean).flatten(0, 1)
    ridge = 0.03 if layer.positions > 1 else 0.3  # one sample for each picture says little about a covariance
    precision = ridged_inverse(samples.T @ samples / len(samples), ridge / layer.channels)
    regression = ridged_inverse(pooled @ pooled.T, 0.01) @ pooled
    return LayerStatistics(layer, scale, mean, maps * scale - mean, pooled, precision, regression)


def ridged_inverse(matrix: Tensor, share: float) -> Tensor:
    """The inverse, after a share of the trace is added to the diagonal."""
    ridge = share * matrix.trace() + 1e-12
    return torch.cholesky_inverse(torch.linalg.cholesky(matrix + ridge * torch.eye(len(matrix), device=matrix.device)))
