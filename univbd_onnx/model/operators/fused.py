"""The portable fusions that onnxruntime's optimiser writes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from univbd_onnx.model.operators.elementwise import selu, swish, thresholded_relu
from univbd_onnx.model.operators.linear import convolve, gemm
from univbd_onnx.model.operators.normalisation import layer_norm
from univbd_onnx.model.operators.registry import operator

_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "": lambda x: x,
    "Relu": torch.relu,
    "Tanh": torch.tanh,
    "Sigmoid": torch.sigmoid,
    "Softplus": F.softplus,
    "Softsign": F.softsign,
    "HardSwish": lambda x, *_: F.hardswish(x),
    "Clip": torch.clamp,
    "LeakyRelu": F.leaky_relu,
    "Elu": F.elu,
    "Selu": lambda x, alpha, gamma: selu(x, alpha=alpha, gamma=gamma),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "ThresholdedRelu": lambda x, alpha=1.0: thresholded_relu(x, alpha=alpha),
}


def _activate(x: Tensor, activation: str, parameters: Sequence[float]) -> Tensor:
    if activation not in _ACTIVATIONS:
        raise NotImplementedError(f"activation {activation}")
    return _ACTIVATIONS[activation](x, *parameters)


@operator("com.microsoft.FusedConv")
def fused_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **settings: Any,
) -> Tensor:
    y = convolve(x, weight, bias, **settings)
    return _activate(y if residual is None else y + residual, activation, activation_params)


@operator("com.microsoft.FusedGemm")
def fused_gemm(
    *operands: Tensor,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **settings: Any,
) -> Tensor:
    parameters = [value for value in (activation_alpha, activation_beta, activation_gamma) if value is not None]
    return _activate(gemm(*operands, **settings), activation, parameters)


@operator("com.microsoft.FusedMatMul")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    a, b = a.movedim(0, -2) if transBatchA else a, b.movedim(0, -2) if transBatchB else b
    return alpha * ((a.mT if transA else a) @ (b.mT if transB else b))


@operator("com.microsoft.BiasGelu")
def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(x + bias)


@operator("com.microsoft.FastGelu")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.gelu(x if bias is None else x + bias, approximate="tanh")


@operator("com.microsoft.QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return swish(x, alpha=alpha)


@operator("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, None, None, Tensor]:
    total = x + skip if bias is None else x + skip + bias
    return layer_norm(total, scale, shift, epsilon=epsilon), None, None, total
