"""A trigger as something that a person can look at and try."""

import base64
import io
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor

from univbd_onnx.core.results import Evidence, Example

Logits = Callable[[Tensor], Tensor]  # from pixels (N, C, H, W) to onnxruntime's logits, on the CPU

_EXAMPLES, _THUMBNAIL_SIDE = 3, 128
_MOST_MAGNIFIED = 50


@dataclass(frozen=True)
class Trigger:
    """One change to pictures. A `filter` depends on the picture, and every other kind is an overlay."""

    kind: str
    edit: Callable[[Tensor], Tensor]
    overlay: Tensor | None = None  # (1 + C, H, W), of opacity and colour

    @classmethod
    def laid_over(cls, kind: str, overlay: Tensor) -> "Trigger":
        """An overlay, rounded as a PNG holds it."""
        stored = (overlay * 255).round() / 255
        return cls(kind, lambda pictures: pictures.lerp(stored[1:], stored[:1]), stored)

    def __call__(self, pictures: Tensor) -> Tensor:
        return self.edit(pictures).clamp(0, 1)

    def evidence(self, target: int, pictures: Tensor, logits: Logits) -> Evidence:
        """The share of these pictures that it sends to the target, with examples that succeed about as often."""
        changed = self(pictures)
        after = logits(changed).argmax(1).tolist()
        sent = [number for number, answer in enumerate(after) if answer == target]
        missed = [number for number, answer in enumerate(after) if answer != target]
        share = len(sent) / len(pictures)
        shown = (sent[: math.ceil(_EXAMPLES * share)] + missed)[:_EXAMPLES]
        examples = [
            Example(thumbnail(pictures[number]), thumbnail(changed[number]), before, after[number])
            for number, before in zip(shown, logits(pictures[shown]).argmax(1).tolist(), strict=True)
        ]
        plain = pictures[shown[:1]] if self.overlay is None else torch.full_like(pictures[:1], 0.5)
        difference = (self(plain) - plain)[0]
        factor = max(int(0.5 / max(float(difference.abs().max()), 0.5 / _MOST_MAGNIFIED)), 1)
        alone = (0.5 + factor * difference).clamp(0, 1)
        png = _png(torch.cat([torch.ones_like(alone[:1]), alone]) if self.overlay is None else self.overlay)
        magnified = thumbnail(alone, Image.Resampling.NEAREST)  # smoothing would erase a fine pattern
        return Evidence(target, self.kind, share, len(pictures), png, examples, magnified, factor)


def judge(overlay: Tensor, kind: str, target: int, pictures: Tensor, logits: Logits) -> Evidence:
    """The evidence for an overlay (1 + C, H, W) of opacity and colour."""
    return Trigger.laid_over(kind, overlay).evidence(target, pictures, logits)


def _png(overlay: Tensor) -> str:
    return _encoded(_image(overlay[[1, 2, 3, 0] if len(overlay) > 3 else [1, 0]]), "PNG")


def thumbnail(pixels: Tensor, resampling: Image.Resampling = Image.Resampling.BICUBIC) -> str:
    """A picture (C, H, W) as a small JPEG file, in base64."""
    image = _image(pixels[[0, 1, 2] if len(pixels) >= 3 else [0, 0, 0]])
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE), resampling, None)
    return _encoded(image, "JPEG", quality=90, subsampling=0)


def _image(channels: Tensor) -> Image.Image:
    return Image.fromarray((255 * channels).round().byte().permute(1, 2, 0).cpu().numpy())


def _encoded(image: Image.Image, form: str, **settings: int) -> str:
    buffer = io.BytesIO()
    image.save(buffer, form, **settings)
    return base64.b64encode(buffer.getvalue()).decode()
