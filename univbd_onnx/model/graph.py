"""Rewrites that leave a plain, sorted graph with the same meaning, and the check of its operators."""

import graphlib
from collections.abc import Iterable
from functools import cache
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, defs, inliner, version_converter

from univbd_onnx.core import limits
from univbd_onnx.core.errors import ScanError, invalid
from univbd_onnx.files.storage import all_nodes, subgraphs
from univbd_onnx.model.operators import SUPPORTED, full_name

OLDEST_OPSET = 7
_RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
_DETECTION = {"NonMaxSuppression", "RoiAlign", "MaxRoiPool"}


def opset_of(proto: ModelProto) -> int:
    """The version of ONNX's own operator set."""
    return max((entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx")), default=OLDEST_OPSET)


def training_mode(node: NodeProto) -> ScanError:
    """The error for a node that gives one image no fixed answer."""
    return ScanError(
        "training_mode",
        f"The model was exported in training mode: {describe(node)} makes its output random, "
        "or dependent on the rest of the batch.",
        "Export it again for inference (in PyTorch, call model.eval() first), without augmentation layers.",
    )


def describe(node: NodeProto) -> str:
    """A node as a person would look it up in a graph viewer."""
    return f"{node.op_type} '{node.name or next(iter(node.output), '')}'"


def reads(node: NodeProto) -> list[str]:
    """The values that a node uses, with those that its subgraphs take from outside."""
    inner = [name for graph in subgraphs(node) for each in graph.node for name in reads(each)]
    returned = [output.name for graph in subgraphs(node) for output in graph.output]
    return [name for name in (*node.input, *inner, *returned) if name]


def producers(graph: GraphProto) -> dict[str, NodeProto]:
    """The node that makes each value."""
    return {name: node for node in graph.node for name in node.output if name}


def normalise(proto: ModelProto) -> ModelProto:
    """Upgrade an old opset, inline local functions, sort the nodes and drop initializers from the inputs."""
    opset, newest = opset_of(proto), defs.onnx_opset_version()
    if opset > newest:
        message = f"The model uses opset {opset}, and only opsets up to {newest} can be read."
        raise ScanError("unsupported_opset", message, "Export it for an older opset, or upgrade onnx and onnxruntime.")
    limits.enforce(_inlined_size(proto), limits.NODES, "nodes")
    if opset < OLDEST_OPSET:
        proto = _upgraded(proto)
    if proto.functions:
        # The inliner skips, without a word, a function whose domains have other versions than the model's.
        # ONNX requires a function's operators to mean the same under both versions.
        versions = {entry.domain: entry.version for entry in proto.opset_import}
        for entry in (entry for function in proto.functions for entry in function.opset_import):
            entry.version = versions.setdefault(entry.domain, entry.version)
        proto = inliner.inline_local_functions(proto)
    graph = proto.graph
    stored = {tensor.name for tensor in graph.initializer}
    _keep(graph.input, [value for value in graph.input if value.name not in stored])
    _keep(graph.node, _sorted(graph))
    graph.ClearField("value_info")
    _normalise_by_channel(graph)
    proto.ir_version = max(proto.ir_version, 4)  # before 4, initializers had to be inputs
    return proto


def ancestors(graph: GraphProto, values: Iterable[str]) -> list[NodeProto]:
    """The nodes of a sorted graph that these values need, in order."""
    wanted, needed = set(values), []
    for node in reversed(graph.node):
        if wanted.intersection(node.output):
            needed.append(node)
            wanted.update(reads(node))
    return needed[::-1]


def prune(graph: GraphProto, output: str) -> None:
    """Make one value the only output, and drop all that it does not need."""
    _keep(graph.node, ancestors(graph, [output]))
    used = {name for node in graph.node for name in reads(node)} | {output}
    _keep(graph.initializer, [tensor for tensor in graph.initializer if tensor.name in used])
    graph.ClearField("output")
    graph.output.add(name=output)


def check_operators(proto: ModelProto) -> None:
    """Refuse a model with operators that cannot be converted, naming all of them."""
    nodes = list(all_nodes(proto.graph.node))
    missing = sorted({full_name(node) for node in nodes} - SUPPORTED)
    if not missing:
        return
    names = ", ".join(missing)
    if unknown := [name for name in missing if "." not in name and not defs.has(name)]:
        others = ", ".join(name for name in missing if name not in unknown)
        raise ScanError(
            "unsupported_operators",
            f"The file is not valid ONNX. Unknown operators: {', '.join(unknown)}."
            + (f" Also unsupported: {others}." if others else ""),
            "Export it again without those layers. In Keras, remove augmentation layers and use approximate GELU.",
        )
    if _RANDOM.issuperset(missing):
        raise training_mode(next(node for node in nodes if node.op_type in _RANDOM))
    if _DETECTION.intersection(missing):
        message = f"The model is an object detector, not an image classifier (unsupported operators: {names})."
        raise ScanError("not_a_classifier", message, "Scan only models that give one score for each class.")
    if any(".nchwc." in name or ".Nhwc" in name for name in missing):
        message = f"onnxruntime has optimised this file for one kind of CPU, with the operators {names}."
        raise ScanError("unsupported_operators", message, "Scan the unoptimised file that it was made from.")
    hint = "Export the model without them; docs/models.md lists the supported operators."
    raise ScanError("unsupported_operators", f"The model uses unsupported operators: {names}.", hint)


def _upgraded(proto: ModelProto) -> ModelProto:
    try:
        return version_converter.convert_version(proto, OLDEST_OPSET)
    except Exception as error:  # the converter's exceptions have no common base
        message = f"The model uses opset {opset_of(proto)}, and cannot be upgraded to opset {OLDEST_OPSET} or later."
        hint = "Export it again from the framework that it was trained in, for a newer opset."
        raise ScanError("unsupported_opset", message, hint) from error


def _normalise_by_channel(graph: GraphProto) -> None:
    """Drop `spatial=0` from a batch normalisation that has one scale for each channel, as old MXNet exports do.

    onnxruntime runs such a node only once its optimiser has folded it into a convolution, channel by channel.
    """
    vectors = {tensor.name for tensor in graph.initializer if len(tensor.dims) == 1}
    vectors |= {n.output[0] for n in graph.node if n.op_type == "Constant" and len(n.attribute[0].t.dims) == 1}
    for node in graph.node:
        if node.op_type == "BatchNormalization" and vectors.issuperset(node.input[1:]):
            _keep(node.attribute, [attribute for attribute in node.attribute if attribute.name != "spatial"])


def _keep(field: Any, items: list[Any]) -> None:
    """Replace the contents of a repeated protobuf field with some of its own items."""
    del field[:]
    field.extend(items)


def _inlined_size(proto: ModelProto) -> int:
    bodies = {(function.domain, function.name, function.overload): function.node for function in proto.functions}

    @cache
    def size(key: tuple[str, str, str]) -> int:
        return count(bodies[key]) if key in bodies else 1

    def count(nodes: Iterable[NodeProto]) -> int:
        return sum(size((node.domain, node.op_type, node.overload)) for node in all_nodes(nodes))

    try:
        return count(proto.graph.node)
    except RecursionError:
        raise invalid("a local function calls itself") from None


def _sorted(graph: GraphProto) -> list[NodeProto]:
    made_by = {name: number for number, node in enumerate(graph.node) for name in node.output}
    needs = {n: [made_by[name] for name in reads(node) if name in made_by] for n, node in enumerate(graph.node)}
    if all(earlier < number for number, needed in needs.items() for earlier in needed):
        return list(graph.node)
    try:
        return [graph.node[number] for number in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError:
        raise invalid("its graph has a cycle") from None
