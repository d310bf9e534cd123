"""Learning what a node would allocate before it is run."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from univbd_onnx.core.limits import enforce


class Watcher(TorchDispatchMode):
    """A mode that sees every kernel. Unlike torch's own, it does not import the compiler, which takes a second."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class Allocations(Watcher):
    """Adds up what torch would allocate, and refuses any one tensor above a size."""

    def __init__(self, most_values: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.most_values, self.bytes = most_values, 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor):
                enforce(tensor.numel(), self.most_values, "values in one tensor")
                self.bytes += 0 if func.is_view else tensor.nbytes
        return result


@contextmanager
def rehearsal(most_values: int) -> Iterator[Allocations]:
    """Run on meta tensors, which have a shape and no memory, to learn what a real run would allocate."""
    with torch.device("meta"), Allocations(most_values) as allocations:
        yield allocations
