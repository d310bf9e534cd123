"""The evidence for each input domain, in nats. docs/input.md lists its parts."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from univbd_onnx.inputs.activations import observe
from univbd_onnx.inputs.agreement import correct
from univbd_onnx.inputs.conventions import CAFFE, Candidate
from univbd_onnx.inputs.pictures import Pictures
from univbd_onnx.inputs.plausibility import TRIAL_PICTURES, fitted, trial_pictures
from univbd_onnx.inputs.preprocessing import quantiser_mismatch, suits_scaling
from univbd_onnx.inputs.readings import logit_readings, readings
from univbd_onnx.model.classifier import Classifier
from univbd_onnx.model.network import Network

_SCALING_NATS = 20.0
_SANE_LOG_SPREAD = (-4.5, 4.1)  # outside this, the weights hold a scaling that the graph does not show
_QUANTISER_NATS, _QUANTISER_SLACK, _QUANTISER_WORST = 40.0, 0.1, 0.5
_LABELLED_PICTURES, _UNLABELLED_PICTURES = 64, 16


@dataclass(frozen=True)
class Weighed:
    """One domain and what speaks for it."""

    candidate: Candidate
    response: float  # from the activations
    graph: float  # from the graph's scaling and its input quantiser
    right: Tensor  # (N,) whether the model gets each labelled picture right; empty without labels

    @property
    def nats(self) -> float:
        """All the evidence but the labels."""
        return self.response + self.graph


def weigh(
    network: Network, candidates: list[Candidate], pictures: Pictures | None, names: list[str] | None
) -> list[Weighed]:
    """Try the model in each domain."""
    trials, labellings = trial_pictures(network.layout.shape), []
    if pictures:
        labellings = pictures.first(_LABELLED_PICTURES).labellings(network.classes, names)
        trials["pictures"] = pictures.pixels[: _LABELLED_PICTURES if labellings else _UNLABELLED_PICTURES]
    suited = [suits_scaling(network, each.domain) for each in candidates]
    if all(suited):
        suited = [False] * len(candidates)
    elif sum(suited) > 1:  # a graph that rescales 0..255 would subtract the mean too
        suited = [suits and each != CAFFE for suits, each in zip(suited, candidates, strict=True)]

    found = []
    for candidate, suits in zip(candidates, suited, strict=True):
        classifier = Classifier(network, candidate.domain)
        seen = {kind: observe(classifier, pixels) for kind, pixels in trials.items()}
        enough = {kind: each for kind, each in seen.items() if len(each.logits) >= TRIAL_PICTURES}
        read = {kind: torch.from_numpy(readings(each)).float() for kind, each in enough.items()}
        response = float(fitted()(read, grey=classifier.shape[0] == 1))
        with np.errstate(all="ignore"):
            spread = max(logit_readings(each.logits)[0] for each in enough.values())
        mismatch = min(quantiser_mismatch(network, candidate.domain), _QUANTISER_WORST)
        graph = _SCALING_NATS * (suits and _SANE_LOG_SPREAD[0] < spread < _SANE_LOG_SPREAD[1])
        graph -= _QUANTISER_NATS * max(mismatch - _QUANTISER_SLACK, 0)
        right = torch.zeros(0, dtype=torch.bool)
        if labellings:
            right = correct(torch.from_numpy(seen["pictures"].logits.argmax(1)), labellings)
        found.append(Weighed(candidate, response, graph, right))
    return found
