"""Fitting corrections, so that a changed picture gets the answer that the original model gives the clean one."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from univbd_onnx.detect.baseline import Baseline
from univbd_onnx.model.inference import batch_size
from univbd_onnx.model.layers import Layer, read
from univbd_onnx.search.ascent import Meter
from univbd_onnx.unlearn.corrections import Correction, Learner, run_corrected
from univbd_onnx.unlearn.examples import SEARCH_PASSES, Examples, Pairs
from univbd_onnx.unlearn.sites import Site

_STEPS, _STEPS_PER_TARGET, _PAIRS, _RATE = 40, 32, 8, 0.04
_KEEP, _PUSH = 4, 5  # weights of the clean error and of the target's rise; the changed pictures' error has 1
_BELOW = 0.4  # how far the target's margin is pushed below its clean value, since the real trigger is unseen
_SURVEYED, _POSITIONS = 64, 32  # pairs, and positions in each, that set a correction's units and first directions


def planned_passes(targets: int) -> int:
    """The passes that `unlearn` reports."""
    return targets * SEARCH_PASSES + _steps(targets) * 2 * _PAIRS


def _steps(targets: int) -> int:
    return _STEPS + _STEPS_PER_TARGET * targets


def unlearn(baseline: Baseline, sites: Sequence[Site], targets: Sequence[int], meter: Meter) -> list[Correction]:
    """A correction for each site. The model's own weights are left alone."""
    examples, steps = Examples(baseline, targets, meter), _steps(len(targets))
    surveyed = survey(baseline, [site.layer for site in sites], examples)
    learners = [Learner(site, *samples, examples.generator) for site, samples in zip(sites, surveyed, strict=True)]
    parameters = [each for learner in learners for each in learner.parameters]
    optimiser = torch.optim.Adam(parameters, betas=(0.8, 0.95))
    for step in range(steps):
        optimiser.zero_grad()
        for part in torch.arange(_PAIRS).split(max(batch_size(baseline.model) // 2, 1)):
            _loss(baseline, [learner.correction() for learner in learners], examples.draw(len(part))).backward()
        # Every step counts alike, so that one picture that blows up the activations cannot undo the others.
        if torch.nn.utils.clip_grad_norm_(parameters, 1e-2).isfinite():
            optimiser.param_groups[0]["lr"] = _RATE * min((step + 1) / 4, 1, 2 * (1 - step / steps))
            optimiser.step()
        meter.report(2 * _PAIRS)
    with torch.no_grad():
        return [learner.correction() for learner in learners]


def survey(baseline: Baseline, layers: Sequence[Layer], examples: Examples) -> list[tuple[Tensor, Tensor]]:
    """For each layer, samples (N, C) of its clean activations, and of the shifts that changes cause in them.

    The shifts are those at single positions, where a patch shows, and their means, where a faint pattern does.
    """

    def sample(clean: Tensor, changed: Tensor) -> list[Tensor]:
        shifts = (changed - clean).nan_to_num(0, 0, 0)
        places = torch.randperm(clean.shape[1], generator=examples.generator)[:_POSITIONS]
        return [
            clean[:, places].flatten(0, 1),
            F.normalize(shifts[:, places].flatten(1)).reshape(-1, clean.shape[2]),
            F.normalize(shifts.mean(1)),
        ]

    parts = []
    for _ in range(_SURVEYED // _PAIRS):
        pairs = examples.draw(_PAIRS)
        _, *maps = baseline.read(torch.cat([pairs.clean, pairs.changed]), layers)
        parts.append([sample(*each.chunk(2)) for each in maps])
    return [
        (torch.cat([clean for clean, *_ in layer]), torch.cat([each for _, *shifts in layer for each in shifts]))
        for layer in zip(*parts, strict=True)
    ]


def _loss(baseline: Baseline, corrections: list[Correction], pairs: Pairs) -> Tensor:
    """Distances are not squared, so a picture that the change has ruined does not outweigh the rest."""
    model, first, last = baseline.model, corrections[0].site.layer, baseline.statistics[-1]
    with torch.no_grad():
        wanted_logits, clean, wanted_features = read(model, pairs.clean, [first, last.layer])
        changed = first.unpack(model.network.read(model.encode(pairs.changed), (first.value,))[0])[: len(clean)]
    edits = {each.site.layer: each for each in corrections}
    outputs = run_corrected(model, edits, last.layer, torch.cat([clean, changed.float()]))
    logits, features = (each.unflatten(0, (2, -1)) for each in outputs)

    off_logits = 2 * (baseline.centred(logits - wanted_logits)[..., baseline.active] / baseline.unit).square().mean(2)
    usual = (last.pooled / last.scale).square().sum(1).mean() + 1e-12
    off_features = (features - wanted_features).square().sum(3).mean(2) / usual
    on_clean, on_changed = (off_logits + 0.01).sqrt() + (off_features + 0.01).sqrt()
    before, after = (baseline.margins(each[:, None], pairs.targets)[:, 0] for each in (wanted_logits, logits[1]))
    return torch.sum(_KEEP * on_clean + on_changed + _PUSH * (after - before + _BELOW).relu() * (before < 0))
