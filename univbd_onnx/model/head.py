"""Finding the logits behind a model's outputs.

A confident softmax has no gradient and caps every margin at 1, so the scan reads the tensor before it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper

from univbd_onnx.core.errors import ScanError
from univbd_onnx.model.graph import ancestors, describe, producers, reads

LEARNED = frozenset({
    "Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum", "ConvInteger", "MatMulInteger", "QLinearConv",
    "QLinearMatMul", "QGemm", "FusedConv", "FusedGemm", "FusedMatMul", "MatMulIntegerToFloat",
    "DynamicQuantizeMatMul", "MatMulNBits", "LinearClassifier",
})  # fmt: skip

COMPARISONS = frozenset({"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
DISCRETE = frozenset({"If", "ArgMax", "ArgMin", "Hardmax", "Mod", "OneHot"})

# Operators that keep the order of the classes, by what they make of the logits.
_SQUASHING = {
    "Softmax": "softmax", "LogSoftmax": "softmax", "QLinearSoftmax": "softmax",
    "Sigmoid": "sigmoid", "QLinearSigmoid": "sigmoid",
    "ArgMax": "label", "TopK": "label", "Hardmax": "label",
}  # fmt: skip
_TRANSPARENT = {
    "Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "QuantizeLinear", "DequantizeLinear",
    "ZipMap", "LabelEncoder", "Tanh", "Clip",
}  # fmt: skip
# These are cut only where they dress up the result of a squashing operator: percentages, thresholds, names.
_DRESSING = {"Log", "Exp", "Mul", "Round", "Greater", "GreaterOrEqual", "ReduceMax", "Normalizer", "Transpose"}
_LOOKUPS = {"Gather", "ArrayFeatureExtractor"}
_SHAPE_ONLY = {"Shape", "Size"}


@dataclass(frozen=True)
class Head:
    """The value that holds the logits, and what the model makes of them: logits, softmax, sigmoid, label or binary."""

    logits: str
    kind: str


def is_learned(node: NodeProto, sources: int) -> bool:
    """Whether a node with so many inputs from the pixels applies weights. Attention's products do not."""
    return node.op_type in LEARNED and not (node.op_type in ("MatMul", "Einsum", "Gemm", "FusedMatMul") and sources > 1)


def dependants(graph: GraphProto, sources: set[str], blocked: str = "") -> set[str]:
    """The values of a sorted graph whose contents depend on the sources, other than through `blocked`."""
    reached = set(sources)
    for node in graph.node:
        if node.op_type not in _SHAPE_ONLY and reached.intersection(reads(node)):
            reached.update(name for name in node.output if name != blocked)
    return reached


def find_head(graph: GraphProto, wanted: str | None) -> Head:
    """Choose among the outputs, and follow the chosen one back to its logits. May rewrite the last node."""
    made_by, live = producers(graph), dependants(graph, {value.name for value in graph.input})
    names = ", ".join(output.name for output in graph.output)
    outputs = [output for output in graph.output if output.name in live and wanted in (None, output.name)]
    if not outputs:
        cause = f"is called {wanted} and depends on the input" if wanted else "depends on its input"
        raise ScanError(
            "no_output", f"None of the model's outputs ({names}) {cause}.", "Check the export and --output-name."
        )
    if not wanted and any(_is_boxes(output) for output in outputs):
        raise not_a_classifier(f"its outputs ({names}) include boxes, as an object detector's do")
    if not any(map(_may_be_row, outputs)):
        raise not_scores(_sizes(outputs[0]))

    heads = [_follow(output.name, made_by, live) for output in outputs if _may_be_row(output)]
    kinds = {head.logits: "logits" for head in heads} | {h.logits: h.kind for h in heads if h.kind != "logits"}
    heads = [Head(logits, kind) for logits, kind in kinds.items()]
    heads = [head for head in heads if head.kind != "logits"] or heads
    # An embedding that is exported too feeds the logits, or comes from no learned layer.
    feeding = {name for node in ancestors(graph, [head.logits for head in heads]) for name in node.input}
    heads = [head for head in heads if head.logits not in feeding]
    heads = [head for head in heads if _ends_in_learned_layer(head.logits, made_by, live)] or heads
    if len(heads) > 1:
        message = f"The model has several outputs that could be class scores: {names}."
        raise ScanError("ambiguous_output", message, "Scan each of them with --output-name NAME.")
    return _unsquash(heads[0], made_by.get(heads[0].logits))


def gates_beside(graph: GraphProto, logits: str) -> list[str]:
    """Decisions that reach another output without passing through the logits, such as an overridden label."""
    checked = {name for node in ancestors(graph, [logits]) for name in node.output}
    bypassing = dependants(graph, {value.name for value in graph.input}, blocked=logits) - checked
    after = dependants(graph, {logits})
    mixed = [output.name for output in graph.output if output.name in after and _may_be_row(output)]
    deciding = COMPARISONS | DISCRETE | {"Where", "Sign", "Floor", "Ceil", "Round"}
    return [describe(n) for n in ancestors(graph, mixed) if n.op_type in deciding and n.output[0] in bypassing]


def add_rival(graph: GraphProto) -> Head:
    """Make a graph's single logit z the two logits (0, z), whose softmax is its sigmoid."""
    logit = graph.output[0].name
    real, shape, column, zero, both = (f"{logit}/univbd-onnx/{n}" for n in ("real", "shape", "column", "zero", "both"))
    graph.initializer.append(helper.make_tensor(shape, TensorProto.INT64, [2], [-1, 1]))
    graph.node.append(helper.make_node("Cast", [logit], [real], to=TensorProto.FLOAT))
    graph.node.append(helper.make_node("Reshape", [real, shape], [column]))
    graph.node.append(helper.make_node("Sub", [column, column], [zero]))
    graph.node.append(helper.make_node("Concat", [zero, column], [both], axis=1))
    graph.output[0].name = both
    return Head(both, "binary")


def not_a_classifier(evidence: str) -> ScanError:
    """The error for a model of another kind."""
    hint = "Scan only models that take one image and give one score for each class."
    return ScanError("not_a_classifier", f"The model is not an image classifier: {evidence}.", hint)


def not_scores(sizes: Sequence[int]) -> ScanError:
    """The error for an output that is more than one row of scores."""
    like = "a segmenter's or an image generator's" if len(sizes) > 3 else "an object detector's or a backbone's"
    return not_a_classifier(f"its output has shape {'x'.join(str(size or '?') for size in sizes)}, like {like}")


def _sizes(output: ValueInfoProto) -> list[int]:
    return [dim.dim_value for dim in output.type.tensor_type.shape.dim]


def _is_boxes(output: ValueInfoProto) -> bool:
    sizes = _sizes(output)
    return len(sizes) == 3 and sizes[1] != 1 and sizes[2] == 4


def _may_be_row(output: ValueInfoProto) -> bool:
    return sum(size > 1 for size in _sizes(output)[1:]) <= 1


def _follow(name: str, made_by: dict[str, NodeProto], live: set[str]) -> Head:
    head, dressed = Head(name, "logits"), False
    while node := made_by.get(name):
        sources = [value for value in node.input if value in live]
        if exponent := _spelled_out_softmax(node, made_by):
            name, head, dressed = exponent, Head(exponent, "softmax"), False
        elif node.op_type == "LinearClassifier":
            return Head(node.output[1], "softmax")
        elif len(sources) != 1:
            break
        elif node.op_type in _SQUASHING:
            name, head, dressed = sources[0], Head(sources[0], _SQUASHING[node.op_type]), False
        elif node.op_type in _TRANSPARENT:
            name = sources[0]
            head = head if dressed else Head(name, head.kind)
        elif node.op_type in _DRESSING or (node.op_type in _LOOKUPS and node.input[1] in live):
            if head.kind in ("softmax", "sigmoid"):  # so it comes before the squashing, as a temperature does
                break
            name, dressed = sources[0], True
        else:
            break
    return head


def _spelled_out_softmax(node: NodeProto, made_by: dict[str, NodeProto]) -> str | None:
    """The z in exp(z) / sum(exp(z))."""
    if node.op_type != "Div" or (top := made_by.get(node.input[0])) is None or top.op_type != "Exp":
        return None
    bottom = made_by.get(node.input[1])
    while bottom and bottom.op_type in ("Reshape", "Unsqueeze", "Expand"):
        bottom = made_by.get(bottom.input[0])
    return top.input[0] if bottom and bottom.op_type == "ReduceSum" and bottom.input[0] == node.input[0] else None


def _ends_in_learned_layer(name: str, made_by: dict[str, NodeProto], live: set[str]) -> bool:
    node = made_by.get(name)
    while node and node.op_type == "Add" and len(sources := [value for value in node.input if value in live]) == 1:
        node = made_by.get(sources[0])
    return node is not None and node.op_type in LEARNED


def _unsquash(head: Head, node: NodeProto | None) -> Head:
    """Open a last node that squashes or saturates its own result."""
    if node and node.op_type == "LinearClassifier":
        for attribute in node.attribute:
            if attribute.name == "post_transform":
                attribute.s = b"NONE"
    elif node and node.op_type == "QGemm":
        del node.input[7:]  # without an output range, it returns floats
    return head
