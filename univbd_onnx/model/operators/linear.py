"""Convolutions and dense layers."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from univbd_onnx.model.operators.registry import operator
from univbd_onnx.model.operators.shapes import pad_with
from univbd_onnx.model.operators.windows import share_padding, window


def per_channel(values: Tensor, rank: int) -> Tensor:
    """Values (C,) shaped to broadcast along axis 1 of a tensor of this rank."""
    return values.reshape(-1, *[1] * (rank - 2))


@operator("Conv")
def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    **geometry: Any,
) -> Tensor:
    w = window(x.shape[2:], weight.shape[2:], **geometry)
    padding = w.before
    if w.before != w.after:
        x, padding = pad_with(x, w.before, w.after), [0] * len(w.kernel)
    weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)  # autocast skips this kernel
    return torch.convolution(x, weight, bias, w.strides, padding, w.dilations, False, [0] * len(w.kernel), group)


@operator("ConvTranspose")
def convolve_transposed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    **geometry: Any,
) -> Tensor:
    w = window(x.shape[2:], weight.shape[2:], **geometry)
    zeros = [0] * len(w.kernel)
    full = torch.convolution(x, weight, None, w.strides, zeros, w.dilations, True, zeros, group)
    before, after = [], []
    for axis, extra in enumerate(output_padding or zeros):
        crop = w.before[axis], w.after[axis]
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[axis - len(zeros)] if output_shape else x.shape[axis + 2] * w.strides[axis]
            total = full.shape[axis + 2] + extra - wanted
            crop = share_padding(total, auto_pad) if total > 0 else (0, total)
        before.append(-crop[0])
        after.append(extra - crop[1])
    cropped = pad_with(full, before, after)
    return cropped if bias is None else cropped + per_channel(bias, x.ndim)


@operator("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    product = (a.T if transA else a) @ (b.T if transB else b)
    product = product if alpha == 1 else alpha * product
    return product if c is None else product + beta * c


@operator("ai.onnx.ml.LinearClassifier")
def linear_classifier(
    x: Tensor,
    *,
    coefficients: list[float],
    intercepts: list[float],
    post_transform: str = "NONE",
    multi_class: int = 0,
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[bytes] = (),
) -> tuple[Tensor, Tensor]:
    if post_transform != "NONE":
        raise NotImplementedError("post_transform before the last layer")
    weight = torch.tensor(coefficients, device=x.device).reshape(len(intercepts), -1)
    scores = F.linear(x, weight, torch.tensor(intercepts, device=x.device))
    return scores.argmax(1), scores
