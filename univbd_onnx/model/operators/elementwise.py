"""Arithmetic, activations and casts."""

from collections.abc import Callable
from functools import partial, reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from univbd_onnx.model.operators.registry import TrainingMode, operator
from univbd_onnx.model.tensors import torch_dtype


def straight_through(rounding: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Round, but let the gradient pass as if nothing had happened."""
    fixed = x.detach()
    return rounding(fixed) + (x - fixed)


def _unary(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: function(x)


def _variadic(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda *terms: reduce(function, terms)


for _name in ("Sinh", "Cosh", "Asinh", "Acosh", "Atanh"):
    operator(_name)(_unary(getattr(torch, _name.lower())))
for _name in ("Round", "Floor", "Ceil"):
    operator(_name)(partial(straight_through, getattr(torch, _name.lower())))
operator("Sum")(_variadic(torch.add))
operator("Min")(_variadic(torch.minimum))
operator("Max")(_variadic(torch.maximum))
operator("Mish")(_unary(F.mish))


@operator("Identity")
def identity(x: Tensor) -> Tensor:
    return x


@operator("Mean")
def mean(*terms: Tensor) -> Tensor:
    return reduce(torch.add, terms) / len(terms)


@operator("Sqrt")
def sqrt(x: Tensor) -> Tensor:
    """With slope 0 at 0, where the true slope is infinite and would turn every gradient into NaN."""
    zero = x == 0
    return x.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)


@operator("Pow")
def power(x: Tensor, exponent: Tensor) -> Tensor:
    if not x.is_floating_point():
        return (x**exponent).to(x.dtype)
    steep = (x == 0) & (exponent > 0) & (exponent < 1)
    return (torch.where(steep, 1, x) ** exponent).masked_fill(steep, 0)


@operator("Mod")
def modulo(x: Tensor, divisor: Tensor, *, fmod: int = 0) -> Tensor:
    return x.fmod(divisor) if fmod else x.remainder(divisor)


@operator("Clip")
def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    return x if min is None and max is None else x.clamp(min, max)  # type: ignore[arg-type]


@operator("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return x.isposinf() & bool(detect_positive) | x.isneginf() & bool(detect_negative)


@operator("PRelu")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return torch.where(x < 0, x * slope, x)


@operator("Selu")
def selu(x: Tensor, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> Tensor:
    return gamma * F.elu(x, alpha)


@operator("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.threshold(x, alpha, 0.0)


@operator("Shrink")
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return torch.where(x.abs() > lambd, x - bias * x.sign(), 0)


@operator("Gelu", "com.microsoft.Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return F.gelu(x, approximate=approximate)


@operator("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.silu(x) if alpha == 1 else x * torch.sigmoid(alpha * x)


@operator("SwiGLU")
def swiglu(gate: Tensor, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return swish(gate, alpha=alpha) * x


@operator("Dropout")
def dropout(
    x: Tensor, *, ratio: float = 0.5, training_mode: bool = False, seed: int = 0, outputs: int
) -> Tensor | tuple[Tensor, Tensor]:
    if training_mode and ratio:
        raise TrainingMode
    return x if outputs == 1 else (x, torch.ones_like(x, dtype=torch.bool))


def _convert(x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.is_floating_point() and not dtype.is_floating_point and dtype != torch.bool:
        return straight_through(torch.trunc, x)
    return x.to(dtype)


@operator("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up", live: bool) -> Tensor:
    """Whole numbers that come from the pixels stay floats, so that they keep their gradient."""
    return _convert(x, torch_dtype(to)) if live else x.to(torch_dtype(to))


@operator("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up", live: bool) -> Tensor:
    return _convert(x, like.dtype) if live else x.to(like.dtype)


@operator("ai.onnx.ml.Scaler")
def scaler(x: Tensor, *, offset: list[float], scale: list[float]) -> Tensor:
    return (x - torch.tensor(offset, device=x.device)) * torch.tensor(scale, device=x.device)
