"""Where a model's bytes are: its file, and the external files that it names. Does not import torch."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from univbd_onnx.core.errors import ScanError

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


def subgraphs(node: NodeProto) -> list[GraphProto]:
    """The branches or body of a control-flow node."""
    return [graph for each in node.attribute for graph in ([each.g] if each.HasField("g") else each.graphs)]


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """These nodes and those of their subgraphs, at any depth."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def content_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read() if path.stat().st_size < _LARGEST_PROTOBUF else file.read(64)


def parse(content: bytes) -> ModelProto:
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


def tensors_of(proto: ModelProto) -> Iterator[TensorProto]:
    yield from proto.graph.initializer
    for node in all_nodes([*proto.graph.node, *(node for function in proto.functions for node in function.node)]):
        for attribute in node.attribute:
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
        for graph in subgraphs(node):
            yield from graph.initializer


def entries_of(tensor: TensorProto) -> dict[str, str]:
    return {"location": ""} | {entry.key: entry.value for entry in tensor.external_data}


def locations(proto: ModelProto) -> list[str]:
    """The names of a model's external data files, in the order that its digest takes them."""
    external = (tensor for tensor in tensors_of(proto) if tensor.data_location == TensorProto.EXTERNAL)
    return sorted({entries_of(tensor)["location"] for tensor in external})


def locate(location: str, model: Path | None) -> Path:
    """An external data file, if the model may read it."""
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
    return target
