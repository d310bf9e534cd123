"""Operators that pick or place elements."""

import math

import torch
from torch import Tensor

from univbd_onnx.model.operators.registry import operator

_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}


def _from_start(indices: Tensor, size: int) -> Tensor:
    return torch.where(indices < 0, indices + size, indices).long()


def _flat_index(indices: Tensor, sizes: torch.Size) -> Tensor:
    """Coordinates (..., len(sizes)) as positions (...) in those axes once flattened."""
    terms = [_from_start(indices[..., axis], size) * math.prod(sizes[axis + 1 :]) for axis, size in enumerate(sizes)]
    return torch.stack(terms).sum(0)


@operator("Slice")
def slice_of(
    x: Tensor, *, starts: list[int], ends: list[int], axes: list[int] | None = None, steps: list[int] | None = None
) -> Tensor:
    for axis, start, end, step in zip(
        axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True
    ):
        size = x.shape[axis]
        taken = range(size)[max(start, -size) : end : step]
        if step < 0:
            x, taken = x.flip(axis), range(size - 1 - taken.start, size - 1 - taken.stop, -step)
        x = x[(slice(None),) * (axis % x.ndim) + (slice(taken.start, taken.stop, min(taken.step, size or 1)),)]
    return x


@operator("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis %= x.ndim
    taken = x.index_select(axis, _from_start(indices, x.shape[axis]).flatten())
    return taken.reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, _from_start(indices, x.shape[axis]))


@operator("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    end = batch_dims + indices.shape[-1]
    batches, rest = math.prod(x.shape[:batch_dims]), math.prod(x.shape[end:])
    rows = _flat_index(indices, x.shape[batch_dims:end]).reshape(batches, -1, 1).expand(-1, -1, rest)
    return x.reshape(batches, -1, rest).gather(1, rows).reshape(indices.shape[:-1] + x.shape[end:])


@operator("ScatterElements", "Scatter")
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    indices = _from_start(indices, x.shape[axis])
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    return x.scatter_reduce(axis, indices, updates, _REDUCTIONS[reduction])


@operator("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    depth = indices.shape[-1]
    rest = math.prod(x.shape[depth:])
    rows = _flat_index(indices, x.shape[:depth]).reshape(-1, 1).expand(-1, rest)
    return scatter_elements(x.reshape(-1, rest), rows, updates.reshape(-1, rest), reduction=reduction).reshape(x.shape)


@operator("OneHot")
def one_hot(indices: Tensor, values: Tensor, *, depth: list[float] | float, axis: int = -1) -> Tensor:
    size = int(depth[0] if isinstance(depth, list) else depth)
    hot = _from_start(indices, size)[..., None] == torch.arange(size, device=indices.device)
    return torch.where(hot, values[1], values[0]).movedim(-1, axis)


@operator("Trilu")
def triangle(x: Tensor, *, k: int = 0, upper: int = 1) -> Tensor:
    return x.triu(k) if upper else x.tril(k)


@operator("TopK")
def top_k(x: Tensor, *, k: list[int] | int, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Tensor, Tensor]:
    count = k[0] if isinstance(k, list) else k
    values, indices = x.sort(dim=axis, descending=bool(largest), stable=True)
    return values.narrow(axis, 0, count), indices.narrow(axis, 0, count)
