"""Operators that make, reshape, join and cut tensors."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from univbd_onnx.model.operators.registry import operator
from univbd_onnx.model.tensors import torch_dtype


@operator("Constant")
def constant(
    *,
    value: Tensor | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> Tensor:
    if value is not None:
        return value
    if value_int is not None or value_ints is not None:
        return torch.tensor(value_ints if value_int is None else value_int, dtype=torch.int64)
    return torch.tensor(value_floats if value_float is None else value_float, dtype=torch.float32)


@operator("ConstantOfShape")
def constant_of_shape(*, input: list[int], value: Tensor | None = None) -> Tensor:
    return torch.zeros(input) if value is None else torch.full(input, value.item(), dtype=value.dtype)


@operator("Range")
def arange(*, start: float, limit: float, delta: float, stash_type: int = 1) -> Tensor:
    return start + delta * torch.arange(max(math.ceil((limit - start) / delta), 0))


@operator("EyeLike")
def eye_like(x: Tensor, *, k: int = 0, dtype: int | None = None) -> Tensor:
    diagonal = torch.arange(x.shape[0])[:, None] + k == torch.arange(x.shape[1])
    return diagonal.to(x.dtype if dtype is None else torch_dtype(dtype))


@operator("Shape")
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return torch.tensor(x.shape[start:end], dtype=torch.int64)


@operator("Size")
def size_of(x: Tensor) -> Tensor:
    return torch.tensor(x.numel())


@operator("Reshape")
def reshape(x: Tensor, *, shape: list[int], allowzero: int = 0) -> Tensor:
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in enumerate(shape)])


@operator("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze")
def squeeze(x: Tensor, *, axes: list[int] | None = None) -> Tensor:
    return x.squeeze(axes) if axes else x.squeeze()


@operator("Unsqueeze")
def unsqueeze(x: Tensor, *, axes: list[int] | int) -> Tensor:
    axes = [axes] if isinstance(axes, int) else axes
    for axis in sorted(axis % (x.ndim + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


@operator("Expand")
def expand(x: Tensor, *, shape: list[int]) -> Tensor:
    return x.expand(torch.broadcast_shapes(x.shape, shape))


@operator("Tile")
def tile(x: Tensor, *, repeats: list[int]) -> Tensor:
    return x.repeat(repeats)


@operator("Split")
def split_up(
    x: Tensor, *, axis: int = 0, split: list[int] | None = None, num_outputs: int = 0, outputs: int
) -> tuple[Tensor, ...]:
    if not split:
        size = math.ceil(x.shape[axis] / outputs)
        split = [size] * (outputs - 1) + [x.shape[axis] - size * (outputs - 1)]
    return tuple(x.split_with_sizes(split, axis))


@operator("SplitToSequence")
def split_to_sequence(
    x: Tensor, *, split: list[int] | int | None = None, axis: int = 0, keepdims: int = 1
) -> list[Tensor]:
    return list(x.unbind(axis) if split is None and not keepdims else torch.split(x, split or 1, axis))


@operator("SequenceConstruct")
def sequence_construct(*items: Tensor) -> list[Tensor]:
    return list(items)


@operator("SequenceAt")
def sequence_at(items: list[Tensor], *, position: int) -> Tensor:
    return items[position]


@operator("ConcatFromSequence")
def concat_from_sequence(items: list[Tensor], *, axis: int, new_axis: int = 0) -> Tensor:
    return torch.stack(items, axis) if new_axis else torch.cat(items, axis)


def pad_with(x: Tensor, before: Sequence[int], after: Sequence[int], value: float = 0.0) -> Tensor:
    """Pad the last axes with a constant. Negative amounts crop."""
    if x.ndim == 4 and x.stride(1) == 1 < x.stride(3):  # under vmap, torch would not keep the channels last
        before, after = ([[0, 0, 0, 0, *side][axis] for axis in (-4, -2, -1, -3)] for side in (before, after))
        return _padded(x.movedim(1, 3), before, after, value).movedim(3, 1)
    return _padded(x, before, after, value)


def _padded(x: Tensor, before: Sequence[int], after: Sequence[int], value: float) -> Tensor:
    amounts = [amount for pair in zip(before[::-1], after[::-1], strict=True) for amount in pair]
    for part in ([max(amount, 0) for amount in amounts], [min(amount, 0) for amount in amounts]):
        x = F.pad(x, part, value=value) if any(part) else x
    return x


@operator("Pad")
def pad(
    x: Tensor,
    *,
    pads: list[int],
    mode: str = "constant",
    value: float = 0.0,
    constant_value: list[float] | float | None = None,
    axes: list[int] | None = None,
) -> Tensor:
    before, after = [0] * x.ndim, [0] * x.ndim
    for position, axis in enumerate(range(x.ndim) if axes is None else axes):
        before[axis], after[axis] = pads[position], pads[position + len(pads) // 2]
    if mode == "constant":
        given = constant_value[0] if isinstance(constant_value, list) and constant_value else constant_value
        return pad_with(x, before, after, given or value)  # type: ignore[arg-type]
    x = pad_with(x, [min(amount, 0) for amount in before], [min(amount, 0) for amount in after])
    for axis, size in enumerate(x.shape):
        if before[axis] > 0 or after[axis] > 0:
            source = torch.arange(-max(before[axis], 0), size + max(after[axis], 0), device=x.device)
            mirrored = size - 1 - (source % max(2 * size - 2, 1) - (size - 1)).abs()
            x = x.index_select(
                axis, {"edge": source.clamp(0, size - 1), "wrap": source % size, "reflect": mirrored}[mode]
            )
    return x


@operator("CenterCropPad")
def centre_crop_pad(x: Tensor, *, shape: list[int], axes: list[int] | None = None) -> Tensor:
    change = [size - x.shape[axis] for axis, size in zip(axes or range(x.ndim), shape, strict=True)]
    before = [math.trunc(amount / 2) for amount in change]
    return pad(x, pads=before + [amount - first for amount, first in zip(change, before, strict=True)], axes=axes)


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, blocksize)


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    x = F.pixel_unshuffle(x, blocksize)
    return x.unflatten(1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2) if mode == "DCR" else x


@operator("Col2Im")
def columns_to_image(
    x: Tensor,
    *,
    image_shape: list[int],
    block_shape: list[int],
    dilations: Sequence[int] = (1, 1),
    pads: Sequence[int] = (0, 0, 0, 0),
    strides: Sequence[int] = (1, 1),
) -> Tensor:
    if len(image_shape) != 2:
        raise NotImplementedError("other than two spatial axes")
    padded = [size + pads[axis] + pads[axis + 2] for axis, size in enumerate(image_shape)]
    image = F.fold(x, tuple(padded), tuple(block_shape), tuple(dilations), 0, tuple(strides))
    return pad_with(image, [-amount for amount in pads[:2]], [-amount for amount in pads[2:]])
