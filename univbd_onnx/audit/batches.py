"""Whether one picture's output depends on its neighbours in a batch. Then one user can steer another's result."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from univbd_onnx.audit.trial import Trial
from univbd_onnx.core.errors import ScanError
from univbd_onnx.model.graph import describe
from univbd_onnx.model.network import Network
from univbd_onnx.model.program import INPUT, specialise
from univbd_onnx.model.reference import TOLERANCES

_OPEN_BATCH = 4


def quantises_dynamically(network: Network) -> bool:
    """Such a model takes its ranges from the whole batch."""
    return any(step.node.op_type.startswith("DynamicQuantize") for step in network.program.steps)


def mixing_nodes(trial: Trial) -> list[str]:
    """The node at which pictures first mix, if they do."""
    network, values = trial.classifier.network, trial.classifier.encode(trial.pictures)
    layout = network.layout
    if layout.open_batch:
        layout = replace(layout, dims=(_OPEN_BATCH, *layout.dims[1:]))
    if layout.batch == 1:
        return []
    first = torch.arange(layout.batch).clamp(max=2)
    if quantises_dynamically(network):  # the same pictures in other numbers and places leave its ranges as they are
        second = first.flip(0) if layout.batch < 4 else torch.cat([torch.tensor([2]), first[1:].clamp(max=1)])
        second[-1] = 0
    else:
        second = torch.cat([torch.arange(layout.batch - 1) % 3 + 3, first[:1]])
    try:
        one, other = (network.reference(layout.stored(values[order]))[0] for order in (first, second))
    except ScanError:  # the graph has its batch size baked in
        return []
    if one.size != layout.batch * network.classes:
        return []
    one, other = one.reshape(layout.batch, -1)[0], other.reshape(layout.batch, -1)[-1]
    if not np.abs(one - other).max() > TOLERANCES[network.reference.precision] * max(np.abs(one).max(), 1):
        return []
    batches = [layout.arrange(values[order])[0] for order in (first, _with(first, 0, 6), _with(first, -1, 7))]
    return [_first_mixture(network, layout.dims, batches)]


def _with(order: Tensor, place: int, picture: int) -> Tensor:
    changed = order.clone()
    changed[place] = picture
    changed[1:-1] = changed[-1] if place else changed[1:-1]
    return changed


def _first_mixture(network: Network, dims: tuple[int, ...], batches: list[Tensor]) -> str:
    """The first node with an element that follows both the first picture and the rest."""
    try:
        program = specialise(network.reference.proto, network.reference.weights, dims)
    except ScanError:
        return describe(network.program.steps[-1].node)
    plain, one, other = (program.run({INPUT: batch}) for batch in batches)
    for step in program.steps:
        at = step.outputs[0]
        if not step.node.op_type.startswith("DynamicQuantize") and isinstance(plain[at], Tensor):
            noise = TOLERANCES[network.reference.precision] * plain[at].float().abs().max()
            if (torch.minimum(*((each[at].float() - plain[at].float()).abs() for each in (one, other))) > noise).any():
                return describe(step.node)
    return describe(program.steps[-1].node)
