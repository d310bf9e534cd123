"""Normalisations and the softmax family."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from univbd_onnx.model.operators.elementwise import sqrt
from univbd_onnx.model.operators.linear import per_channel
from univbd_onnx.model.operators.registry import Operator, TrainingMode, operator
from univbd_onnx.model.operators.shapes import flatten, pad


@operator("BatchNormalization")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    outputs: int,
    live: bool,
) -> Tensor:
    if training_mode or outputs > 1:
        if live:
            raise TrainingMode
        variance, mean = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)  # standardised weights, as in NFNet
    gain = scale * (variance + epsilon).rsqrt()
    shift = bias - mean * gain
    return x * per_channel(gain, x.ndim) + per_channel(shift, x.ndim) if spatial else x * gain + shift


@operator("LayerNormalization")
def layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    if bias is not None and scale.shape == bias.shape == x.shape[axis:]:
        return F.layer_norm(x, x.shape[axis:], scale, bias, epsilon)
    scaled = F.layer_norm(x, x.shape[axis:], eps=epsilon) * scale
    return scaled if bias is None else scaled + bias


@operator("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    return x * (x.square().mean(list(range(axis % x.ndim, x.ndim)), keepdim=True) + epsilon).rsqrt() * scale


@operator("GroupNormalization")
def group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    groups = x.reshape(len(x), num_groups, -1)
    # Before opset 21 there is one scale and bias for each group; since then, one for each channel.
    scale, bias = (per_channel(v[:, None].expand(-1, x.shape[1] // len(v)), x.ndim) for v in (scale, bias))
    return F.layer_norm(groups, groups.shape[2:], eps=epsilon).reshape(x.shape) * scale + bias


@operator("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return group_norm(x, scale, bias, num_groups=x.shape[1], epsilon=epsilon)


@operator("MeanVarianceNormalization")
def mean_variance_norm(
    x: Tensor, *, axes: Sequence[int] = (0, 2, 3), across_channels: int = 0, normalize_variance: int = 1
) -> Tensor:
    """The last two settings are those of the experimental operator, which came before opset 9."""
    over = list(range(x.ndim) if across_channels else axes)
    centred = x - x.mean(over, keepdim=True)
    return centred / (sqrt(centred.square().mean(over, keepdim=True)) + 1e-9) if normalize_variance else centred


@operator("LpNormalization")
def lp_norm(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    return F.normalize(x, p, axis, eps=1e-18)


@operator("LRN")
def local_response_norm(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    squares = pad(x.square(), pads=[(size - 1) // 2, size // 2], axes=[1])
    nearby = torch.stack([squares.narrow(1, offset, x.shape[1]) for offset in range(size)]).mean(0)
    return x * (bias + alpha * nearby).pow(-beta)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    return torch.zeros_like(x).scatter(axis, x.argmax(axis, keepdim=True), 1.0)


def _along_axis(function: Callable[[Tensor, int], Tensor]) -> Operator:
    def apply(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
        if opset >= 13:
            return function(x, -1 if axis is None else axis)
        return function(flatten(x, axis=1 if axis is None else axis), 1).reshape(x.shape)

    return apply


softmax = operator("Softmax")(_along_axis(torch.softmax))
operator("LogSoftmax")(_along_axis(torch.log_softmax))
operator("Hardmax")(_along_axis(_hardmax))
