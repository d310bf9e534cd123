"""A step, with its backward pass, as one flat graph of torch kernels.

This does what `make_fx` does for real tensors. That also builds a fake tensor for every kernel, which on a small
model is a large share of the whole search.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode


def trace(step: Callable[..., None], tensors: list[Tensor]) -> fx.GraphModule:
    """Run a step that updates its tensors in place, once, and return what it did.

    Forward and backward are traced together: a trace of the forward pass alone would lose `detach`, and with
    it the straight-through gradients.
    """
    with _Recorder(tensors) as recorder:
        step(*tensors)
    graph = recorder.graph
    graph.output(None)
    _fold_constants(graph, recorder.values)
    graph.eliminate_dead_code()
    return fx.GraphModule({node.target: recorder.values[node] for node in graph.nodes if node.op == "get_attr"}, graph)


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph = fx.Graph()
        self.values: dict[fx.Node, Tensor] = {}
        self._nodes: dict[int, fx.Node] = {}  # by a tensor's id
        self._alive: list[Tensor] = []  # so that no id is used twice
        for number, tensor in enumerate(inputs):
            self._name(tensor, self.graph.placeholder(f"state_{number}"))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments: Any = fx.node.map_aggregate((args, kwargs or {}), self._node_of)
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten.detach.default:
            self._name(result, arguments[0][0])
        elif isinstance(result, Tensor):
            self._name(result, self.graph.call_function(func, *arguments))
        elif isinstance(result, tuple | list):
            node = self.graph.call_function(func, *arguments)
            for position, part in enumerate(result):
                if isinstance(part, Tensor):
                    self._name(part, self.graph.call_function(operator.getitem, (node, position)))
        return result

    def _name(self, tensor: Tensor, node: fx.Node) -> None:
        self._nodes[id(tensor)], self.values[node] = node, tensor.detach()
        self._alive.append(tensor)

    def _node_of(self, argument: Any) -> Any:
        if isinstance(argument, Tensor) and id(argument) not in self._nodes:
            self._name(argument, self.graph.get_attr(f"constant_{len(self._nodes)}"))
        return self._nodes[id(argument)] if isinstance(argument, Tensor) else argument


def _fold_constants(graph: fx.Graph, values: dict[fx.Node, Tensor]) -> None:
    """Keep the traced values of what no step changes: unpacked weights, batch-norm gains, resize matrices."""
    changing = set(graph.find_nodes(op="placeholder"))
    for node in graph.nodes:
        if getattr(getattr(node.target, "_schema", None), "is_mutable", False):
            changing.add(written := node.args[0])  # so each step needs its own
            while getattr(written.target, "is_view", False):
                changing.add(written := written.args[0])
    for node in graph.nodes:
        if changing.intersection(node.all_input_nodes):
            changing.add(node)
    for node in graph.nodes:
        if node.op == "call_function" and node not in changing and node in values:
            node.op, node.target, node.args, node.kwargs = "get_attr", f"folded_{node.name}", (), {}
