"""How pictures are arranged at a model's input."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from onnx import GraphProto, helper
from torch import Tensor

from univbd_onnx.core import limits
from univbd_onnx.core.errors import ScanError
from univbd_onnx.model.head import not_a_classifier

Shape = tuple[int, int, int]
_TEMPLATES = {4: ("NCHW", "NHWC"), 3: ("CHW", "HWC", "NHW")}
_SMALLEST_SIDE, _MOST_CHANNELS = 4, 16


@dataclass(frozen=True)
class Layout:
    """One reading of the model's input."""

    name: str  # NCHW, NHWC, CHW, HWC, NHW or flat
    shape: Shape  # channels, height, width
    dims: tuple[int, ...]  # the input's shape for one run of the graph
    dtype: np.dtype
    channels_last: bool
    open_batch: bool  # whether the file lets the first axis hold any number of pictures

    @property
    def batch(self) -> int:
        """Pictures in one run of the graph: 1, unless the file fixes another number."""
        return math.prod(self.dims) // math.prod(self.shape)

    def arrange(self, values: Tensor) -> Tensor:
        """Pictures (N, C, H, W) as inputs (runs, *dims), the last run filled up with copies."""
        if spare := -len(values) % self.batch:
            values = torch.cat([values, values[:1].expand(spare, -1, -1, -1)])
        return (values.permute(0, 2, 3, 1) if self.channels_last else values).reshape(-1, *self.dims)

    def stored(self, values: Tensor) -> np.ndarray:
        """The same, in the input's own type."""
        runs = self.arrange(values if self.dtype.kind == "f" else values.round())
        return runs.contiguous().cpu().numpy().astype(self.dtype)


def layouts(graph: GraphProto, shape: Shape | None, size: tuple[int, int] | None, order: str | None) -> list[Layout]:
    """The readings that fit the declared input, likeliest first.

    `shape` and `order` (NCHW or NHWC) are the user's word. `size` only fills an open height and width.
    """
    dims, dtype = _declared(graph)
    text = "x".join(str(dim or "?") for dim in dims)
    if dtype.kind not in "fiub" or (dtype.kind != "f" and dtype.itemsize > 1 and len(dims) < 3):
        kind = "strings" if dtype.kind == "O" else dtype.name
        raise not_a_classifier(f"it takes {kind} of shape {text}, as a text model does")
    limits.enforce(math.prod(dim or 1 for dim in dims), limits.INPUT_VALUES, f"input values ({text})")
    found = list(_flat(dims, dtype, shape, order) if len(dims) in (1, 2) else _spatial(dims, dtype, shape, size))
    found = [layout for layout in found if order is None or layout.channels_last == (order == "NHWC")]
    for layout in found:
        limits.enforce(math.prod(layout.dims), limits.INPUT_VALUES, "input values")
    if found:
        return sorted(found, key=lambda layout: layout.shape[0] not in (1, 3))
    if shape or order:
        message = f"The model's input is {text}, which does not fit the given {'--shape' if shape else '--layout'}."
        raise ScanError("wrong_shape", message, "Give --shape as channels, height and width, or leave the flag out.")
    if len(dims) in (2, 3, 4) and 0 in dims[1:]:
        message = f"The model's input ({text}) leaves the picture's height and width open, and nothing else gives them."
        raise ScanError("shape_needed", message, "Give the size that it was trained on, such as --shape 3 224 224.")
    error = not_a_classifier(f"its input has shape {text}")
    error.hint += " If this input is a picture, give --shape C H W."
    raise error


def has_open_size(graph: GraphProto, layout: Layout) -> bool:
    """Whether the file leaves the height and width of this reading open."""
    constants = {tensor.name for tensor in graph.initializer}
    image = next(value for value in graph.input if value.name not in constants)
    dims = _declared(GraphProto(input=[image]))[0]
    return layout.name != "flat" and not any(dims[layout.name.index(axis)] for axis in "HW")


def _declared(graph: GraphProto) -> tuple[list[int], np.dtype]:
    """The input's sizes, with 0 for an open one, and its type."""
    if len(graph.input) != 1:
        raise ScanError(
            "extra_inputs",
            f"The model needs {len(graph.input)} inputs, not one image: {', '.join(v.name for v in graph.input)}.",
            "If the others are constants, such as a Normalization layer's mean, store them as initializers. "
            "Text and multimodal models cannot be scanned.",
        )
    tensor = graph.input[0].type.tensor_type
    if not tensor.elem_type:
        raise not_a_classifier("its input is not a tensor")
    dims = [max(dim.dim_value, 0) for dim in tensor.shape.dim] if tensor.HasField("shape") else [0] * 4
    return dims, helper.tensor_dtype_to_np_dtype(tensor.elem_type)


def _flat(dims: list[int], dtype: np.dtype, shape: Shape | None, order: str | None) -> Iterator[Layout]:
    squares = [(channels, side, side) for channels in (1, 3) if (side := math.isqrt(dims[-1] // channels)) >= 8]
    for candidate in [shape] if shape else squares:
        if dims[-1] in (0, math.prod(candidate)):
            sizes = (*(dim or 1 for dim in dims[:-1]), math.prod(candidate))
            yield Layout("flat", candidate, sizes, dtype, order == "NHWC", open_batch=len(dims) == 2 and not dims[0])


def _spatial(dims: list[int], dtype: np.dtype, shape: Shape | None, size: tuple[int, int] | None) -> Iterator[Layout]:
    # A first axis that is open is a batch, and a batch of three is less likely than three channels.
    for name in sorted(_TEMPLATES.get(len(dims), ()), key=lambda name: name[0] != "N" and not dims[0]):
        declared = {"N": 1, "C": 1} | dict(zip(name, dims, strict=True))
        for channels, height, width in [shape] if shape else [(3, *(size or (0, 0))), (1, *(size or (0, 0)))]:
            offered = {"N": 1, "C": channels, "H": height, "W": width}
            sizes = {axis: declared[axis] or offered[axis] for axis in offered}
            found = sizes["C"], sizes["H"], sizes["W"]
            most_channels = min(_MOST_CHANNELS if len(dims) == 4 else 3, *found[1:])
            if found == shape if shape else min(found[1:]) >= _SMALLEST_SIDE and found[0] <= most_channels:
                open_batch = not declared["N"]
                yield Layout(name, found, tuple(sizes[axis] for axis in name), dtype, name.endswith("C"), open_batch)
            if declared["C"]:
                break
