"""A step, with its backward pass, as one flat graph of torch kernels."""

from collections.abc import Callable

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx


def trace(step: Callable[..., None], tensors: list[Tensor]) -> fx.GraphModule:
    """Run a step that updates its tensors in place, once, and return what it did.

    Forward and backward are traced together: a trace of the forward pass alone would lose `detach`, and with
    it the straight-through gradients.
    """
    module: fx.GraphModule = make_fx(lambda *state: step(*state))(*tensors)
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.detach.default):
        node.replace_all_uses_with(node.args[0])
    module.graph.eliminate_dead_code()
    _fold_constants(module)
    module.graph.eliminate_dead_code()
    module.recompile()
    return module


def _fold_constants(module: fx.GraphModule) -> None:
    """Work out once what no step changes: unpacked weights, batch-norm gains, resize matrices."""
    scratch = set()  # written in place, so each step needs its own
    for node in module.graph.nodes:
        if getattr(getattr(node.target, "_schema", None), "is_mutable", False):
            scratch.add(written := node.args[0])
            while getattr(written.target, "is_view", False):
                scratch.add(written := written.args[0])

    interpreter = fx.Interpreter(module)
    for node in module.graph.nodes:
        fixed = all(source in interpreter.env for source in node.all_input_nodes) and node not in scratch
        if fixed and node.op in ("get_attr", "call_function"):
            interpreter.env[node] = interpreter.run_node(node)
    for node, value in interpreter.env.items():
        if node.op == "call_function" and any(user not in interpreter.env for user in node.users):
            setattr(module, f"folded_{node.name}", value)
            node.op, node.target, node.args, node.kwargs = "get_attr", f"folded_{node.name}", (), {}
