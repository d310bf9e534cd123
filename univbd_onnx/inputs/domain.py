"""Choosing the input domain. An ONNX file rarely states it, and a wrong one can reverse the verdict."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from univbd_onnx.core.errors import ScanError
from univbd_onnx.core.options import Options
from univbd_onnx.inputs.conventions import CAFFE, Candidate, described, is_usual, ranged, standardised, usual
from univbd_onnx.inputs.pictures import Pictures
from univbd_onnx.inputs.stated import Statement
from univbd_onnx.inputs.synthetic import synthetic_pictures
from univbd_onnx.model.classifier import Classifier
from univbd_onnx.model.head import LEARNED
from univbd_onnx.model.inference import predict
from univbd_onnx.model.network import Network

# Evidence is summed in nats. docs/input.md says how the weights were fitted.
_OFFSET_WEIGHT, _SPREAD_WEIGHT, _USUAL_LOG_SPREAD = 4.3, 0.9, 0.5
_GRAPH_NATS = 20.0
_SANE_SPREAD = (0.03, 60)  # outside this, the weights hold a scaling that the graph does not show
_NATS_PER_RIGHT_LABEL = 0.5
_BGR_NATS = -3.0
_PLAUSIBLE_WITHIN = 2.5
_TRIAL_PICTURES = 32


@dataclass(frozen=True)
class Choice:
    """The plausible domains, likeliest first, and where that knowledge comes from."""

    candidates: list[Candidate]
    source: str
    why: str
    note: str | None = None


def choose_domain(
    network: Network, options: Options, stated: list[Statement], pictures: Pictures | None, names: list[str] | None
) -> Choice:
    """Take the domain from the flags, the graph, what the publisher states, or else the model's response."""
    channels, dtype = network.layout.shape[0], network.layout.dtype
    bgr = options.bgr or any(statement.bgr for statement in stated)

    def ordered(candidate: Candidate) -> Candidate:
        return candidate.in_bgr() if bgr else candidate

    candidates = [ordered(candidate) for candidate in usual(channels)]
    fitting = [candidate for candidate in candidates if _fits_graph(network, candidate)]
    scaled_inside = 0 < len(fitting) < len(candidates)
    if scaled_inside and len(fitting) > 1:  # a graph that rescales 0..255 would subtract the mean too
        fitting = [candidate for candidate in fitting if candidate != CAFFE]

    if given := _from_flags(options, network):
        doubt = f"The graph scales its own input in a way that suits {fitting[0].name}." if scaled_inside else None
        return Choice([ordered(given)], "flags", "given by flags", None if _fits_graph(network, given) else doubt)
    if dtype.kind != "f":
        low = -128 if dtype == np.int8 else 0
        return Choice([ordered(ranged(low, low + 255, channels))], "graph", f"the input's type is {dtype.name}")
    for statement in stated:
        if statement.failure:  # it may have stated the range
            raise ScanError("bad_config", statement.failure, "Repair that file, or give --range, or --mean and --std.")
        if statement.domain and len(statement.domain.lower) in (1, channels):
            candidate = ordered(described(statement.domain, channels))
            if not scaled_inside or _fits_graph(network, candidate):  # or it would be applied twice
                return Choice([candidate], statement.source, f"stated in {statement.origin}")
    return _from_response(network, candidates, fitting if scaled_inside else [], pictures, names)


def _from_flags(options: Options, network: Network) -> Candidate | None:
    channels, dtype = network.layout.shape[0], network.layout.dtype
    if options.range is not None:
        given = ranged(options.range[0], options.range[1], channels)
    elif options.mean is not None and options.std is not None:
        given = standardised(options.mean, options.std, channels)
    else:
        return None
    if dtype.kind in "iu":
        low, high, held = min(given.domain.lower), max(given.domain.upper), np.iinfo(dtype)
        if low < held.min or high > held.max or high - low < 15:
            message = f"The model's input is {dtype.name}, which cannot hold pictures in the range {given.name}."
            raise ScanError("wrong_range", message, "Leave out --range, --mean and --std for this model.")
    return given


def _fits_graph(network: Network, candidate: Candidate) -> bool:
    """Whether the graph's own preprocessing turns this domain into one that networks are trained on."""
    program = network.program
    first = next((step for step in program.steps if step.node.op_type in LEARNED), None)
    if first is None:
        return False
    entry = next(number for number in first.inputs if number in program.live)
    classifier = Classifier(network, candidate.domain)
    plain = (torch.full((1, *classifier.shape), shade, device=network.device) for shade in (0.0, 0.5, 1.0))
    black, grey, white = (float(network.read(classifier.encode(pixels), (entry,))[0].median()) for pixels in plain)
    return is_usual(black, white) and abs(2 * grey - black - white) < 0.1 * (white - black)


def _naturalness(logits: Tensor) -> float:
    """How much logits (N, K) look like a model's answers in its own domain.

    There, different pictures get different classes. In a wrong domain, one fixed preference among the classes
    (the offset) outweighs what the pictures change (the spread), or the spread is far from its usual size.
    """
    logits = logits.double()
    centred = logits - logits.mean(1, keepdim=True) if logits.shape[1] > 1 else logits
    spread = centred.std(0, correction=0).mean()
    offset = centred.mean(0).square().mean().sqrt() + 1e-9
    score = -_OFFSET_WEIGHT * (offset / spread).log() - _SPREAD_WEIGHT * (spread.log() - _USUAL_LOG_SPREAD).abs()
    return float(score.nan_to_num(-1e3, -1e3, -1e3))


def stand_ins(classifier: Classifier, count: int) -> Tensor:
    """The synthetic pictures that the model answers most naturally: scenes or, if it is grey, perhaps handwriting."""
    if classifier.shape[0] != 1:
        return synthetic_pictures(count, classifier.shape, seed=0)
    both = synthetic_pictures(2 * count, classifier.shape, seed=0)
    return max(both[::2], both[1::2], key=lambda pictures: _naturalness(predict(classifier, pictures)))


def _from_response(
    network: Network,
    candidates: list[Candidate],
    fitting: list[Candidate],
    pictures: Pictures | None,
    names: list[str] | None,
) -> Choice:
    labellings = pictures.labellings(network.classes, names) if pictures else []
    if labellings:  # only labels can tell the order of the channels
        flipped = [each.in_bgr() for each in candidates if each.in_bgr() not in candidates]
        candidates, fitting = candidates + flipped, fitting + [each.in_bgr() for each in fitting]
    else:
        flipped = []
    scores, right = np.zeros(len(candidates)), np.zeros(len(candidates))
    for number, candidate in enumerate(candidates):
        classifier = Classifier(network, candidate.domain)
        logits = predict(classifier, pictures.pixels).cpu() if pictures else torch.empty(0)
        right[number] = max((int((logits.argmax(1) == labels).sum()) for labels in labellings), default=0)
        if len(logits) < _TRIAL_PICTURES // 2:
            logits = predict(classifier, stand_ins(classifier, _TRIAL_PICTURES))
        if candidate in fitting and not _SANE_SPREAD[0] < logits.std(0).mean() < _SANE_SPREAD[1]:
            fitting = [other for other in fitting if other != candidate]
        scores[number] = (
            _naturalness(logits) + _GRAPH_NATS * (candidate in fitting) + _BGR_NATS * (candidate in flipped)
        )

    count, chance = len(pictures.pixels) if pictures else 0, 1 / max(network.classes, 2)
    labelled = right.max() > count * chance + 3 * np.sqrt(count * chance * (1 - chance))
    scores += _NATS_PER_RIGHT_LABEL * right * labelled
    order = [n for n in np.argsort(-scores, kind="stable") if scores[n] >= scores.max() - _PLAUSIBLE_WITHIN]
    chosen = [candidates[number] for number in order]
    if labelled:
        return Choice(chosen, "images", f"the model gets {right[order[0]]:.0f} of your {count} pictures right in it")
    if chosen[0] in fitting:
        return Choice(chosen, "graph", "the graph's own scaling suits it")
    seen = "your" if count >= _TRIAL_PICTURES // 2 else "synthetic"
    return Choice(chosen, "response", f"inferred from the model's response to {seen} pictures")
