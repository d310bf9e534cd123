"""A SavedModel. Its operations can touch files and call Python, so TensorFlow loads a copy that has none of those."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import tensorflow as tf
import tf2onnx.onnx_opset  # noqa: F401  (this registers the operations that it converts)
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tf2onnx.constants import ONNX_DOMAIN
from tf2onnx.handler import tf_op

from univbd_onnx.export.errors import failed, needs_code
from univbd_onnx.export.tf_functions import export_function, only_input
from univbd_onnx.export.trial import Trial
from univbd_onnx.files.digests import weight_files

# tf2onnx removes these before it converts the rest. They call functions, read variables or only compute.
_REMOVED = {
    "PartitionedCall", "StatefulPartitionedCall", "ReadVariableOp", "ResourceGather", "Assert",
    "BroadcastArgs", "Rank", "ListDiff",
}  # fmt: skip
_MARK = "refused_"


def export(source: Path, target: Path) -> Trial:
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        Path(folder, source.name).write_bytes(_disarmed(source.read_bytes()))
        Path(folder, "variables").mkdir()
        for name, file in weight_files(source).items():
            shutil.copyfile(file, Path(folder, name))
        loaded = tf.saved_model.load(folder)
    names = list(loaded.signatures)
    if "serving_default" not in names and len(names) != 1:
        raise failed(f"it has {len(names)} signatures, and none is serving_default")
    name = "serving_default" if "serving_default" in names else names[0]
    signature = loaded.signatures[name]
    functions = signature.graph.as_graph_def().library.function
    nodes = {*(op.name for op in signature.graph.get_operations()), *(n.name for f in functions for n in f.node_def)}
    if refused := sorted(node.removeprefix(_MARK) for node in nodes if node.startswith(_MARK)):
        raise needs_code(f"it uses {', '.join(refused)}, which is not among the operations known only to compute")
    key, spec = only_input(list(signature.structured_input_signature[1].items()))
    trial = export_function(lambda pixels: signature(**{key: pixels}), list(spec.shape), spec.dtype, target)
    others = ", ".join(other for other in names if other != name)
    return replace(trial, notes=[f"Only the signature {name} was scanned, and not: {others}."] if others else [])


def _disarmed(content: bytes) -> bytes:
    """The model with each function emptied that has an operation which tf2onnx does not convert.

    Every SavedModel has such functions, to save and to train it. They are needed neither to load it nor to run it.
    """
    model = SavedModel.FromString(content)
    allowed = _REMOVED | {name for opset in tf_op.get_opsets()[ONNX_DOMAIN] for name in opset}
    for graph in model.meta_graphs:
        if not graph.HasField("object_graph_def"):  # to load one is to run parts of its graph
            raise failed("it is a SavedModel of TensorFlow 1")
        if any(node.HasField("resource") for node in graph.object_graph_def.nodes):
            raise needs_code("it has a resource, such as a table, that is set up by code as it is loaded")
        constants = [node for node in graph.graph_def.node if node.op == "Const"]  # the loader reads no others
        graph.graph_def.ClearField("node")
        graph.graph_def.node.extend(constants)
        for function in graph.graph_def.library.function:
            if refused := {node.op for node in function.node_def} - allowed:
                _empty(function, refused)
    disarmed: bytes = model.SerializeToString()
    return disarmed


def _empty(function: Any, refused: set[str]) -> None:
    """Leave a mark for each refused operation, and outputs that fail when they are asked for."""
    for field in ("node_def", "ret", "control_ret"):
        function.ClearField(field)
    function.signature.ClearField("control_output")
    for operation in refused:
        function.node_def.add(name=_MARK + operation, op="NoOp")
    for number, output in enumerate(function.signature.output_arg):
        function.node_def.add(name=f"emptied_{number}", op="Placeholder").attr["dtype"].type = output.type
        function.ret[output.name] = f"emptied_{number}:output:0"
