"""Operators that reduce along axes."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from univbd_onnx.model.operators.registry import Operator, operator


def _product(x: Tensor, axes: list[int]) -> Tensor:
    for axis in axes:
        x = x.prod(axis, keepdim=True)
    return x


def average(x: Tensor, axes: list[int]) -> Tensor:
    """A mean whose gradient is a view. That of torch's own is written out, and loses a channels-last order."""
    return x.sum(axes, keepdim=True) / math.prod(x.shape[axis] for axis in axes)


_REDUCERS: dict[str, Callable[[Tensor, list[int]], Tensor]] = {
    "Sum": lambda x, axes: x.sum(axes, keepdim=True),
    "Mean": average,
    "Max": lambda x, axes: x.amax(axes, keepdim=True),
    "Min": lambda x, axes: x.amin(axes, keepdim=True),
    "Prod": _product,
    "L1": lambda x, axes: x.abs().sum(axes, keepdim=True),
    "L2": lambda x, axes: torch.linalg.vector_norm(x.float(), 2, axes, keepdim=True),
    "SumSquare": lambda x, axes: x.square().sum(axes, keepdim=True),
    "LogSum": lambda x, axes: x.sum(axes, keepdim=True).log(),
    "LogSumExp": lambda x, axes: x.logsumexp(axes, keepdim=True),
}


def _reduction(reducer: Callable[[Tensor, list[int]], Tensor]) -> Operator:
    def reduce(
        x: Tensor, *, axes: list[int] | int | None = None, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        axes = [axes] if isinstance(axes, int) else axes
        if not x.ndim or (noop_with_empty_axes and not axes):
            return reducer(x[None], [0])[0].to(x.dtype)
        axes = axes or list(range(x.ndim))
        reduced = reducer(x, axes).to(x.dtype)
        return reduced if keepdims else reduced.squeeze(axes)

    return reduce


def _position(find: Callable[..., Tensor]) -> Operator:
    def position(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - find(x.flip(axis), axis, bool(keepdims))
        return find(x, axis, bool(keepdims))

    return position


for _name, _reducer in _REDUCERS.items():
    operator(f"Reduce{_name}")(_reduction(_reducer))
operator("ArgMax")(_position(torch.argmax))
operator("ArgMin")(_position(torch.argmin))


@operator("CumSum")
def cumulative_sum(x: Tensor, *, axis: list[int] | int, exclusive: int = 0, reverse: int = 0) -> Tensor:
    axis = axis[0] if isinstance(axis, list) else axis
    total = x.flip(axis).cumsum(axis).flip(axis) if reverse else x.cumsum(axis)
    return (total - x if exclusive else total).to(x.dtype)
