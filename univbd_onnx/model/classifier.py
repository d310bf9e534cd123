"""The seam between a model and the search: RGB pixels in 0..1 go in, logits come out."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from univbd_onnx.model import quick
from univbd_onnx.model.network import Network
from univbd_onnx.model.program import Program

HEAVY_BYTES = 2**21  # for each image; a lighter model's time goes to overheads, not to arithmetic
_LEAST_COSINE, _LARGEST_ERROR = 0.7, 0.3


@dataclass(frozen=True)
class Domain:
    """What black and white become at the model's input, in the order of its channels."""

    lower: tuple[float, ...]
    upper: tuple[float, ...]
    bgr: bool = False


class Classifier:
    """A network in one input domain. Nothing beyond this class knows about layouts, opsets or normalisation."""

    def __init__(self, network: Network, domain: Domain) -> None:
        self.network, self.domain = network, domain
        self.shape, self.classes, self.device = network.layout.shape, network.classes, network.device
        self.bytes_per_image = network.program.bytes_per_run // network.layout.batch
        lower, upper = (
            torch.tensor(bound, device=self.device)[:, None, None] for bound in (domain.lower, domain.upper)
        )
        self._lower, self._span = lower.float(), (upper - lower).float()
        self._plain = set(domain.lower) == {0} and set(domain.upper) == {1}

    def __call__(self, pixels: Tensor) -> Tensor:
        """Logits (N, K) of pixels (N, C, H, W)."""
        return self.network(self.encode(pixels))

    @cached_property
    def steering(self) -> "Classifier":
        """The fastest version of a heavy model whose logits and gradient are close to the exact one's."""
        if self.bytes_per_image < HEAVY_BYTES:
            return self
        programs = [quick.fused(self.network.program, self.device)]
        if quick.has_bfloat16(self.device):
            programs.insert(0, quick.in_bfloat16(programs[0], self.device))
        logits, gradient = self._trial()
        for program in programs:
            version = self.running(program)
            with suppress(RuntimeError):  # a kernel may have no bfloat16 form
                its_logits, its_gradient = version._trial()
                is_close = (its_logits - logits).norm() < _LARGEST_ERROR * logits.norm()
                if is_close and torch.cosine_similarity(its_gradient, gradient).min() > _LEAST_COSINE:
                    return version
        return self

    def running(self, program: Program) -> "Classifier":
        """This classifier with another program."""
        return Classifier(replace(self.network, program=program), self.domain)

    def _trial(self) -> tuple[Tensor, Tensor]:
        pixels = torch.rand(2, *self.shape, generator=torch.Generator().manual_seed(0)).to(self.device)
        with torch.enable_grad():
            logits = self(pixels.requires_grad_())
            return logits.detach(), torch.autograd.grad((logits[:, 0] - logits[:, -1]).sum(), pixels)[0].flatten(1)

    def encode(self, pixels: Tensor) -> Tensor:
        """Pixels in the model's own units."""
        pixels = pixels.flip(1) if self.domain.bgr else pixels
        return pixels if self._plain else torch.addcmul(self._lower, pixels, self._span)

    def cross_check(self, pixels: Tensor) -> tuple[np.ndarray, float]:
        """onnxruntime's logits and the converted model's error. Raises ScanError if that is too large."""
        return self.network.cross_check(self.encode(pixels.to(self.device)))

    def reference(self, pixels: Tensor) -> Tensor:
        """onnxruntime's logits, on the CPU."""
        return torch.from_numpy(self.network.expected(self.encode(pixels.to(self.device))))
