"""Quantised operators, run as floats that hold whole numbers, with straight-through rounding."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from univbd_onnx.model.operators.attention import projected_attention
from univbd_onnx.model.operators.elementwise import straight_through
from univbd_onnx.model.operators.linear import convolve, gemm, per_channel
from univbd_onnx.model.operators.normalisation import softmax
from univbd_onnx.model.operators.pooling import average_pool, global_average_pool
from univbd_onnx.model.operators.registry import Operator, operator
from univbd_onnx.model.tensors import torch_dtype


def _spread(values: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or zero point, per tensor, axis or block, shaped to broadcast against `x`."""
    values = values.float()
    if values.numel() == 1:
        return values.reshape(())
    if block_size:
        return values.repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis])
    return values.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim)) if values.ndim == 1 else values


def _centred(q: Tensor, zero: Tensor | None, axis: int = 1, block_size: int = 0) -> Tensor:
    return q.float() if zero is None else q.float() - _spread(zero, q, axis, block_size)


def _saturate(steps: Tensor, zero: Tensor, dtype: torch.dtype) -> Tensor:
    # Clamping comes first, so that a ReLU folded into the range stops the gradient exactly at zero.
    limits = torch.iinfo(dtype)
    return straight_through(torch.round, steps.clamp(limits.min - zero, limits.max - zero)) + zero


@operator("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantise(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
) -> Tensor:
    if zero is None:
        zero = torch.zeros((), dtype=torch_dtype(output_dtype) if output_dtype else torch.uint8, device=x.device)
    if zero.is_floating_point():
        raise NotImplementedError("an 8-bit or 4-bit float type")
    return _saturate(x / _spread(scale, x, axis, block_size), _spread(zero, x, axis, block_size), zero.dtype)


@operator("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantise(
    q: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Tensor:
    return _centred(q, zero, axis, block_size) * _spread(scale, q, axis, block_size)


@operator("DynamicQuantizeLinear")
def quantise_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = x.detach().min().clamp(max=0), x.detach().max().clamp(min=0)
    scale = torch.where(high > low, (high - low) / 255, 1)
    zero = (-low / scale).round()
    steps = straight_through(lambda v: (v.round() + zero).clamp(0, 255), x / scale)
    return steps, scale, zero


@operator("ConvInteger")
def convolve_integers(
    x: Tensor, weight: Tensor, x_zero: Tensor | None = None, weight_zero: Tensor | None = None, **settings: Any
) -> Tensor:
    return convolve(_centred(x, x_zero), _centred(weight, weight_zero, 0), **settings)


@operator("MatMulInteger")
def multiply_integers(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    return _centred(a, a_zero, -2) @ _centred(b, b_zero, -1)


@operator("com.microsoft.MatMulIntegerToFloat")
def multiply_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    product = multiply_integers(a, b, a_zero, b_zero) * (_spread(a_scale, a, -2) * _spread(b_scale, b, -1))
    return product if bias is None else product + bias


@operator("com.microsoft.DynamicQuantizeMatMul")
def multiply_dynamically(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    steps, scale, zero = quantise_dynamically(a)
    return multiply_to_float(steps, b, scale, b_scale, zero, b_zero, bias)


@operator("QLinearMatMul")
def quantised_matmul(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor, scale: Tensor, zero: Tensor
) -> Tensor:
    return quantise(multiply_to_float(a, b, a_scale, b_scale, a_zero, b_zero), scale, zero)


@operator("QLinearConv")
def quantised_convolution(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    **settings: Any,
) -> Tensor:
    sums = convolve_integers(x, weight, x_zero, weight_zero, bias=None if bias is None else bias.float(), **settings)
    return _saturate(sums * per_channel(x_scale * weight_scale / scale, x.ndim), zero.float(), zero.dtype)


@operator("com.microsoft.QGemm")
def quantised_gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    sums = gemm(_centred(a, a_zero), _centred(b, b_zero, 0 if transB else 1), bias, transA=transA, transB=transB)
    product = sums * (alpha * a_scale * b_scale)
    return product if scale is None else quantise(product, scale, zero)


@operator("com.microsoft.QAttention")
def quantised_attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    padding: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    **settings: Any,
) -> Tensor:
    x, weight = dequantise(x, x_scale, x_zero), dequantise(weight, weight_scale, weight_zero)
    return projected_attention(x, weight, bias, padding, **settings)


@operator("com.microsoft.MatMulNBits")
def multiply_packed(
    a: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Tensor:
    """Weights packed several to a byte, low bits first, with a scale for each block of each output's row."""
    if groups is not None:
        raise NotImplementedError("g_idx")

    def unpack(rows: Tensor) -> Tensor:
        if rows.is_floating_point():
            return rows.reshape(N, -1)
        return torch.stack([(rows >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], -1).reshape(N, -1)

    zero = torch.full((), 2 ** (bits - 1), device=a.device) if zeros is None else unpack(zeros)
    weight = dequantise(unpack(packed)[:, :K], scales.reshape(N, -1), zero, block_size=block_size)
    return F.linear(a, weight, bias)


@operator("com.microsoft.QLinearConcat")
def quantised_concat(scale: Tensor, zero: Tensor, *parts: Tensor, axis: int) -> Tensor:
    joined = torch.cat([dequantise(*parts[start : start + 3]) for start in range(0, len(parts), 3)], axis)
    return quantise(joined, scale, zero)


@operator("com.microsoft.QLinearSoftmax")
def quantised_softmax(q: Tensor, *ranges: Tensor, **settings: Any) -> Tensor:
    return quantise(softmax(dequantise(q, *ranges[:2]), **settings), *ranges[2:])


def _requantised(function: Callable[..., Tensor], operands: int) -> Operator:
    """An operator whose inputs are (tensor, scale, zero point) for each operand, then the result's range."""

    def apply(*inputs: Tensor, channels_last: int = 0, **settings: Any) -> Tensor:
        values = [dequantise(*inputs[3 * number : 3 * number + 3]) for number in range(operands)]
        if channels_last:
            return quantise(function(values[0].movedim(-1, 1), **settings).movedim(1, -1), *inputs[3:])
        return quantise(function(*values, **settings), *inputs[3 * operands :])

    return apply


@operator("com.microsoft.QLinearWhere")
def quantised_where(condition: Tensor, *inputs: Tensor) -> Tensor:
    return quantise(torch.where(condition, dequantise(*inputs[:3]), dequantise(*inputs[3:6])), *inputs[6:])


operator("com.microsoft.QLinearAdd")(_requantised(torch.add, 2))
operator("com.microsoft.QLinearMul")(_requantised(torch.mul, 2))
operator("com.microsoft.QLinearSigmoid")(_requantised(torch.sigmoid, 1))
operator("com.microsoft.QLinearLeakyRelu")(_requantised(lambda x, alpha=0.01: F.leaky_relu(x, alpha), 1))
operator("com.microsoft.QLinearAveragePool")(_requantised(average_pool, 1))
operator("com.microsoft.QLinearGlobalAveragePool")(_requantised(global_average_pool, 1))
