"""Reading an ONNX file and its external weights."""

import hashlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from univbd_onnx.errors import ScanError, as_invalid
from univbd_onnx.model import limits

_LIFTED_FROM = 1024  # values; smaller tensors may be shapes, which onnxruntime wants inside the graph
_LARGEST_PROTOBUF = 2**31
_EXPORT = "Export the model to ONNX with its own framework, and scan that file."
_OTHER_FORMATS = [  # (offset, leading bytes, what the file is, next step)
    (0, b"version https://git-lfs", "a Git LFS pointer", "Fetch the real file with `git lfs pull`."),
    (0, b"PK\x03\x04", "a zip archive, such as a PyTorch checkpoint or a Keras model", _EXPORT),
    (0, b"\x80", "a Python pickle, such as a PyTorch checkpoint", _EXPORT),
    (0, b"\x89HDF", "an HDF5 file, such as a Keras model", _EXPORT),
    (4, b"TFL3", "a TFLite model", "Convert it with `python -m tf2onnx.convert --tflite`."),
    (4, b"ORTM", "in onnxruntime's own .ort format", "Scan the .onnx file that it was made from."),
    (8, b'{"', "a safetensors file", _EXPORT),
    (0, b"\x1f\x8b", "a gzip archive", "Unpack it, and scan the .onnx file inside."),
    (0, b"<", "a web page or XML", "Download it again, from the link to the raw file."),
]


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
        content = _content(source) if isinstance(source, Path) else source.SerializeToString()
        proto = _parse(content)
        digest = hashlib.sha256(content)
        external = [tensor for tensor in _tensors(proto) if tensor.data_location == TensorProto.EXTERNAL]
        files = {name: _map(name, path) for name in sorted({_entries(tensor)["location"] for tensor in external})}
    except OSError as error:
        message = f"Cannot read {error.filename}: {error.strerror}."
        raise ScanError("unreadable", message, "Check the path and its permissions.") from error
    limits.enforce(sum(map(_stored_bytes, _tensors(proto))), limits.WEIGHT_BYTES, "bytes of weights")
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


def subgraphs(node: NodeProto) -> list[GraphProto]:
    """The branches or body of a control-flow node."""
    return [graph for each in node.attribute for graph in ([each.g] if each.HasField("g") else each.graphs)]


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """These nodes and those of their subgraphs, at any depth."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def _content(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read() if path.stat().st_size < _LARGEST_PROTOBUF else file.read(64)


def _parse(content: bytes) -> ModelProto:
    try:
        proto = ModelProto.FromString(content)
        if proto.graph.node:
            return proto
    except DecodeError:
        pass
    for offset, magic, kind, hint in _OTHER_FORMATS:
        if content.startswith(magic, offset):
            raise ScanError("not_onnx", f"The file is {kind}, not an ONNX model.", hint)
    cause = "is empty" if not content else "holds no ONNX graph: it is truncated, damaged or in another format"
    raise ScanError("not_onnx", f"The file {cause}.", "Download or export it again.")


def _tensors(proto: ModelProto) -> Iterator[TensorProto]:
    yield from proto.graph.initializer
    for node in all_nodes([*proto.graph.node, *(node for function in proto.functions for node in function.node)]):
        for attribute in node.attribute:
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
        for graph in subgraphs(node):
            yield from graph.initializer


def _entries(tensor: TensorProto) -> dict[str, str]:
    return {"location": ""} | {entry.key: entry.value for entry in tensor.external_data}


def _stored_bytes(tensor: TensorProto) -> int:
    return math.prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize


def _map(location: str, model: Path | None) -> np.ndarray:
    """The bytes of an external data file."""
    if model is None:
        message = f"The model's weights are in {location}, and a ModelProto does not say where that is."
        raise ScanError("external_data_missing", message, "Pass the model's path instead.")
    folder = model.parent.resolve()
    target = (folder / location).resolve()
    # A content-addressed cache links the model and its weights into one store.
    same_store = model.is_symlink() and target.parent == model.resolve().parent
    if (
        Path(location).is_absolute()
        or ".." in Path(location).parts
        or not (target.is_relative_to(folder) or same_store)
    ):
        message = f"The model reads its weights from {location}, which leads outside its own folder."
        raise ScanError("external_data_outside", message, "Save the model again with its weights beside it.")
    if not target.is_file():
        message = f"The model's external weights file {location} is missing."
        raise ScanError("external_data_missing", message, "Copy that file into the model's folder.")
    return np.memmap(target, mode="r") if target.stat().st_size else np.empty(0, np.uint8)


def _external_bytes(tensor: TensorProto, files: dict[str, np.ndarray]) -> np.ndarray:
    entries = _entries(tensor)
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
