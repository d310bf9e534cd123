"""Resizing and sampling. Resize is linear and separable, so every mode is one matrix for each axis."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from univbd_onnx.model.operators.registry import operator

_NEAREST: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda position: (position - 0.5).ceil(),
    "round_prefer_ceil": lambda position: (position + 0.5).floor(),
    "floor": torch.floor,
    "ceil": torch.ceil,
}


def _positions(out: Tensor, size: int, scale: float, mode: str, roi: tuple[float, float]) -> Tensor:
    """Where each output index (M,) lies on an input axis of this size."""
    count = len(out)
    match mode:
        case "half_pixel":
            return (out + 0.5) / scale - 0.5
        case "half_pixel_symmetric":
            return size / 2 * (1 - count / (scale * size)) + (out + 0.5) / scale - 0.5
        case "pytorch_half_pixel":
            return (out + 0.5) / scale - 0.5 if count > 1 else out
        case "align_corners":
            return out * (size - 1) / max(count - 1, 1)
        case "asymmetric":
            return out / scale
        case "tf_half_pixel_for_nn":
            return (out + 0.5) / scale
        case "tf_crop_and_resize":
            share = out / (count - 1) if count > 1 else out + 0.5
            return (roi[0] + share * (roi[1] - roi[0])) * (size - 1)
    raise NotImplementedError(f"coordinate_transformation_mode {mode}")


def _interpolation(positions: Tensor, size: int, cubic: float | None, stretch: float, exclude_outside: int) -> Tensor:
    """The matrix (M, size) of a linear or cubic filter, made `stretch` times wider to antialias."""
    radius = math.ceil((1 if cubic is None else 2) * stretch)
    taps = positions.floor()[:, None] + torch.arange(1 - radius, radius + 1, device=positions.device)
    d = (taps - positions[:, None]).abs() / stretch
    if cubic is None:
        weights = (1 - d).clamp(min=0)
    else:
        outer = cubic * (d - 1) * (d - 2) ** 2 * (d < 2)
        weights = torch.where(d <= 1, ((cubic + 2) * d - cubic - 3) * d**2 + 1, outer)
    if exclude_outside:
        weights = weights * ((taps >= 0) & (taps < size))
    matrix = torch.zeros(len(positions), size, device=positions.device)
    return matrix.scatter_add(1, taps.clamp(0, size - 1).long(), weights / weights.sum(1, keepdim=True))


@operator("Resize", "Upsample")
def resize(
    x: Tensor,
    *,
    roi: Sequence[float] = (),
    scales: Sequence[float] = (),
    sizes: Sequence[int] = (),
    axes: Sequence[int] = (),
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    antialias: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    opset: int,
) -> Tensor:
    axes = [axis % x.ndim for axis in axes or range(x.ndim)]
    before = [x.shape[axis] for axis in axes]
    if not sizes:  # in float32, as onnxruntime does: 10 * 0.7 must be 7
        sizes = [int(np.float32(size) * np.float32(scale)) for size, scale in zip(before, scales, strict=True)]
    else:
        scales = [new / old for new, old in zip(sizes, before, strict=True)]
        if keep_aspect_ratio_policy != "stretch":
            scales = [(min if keep_aspect_ratio_policy == "not_larger" else max)(scales)] * len(axes)
            sizes = [int(size * scales[0] + 0.5) for size in before]
    transformation = coordinate_transformation_mode if opset >= 11 else "asymmetric"
    cropping = transformation == "tf_crop_and_resize"

    for number, (axis, size, count, scale) in enumerate(zip(axes, before, sizes, scales, strict=True)):
        region = (roi[number], roi[number + len(axes)]) if cropping else (0.0, 1.0)
        if scale == 1 and region == (0, 1):
            continue
        out = torch.arange(count, dtype=torch.float32, device=x.device)
        positions = _positions(out, size, scale, transformation, region)
        if mode == "nearest":
            rounding = _NEAREST[nearest_mode if opset >= 11 else "ceil" if scale < 1 else "floor"]
            x = x.index_select(axis, rounding(positions).clamp(0, size - 1).long())
        else:
            stretch = max(1 / scale, 1) if antialias else 1
            matrix = _interpolation(
                positions, size, cubic_coeff_a if mode == "cubic" else None, stretch, exclude_outside
            )
            x = (x.movedim(axis, -1) @ matrix.T).movedim(-1, axis)
        if cropping:
            outside = (positions < 0) | (positions > size - 1)
            x = x.masked_fill(outside.reshape(-1, *[1] * (x.ndim - axis - 1)), extrapolation_value)
    return x


@operator("GridSample", "com.microsoft.GridSample")
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    return F.grid_sample(x, grid, mode, padding_mode, bool(align_corners))


@operator("AffineGrid")
def affine_grid(theta: Tensor, *, size: list[int], align_corners: int = 0) -> Tensor:
    ticks = [torch.linspace(-1, 1, n, device=theta.device) * (1 if align_corners else 1 - 1 / n) for n in size[2:]]
    coordinates = torch.meshgrid(*ticks, indexing="ij")[::-1]
    points = torch.stack([*coordinates, torch.ones_like(coordinates[0])], -1)
    return torch.einsum("...j,nij->n...i", points, theta)
