"""A TFLite file that has only built-in operators."""

import json
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import tensorflow as tf
import tf2onnx
from tf2onnx.tflite.Model import Model

from univbd_onnx.export.errors import failed, needs_code
from univbd_onnx.export.tf_functions import OPSET, only_input, save
from univbd_onnx.export.trial import Trial, try_model
from univbd_onnx.files.content import TFLITE, format_of


def export(source: Path, target: Path) -> Trial:
    if format_of(content := source.read_bytes()) is not TFLITE:
        raise failed("it is not a TFLite file")
    # Custom operators include all of TensorFlow's, which the interpreter would run.
    model = Model.GetRootAsModel(content, 0)
    if custom := list(filter(None, (model.OperatorCodes(n).CustomCode() for n in range(model.OperatorCodesLength())))):
        raise needs_code(f"it uses the custom operator {custom[0].decode(errors='replace')}")
    interpreter = tf.lite.Interpreter(model_content=content)
    interpreter.allocate_tensors()
    pixels = only_input(interpreter.get_input_details())

    def run(values: np.ndarray) -> list[np.ndarray]:
        interpreter.set_tensor(pixels["index"], values)
        interpreter.invoke()
        return [interpreter.get_tensor(output["index"]) for output in interpreter.get_output_details()]

    proto, _ = tf2onnx.convert.from_tflite(str(source), opset=OPSET)
    if labels := _labels(source):
        proto.metadata_props.add(key="labels", value=json.dumps(labels))
    save(proto, target)
    signatures = len(interpreter.get_signature_list())
    return replace(
        try_model(run, pixels["shape"].tolist(), pixels["dtype"]),
        quantised=any(len(each["quantization_parameters"]["scales"]) for each in interpreter.get_tensor_details()),
        notes=[f"Only the first of its {signatures} signatures was scanned."] * (signatures > 1),
    )


def _labels(source: Path) -> list[str]:
    """TFLite's metadata keeps the class names in a zip archive at the end of the file."""
    if not zipfile.is_zipfile(source):
        return []
    with zipfile.ZipFile(source) as archive:
        names = [name for name in archive.namelist() if name.endswith(".txt")]
        return archive.read(names[0]).decode("utf-8-sig", errors="replace").strip().splitlines() if names else []
