"""A trigger as an overlay (1 + C, H, W) of opacity and colour, which a person can look at and try."""

import base64
import io
from collections.abc import Callable

from PIL import Image
from torch import Tensor

from univbd_onnx.core.results import Evidence


def judge(overlay: Tensor, kind: str, target: int, pictures: Tensor, logits: Callable[[Tensor], Tensor]) -> Evidence:
    """The share of these pictures that the overlay, as a PNG holds it, sends to the target."""
    stored = (overlay * 255).round()
    classes = logits(pictures.lerp(stored[1:] / 255, stored[:1] / 255)).argmax(1)
    return Evidence(target, kind, float((classes == target).double().mean()), len(pictures), _png(stored))


def _png(overlay: Tensor) -> str:
    channels = [1, 2, 3, 0] if len(overlay) > 3 else [1, 0]
    buffer = io.BytesIO()
    Image.fromarray(overlay[channels].permute(1, 2, 0).byte().cpu().numpy()).save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()
