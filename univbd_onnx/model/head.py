"""Finding the logits behind a model's outputs.

A confident softmax has no gradient and caps every margin at 1, so the scan reads the tensor before it.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from univbd_onnx.core.errors import ScanError
from univbd_onnx.model.graph import producers, reads

LEARNED = frozenset({
    "Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum", "ConvInteger", "MatMulInteger", "QLinearConv",
    "QLinearMatMul", "QGemm", "FusedConv", "FusedGemm", "FusedMatMul", "MatMulIntegerToFloat",
    "DynamicQuantizeMatMul", "MatMulNBits", "LinearClassifier",
})  # fmt: skip

COMPARISONS = frozenset({"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
DISCRETE = frozenset({"If", "ArgMax", "ArgMin", "Hardmax", "Mod", "OneHot"})
RESHAPING = frozenset({
    "Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "QuantizeLinear", "DequantizeLinear", "Dropout",
})  # fmt: skip

# Operators that keep the order of the classes, by what they make of the logits.
_SQUASHING = {
    "Softmax": "softmax", "LogSoftmax": "softmax", "QLinearSoftmax": "softmax",
    "Sigmoid": "sigmoid", "QLinearSigmoid": "sigmoid", "HardSigmoid": "sigmoid",
    "ArgMax": "label", "TopK": "label", "Hardmax": "label",
}  # fmt: skip
_TRANSPARENT = (RESHAPING - {"Dropout"}) | {"ZipMap", "LabelEncoder", "Tanh", "Clip"}
# These are cut only where they dress up the result of a squashing operator: percentages, thresholds, names.
_RESCALING = {"Log", "Exp", "Sqrt", "Normalizer"}
_SUMMARISING = {"Round", "Floor", "Greater", "GreaterOrEqual", "ReduceMax", "Transpose"}
_LOOKUPS = {"Gather", "ArrayFeatureExtractor"}
_SOFTMAXES = {"Softmax", "QLinearSoftmax"}
_SATURATING = _SOFTMAXES | {"Sigmoid", "QLinearSigmoid", "HardSigmoid", "Hardmax", "Exp"}
_SHAPE_ONLY = {"Shape", "Size"}


@dataclass(frozen=True)
class Head:
    """An output, and the value that holds its logits.

    `kind` is what the model makes of the logits: logits, softmax, sigmoid, label or binary. It is probabilities
    where the value is made of probabilities, and no single row of logits lies behind them.
    """

    output: str
    logits: str
    kind: str


def is_learned(node: NodeProto, sources: int) -> bool:
    """Whether a node with so many inputs from the pixels applies weights. Attention's products do not."""
    return node.op_type in LEARNED and not (node.op_type in ("MatMul", "Einsum", "Gemm", "FusedMatMul") and sources > 1)


class Flow:
    """How values flow from the pixels through a sorted graph."""

    def __init__(self, graph: GraphProto) -> None:
        self.graph, self.made_by = graph, producers(graph)
        self.live = self.dependants({value.name for value in graph.input})
        self._stored = {tensor.name: tensor for tensor in graph.initializer if not tensor.external_data}
        self._probabilities = self._made_of_probabilities()

    def dependants(self, sources: set[str], blocked: Collection[str] = ()) -> set[str]:
        """The values whose contents depend on the sources, other than through the blocked ones."""
        reached = set(sources)
        for node in self.graph.node:
            if node.op_type not in _SHAPE_ONLY and reached.intersection(reads(node)):
                reached.update(name for name in node.output if name not in blocked)
        return reached

    def head(self, output: str) -> Head:
        """Follow an output back to its logits."""
        name, logits, kind, dressed = output, output, "logits", False
        while node := self.made_by.get(name):
            sources = self._sources(node)
            if node.op_type == "LinearClassifier":
                return Head(output, node.output[1], "softmax")
            if squashed := self._squashed(node):
                (logits, kind), name, dressed = squashed, squashed[0], False
            elif len(sources) == 1 and node.op_type in _TRANSPARENT:
                name = sources[0]
                logits = logits if dressed else name
            elif self._divides_by_sum(node) or (len(sources) == 1 and self._dresses(node, kind)):
                name, dressed = sources[0], True
            else:
                break
        return Head(output, logits, "probabilities" if logits in self._probabilities else kind)

    def unscaled(self, name: str) -> str:
        """The value that this one is a multiple of, as it is under a temperature."""
        while (node := self.made_by.get(name)) and len(sources := self._sources(node)) == 1:
            factor = self._operand(node) if node.op_type in ("Mul", "Div") else None
            if node.op_type not in RESHAPING and (factor is None or factor.size > 1 or not factor.min() > 0):
                break
            name = sources[0]
        return name

    def ends_in_learned_layer(self, name: str) -> bool:
        """Whether nothing but a bias, a scale or a change of shape comes after the last learned layer."""
        while (node := self.made_by.get(name)) and node.op_type in RESHAPING | {"Add", "Sub", "Mul", "Div"}:
            if not (sources := self._sources(node)):
                break
            name = sources[0]
        return node is not None and node.op_type in LEARNED

    def _sources(self, node: NodeProto) -> list[str]:
        return [name for name in reads(node) if name in self.live]

    def _squashed(self, node: NodeProto) -> tuple[str, str] | None:
        """The logits that a node squashes, and what it makes of them."""
        if node.op_type in _SQUASHING and len(sources := self._sources(node)) == 1:
            return sources[0], _SQUASHING[node.op_type]
        if self._divides_by_sum(node) and (top := self._made(node.input[0], "Exp")):
            return top.input[0], "softmax"
        if node.op_type == "Concat" and len(node.input) == 2:  # the two classes of one sigmoid: (1 - p, p)
            rest, sigmoid = self._made(node.input[0], "Sub"), self._made(node.input[1], "Sigmoid")
            if rest and sigmoid and rest.input[1] == node.input[1] and np.all(self._constant(rest.input[0]) == 1):
                return sigmoid.input[0], "sigmoid"
        return None

    def _made(self, name: str, op_type: str) -> NodeProto | None:
        node = self.made_by.get(name)
        return node if node and node.op_type == op_type else None

    def _divides_by_sum(self, node: NodeProto) -> bool:
        bottom = self.made_by.get(node.input[1]) if node.op_type == "Div" and node.input[0] in self.live else None
        while bottom and bottom.op_type in ("Reshape", "Unsqueeze", "Expand"):
            bottom = self.made_by.get(bottom.input[0])
        return bottom is not None and bottom.op_type == "ReduceSum" and bottom.input[0] == node.input[0]

    def _dresses(self, node: NodeProto, kind: str) -> bool:
        """Whether a node with one input from the pixels presents probabilities without reordering them."""
        if node.op_type in _SUMMARISING or (node.op_type in _LOOKUPS and node.input[1] in self.live):
            return kind in ("logits", "label")  # before a softmax or a sigmoid, it is part of the network
        if node.op_type in ("Mul", "Div", "Pow", "Add", "Sub", "Max", "Min"):
            operand = self._operand(node)
            if operand is None or not operand.size:
                return False
            return bool(operand.min() > 0 if node.op_type in ("Mul", "Div", "Pow") else operand.min() == operand.max())
        return node.op_type in _RESCALING

    def _operand(self, node: NodeProto) -> np.ndarray | None:
        """The constant c in `x + c`, `x / c` and the like."""
        if len(node.input) != 2 or node.input[0] in self.live:
            return self._constant(node.input[1]) if len(node.input) == 2 else None
        return self._constant(node.input[0]) if node.op_type in ("Mul", "Add", "Max", "Min") else None

    def _constant(self, name: str) -> np.ndarray | None:
        """A small value that the file states outright."""
        while (node := self.made_by.get(name)) and node.op_type in ("Identity", "Cast", "CastLike"):
            name = node.input[0]
        if node is None:
            return numpy_helper.to_array(self._stored[name]).astype(float) if name in self._stored else None
        if node.op_type == "Constant":
            value = helper.get_attribute_value(node.attribute[0])
            return np.asarray(numpy_helper.to_array(value) if isinstance(value, TensorProto) else value, float)
        if node.op_type == "DequantizeLinear" and len(node.input) == 3:
            whole, scale, zero = map(self._constant, node.input)
            if whole is not None and scale is not None and zero is not None and scale.size == 1:
                return np.asarray((whole - zero) * scale)
        return None

    def _made_of_probabilities(self) -> set[str]:
        """The values that the last layers reach only through a function that saturates, such as a sum of softmaxes."""
        found: set[str] = set()
        shares: set[str] = set()  # the results of a softmax, which a matrix may add up into groups of classes
        for node in self.graph.node:
            if not (sources := self._sources(node)) or node.op_type in _SHAPE_ONLY:
                continue
            if node.op_type in _SOFTMAXES or (node.op_type in RESHAPING and shares.issuperset(sources)):
                shares.update(node.output)
            inherited = (shares if node.op_type in LEARNED else found).issuperset(sources)
            if inherited or node.op_type in _SATURATING:
                found.update(node.output)
        return found


def add_rival(graph: GraphProto, head: Head) -> Head:
    """Make a graph's single logit z the two logits (0, z), whose softmax is its sigmoid."""
    logit = graph.output[0].name
    real, shape, column, zero, both = (f"{logit}/univbd-onnx/{n}" for n in ("real", "shape", "column", "zero", "both"))
    graph.initializer.append(helper.make_tensor(shape, TensorProto.INT64, [2], [-1, 1]))
    graph.node.append(helper.make_node("Cast", [logit], [real], to=TensorProto.FLOAT))
    graph.node.append(helper.make_node("Reshape", [real, shape], [column]))
    graph.node.append(helper.make_node("Sub", [column, column], [zero]))
    graph.node.append(helper.make_node("Concat", [zero, column], [both], axis=1))
    graph.output[0].name = both
    return Head(head.output, both, head.kind if head.kind == "probabilities" else "binary")


def not_a_classifier(evidence: str) -> ScanError:
    """The error for a model of another kind."""
    hint = "Scan only models that take one image and give one score for each class."
    return ScanError("not_a_classifier", f"The model is not an image classifier: {evidence}.", hint)


def not_scores(sizes: Sequence[int]) -> ScanError:
    """The error for an output that is more than one row of scores."""
    like = "a segmenter's or an image generator's" if len(sizes) > 3 else "an object detector's or a backbone's"
    return not_a_classifier(f"its output has shape {'x'.join(str(size or '?') for size in sizes)}, like {like}")


def unsquash(node: NodeProto | None) -> None:
    """Open a last node that squashes or saturates its own result."""
    if node and node.op_type == "LinearClassifier":
        for attribute in node.attribute:
            if attribute.name == "post_transform":
                attribute.s = b"NONE"
    elif node and node.op_type == "QGemm":
        del node.input[7:]  # without an output range, it returns floats
