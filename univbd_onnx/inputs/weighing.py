"""The evidence for each input domain, in nats. docs/input.md lists its parts."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from univbd_onnx.inputs.activations import observe
from univbd_onnx.inputs.agreement import correct
from univbd_onnx.inputs.conventions import CAFFE, Candidate, usual
from univbd_onnx.inputs.pictures import Pictures
from univbd_onnx.inputs.plausibility import TRIAL_PICTURES, fitted, trial_pictures
from univbd_onnx.inputs.preprocessing import quantiser_mismatch, suits_scaling
from univbd_onnx.inputs.readings import NAMES, naturalness, readings
from univbd_onnx.model.classifier import Classifier
from univbd_onnx.model.inference import is_out_of_memory
from univbd_onnx.model.network import Network

_SCALING_NATS = 40.0
_SANE_LOG_SPREAD = (-4.5, 4.1)  # outside this, the weights hold a scaling that the graph does not show
# Calibration on dull pictures can explain a moderate mismatch, but not one of the quantiser's whole span.
_QUANTISER_MISMATCHES, _QUANTISER_NATS = (0.1, 0.35, 0.8, 0.95), (0, -18, -20, -60)
_UNRESPONSIVE_NATS = -30.0
_DEEP = 2.0  # the reading for eight layers
_SLIGHT_BIAS = 0.35  # a share of a channel's deviation
_UNCENTRED_NATS = 1.2
_NATURALNESS_LEAD, _VARIED_ANSWERS = 8.0, 3
_LABELLED_PICTURES, _UNLABELLED_PICTURES = 64, 16


@dataclass(frozen=True)
class Weighed:
    """One domain and what speaks for it."""

    candidate: Candidate
    response: float  # nats from the activations
    readings: dict[str, Tensor]  # on each kind of picture
    answers: Tensor  # the classes of all those pictures
    graph: float = 0.0  # nats from the graph's scaling and its input quantiser
    right: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.bool))  # for each labelled picture

    @property
    def nats(self) -> float:
        """All the evidence but the labels."""
        return self.response + self.graph + _UNRESPONSIVE_NATS * (_log_spread(self.readings) < _SANE_LOG_SPREAD[0])

    def reading(self, name: str) -> float:
        """One of the readings on synthetic scenes."""
        return float(self.readings["scenes"][NAMES.index(name)])

    @property
    def shallow(self) -> bool:
        """Whether the network has fewer than eight learned layers."""
        return self.reading("layers") < _DEEP

    @property
    def naturalness(self) -> float:
        """That of the logits alone, on the kind of picture that suits the model."""
        return max(naturalness(*values[:2].tolist()) for values in self.readings.values())


def _log_spread(read: dict[str, Tensor]) -> float:
    """How much the logits vary over the kind of picture that moves them most."""
    return max(float(values[NAMES.index("logit_spread")]) for values in read.values())


def weigh(
    network: Network, candidates: list[Candidate], pictures: Pictures | None, names: list[str] | None
) -> list[Weighed]:
    """Try the model in each domain. Any but the first is left out if it takes the graph past the end of a table."""
    program = network.program
    looks_up = any(step.node.op_type.startswith("Gather") and step.inputs[1] in program.live for step in program.steps)
    if looks_up:  # a GPU does not recover from an index that is out of range
        network = network.to(torch.device("cpu"))
    trials, labellings = trial_pictures(network.layout.shape), []
    if pictures:
        labellings = pictures.first(_LABELLED_PICTURES).labellings(network.classes, names)
        trials["pictures"] = pictures.pixels[: _LABELLED_PICTURES if labellings else _UNLABELLED_PICTURES]
    # If every usual domain suits the graph, it has no scaling of its own. One that has would subtract the mean too.
    suited = [each for each in usual(network.layout.shape[0]) if suits_scaling(network, each.domain)]
    scales = len(suited) < len(usual(network.layout.shape[0]))

    def weigh_one(candidate: Candidate) -> Weighed:
        classifier = Classifier(network, candidate.domain)
        seen = {kind: observe(classifier, pixels) for kind, pixels in trials.items()}
        answers = {kind: torch.from_numpy(each.logits.argmax(1)) for kind, each in seen.items()}
        enough = [kind for kind in seen if len(answers[kind]) >= TRIAL_PICTURES]
        read = {kind: torch.from_numpy(readings(seen[kind])).float() for kind in enough}
        response = float(fitted()(read, grey=classifier.shape[0] == 1))
        sane = _SANE_LOG_SPREAD[0] < _log_spread(read) < _SANE_LOG_SPREAD[1]
        suits = scales and suits_scaling(network, candidate.domain) and (candidate != CAFFE or suited == [CAFFE])
        mismatch = quantiser_mismatch(network, candidate.domain)
        graph = _SCALING_NATS * (suits and sane) + float(np.interp(mismatch, _QUANTISER_MISMATCHES, _QUANTISER_NATS))
        weighed = Weighed(candidate, response, read, torch.cat([*answers.values()]), graph)
        return replace(weighed, right=correct(answers["pictures"], labellings)) if labellings else weighed

    found = []
    for candidate in candidates:
        try:
            found.append(weigh_one(candidate))
        except (IndexError, RuntimeError) as error:
            if not looks_up or is_out_of_memory(error) or candidate is candidates[0]:
                raise
    return allow_for_plain_networks(found)


def allow_for_plain_networks(weighed: list[Weighed]) -> list[Weighed]:
    """Let 0..1 and 0..255 share the evidence for a centred range of their size, if the network records no centre.

    That is so in a shallow network whose first layer has next to no bias. Its activations look most ordinary on input
    that is centred on zero, whatever it was trained on, and most such networks were trained on plain pixels.
    """

    def adjusted(plain: Weighed) -> Weighed:
        near = (each for each in weighed if each.candidate.is_near(plain.candidate))
        best = max(near, key=lambda each: each.response)
        if any(plain.candidate.domain.lower) or best.candidate.domain.lower[0] >= 0 or not best.shallow:
            return plain
        sampling_noise = math.exp(best.reading("first_between")) / math.sqrt(TRIAL_PICTURES)
        if math.exp(best.reading("first_bias")) > _SLIGHT_BIAS + sampling_noise:
            return plain
        return replace(plain, response=max(plain.response, best.response - _UNCENTRED_NATS))

    return _allow_for_large_activations([adjusted(each) for each in weighed])


def _allow_for_large_activations(weighed: list[Weighed]) -> list[Weighed]:
    """Let a domain in which the model tells pictures apart share the evidence of one in which it does not.

    A deep network without normalisation layers that was trained on 0..255, as Caffe's were, has very large activations.
    """
    best = max(weighed, key=lambda each: each.response)
    if best.shallow or len(best.answers.unique()) > 1:
        return weighed

    def adjusted(other: Weighed) -> Weighed:
        is_natural = other.naturalness > best.naturalness + _NATURALNESS_LEAD
        is_varied = len(other.answers.unique()) >= _VARIED_ANSWERS
        return replace(other, response=best.response) if is_natural and is_varied else other

    return [adjusted(each) for each in weighed]
