"""A TensorFlow function of one picture tensor becomes an ONNX file."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import tensorflow as tf
import tf2onnx
from tf2onnx.handler import tf_op

from univbd_onnx.core.errors import ScanError
from univbd_onnx.export.errors import failed
from univbd_onnx.export.trial import Trial, try_model

OPSET = 18
_RUNTIME = "com.microsoft"  # the domain of onnxruntime's own operators
_TRIAL_SIDE = 224  # where the model leaves its size open


def only_input(inputs: Sequence[Any]) -> Any:
    """The model's one input."""
    if len(inputs) != 1:
        message = f"The model needs {len(inputs)} inputs, not one image."
        raise ScanError("extra_inputs", message, "Text and multimodal models cannot be scanned.")
    return inputs[0]


def export_function(call: Callable[[Any], Any], shape: Sequence[int | None], dtype: Any, target: Path) -> Trial:
    """None in the shape is an open size, which stays open in the export."""
    spec, function = tf.TensorSpec(shape, dtype, name="pixels"), tf.function(lambda pixels: call(pixels))
    if not (spec.dtype.is_floating or spec.dtype.is_integer):
        message = f"The model takes {spec.dtype.name} values, such as encoded files, and not pixels."
        raise ScanError("not_a_classifier", message, "Save it again without the step that decodes its input.")
    proto, _ = tf2onnx.convert.from_function(function, [spec], OPSET)
    # tf2onnx makes inputs of the constants that a function has captured, such as a Normalization layer's mean.
    captured = {inner.name: outer for outer, inner in function.get_concrete_function(spec).graph.captures}
    for value in [value for value in proto.graph.input if value.name in captured]:
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.array(captured[value.name]), value.name))
        proto.graph.input.remove(value)
    save(proto, target)
    defaults = (1, _TRIAL_SIDE, _TRIAL_SIDE, 3) if len(shape) == 4 else (1,) * len(shape)
    dims = [size or default for size, default in zip(shape, defaults, strict=True)]
    return try_model(lambda pixels: tf.nest.flatten(function(pixels)), dims, spec.dtype.as_numpy_dtype)


def save(proto: onnx.ModelProto, target: Path) -> None:
    """Write an export, unless tf2onnx has left in it an operation that it could not convert."""
    if left := sorted({node.op_type for node in proto.graph.node if not (node.domain or onnx.defs.has(node.op_type))}):
        raise failed(f"tf2onnx cannot convert {', '.join(left)}")
    if any(node.domain == _RUNTIME for node in proto.graph.node):
        proto.opset_import.add(domain=_RUNTIME, version=1)
    onnx.save(proto, target)


@tf_op("TFL_GELU")
class _Gelu:
    """tf2onnx does not convert TFLite's GELU, and ONNX has none in this opset."""

    @classmethod
    def version_9(cls, graph: Any, node: Any, **_: Any) -> None:
        approximate = node.attr.pop("approximate", None)
        node.type, node.domain = "FastGelu" if approximate and approximate.i else "Gelu", _RUNTIME


@tf_op("Erfc")
class _Erfc:
    """Keras spells its exact GELU with this operation, which neither tf2onnx nor ONNX has."""

    @classmethod
    def version_9(cls, graph: Any, node: Any, **_: Any) -> None:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(graph.get_dtype(node.output[0]))
        one, erf = graph.make_const(f"{node.name}_one", np.ones((), dtype)), graph.make_node("Erf", node.input[:1])
        node.type = "Sub"
        graph.replace_inputs(node, [one.output[0], erf.output[0]])
