"""A correction to one layer, and the network that runs with some of them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Generator, Tensor

from univbd_onnx.model.classifier import Classifier
from univbd_onnx.model.layers import Layer
from univbd_onnx.unlearn.sites import Site

UNITS = 16
_RIDGE = 0.1


@dataclass(frozen=True)
class Correction:
    """Adds relu(x @ reader + bias) @ writer to the C channels at each position, through a few hidden units."""

    site: Site
    reader: Tensor  # (C, units)
    bias: Tensor  # (units,)
    writer: Tensor  # (units, C)

    def __call__(self, activations: Tensor) -> Tensor:
        corrected = activations + (activations @ self.reader + self.bias).relu() @ self.writer
        return corrected.clamp(*self.site.limits) if self.site.limits else corrected


class Learner:
    """A correction's parameters, in units that make clean activations white, so that one step size suits any layer.

    It starts by changing nothing, and by reading the directions that the changes excite most.
    """

    def __init__(self, site: Site, clean: Tensor, shifts: Tensor, generator: Generator) -> None:
        """`clean` (samples, C) are activations, and `shifts` (samples, C) are what changes added to some."""
        self.site, self.mean, spread = site, clean.mean(0), clean.std(0)
        self._spread = spread + 0.1 * spread.mean() + 1e-6
        standard, identity = (clean - self.mean) / self._spread, torch.eye(len(spread), device=clean.device)
        root = torch.linalg.cholesky((standard.T @ standard / len(clean) + _RIDGE * identity).double()).float()
        self._whiten = torch.linalg.solve_triangular(root, identity, upper=False).T / self._spread[:, None]
        self._first = _main_directions(shifts @ self._whiten, generator)
        self._turn = torch.zeros_like(self._first, requires_grad=True)
        self._bias = (-((clean - self.mean) @ (self._whiten @ self._first)).median(0).values).requires_grad_()
        self._writer = clean.new_zeros(self._first.shape[::-1], requires_grad=True)
        self.parameters = [self._turn, self._bias, self._writer]

    def correction(self) -> Correction:
        """The correction as it stands."""
        reader = self._whiten @ (self._first + self._turn / len(self.mean) ** 0.5)
        return Correction(self.site, reader, self._bias - self.mean @ reader, self._writer * self._spread / 4)


def _main_directions(vectors: Tensor, generator: Generator) -> Tensor:
    """The leading singular directions (C, units) of vectors (samples, C), each pointing to its heavier tail."""
    directions = torch.randn(vectors.shape[1], min(UNITS, vectors.shape[1]), generator=generator).to(vectors.device)
    for _ in range(4):
        directions = torch.linalg.qr(vectors.T @ (vectors @ directions)).Q
    return torch.where((vectors @ directions).pow(3).sum(0) < 0, -directions, directions)


def run_corrected(
    model: Classifier, edits: Mapping[Layer, Callable[[Tensor], Tensor]], features: Layer, activations: Tensor
) -> tuple[Tensor, Tensor]:
    """The logits (N, K) and the features, from the activations (N, positions, C) of the first layer that is edited."""
    network, count = model.network, len(activations)
    for number, (layer, following) in enumerate(pairwise([*edits, features]), 1):
        wanted = (following.value, *(network.program.outputs if number == len(edits) else ()))
        runs, *logits = network.read_from(layer.value, layer.pack(edits[layer](activations)), wanted)
        activations = following.unpack(runs)[:count].float()
    return logits[0].reshape(-1, network.classes)[:count].float(), activations
