"""The operators that onnx2torch converts correctly, in every opset."""

from onnx import GraphProto, NodeProto, defs
from onnx2torch.node_converters.registry import get_converter
from onnx2torch.onnx_graph import OnnxGraph
from onnx2torch.onnx_node import OnnxNode

from univbd_onnx.model.operators.registry import Operator

STOCK = frozenset({
    "Abs", "Acos", "Add", "And", "Asin", "Atan", "Celu", "Concat", "Cos", "Div", "Einsum", "Elu", "Equal", "Erf",
    "Exp", "Greater", "GreaterOrEqual", "HardSigmoid", "HardSwish", "IsNaN", "LeakyRelu", "Less", "LessOrEqual",
    "Log", "MatMul", "Mul", "Neg", "Not", "Or", "Reciprocal", "Relu", "Sigmoid", "Sign", "Sin", "Softplus",
    "Softsign", "Sub", "Tan", "Tanh", "Transpose", "Where", "Xor",
})  # fmt: skip

# onnx2torch has a converter for each of the above at this opset. Other opsets differ in element types only.
_OPSET = 15


def convert(node: NodeProto) -> Operator:
    """onnx2torch's module for one node."""
    known = defs.get_schema(node.op_type, _OPSET).attributes
    if unknown := [attribute.name for attribute in node.attribute if attribute.name not in known]:
        raise NotImplementedError(f"attribute {', '.join(unknown)}")
    converted = get_converter(node.op_type, _OPSET)(OnnxNode(node, node.op_type), OnnxGraph(GraphProto()))
    forward: Operator = converted.torch_module.eval().forward
    return forward
