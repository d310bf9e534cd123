"""The experimental operators that ONNX withdrew. onnxruntime still runs them, up to opset 9."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from univbd_onnx.model.operators.indexing import slice_of
from univbd_onnx.model.operators.linear import per_channel
from univbd_onnx.model.operators.registry import operator

operator("DynamicSlice")(slice_of)


@operator("ImageScaler")
def image_scaler(x: Tensor, *, scale: float = 1.0, bias: Sequence[float] = ()) -> Tensor:
    return x * scale + per_channel(torch.tensor(bias or [0.0], device=x.device), x.ndim)


@operator("Affine")
def affine(x: Tensor, *, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return alpha * x + beta


@operator("Scale")
def scaled(x: Tensor, *, scale: float = 1.0) -> Tensor:
    return x * scale


@operator("ScaledTanh")
def scaled_tanh(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return alpha * torch.tanh(beta * x)


@operator("ParametricSoftplus")
def parametric_softplus(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return alpha * F.softplus(beta * x)


@operator("Crop")
def crop(x: Tensor, *, border: Sequence[int], scale: Sequence[int] = ()) -> Tensor:
    """Cut a border from maps (N, C, H, W). `scale` is the height and width to keep, if it is given."""
    left, top, right, bottom = border
    height, width = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    return x.narrow(2, top, height).narrow(3, left, width)
