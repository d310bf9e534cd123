"""A .keras file, of which only Keras's own layers are built."""

import json
import re
import shutil
import zipfile
from importlib import import_module
from pathlib import Path
from typing import Any

import keras

from univbd_onnx.core.errors import ScanError
from univbd_onnx.export.errors import needs_code
from univbd_onnx.export.tf_functions import export_function, only_input
from univbd_onnx.export.trial import Trial
from univbd_onnx.files.content import HEAD, format_of

_MODULES = re.compile(
    r"keras(\.(layers|initializers|regularizers|constraints|dtype_policies|quantizers))?"
    r"|keras\.src\.(models\.(functional|sequential)|ops\.\w+|applications\.\w+)"
)
_VALUES = {"__tuple__", "__keras_tensor__", "__numpy__", "__tensor__", "__slice__", "__ellipsis__", "__bytes__"}
# Keras's own layers that hold code, load another model, or read a file that the model names.
_UNSAFE = re.compile(r"Lambda|TFSMLayer|TorchModuleWrapper|(Jax|Flax)Layer|\w*Lookup|TextVectorization|FeatureSpace")


def export(source: Path, target: Path) -> Trial:
    with source.open("rb") as file:  # up to TensorFlow 2.12, a file with this suffix was HDF5
        if not zipfile.is_zipfile(source) and (other := format_of(file.read(HEAD))) and not other.conceals:
            raise ScanError("not_onnx", f"The file is {other.name}, not a model of Keras 3.", other.hint)
    with zipfile.ZipFile(source) as archive:
        config = _vetted(json.loads(archive.read("config.json")))
    model = keras.saving.deserialize_keras_object(config, safe_mode=True)
    copy = target.with_suffix(".keras")  # Keras goes by the suffix, and may unpack a file beside itself
    shutil.copyfile(source, copy)
    model.load_weights(copy)
    copy.unlink()
    pixels = only_input(model.inputs)
    return export_function(lambda values: model(values, training=False), pixels.shape, pixels.dtype, target)


def _vetted(config: Any) -> Any:
    """The configuration without its optimiser, loss and metrics, which may be custom ones and are not needed."""
    if isinstance(config, list):
        return list(map(_vetted, config))
    if not isinstance(config, dict):
        return config
    if "class_name" in config and not _is_safe(config):
        name = config.get("config") if config["class_name"] == "function" else config["class_name"]
        raise needs_code(f"it uses {name!s:.100}, which is not one of Keras's plain layers or activations")
    return {key: _vetted(value) for key, value in config.items() if key != "compile_config"}


def _is_safe(config: dict[str, Any]) -> bool:
    name, module = str(config["class_name"]), str(config.get("module"))
    if name == "function":
        known = module in ("builtins", "keras.activations", "keras.src.activations.activations")
        return known and config.get("config") in set(dir(keras.activations)) - {"get", "serialize", "deserialize"}
    if name in _VALUES:
        return True
    unsafe = any(_UNSAFE.fullmatch(str(each)) for each in (name, config.get("registered_name")))
    return not unsafe and bool(_MODULES.fullmatch(module)) and isinstance(vars(import_module(module)).get(name), type)
