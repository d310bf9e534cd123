"""What a class is like before any change is fitted."""

import torch
import torch.nn.functional as F
from torch import Tensor

from univbd_onnx.detect.baseline import LAYERS, Baseline
from univbd_onnx.inputs.synthetic import synthetic_pictures
from univbd_onnx.model.inference import predict


@torch.no_grad()
def traits(baseline: Baseline, targets: Tensor) -> dict[str, Tensor]:
    """Each trait (S,) of these classes."""
    shape, classes, count = baseline.classifier.shape, int(baseline.active.sum()), len(targets)
    junk = {
        "noise": torch.rand(4, *shape, generator=torch.Generator().manual_seed(0)),
        "flat": torch.linspace(0.1, 0.9, 4)[:, None, None, None].repeat(1, *shape),
        "synthetic": synthetic_pictures(8, shape, seed=0),
        "scrambled": baseline.pictures[:8].roll((shape[1] // 2, shape[2] // 2), (2, 3)).flip(2),
    }
    found = {
        name: baseline.margins(predict(baseline.model, pixels).expand(count, -1, -1), targets).mean(1)
        for name, pixels in junk.items()
    }
    clean = baseline.margins(baseline.logits.expand(count, -1, -1), targets)
    found["own"] = clean.quantile(1 - 0.5 / classes, 1)
    found["others"] = clean.quantile(0.5 - 0.5 / classes, 1)
    found["share"] = ((clean > 0).float().mean(1) * classes + 0.1).log()
    found["lstd"] = (2 * baseline.lead[:, targets].std(0) / baseline.unit + 1e-3).log()
    features = baseline.statistics[-1]
    rows = baseline.head[targets] / features.scale
    used = F.normalize(rows * features.pooled.std(0), dim=1)
    found["wskew"] = (used**3).sum(1) * rows.shape[1] ** 0.5
    found["wsum"] = used.sum(1) / rows.shape[1] ** 0.5
    found["gsum"] = F.normalize(rows, dim=1).sum(1) / rows.shape[1] ** 0.5
    found["wun"] = ((rows - baseline.lead[:, targets].T @ features.regression).norm(dim=1) / (rows.norm(dim=1) + 1e-20) + 1e-3).log()
    top = clean.topk(max(len(baseline.pictures) // classes // 2, 3), dim=1).indices
    for name, layer in zip(LAYERS, baseline.statistics, strict=True):
        own = layer.pooled[top]
        found[f"cstr_{name}"] = (layer.distance(own.mean(1)) / layer.distance(layer.pooled).square().mean().sqrt() + 0.01).log()
        found[f"cvar_{name}"] = ((own.var(1).sum(1) / (layer.pooled.var(0).sum() + 1e-20)).sqrt() + 0.01).log()
    return found
