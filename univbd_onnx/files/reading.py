"""Reading an ONNX file and its external weights."""

import hashlib
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from univbd_onnx.core import limits
from univbd_onnx.core.errors import ScanError, as_invalid, unreadable
from univbd_onnx.files.storage import content_of, entries_of, locate, locations, parse, tensors_of

_LIFTED_FROM = 1024  # values; smaller tensors may be shapes, which onnxruntime wants inside the graph


@dataclass(frozen=True)
class ModelFile:
    """A model whose large initializers are held beside the protobuf, so that it may pass 2 GB."""

    proto: ModelProto
    weights: dict[str, np.ndarray]
    digest: str


@as_invalid()
def read(source: Path | ModelProto) -> ModelFile:
    """Read a model without changing it, and without writing anywhere."""
    path = source if isinstance(source, Path) else None
    try:
        content = content_of(source) if isinstance(source, Path) else source.SerializeToString()
        proto = parse(content)
        digest = hashlib.sha256(content)
        external = [tensor for tensor in tensors_of(proto) if tensor.data_location == TensorProto.EXTERNAL]
        files = {name: _map(locate(name, path)) for name in locations(proto)}
    except OSError as error:
        raise unreadable(error) from error
    limits.enforce(sum(map(_stored_bytes, tensors_of(proto))), limits.WEIGHT_BYTES, "bytes of weights")
    for mapped in files.values():
        digest.update(mapped.data)

    large = {id(tensor): tensor for tensor in proto.graph.initializer if _liftable(tensor)}
    weights = {tensor.name: _lift(tensor, files) for tensor in large.values()}
    for tensor in external:
        if id(tensor) not in large:
            tensor.raw_data = _external_bytes(tensor, files).tobytes()
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
    return ModelFile(proto, weights, f"sha256:{digest.hexdigest()}")


def _stored_bytes(tensor: TensorProto) -> int:
    return math.prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize


def _map(path: Path) -> np.ndarray:
    return np.memmap(path, mode="r") if path.stat().st_size else np.empty(0, np.uint8)


def _external_bytes(tensor: TensorProto, files: dict[str, np.ndarray]) -> np.ndarray:
    entries = entries_of(tensor)
    mapped = files[entries["location"]]
    start = int(entries.get("offset", 0))
    end = start + int(entries.get("length", _stored_bytes(tensor)))
    if end > len(mapped):
        raise ScanError(
            "external_data_short",
            f"The external weights file {entries['location']} is truncated: it has {len(mapped):,} bytes, "
            f"and {tensor.name} ends at byte {end:,}.",
            "Download or copy it again. If it is a Git LFS pointer, run `git lfs pull`.",
        )
    return np.asarray(mapped[start : min(end, start + _stored_bytes(tensor))])


def _liftable(tensor: TensorProto) -> bool:
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    return math.prod(tensor.dims) >= _LIFTED_FROM and dtype.isbuiltin == 1 and dtype.kind in "fiu"


def _lift(tensor: TensorProto, files: dict[str, np.ndarray]) -> np.ndarray:
    """Take a tensor's values out of the protobuf, leaving a reference to external data."""
    if tensor.data_location == TensorProto.EXTERNAL:
        values = _external_bytes(tensor, files).view(helper.tensor_dtype_to_np_dtype(tensor.data_type))
        array = np.require(values.reshape(tuple(tensor.dims)), requirements="A")
    else:
        array = numpy_helper.to_array(tensor)
    stub = TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, data_location="EXTERNAL")
    stub.external_data.add(key="location", value="weights")
    tensor.CopyFrom(stub)
    return array
