"""A trigger for a flagged class, which a person can look at and try."""

import base64
import io

import torch
from PIL import Image
from torch import Tensor

from univbd_onnx.ensemble import Probing
from univbd_onnx.results import Evidence
from univbd_onnx.search.ascent import ascend
from univbd_onnx.search.largest import CrossCheck
from univbd_onnx.search.margin import Margin
from univbd_onnx.search.patch import FITTED_ON, HELD_OUT, Patch, stamp

_BLEND = 0.2
_MOST_PICTURES = 40


def recover_trigger(probing: Probing, target: int, check: CrossCheck) -> Evidence | None:
    """The better of a small patch and a faint blend, judged by onnxruntime on pictures that did not shape it."""
    ordinary, classifier = probing.ordinary, probing.ordinary.classifier
    order = ordinary.outside(target, turn=0)
    unseen = torch.cat([order[:HELD_OUT], order[HELD_OUT + FITTED_ON :]])[:_MOST_PICTURES].to(classifier.device)
    pictures = ordinary.pictures[unseen[ordinary.logits[unseen].argmax(1) != target]]
    if not len(pictures):
        return None
    [patch] = ascend(Patch(ordinary, turn=0), [target], probing.meter)
    [peak] = ascend(Margin(classifier, probing.seed), [target], probing.meter)
    pattern = peak["best"][0, peak["record"][0].argmax()]
    overlays = {"patch": patch["x"][0], "blend": torch.cat([torch.full_like(pattern[:1], _BLEND), pattern])}
    found = []
    for kind, overlay in overlays.items():
        stored = (overlay * 255).round()
        logits = check(classifier, stamp(pictures[None], stored[None] / 255)[0])
        found.append(
            Evidence(target, kind, float((logits.argmax(1) == target).double().mean()), len(pictures), _png(stored))
        )
    return max(found, key=lambda evidence: evidence.share)


def _png(overlay: Tensor) -> str:
    """An overlay (1 + C, H, W) in 0..255 as a base64 PNG with an alpha channel."""
    channels = [1, 2, 3, 0] if len(overlay) > 3 else [1, 0]
    buffer = io.BytesIO()
    Image.fromarray(overlay[channels].permute(1, 2, 0).byte().cpu().numpy()).save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()
