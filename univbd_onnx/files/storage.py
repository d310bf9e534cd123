"""Where a model's bytes are: its file, and the external files that it names. Does not import torch."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from univbd_onnx.core.errors import ScanError
from univbd_onnx.files.content import HEAD, format_of

_LARGEST_PROTOBUF = 2**31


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
        return file.read() if path.stat().st_size < _LARGEST_PROTOBUF else file.read(HEAD)


def parse(content: bytes) -> ModelProto:
    try:
        proto = ModelProto.FromString(content)
        if proto.graph.node:
            return proto
    except DecodeError:
        pass
    if other := format_of(content):
        raise ScanError("not_onnx", f"The file is {other.name}, not an ONNX model.", other.hint)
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
    if Path(location).is_absolute() or ".." in Path(location).parts or not _belongs(target, model):
        message = f"The model reads its weights from {location}, which leads outside its own folder."
        raise ScanError("external_data_outside", message, "Save the model again with its weights beside it.")
    if not target.is_file():
        message = f"The model's external weights file {location} is missing."
        raise ScanError("external_data_missing", message, "Copy that file into the model's folder.")
    return target


def _belongs(target: Path, model: Path) -> bool:
    """Whether a file is in the model's folder, or in the content-addressed store that the folder links into."""
    folder = model.parent.resolve()
    if target.is_relative_to(folder) or (model.is_symlink() and target.parent == model.resolve().parent):
        return True
    # Hugging Face's cache has REPOSITORY/blobs/NAME, and blobs/PREFIX/HASH for the files that repositories share.
    return any(
        target.parent == (snapshots.parent / "blobs").resolve()
        or (
            target.parent.parent == (snapshots.parent.parent / "blobs").resolve()
            and target.parent.name == target.name[:2]
        )
        for snapshots in folder.parents
        if snapshots.name == "snapshots"
    )
