"""The places in a graph where a correction can be inserted."""

from dataclasses import dataclass

import numpy as np
import onnxruntime
import torch
from onnx import ModelProto, NodeProto

from univbd_onnx.core.errors import ScanError
from univbd_onnx.model.classifier import Classifier
from univbd_onnx.model.graph import producers
from univbd_onnx.model.head import LEARNED
from univbd_onnx.model.layers import Layer, find_layers
from univbd_onnx.model.program import INPUT, Program, Step
from univbd_onnx.model.reference import unoptimised

_DEPTHS = (0.4, 0.55, 0.7, 0.85, 1.0)  # earlier layers cost more, and hardly tell a trigger from a picture
_MOST_CHANNELS = 8192  # a correction is fitted with the channels' whole covariance
_TYPES = {"float": "f4", "float16": "f2", "double": "f8", "int8": "i1", "uint8": "u1"}


@dataclass(frozen=True)
class Site:
    """A layer as the file has it."""

    layer: Layer
    name: str
    dtype: np.dtype
    channels_last: bool  # if not, they are on the second axis
    limits: tuple[float, float] | None  # of a quantised value
    rounding: tuple[NodeProto, ...]  # the QuantizeLinear and DequantizeLinear that make the value, if they do


def find_sites(classifier: Classifier) -> list[Site]:
    """Up to five late layers, in order. Raises ScanError if there is none."""
    program, proto = classifier.network.program, classifier.network.reference.proto
    made_by, in_main_graph = program.producers(), producers(proto.graph)
    names = {
        layer: step.node.output[step.outputs.index(layer.value)]
        for layer in find_layers(classifier, _DEPTHS)[:-1]
        if (step := made_by.get(layer.value)) and layer.channels <= _MOST_CHANNELS and _is_hidden(program, layer)
    }
    types, sites = _types(proto, [name for name in names.values() if name in in_main_graph]), []
    for layer, name in names.items():
        is_last = layer.grid[3] == 1 and layer.shape[-1] == layer.channels
        is_second = layer.grid[1] == 1 and layer.shape[:2] == (layer.grid[0], layer.channels)
        if name in types and (is_last or is_second):
            dtype, rounding = types[name], _rounding(program, made_by, layer)
            sites.append(
                Site(layer, name, dtype, is_last, _limits(program, rounding, dtype), tuple(s.node for s in rounding))
            )
    if not sites:
        raise ScanError(
            "not_repairable",
            "The model has no hidden layer that all its paths go through, outside a branch, to put a correction in.",
            "Train it again on cleaned data. `trace` finds the poisoned files.",
        )
    return sites


def _is_hidden(program: Program, layer: Layer) -> bool:
    return any(step.node.op_type in LEARNED for step in program.between(INPUT, [layer.value]))


def _types(proto: ModelProto, names: list[str]) -> dict[str, np.dtype]:
    """The types of those values that can be corrected. ONNX's own inference stops at onnxruntime's operators."""
    if not names:
        return {}
    asking = ModelProto()
    asking.CopyFrom(proto)
    graph = asking.graph
    for number in reversed(range(len(graph.initializer))):
        if graph.initializer[number].external_data:  # an input needs no weights
            tensor = graph.initializer.pop(number)
            graph.input.add(name=tensor.name).type.tensor_type.elem_type = tensor.data_type
    graph.ClearField("output")
    for name in names:
        graph.output.add(name=name)
    options = unoptimised()
    session = onnxruntime.InferenceSession(asking.SerializeToString(), options, providers=["CPUExecutionProvider"])
    known = {f"tensor({name})": np.dtype(code) for name, code in _TYPES.items()}
    return {value.name: known[value.type] for value in session.get_outputs() if value.type in known}


def _rounding(program: Program, made_by: dict[int, Step], layer: Layer) -> list[Step]:
    """The steps that quantise a layer with one fixed scale, and turn it back into floats."""
    last = made_by[layer.value]
    first = made_by.get(last.inputs[0])
    if not first or (first.node.op_type, last.node.op_type) != ("QuantizeLinear", "DequantizeLinear"):
        return []
    scales = [program.constants.get(step.inputs[1]) for step in (first, last)]
    return [first, last] if all(scale is not None and scale.numel() == 1 for scale in scales) else []


def _limits(program: Program, rounding: list[Step], dtype: np.dtype) -> tuple[float, float] | None:
    if not rounding:
        return None if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    extremes = torch.tensor([-1e30, 1e30], device=program.constants[rounding[0].inputs[1]].device)
    low, high = program.run({rounding[0].inputs[0]: extremes}, rounding)[rounding[1].outputs[0]].tolist()
    return low, high
