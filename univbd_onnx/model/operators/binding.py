"""A node becomes a function of its tensor inputs."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from onnx import AttributeProto, NodeProto, defs, helper, numpy_helper
from torch import Tensor

from univbd_onnx.model.operators import stock
from univbd_onnx.model.operators.registry import OPERATORS, Operator
from univbd_onnx.model.tensors import to_torch

SUPPORTED = stock.STOCK | OPERATORS.keys() | {"If"}


def full_name(node: NodeProto) -> str:
    """The operator's name, with its domain unless that is ONNX's own."""
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def bind(node: NodeProto, opset: int, live: bool, constant: Callable[[str], Tensor]) -> tuple[Operator, list[str]]:
    """The node's function, and the names of the inputs left for it to take ("" where one is omitted).

    Raises NotImplementedError for an attribute that the function does not know, rather than dropping it.
    """
    name = full_name(node)
    if name in stock.STOCK:
        return stock.convert(node), list(node.input)
    function = OPERATORS[name]
    parameters = _parameters(function)
    settings = {attribute.name: _value(attribute) for attribute in node.attribute}
    # A function with `**settings` hands them to another, which raises TypeError for one that it does not know.
    if (unknown := settings.keys() - parameters.keys()) and inspect.Parameter.VAR_KEYWORD not in parameters.values():
        raise NotImplementedError(f"attribute {', '.join(sorted(unknown))}")
    context = {"opset": opset, "outputs": len(node.output), "live": live}
    settings |= {key: value for key, value in context.items() if key in parameters}

    schema = ("Slice", 10) if name == "DynamicSlice" else (name, opset)  # onnx no longer has the older name's schema
    formal = [each.name.lower() for each in defs.get_schema(*schema).inputs] if defs.has(*schema) else []
    tensors = []
    for position, value in enumerate(node.input):
        role = formal[position] if position < len(formal) else ""
        if parameters.get(role) is not inspect.Parameter.KEYWORD_ONLY:
            tensors.append(value)
        elif value:
            settings[role] = constant(value).tolist()
    return partial(function, **settings), tensors


@cache
def _parameters(function: Operator) -> dict[str, Any]:
    return {name: parameter.kind for name, parameter in inspect.signature(function).parameters.items()}


def _value(attribute: AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.TENSOR:
        return to_torch(numpy_helper.to_array(value))
    return value.decode() if attribute.type == AttributeProto.STRING else value
