"""Convolutions with fixed weights, whose gradient is computed as another forward convolution.

torch's own gradient transposes the weights in every call. It is also several times too slow for a strided convolution
over three channels, and on a CPU for a strided one in groups in bfloat16.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from univbd_onnx.model.operators.linear import convolve
from univbd_onnx.model.operators.shapes import pad_with
from univbd_onnx.model.operators.windows import Window, window

Map = Callable[[Tensor], Tensor]
_NARROW = 4  # positions across


def fixed_convolution(
    size: Sequence[int],
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    **geometry: Any,
) -> Map:
    """The Conv operator for inputs (N, C, *size) of any floating type."""
    w = window(size, weight.shape[2:], **geometry)

    @cache
    def in_type(dtype: torch.dtype) -> tuple[partial[Tensor], Map | None]:
        kernel, offset = weight.to(dtype), None if bias is None else bias.to(dtype)
        return _forward(size, kernel, offset, group, w), _gradient(size, kernel, group, w)

    def call(x: Tensor) -> Tensor:
        forward, gradient = in_type(x.dtype)
        # The detour takes time. Only a gradient needs it, or a kernel that must see all the runs that vmap hides.
        if gradient and (torch.is_grad_enabled() or forward.func is _along_the_batch):
            return cast(Tensor, _WithGradient.apply(forward, gradient, x))
        return forward(x)

    return call


def _forward(size: Sequence[int], weight: Tensor, bias: Tensor | None, group: int, w: Window) -> partial[Tensor]:
    is_narrow = len(size) == 2 and size[1] <= _NARROW and min(w.kernel) > 1 and max(w.strides) == group == 1
    if is_narrow and weight.device.type == "cpu" and weight.dtype == torch.bfloat16:
        deep = weight[..., None].contiguous(memory_format=torch.channels_last_3d)
        pads, dilations = [*w.before, 0, *w.after, 0], [*w.dilations, 1]
        return partial(_along_the_batch, partial(convolve, weight=deep, bias=bias, pads=pads, dilations=dilations))
    pads = w.before + w.after
    return partial(convolve, weight=weight, bias=bias, group=group, pads=pads, strides=w.strides, dilations=w.dilations)


def _along_the_batch(convolution: Map, x: Tensor) -> Tensor:
    """oneDNN multiplies one row at a time, and a narrow map's rows are too short. So the batch becomes a third axis."""
    y = convolution(x.permute(2, 3, 0, 1).contiguous()[None].movedim(4, 1))
    return y[0].permute(3, 1, 2, 0).contiguous().movedim(3, 1)


def _gradient(size: Sequence[int], weight: Tensor, group: int, w: Window) -> Map | None:
    """From the gradient at the output to that at the input, or None where torch's own kernel is as fast."""
    spans = [(kernel - 1) * dilation for kernel, dilation in zip(w.kernel, w.dilations, strict=True)]
    before, after = ([span - pad for span, pad in zip(spans, side, strict=True)] for side in (w.before, w.after))
    if len(size) != 2 or min(before + after) < 0:
        return None
    if group == 1 and weight.shape[1] <= 4 and w.strides[0] == w.strides[1] > 1 and max(w.dilations) == 1:
        blocks = F.pixel_unshuffle(pad_with(weight, [0, 0], [-n % w.strides[0] for n in w.kernel]), w.strides[0])
        return partial(_in_blocks, size, _transposed(blocks, group), w)
    if weight.device.type != "cpu":
        return None
    if max(w.strides) == 1:
        return _forward(size, _transposed(weight, group), None, group, replace(w, before=before, after=after))
    if group > 1 and weight.dtype == torch.bfloat16:
        padded = [side + span for side, span in zip(size, spans, strict=True)]
        unstrided = partial(convolve, weight=_transposed(weight, group), group=group, dilations=w.dilations)
        return partial(_spread_out, unstrided, padded, before, w.strides)
    return None


def _transposed(weight: Tensor, group: int) -> Tensor:
    swapped: Tensor = weight.unflatten(0, (group, -1)).transpose(1, 2).flatten(0, 1)
    return swapped.flip(2, 3).clone(memory_format=torch.channels_last)


def _in_blocks(size: Sequence[int], weight: Tensor, w: Window, gradient: Tensor) -> Tensor:
    """A strided convolution is an unstrided one whose channels are the pixels of each block of that stride."""
    blocks = F.conv2d(gradient, weight, padding=[kernel - 1 for kernel in weight.shape[2:]])
    whole = F.pixel_shuffle(blocks.contiguous(), w.strides[0])
    after = [side + pad - reached for side, pad, reached in zip(size, w.before, whole.shape[2:], strict=True)]
    return pad_with(whole, [-pad for pad in w.before], after)


def _spread_out(unstrided: Map, size: list[int], first: list[int], strides: list[int], gradient: Tensor) -> Tensor:
    """The positions that a stride skips have a gradient of zero."""
    count, channels, height, width = gradient.shape
    spread = gradient.new_zeros(count, *size, channels).movedim(3, 1)
    spread[..., first[0] :: strides[0], first[1] :: strides[1]][..., :height, :width].copy_(gradient)
    return unstrided(spread)


class _WithGradient(torch.autograd.Function):
    """An affine map of each picture in a batch, with its gradient given."""

    @staticmethod
    def forward(function: Map, gradient: Map, x: Tensor) -> Tensor:
        return function(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.gradient = inputs[1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, Tensor]:
        return None, None, ctx.gradient(gradient)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], *inputs: Any) -> tuple[Tensor, int]:
        runs = inputs[2].movedim(in_dims[2], 0)
        return _WithGradient.apply(*inputs[:2], runs.flatten(0, 1)).unflatten(0, runs.shape[:2]), 0
