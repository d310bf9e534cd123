"""A trigger for a flagged class."""

from functools import partial

import torch

from univbd_onnx.audit.overlays import judge
from univbd_onnx.core.results import Evidence
from univbd_onnx.detect.ensemble import Probing
from univbd_onnx.detect.largest import CrossCheck
from univbd_onnx.detect.margin import Margin
from univbd_onnx.detect.signals.pairs import Sources
from univbd_onnx.detect.signals.patch import Patch
from univbd_onnx.detect.signals.shared import from_any_class
from univbd_onnx.search.ascent import ascend

_BLEND = 0.2
_MOST_PICTURES = 40


def recover_trigger(probing: Probing, target: int, check: CrossCheck, source: int | None = None) -> Evidence | None:
    """The better of a small patch and a faint blend, judged by onnxruntime on pictures that did not shape it."""
    ordinary, classifier = probing.ordinary, probing.ordinary.classifier
    if source is None:
        task, pool = from_any_class(ordinary, turn=0)(target), ordinary.outside(target, turn=0)
    else:
        task = Sources(ordinary).pair(source, target)
        pool = task.held_out.unique()
    unseen = pool[~torch.isin(pool, task.fitted_on)][:_MOST_PICTURES].to(classifier.device)
    pictures = ordinary.pictures[unseen[ordinary.logits[unseen].argmax(1) != target]]
    if not len(pictures):
        return None
    [patch] = ascend(Patch(ordinary, lambda _: task), [target], probing.meter)
    [peak] = ascend(Margin(classifier, probing.seed), [target], probing.meter)
    pattern = peak["best"][0, peak["record"][0].argmax()]
    overlays = {"patch": patch["x"][0], "blend": torch.cat([torch.full_like(pattern[:1], _BLEND), pattern])}
    found = [judge(overlay, kind, target, pictures, partial(check, classifier)) for kind, overlay in overlays.items()]
    return max(found, key=lambda evidence: evidence.share)
