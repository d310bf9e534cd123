"""Models in other formats that can be exported to ONNX. One file stands for each, and the others are its parts."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from univbd_onnx.core.errors import ScanError, brief
from univbd_onnx.files.content import HEAD, TFLITE, format_of, is_onnx

WEIGHTS, INDEX, CONFIG, SAVED_MODEL = (
    "model.safetensors",
    "model.safetensors.index.json",
    "config.json",
    "saved_model.pb",
)
NAMES = {
    "timm": "a timm model",
    "transformers": "a transformers model",
    "keras": "a Keras model",
    "savedmodel": "a TensorFlow SavedModel",
    "tflite": "a TFLite model",
}
LIBRARIES = ("torch", "onnxscript", "timm", "transformers", "tensorflow", "tensorflow-cpu", "keras", "tf2onnx")


def source_format(path: Path) -> str | None:
    """The key in NAMES of the model that this file stands for. Weights that are yet to be downloaded have one too."""
    with suppress(OSError):
        if path.suffix.lower() == ".onnx" or is_onnx(path):
            return None
        if path.is_file():
            with path.open("rb") as file:
                if format_of(file.read(HEAD)) is TFLITE:
                    return "tflite"
    if path.name in (WEIGHTS, INDEX):
        return _library(configuration(path))
    if path.name == SAVED_MODEL:
        return "savedmodel"
    return {".keras": "keras", ".tflite": "tflite"}.get(path.suffix.lower())


def configuration(weights: Path) -> dict[str, Any]:
    """The config.json beside a model's weights. It is empty if there is none, or if it cannot be read."""
    with suppress(OSError, ValueError, RecursionError):
        if (path := weights.with_name(CONFIG)).is_file() and isinstance(found := json.loads(path.read_bytes()), dict):
            return found
    return {}


def _library(config: dict[str, Any]) -> str | None:
    if "architecture" in config and {"pretrained_cfg", "num_classes"} & config.keys():
        return "timm"
    return "transformers" if "ForImageClassification" in str(config.get("architectures")) else None


def part_names(path: Path) -> list[str]:
    """The model's other files, from its folder, in the order that its digest takes them."""
    kind = source_format(path)
    if kind == "savedmodel":
        return sorted(f"variables/{each.name}" for each in path.parent.glob("variables/variables.*"))
    if kind in ("timm", "transformers"):
        return [*(shard_names(path) if path.name == INDEX else ()), CONFIG]
    return []


def shard_names(index: Path) -> list[str]:
    """The safetensors files among which a large model's weights are divided."""
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        if not names or not all(name.endswith(".safetensors") for name in names):
            raise ValueError("it must list safetensors files")
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        message = f"{index.name} cannot be understood: {brief(error)}."
        raise ScanError("bad_config", message, "Download or save the model again.") from error
    return names


def model_file(path: Path) -> Path:
    """The file that stands for the model, if the path is a saved model's folder. Any other path is left as it is."""
    return next(filter(os.path.exists, (path / name for name in (WEIGHTS, INDEX, SAVED_MODEL))), path)
