"""The table of our own operators.

An operator is a plain function. Its positional parameters are the node's tensor inputs. Its keyword-only
parameters are the node's attributes, and also those inputs that must be known before any pixel is
(shapes, axes, pads), under their names in the ONNX schema. So one function serves the opsets where
such a value is an attribute and those where it is an input. A function may also ask for `opset`,
`outputs` (how many the node has) and `live` (whether the node's first input depends on the pixels).
"""

from collections.abc import Callable
from typing import Any, TypeVar

Operator = Callable[..., Any]
AnyOperator = TypeVar("AnyOperator", bound=Operator)

OPERATORS: dict[str, Operator] = {}


class TrainingMode(Exception):
    """A node behaves as in training: its output is random, or depends on the rest of the batch."""


def operator(*names: str) -> Callable[[AnyOperator], AnyOperator]:
    """Register a function under operator names, prefixed with their domain if it is not the default."""

    def register(function: AnyOperator) -> AnyOperator:
        OPERATORS.update(dict.fromkeys(names, function))
        return function

    return register
