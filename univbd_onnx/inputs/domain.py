"""Choosing the input domain. An ONNX file rarely states it, and a wrong one can reverse the verdict."""

from dataclasses import dataclass, replace

import numpy as np

from univbd_onnx.core.errors import ScanError
from univbd_onnx.core.options import Options
from univbd_onnx.core.results import Reason
from univbd_onnx.inputs.agreement import agree, beats_chance, clearly_better
from univbd_onnx.inputs.conventions import Candidate, described, log_priors, ranged, standardised, usual
from univbd_onnx.inputs.pictures import Pictures
from univbd_onnx.inputs.preprocessing import arriving
from univbd_onnx.inputs.stated import Statement
from univbd_onnx.inputs.weighing import Weighed, weigh
from univbd_onnx.model.network import Network

# These are nats. docs/input.md gives the rates that follow from them.
_PLAUSIBLE_WITHIN = 2.5
_CONTRADICTED_BY, _OVERWHELMING = 8.0, 18.0
_NATS_PER_RIGHT_LABEL = 0.5
_OTHER_ORDER_NATS = -3.0
_GRAPH_DECIDES = 5.0
_AS_ACCURATE = 0.95  # a share of the best domain's right answers


@dataclass(frozen=True)
class Choice:
    """The plausible domains, likeliest first, where that knowledge comes from, and why a pass would not hold."""

    candidates: list[Candidate]
    source: str
    why: str
    objection: Reason | None = None


def choose_domain(
    network: Network, options: Options, stated: list[Statement], pictures: Pictures | None, names: list[str] | None
) -> Choice:
    """Weigh the usual domains, and hold whatever the flags or the publisher state against the best of them."""
    channels, dtype = network.layout.shape[0], network.layout.dtype
    bgr = options.bgr or any(statement.bgr for statement in stated)
    priors = dict(zip(usual(channels), log_priors(channels).tolist(), strict=True))
    claim = _from_flags(options, network)
    if dtype.kind != "f":
        low = -128 if dtype == np.int8 else 0
        priors = {ranged(low, low + 255, channels): 0.0}
        claim = claim or Choice([*priors], "graph", f"the input's type is {dtype.name}")
    claim = claim or _from_statements(stated, channels)
    if claim and bgr:
        claim = replace(claim, candidates=[claim.candidates[0].in_bgr()])

    ordered = {each.in_bgr() if bgr else each: prior for each, prior in priors.items()}
    if pictures and pictures.labellings(network.classes, names):  # only labels can tell the order of the channels
        flipped = {each if bgr else each.in_bgr(): prior + _OTHER_ORDER_NATS for each, prior in priors.items()}
        ordered |= {each: prior for each, prior in flipped.items() if each not in ordered}
    tried = {each.domain: each for each in [*(claim.candidates if claim else ()), *ordered]}
    if claim and len(tried) == 1:
        return claim
    weighed = {each.candidate.domain: each for each in weigh(network, [*tried.values()], pictures, names)}
    ordered = {each: prior for each, prior in ordered.items() if each.domain in weighed}
    if claim and not ordered:
        return claim
    rivals = [weighed[each.domain] for each in ordered]
    inferred = infer(rivals, [*ordered.values()], network.classes, pictures)
    if claim is None:
        return inferred
    claimed, best = (weighed[choice.candidates[0].domain] for choice in (claim, inferred))
    if claim.source != "flags" and best.graph > claimed.graph and _graph_applies(network, best, claimed):
        return inferred
    if not (evidence := evidence_against(claimed, best, rivals, network.classes)):
        return claim
    message = f"The input range {claimed.candidate.name} is {claim.why}, but {evidence}."
    hint = f"Check how the model was trained, and give its range, such as {best.candidate.flags}."
    if not len(claimed.right):
        hint += " If the stated range is right, show it with --images, in a subfolder for each class."
    objection = Reason("input_range_contradicted", message, hint)
    return replace(claim if claim.source == "flags" else inferred, objection=objection)


def _from_flags(options: Options, network: Network) -> Choice | None:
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
    return Choice([given], "flags", "given by flags")


def _from_statements(stated: list[Statement], channels: int) -> Choice | None:
    for statement in stated:
        if statement.failure:  # it may have stated the range
            raise ScanError("bad_config", statement.failure, "Repair that file, or give --range, or --mean and --std.")
        if statement.domain and len(statement.domain.lower) in (1, channels):
            return Choice([described(statement.domain, channels)], statement.source, f"stated in {statement.origin}")
    return None


def infer(weighed: list[Weighed], priors: list[float], classes: int, pictures: Pictures | None) -> Choice:
    """The domains that the evidence leaves plausible, given the logarithm of each one's prior share."""
    labelled = any(beats_chance(each.right, classes) for each in weighed)
    scores = np.add(priors, [each.nats + _NATS_PER_RIGHT_LABEL * labelled * int(each.right.sum()) for each in weighed])
    listed = [weighed[n] for n in np.argsort(-scores, kind="stable") if scores[n] >= scores.max() - _PLAUSIBLE_WITHIN]
    chosen, best = [each.candidate for each in listed], listed[0]
    if labelled:
        why = f"the model gets {int(best.right.sum())} of {len(best.right)} of your pictures right in it"
        return Choice(chosen, "images", why)
    if best.graph > min(each.graph for each in weighed) + _GRAPH_DECIDES:
        return Choice(chosen, "graph", "the graph's own scaling suits it")
    return Choice(
        chosen, "response", f"inferred from the model's response to {'your' if pictures else 'synthetic'} pictures"
    )


def _graph_applies(network: Network, fed: Weighed, claimed: Weighed) -> bool:
    """Whether the graph itself turns the fed domain into the claimed one, which must then not be applied twice."""
    shades, domain = arriving(network, fed.candidate.domain), claimed.candidate.domain
    ends = [min(domain.lower), max(domain.upper)]
    return shades is not None and np.allclose([shades.min(), shades.max()], ends, atol=0.1 * (ends[1] - ends[0]))


def evidence_against(claimed: Weighed, best: Weighed, rivals: list[Weighed], classes: int) -> str | None:
    """What clearly prefers the best domain to the claimed one, in words. Labels have the last word."""
    name, right, most = best.candidate.name, int(claimed.right.sum()), int(best.right.sum())
    if beats_chance(best.right, classes) and clearly_better(best.right, claimed.right):
        return f"the model gets {right} of {len(best.right)} labelled pictures right in it, and {most} in {name}"
    if beats_chance(claimed.right, classes) and right >= _AS_ACCURATE * most:
        return None
    if best.nats - claimed.nats <= _CONTRADICTED_BY:
        return None
    if best.graph - claimed.graph > _GRAPH_DECIDES:
        return f"the graph scales its own input in a way that suits {name}"
    # A network without normalisation layers may work at any scale, so unusual activations alone prove nothing.
    # A shallow one shows too little to tell near domains apart.
    near = [each for each in (claimed, *rivals) if best.shallow and each.candidate.is_near(best.candidate)]
    if any(each is claimed for each in near):
        return None
    credible = near + [each for each in rivals if best.nats - each.nats <= _CONTRADICTED_BY]
    at_ease = claimed.naturalness >= best.naturalness and best.nats - claimed.nats < _OVERWHELMING
    if at_ease or any(agree(claimed.answers, each.answers) for each in credible):
        return None
    return f"the model's activations are abnormal in it, and ordinary in {name}"
