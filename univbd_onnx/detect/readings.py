"""How a model responds to a change, on pictures that did not shape it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from univbd_onnx.detect.baseline import LAYERS, Baseline, LayerStatistics
from univbd_onnx.model.layers import logits_from


@torch.no_grad()
def readings(baseline: Baseline, changed: Tensor, held_out: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """Each reading (S,) of changed pictures (S, G, C, H, W), whose originals have the indices `held_out` (S, G)."""
    logits, *maps = (each.unflatten(0, changed.shape[:2]) for each in baseline.read(changed.flatten(0, 1)))
    after, before = (baseline.margins(each, targets) for each in (logits, baseline.logits[held_out]))
    moved = baseline.centred(logits - baseline.logits[held_out]).mean(1)
    rise = moved.gather(1, targets[:, None])[:, 0] / baseline.unit
    a, b = (x - x.mean(1, keepdim=True) for x in (baseline.centred(logits)[..., baseline.active], baseline.lead[held_out][..., baseline.active]))
    found = {
        "reach": after.quantile(0.25, 1),
        "mean": after.mean(1),
        "gain": (after - before).mean(1),
        "rise": rise,
        "spread": (after.std(1) + 0.02).log(),
        "keep": (a * b).sum((1, 2)) / (b * b).sum((1, 2)).clamp(min=1e-12),
        "rms": ((changed - baseline.pictures[held_out]).square().mean((1, 2, 3, 4)).sqrt() + 1e-3).log(),
    }
    for name, clean, activations in zip(LAYERS, baseline.statistics, maps, strict=True):
        centred = clean.centred(activations)
        shifts = centred - clean.maps[held_out]
        pooled, each_shift = centred.mean(2), shifts.mean(2)
        shift = each_shift.mean(1)
        usual, plain = clean.distance(clean.pooled).square().mean().sqrt(), clean.pooled.square().sum(1).mean().sqrt() + 1e-12

        def size(vectors: Tensor) -> Tensor:
            return (vectors.square().sum(2).mean(1).sqrt() / plain + 0.01).log()

        def lost(edited: Tensor) -> Tensor:
            rest = logits_from(baseline.model, clean.layer, ((edited + clean.mean) / clean.scale).flatten(0, 1))
            return (after - baseline.margins(rest.unflatten(0, after.shape), targets)).mean(1)

        direction, reader = _excited(clean, shifts.flatten(1, 2))
        peaks, along = (clean.maps @ reader.T).amax(1), centred @ reader[:, None, :, None]
        excess = (along - peaks.quantile(0.5, 0)[:, None, None, None]).relu()
        layer = {
            "strange": (clean.distance(pooled.mean(1)) / usual + 0.01).log(),
            "shift": (clean.distance(shift) / usual + 0.01).log(),
            "plain": size(shift[:, None]),
            "damage": size(each_shift - shift[:, None]),
            "collapse": size(pooled - pooled.mean(1, keepdim=True)),
            "unused": rise - (baseline.lead[:, targets].T @ clean.regression * shift).sum(1) / baseline.unit,
            "peak": ((along.amax((2, 3)).mean(1) - peaks.mean(0)) / (peaks.std(0) + 1e-9)).asinh(),
            "clip": lost(centred - excess * direction[:, None, None]),
        }
        if name != "middle":
            layer["cap"] = lost(torch.minimum(centred, clean.maps.amax(1).quantile(0.95, 0)))
        found |= {f"{key}_{name}": value for key, value in layer.items()}
    return found


def _excited(clean: LayerStatistics, shifts: Tensor) -> tuple[Tensor, Tensor]:
    """The one direction (S, C) that shifts (S, samples, C) excite most against the clean covariance, and the weights
    (S, C) that read how far an activation lies along it."""
    direction = shifts.mean(1) + 1e-9
    for _ in range(3):
        strength = F.normalize((shifts @ (direction @ clean.precision)[..., None]).relu(), dim=1) ** 2
        direction = F.normalize((strength.mT @ shifts)[:, 0] + 1e-12, dim=1)
    reader = direction @ clean.precision
    return direction, reader / (reader * direction).sum(1, keepdim=True).clamp(min=1e-20)
