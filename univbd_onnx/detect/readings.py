"""How a model responds to a change, on pictures that did not shape it. docs/method.md explains each reading.

Margins and logits are in units of the usual distance between classes. Lengths in a layer are logarithms of their
ratio to the spread of the clean pictures there.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from univbd_onnx.detect.baseline import Baseline, LayerStatistics
from univbd_onnx.model.layers import logits_from


@torch.no_grad()
def readings(baseline: Baseline, changed: Tensor, held_out: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """Each reading (S,) of changed pictures (S, G, C, H, W), whose originals have the indices `held_out` (S, G)."""
    logits, *maps = (each.unflatten(0, changed.shape[:2]) for each in baseline.read(changed.flatten(0, 1)))
    middle, last, features = (
        _Response(clean, clean.centred(each), held_out) for clean, each in zip(baseline.statistics, maps, strict=True)
    )
    margins, before = (baseline.margins(each, targets) for each in (logits, baseline.logits[held_out]))
    gain, unevenness = (margins - before).mean(1), margins.std(1)
    rise = (
        baseline.centred(logits - baseline.logits[held_out]).mean(1).gather(1, targets[:, None])[:, 0] / baseline.unit
    )

    def unused(layer: _Response) -> Tensor:
        return rise - (baseline.lead[:, targets].T @ layer.clean.regression * layer.shift).sum(1) / baseline.unit

    def lost(layer: _Response, edited: Tensor) -> Tensor:
        clean = layer.clean
        rest = logits_from(baseline.model, clean.layer, clean.uncentred(edited).flatten(0, 1))
        return (margins - baseline.margins(rest.unflatten(0, margins.shape), targets)).mean(1)

    return {
        "reach": margins.quantile(0.25, 1),
        "gain": gain,
        "rise": rise,
        "steady_margin": margins.mean(1) / (unevenness + 0.12),
        "steady_gain": gain / (unevenness + 0.22),
        "size": ((changed - baseline.pictures[held_out]).square().mean((1, 2, 3, 4)).sqrt() + 1e-3).log(),
        "unused_middle": unused(middle),
        "unused_features": unused(features),
        "clipped_middle": lost(middle, middle.clipped()),
        "clipped_last": lost(last, last.clipped()) / (gain.abs() + 0.5),
        "capped_features": lost(features, features.capped()),
        "peak": last.peak(),
        "novelty_middle": middle.novelty(),
        "novelty_last": last.novelty(),
        "coherence": last.length(last.shift[:, None]) - last.scatter(),
        "scatter": features.scatter(),
        "variety": middle.variety(),
        "blow_up": (last.scatter() - 1).relu(),
    }


@dataclass(frozen=True)
class _Response:
    """One layer's centred activations (S, G, positions, C) on the changed pictures."""

    clean: LayerStatistics
    activations: Tensor
    held_out: Tensor

    @cached_property
    def shifts(self) -> Tensor:
        """What the change did to each picture (S, G, C), averaged over the positions."""
        return self.activations.mean(2) - self.clean.pooled[self.held_out]

    @cached_property
    def shift(self) -> Tensor:
        """What it did on average (S, C)."""
        return self.shifts.mean(1)

    def length(self, vectors: Tensor) -> Tensor:
        """The root mean square length of vectors (S, G, C)."""
        usual = self.clean.pooled.square().sum(1).mean() + 1e-24
        return ((vectors.square().sum(2).mean(1) / usual).sqrt() + 0.01).log()

    def scatter(self) -> Tensor:
        """How differently the change acts on different pictures."""
        return self.length(self.shifts - self.shift[:, None])

    def variety(self) -> Tensor:
        """How much the changed pictures still differ from one another."""
        pooled = self.activations.mean(2)
        return self.length(pooled - pooled.mean(1, keepdim=True))

    def novelty(self) -> Tensor:
        """How much longer the shift is when directions in which clean pictures hardly vary count for more."""
        usual = self.clean.distance(self.clean.pooled).square().mean().sqrt()
        return (self.clean.distance(self.shift) / usual + 0.01).log() - self.length(self.shift[:, None])

    @cached_property
    def _excited(self) -> tuple[Tensor, Tensor, Tensor]:
        """The one direction (S, C) that the change excites most against the clean covariance, how far the activations
        lie along it (S, G, positions), and how far each clean picture's peak does (pictures, S)."""
        clean = self.clean
        shifts = (self.activations - clean.maps[self.held_out]).flatten(1, 2)
        direction = self.shift + 1e-9
        for _ in range(3):
            strength = F.normalize((shifts @ (direction @ clean.precision)[..., None]).relu(), dim=1) ** 2
            direction = F.normalize((strength.mT @ shifts)[:, 0] + 1e-12, dim=1)
        reader = direction @ clean.precision
        reader = reader / (reader * direction).sum(1, keepdim=True).clamp(min=1e-20)
        return direction, (self.activations @ reader[:, None, :, None])[..., 0], (clean.maps @ reader.T).amax(1)

    def peak(self) -> Tensor:
        """How far the peak along the excited direction exceeds those of clean pictures."""
        _, along, peaks = self._excited
        return ((along.amax(2).mean(1) - peaks.mean(0)) / (peaks.std(0) + 1e-9)).asinh()

    def clipped(self) -> Tensor:
        """The activations, with the excited direction cut off at its median peak on clean pictures."""
        direction, along, peaks = self._excited
        excess = (along - peaks.quantile(0.5, 0)[:, None, None]).relu()
        return self.activations - excess[..., None] * direction[:, None, None]

    def capped(self) -> Tensor:
        """The activations, with each channel cut off at a level that clean pictures seldom exceed."""
        return torch.minimum(self.activations, self.clean.maps.amax(1).quantile(0.95, 0))
