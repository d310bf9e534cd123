"""What the package needs of torch's private interfaces. If a new torch fails here, bound it in pyproject.toml."""

import re

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.conftest import ROOT

# tests/test_costs.py guards the deferred import of torch._dynamo.
GUARDED = {"torch.utils._python_dispatch", "torch.utils._pytree", "torch._dynamo", '"_schema"'}


def test_every_private_interface_in_use_is_guarded_here():
    source = "\n".join(path.read_text(encoding="utf-8") for path in (ROOT / "univbd_onnx").rglob("*.py"))
    assert set(re.findall(r'\btorch(?:\.[a-z]\w*)*\._(?!_)\w+|"_schema"', source)) <= GUARDED


def test_a_dispatch_mode_sees_the_kernels_of_both_passes():
    seen = []

    class Listener(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    values = torch.ones(2, requires_grad=True)
    with Listener():
        torch.autograd.grad(values.sin().sum(), values)
    assert {torch.ops.aten.sin.default, torch.ops.aten.cos.default} <= set(seen)


def test_a_kernel_says_whether_it_writes_or_views():
    """The tracer reads these with a default, so without them it would freeze values that each step changes."""
    aten = torch.ops.aten
    assert (aten.add_.Tensor._schema.is_mutable, aten.add.Tensor._schema.is_mutable) == (True, False)
    assert (aten.view.default.is_view, aten.clone.default.is_view) == (True, False)


def test_nested_values_are_walked():
    assert tree_leaves((1, [2, {"a": 3}])) == [1, 2, 3]
    assert tree_map_only(int, lambda number: -number, (1, ["a", 2])) == (-1, ["a", -2])
