"""A step, with its backward pass, as one flat graph of torch kernels.

This does what `make_fx` does for real tensors. That also builds a fake tensor for every kernel, which on a small
model is a large share of the whole search.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from univbd_onnx.model.rehearsal import Watcher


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


class _Recorder(Watcher):
    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph = fx.Graph()
        self.values: dict[fx.Node, Tensor] = {}  # of the nodes that do not read the state
        # Each tensor from outside, by its id. Those that the step makes carry their node, and are freed as usual.
        self._given = {id(each): (each, self.graph.placeholder(f"state_{n}")) for n, each in enumerate(inputs)}
        self._varying = set(self.graph.nodes)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments: Any = fx.node.map_aggregate((args, kwargs or {}), self._node_of)
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten.detach.default:
            self._name(result, arguments[0][0])
        elif isinstance(result, Tensor):
            self._name(result, self._call(func, *arguments))
        elif isinstance(result, tuple | list):
            node = self._call(func, *arguments)
            for position, part in enumerate(result):
                if isinstance(part, Tensor):
                    self._name(part, self._call(operator.getitem, (node, position)))
        return result

    def _name(self, tensor: Tensor, node: fx.Node) -> None:
        if id(tensor) in self._given:  # a kernel has written to it
            self._given[id(tensor)] = tensor, node
        else:
            vars(tensor)["traced_as"] = node
        if node not in self._varying:
            self.values[node] = tensor.detach()

    def _call(self, function: Any, *arguments: Any) -> fx.Node:
        node = self.graph.call_function(function, *arguments)
        if not self._varying.isdisjoint(node.all_input_nodes):
            self._varying.add(node)
        return node

    def _node_of(self, argument: Any) -> Any:
        if not isinstance(argument, Tensor):
            return argument
        if (node := vars(argument).get("traced_as")) and node.graph is self.graph:
            return node
        if id(argument) not in self._given:
            node = self.graph.get_attr(f"constant_{len(self._given)}")
            self._given[id(argument)], self.values[node] = (argument, node), argument.detach()
        return self._given[id(argument)][1]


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
