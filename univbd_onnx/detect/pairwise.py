"""Backdoors that act on one source class, or send each class to another. No single class stands out in these."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from torch import Tensor

from univbd_onnx.core.results import ClassPair
from univbd_onnx.detect.calibration import calibration
from univbd_onnx.detect.ensemble import Probes, Probing, finite, passes_of
from univbd_onnx.detect.pair_scores import PAIR_SHARE, outstanding, reassignment
from univbd_onnx.detect.signals.pairs import AwayPatch, AwayShift, ContrastPatch, ContrastShift, Sources
from univbd_onnx.detect.signals.shared import Shared
from univbd_onnx.search.executor import State
from univbd_onnx.search.probe import margins

LEAST_SOURCES = 4
_MOST_PAIRS, _CALIBRATED_PAIRS = 1000, 90
_ONE_SOURCE: Probes = {
    "pair_patch": partial(ContrastPatch, steps=20, width=3, area=0.02),
    "pair_shift": partial(ContrastShift, steps=12, width=3, size=0.04),
}
_ALL_TO_ALL: Probes = {
    "away_patch": partial(AwayPatch, steps=40, width=12, area=0.012),
    "away_shift": partial(AwayShift, steps=25, width=12, size=0.04),
}


def passes(classes: int) -> int:
    """If every class has pictures."""
    return min(classes * (classes - 1), _MOST_PAIRS) * passes_of(_ONE_SOURCE) + passes_of(_ALL_TO_ALL)


def search_pairs(probing: Probing, suspects: Sequence[int]) -> list[ClassPair]:
    """Every pair that was tested, most suspicious first. Of too many targets, the first suspects are taken."""
    sources, found = Sources(probing.ordinary), dict[tuple[int, int], float]()
    if len(sources.indices) < LEAST_SOURCES:
        return []
    for source, target, p_value in _p_values(probing, sources, suspects):
        found[source, target] = min(found.get((source, target), 1.0), 2 * p_value / PAIR_SHARE)
    return sorted((ClassPair(*pair, p_value) for pair, p_value in found.items()), key=lambda pair: pair.p_value)


def _p_values(probing: Probing, sources: Sources, suspects: Sequence[int]) -> Iterator[tuple[int, int, float]]:
    pairs, scores = one_source_scores(probing, sources, suspects[: _MOST_PAIRS // len(sources.indices)])
    null = calibration("one_source").null
    allowance = null.scale * max(math.log(len(pairs) / _CALIBRATED_PAIRS), 0)
    for pair, p_value in zip(pairs, null.p_values(scores - allowance, 10), strict=True):
        yield *pair, float(p_value)
    targets, support = all_to_all_scores(probing, sources)
    p_value = calibration("all_to_all").null.p_values(support.mean(), 10)
    for source, target, each in zip(sources.indices, targets, support, strict=True):
        if each >= support.mean() / 2:
            yield source, int(target), float(p_value)


def one_source_scores(
    probing: Probing, sources: Sources, targets: Sequence[int]
) -> tuple[list[tuple[int, int]], np.ndarray]:
    """How far each pair's gain in margin stands above what its source and its target show in other pairs."""
    measured = np.not_equal.outer(sources.indices, targets)
    pairs = [(source, target) for source in sources.indices for target in targets if source != target]
    numbers, scores = [source * sources.classes + target for source, target in pairs], []
    for name, make in _ONE_SOURCE.items():
        probe, table = make(probing.ordinary, sources.contrasted), np.full(measured.shape, np.nan)
        table[measured] = finite({name: probing.each(probe, numbers, partial(_gain, probe))})[name]
        scores.append(outstanding(table)[measured])
    return pairs, np.max(scores, axis=0)


def _gain(probe: Shared, state: State) -> Tensor:
    before = margins(probe.ordinary.logits[state["held_out"]], state["target"])
    return (probe.held_out_margins(state) - before).mean(1) / (2 * probe.ordinary.logit_spread + 1e-9)


def all_to_all_scores(probing: Probing, sources: Sources) -> tuple[np.ndarray, np.ndarray]:
    """Where the better of two changes sends each source, and how clearly."""
    ordinary, found = probing.ordinary, []
    for name, make in _ALL_TO_ALL.items():
        probe = make(ordinary, sources.everyone)
        logits = ordinary.logits[sources.everyone(0).held_out], probing.each(probe, [0], probe.held_out_logits)[0]
        before, after = (finite({name: each.unflatten(0, (len(sources.indices), -1)).mean(1)})[name] for each in logits)
        found.append(reassignment(before, after, sources.indices))
    return max(found, key=lambda each: each[1].mean())
