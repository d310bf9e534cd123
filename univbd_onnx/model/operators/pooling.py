"""Pools, windowed and global."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from univbd_onnx.model.operators.elementwise import power
from univbd_onnx.model.operators.linear import convolve
from univbd_onnx.model.operators.reductions import average
from univbd_onnx.model.operators.registry import operator
from univbd_onnx.model.operators.shapes import pad_with
from univbd_onnx.model.operators.windows import Window, window


def _window_means(x: Tensor, w: Window) -> Tensor:
    """The mean of each window of an input that is already padded."""
    if set(w.dilations) == {1}:
        means: Tensor = getattr(F, f"avg_pool{len(w.kernel)}d")(x, w.kernel, w.strides)
        return means
    weight = torch.full((x.shape[1], 1, *w.kernel), 1 / math.prod(w.kernel), device=x.device)
    return convolve(x, weight, group=x.shape[1], strides=w.strides, dilations=w.dilations)


@operator("MaxPool")
def max_pool(x: Tensor, *, kernel_shape: list[int], storage_order: int = 0, **geometry: Any) -> Tensor:
    w = window(x.shape[2:], kernel_shape, **geometry)
    padding = w.before
    if w.before != w.reach or any(2 * pad > size for pad, size in zip(w.before, w.kernel, strict=True)):
        x, padding = pad_with(x, w.before, w.reach, -math.inf), [0] * len(w.kernel)
    # Without indices, the one-dimensional pool has no gradient under vmap.
    largest: Tensor = getattr(F, f"max_pool{len(w.kernel)}d_with_indices")(
        x, w.kernel, w.strides, padding, w.dilations
    )[0]
    return largest


@operator("AveragePool")
def average_pool(x: Tensor, *, kernel_shape: list[int], count_include_pad: int = 0, **geometry: Any) -> Tensor:
    w = window(x.shape[2:], kernel_shape, **geometry)
    means = _window_means(pad_with(x, w.before, w.reach), w)
    if not any(w.overhang if count_include_pad else w.before + w.reach):
        return means
    counted = pad_with(torch.ones(1, 1, *x.shape[2:], device=x.device), w.before, w.after, count_include_pad)
    return means / _window_means(pad_with(counted, [0] * len(w.kernel), w.overhang), w)


def _root(x: Tensor, p: int) -> Tensor:
    return power(x, torch.full((), 1 / p, device=x.device))


@operator("LpPool")
def lp_pool(x: Tensor, *, kernel_shape: list[int], p: int = 2, **geometry: Any) -> Tensor:
    w = window(x.shape[2:], kernel_shape, **geometry)
    return _root(_window_means(pad_with(x.abs() ** p, w.before, w.reach), w) * math.prod(w.kernel), p)


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return average(x, list(range(2, x.ndim)))


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.amax(list(range(2, x.ndim)), keepdim=True)


@operator("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return _root((x.abs() ** p).sum(list(range(2, x.ndim)), keepdim=True), p)
