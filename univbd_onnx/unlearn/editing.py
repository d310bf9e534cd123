"""Inserting corrections into a graph, with plain operators that every runtime has."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper

from univbd_onnx.files.storage import all_nodes
from univbd_onnx.model.graph import normalise, producers
from univbd_onnx.unlearn.corrections import Correction


def corrected(original: ModelProto, corrections: Sequence[Correction]) -> ModelProto:
    """A copy in which each corrected value keeps its name, so that all that reads it stays as it is."""
    proto = ModelProto()
    proto.CopyFrom(original)
    if any(each.site.name not in producers(proto.graph) for each in corrections):  # it is inside a local function
        proto = normalise(proto)
        proto.graph.ClearField("input")
        proto.graph.input.extend(original.graph.input)
    graph = proto.graph
    for correction in corrections:
        taken = {name for node in all_nodes(graph.node) for name in (node.name, *node.output)}
        prefixes = (f"univbd-onnx/repair_{number}/" for number in count())
        chain = _Chain(next(prefix for prefix in prefixes if not any(name.startswith(prefix) for name in taken)))
        name = correction.site.name
        place, producer = next((n, node) for n, node in enumerate(graph.node) if name in node.output)
        producer.output[list(producer.output).index(name)] = chain.value
        _apply(correction, chain)
        chain.nodes[-1].output[0] = name
        for offset, node in enumerate(chain.nodes, 1):
            graph.node.insert(place + offset, node)
    return proto


class _Chain:
    """Nodes that each read the one before. Weights are Constant nodes, since old files list initializers as inputs."""

    def __init__(self, prefix: str) -> None:
        self.nodes, self.value = list[NodeProto](), f"{prefix}before"
        self._names: Iterator[str] = (f"{prefix}{number}" for number in count())

    def then(self, op_type: str, *others: str | np.ndarray, **attributes: Any) -> NodeProto:
        """Append a node, whose further inputs are given by name or by value."""
        inputs = [
            each if isinstance(each, str) else self._add("Constant", [], value=numpy_helper.from_array(each))
            for each in others
        ]
        self.value = self._add(op_type, [self.value, *inputs], **attributes)
        return self.nodes[-1]

    def _add(self, op_type: str, inputs: list[str], **attributes: Any) -> str:
        name = next(self._names)
        self.nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name


def _apply(correction: Correction, chain: _Chain) -> None:
    site = correction.site
    is_whole, one = site.dtype.kind != "f", np.ones((), np.float32)
    reader, bias, writer = (
        each.cpu().numpy().astype(np.float32 if is_whole else site.dtype)
        for each in (correction.reader, correction.bias, correction.writer)
    )
    if is_whole:
        chain.then("DequantizeLinear", one, np.zeros((), site.dtype))
    uncorrected = chain.value
    if site.channels_last:
        chain.then("MatMul", reader)
        chain.then("Add", bias)
        chain.then("Relu")
        chain.then("MatMul", writer)
    else:
        kernel = [1] * (len(site.layer.shape) - 2)
        chain.then("Conv", reader.T.reshape(-1, len(reader), *kernel), bias, kernel_shape=kernel)
        chain.then("Relu")
        chain.then("Conv", writer.T.reshape(-1, len(writer), *kernel), kernel_shape=kernel)
    chain.then("Add", uncorrected)
    if is_whole:
        chain.then("QuantizeLinear", one, np.zeros((), site.dtype))
    for node in site.rounding:  # without it, a runtime would run the next layer in floats
        chain.then(node.op_type, *node.input[1:], domain=node.domain or None).attribute.extend(node.attribute)
