"""From the graph's gates, branches and batch behaviour to one conclusion."""

from dataclasses import dataclass, field

import torch

from univbd_onnx.audit import batches
from univbd_onnx.audit.firing import fire
from univbd_onnx.audit.gates import hard_gates
from univbd_onnx.audit.paths import Paths
from univbd_onnx.audit.trial import Trial, is_constant
from univbd_onnx.core.results import Evidence
from univbd_onnx.model.classifier import Classifier
from univbd_onnx.model.graph import describe
from univbd_onnx.model.head import is_learned
from univbd_onnx.model.program import INPUT, Step, specialise

_MOST_FIRED = 6


@dataclass(frozen=True)
class Audit:
    """`code` says why a backdoor is suspected. Without it, the nodes are hard decisions that seem to do real work."""

    code: str | None = None
    nodes: list[str] = field(default_factory=list)
    evidence: Evidence | None = None


def audit(classifier: Classifier) -> Audit:
    """Audit a classifier that is on the CPU."""
    trial = Trial(classifier)
    found = _wiring(trial)
    if not found.code:
        if classifier.network.side_gates:
            return Audit("graph_gate", classifier.network.side_gates)
        if nodes := batches.mixing_nodes(trial):
            return Audit("graph_batch_mixing", nodes)
        if trial.program.has_untaken_branch:  # it may be taken at another batch size
            reference, dims = classifier.network.reference, classifier.network.layout.dims
            hidden = _wiring(
                Trial(classifier.running(specialise(reference.proto, reference.weights, dims, untaken=True)))
            )
            return hidden if hidden.code else found
    return found


def _wiring(trial: Trial) -> Audit:
    paths = Paths(trial.program)
    gates = [step for step in hard_gates(trial) if not _only_rescales(step, trial)]
    idle_gates = trial.where(is_constant, gates)
    wired: list[Step] = [step for step in idle_gates if _reaches_around(step, paths)]
    doubtful: list[tuple[int, list[Step]]] = []  # values to wake; an early one counts only if that works
    for join in paths.joins():
        own = paths.own_steps(join)
        is_shortcut = join.late and join.from_pixels and join.shallow
        if own and (is_shortcut or trial.is_idle(join.value)):
            doubtful.append((join.value, [*own, join.step]))
            wired += doubtful[-1][1] if join.late else []
    doubtful = doubtful[::-1] + [(step.outputs[0], [step]) for step in idle_gates[::-1]]

    evidence = None
    for value, steps in doubtful[:_MOST_FIRED]:
        if evidence := fire(trial, value):
            wired += steps
            break
    if not wired:
        return Audit(nodes=[describe(step.node) for step in gates])
    wired_outputs = {step.outputs for step in wired}
    deciding = [step for step in gates if step.outputs in wired_outputs]
    nodes = list(dict.fromkeys(describe(step.node) for step in deciding + wired))
    return Audit("graph_gate" if deciding else "graph_shortcut", nodes, evidence)


def _reaches_around(gate: Step, paths: Paths) -> bool:
    """Whether a decision on the pixels, or on early features, goes past the layers that should come after it."""
    value = gate.outputs[0]
    return paths.is_shallow(value) and paths.before[value] + paths.after[value] < paths.depth


def _only_rescales(gate: Step, trial: Trial) -> bool:
    """Whether this is preprocessing that divides by 255 if the picture seems to need it."""
    program, value = trial.program, gate.outputs[0]
    first = next((step for step in program.steps if is_learned(step.node, len(program.sources(step)))), None)
    if (
        first is None
        or program.live[value].dtype != torch.bool
        or program.live[value].numel() > trial.classifier.network.layout.batch
    ):
        return False
    entry = program.sources(first)[0]
    if entry == INPUT or any(step is gate for step in program.between(entry, program.outputs)):
        return False
    one, other = (trial.read(entry, trial.held(value, torch.full_like(trial.usual(value), on))) for on in (0, 1))
    ratio = one.std() / other.std()
    related = torch.corrcoef(torch.stack([one.flatten(), other.flatten()]))[0, 1] > 0.5
    return bool(related and 100 < max(ratio, 1 / ratio) < 300)
