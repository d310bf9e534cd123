"""ONNX element types as the converted model holds them."""

import warnings

import numpy as np
import torch
from onnx import helper
from torch import Tensor

_NARROW_INTEGERS = {"int4": np.int8, "int2": np.int8, "uint4": np.uint8, "uint2": np.uint8}
_WIDE_UNSIGNED = {"uint32": np.int64, "uint64": np.int64}


def held_as(dtype: np.dtype) -> np.dtype:
    """Every float runs as float32. Integers keep their type where torch can compute with it."""
    if "float" in dtype.name:
        return np.dtype(np.float32)
    return np.dtype((_NARROW_INTEGERS | _WIDE_UNSIGNED).get(dtype.name, dtype))


def to_torch(array: np.ndarray) -> Tensor:
    """Share the array's memory where its type allows. Constants are never written to."""
    with warnings.catch_warnings(action="ignore"):
        return torch.from_numpy(array.astype(held_as(array.dtype), copy=False))


def torch_dtype(element_type: int) -> torch.dtype:
    """The type that stands for a `TensorProto` element type."""
    return to_torch(np.empty(0, helper.tensor_dtype_to_np_dtype(element_type))).dtype
