"""Model files that are not ONNX. They are named in reports, so that none passes unseen."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from univbd_onnx.core.errors import Inconclusive

_BY_SUFFIX = {
    **dict.fromkeys((".pt", ".pth", ".pt2", ".pte", ".ptl", ".torchscript"), "PyTorch"),
    **dict.fromkeys((".h5", ".hdf5", ".keras"), "Keras"),
    **dict.fromkeys((".pb", ".graphdef"), "TensorFlow"),
    **dict.fromkeys((".plan", ".engine", ".trt"), "TensorRT"),
    **dict.fromkeys((".pkl", ".pickle", ".joblib", ".skops"), "a pickled model"),
    ".ckpt": "a checkpoint", ".safetensors": "safetensors", ".tflite": "TFLite", ".ort": "onnxruntime's own format",
    ".gguf": "GGUF", ".mlmodel": "Core ML", ".msgpack": "Flax", ".pdmodel": "Paddle", ".caffemodel": "Caffe",
}  # fmt: skip
_HUB_WEIGHTS = re.compile(r"(model|pytorch_model|tf_model|flax_model)(-\d+-of-\d+)?")
_NOT_MODELS = re.compile(r"(input|output)_\d+\.pb|(keras_metadata|fingerprint)\.pb")


def is_onnx(file: PurePosixPath) -> bool:
    return file.suffix.lower() == ".onnx"


def other_format(file: PurePosixPath, listing: Collection[PurePosixPath]) -> str | None:
    """What kind of model a file is, by its name."""
    if file.suffix == ".bin":  # also a usual name for ONNX's external data
        return (
            "PyTorch"
            if file.stem.startswith("pytorch_model")
            else "OpenVINO"
            if file.with_suffix(".xml") in listing
            else None
        )
    if re.search(r"\.onnx\.(gz|bz2|xz|zst|zip|tar|tar\.gz)$", file.name.lower()):
        return "an archive"
    return None if _NOT_MODELS.fullmatch(file.name) else _BY_SUFFIX.get(file.suffix.lower())


def twin_of(file: PurePosixPath, exports: list[PurePosixPath]) -> PurePosixPath | None:
    """The ONNX file that was evidently exported from this one: its namesake, or the one in its snapshot."""
    for export in exports:
        in_snapshot = export.parent == file.parent / "onnx" or export == file.parent / "model.onnx"
        if export.with_suffix("") == file.with_suffix("") or (in_snapshot and _HUB_WEIGHTS.fullmatch(file.stem)):
            return export
    return None


def not_scanned(kind: str) -> Inconclusive:
    hint = "Export it to ONNX, or list it under `exclude` in the policy file."
    return Inconclusive("other_format", f"Not scanned: the file is {kind}, not ONNX.", hint)
