"""Which files are models. Those that cannot be scanned are named in reports, so that none passes unseen."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from univbd_onnx.core.errors import Inconclusive
from univbd_onnx.files.content import EXPORT, HDF5, HEAD, PICKLE, SAFETENSORS, UNPACK, WEB_PAGE, format_of, is_onnx
from univbd_onnx.files.exportable import INDEX, NAMES, WEIGHTS, source_format


@dataclass(frozen=True)
class Kind:
    """What a model file is. One that may have a twin is excused by an ONNX file that was exported from it."""

    name: str
    hint: str = EXPORT
    may_have_twin: bool = True
    exportable: bool = False


ONNX = Kind("ONNX")
_BY_SUFFIX = {
    **dict.fromkeys((".pt", ".pth", ".pt2", ".pte", ".ptl", ".torchscript"), "PyTorch"),
    **dict.fromkeys((".h5", ".hdf5", ".keras"), "Keras"),
    **dict.fromkeys((".pb", ".graphdef"), "TensorFlow"),
    **dict.fromkeys((".plan", ".engine", ".trt"), "TensorRT"),
    **dict.fromkeys((".pkl", ".pickle", ".joblib", ".skops"), "a pickled model"),
    ".ckpt": "a checkpoint", ".safetensors": "safetensors", ".tflite": "TFLite", ".ort": "onnxruntime's own format",
    ".gguf": "GGUF", ".mlmodel": "Core ML", ".msgpack": "Flax", ".pdmodel": "Paddle", ".caffemodel": "Caffe",
    ".onnxtxt": "a graph as text", ".dlc": "Qualcomm's DLC", ".rknn": "RKNN", ".mnn": "MNN", ".hef": "Hailo's HEF",
}  # fmt: skip
_HINTS = {
    **dict.fromkeys((".pt", ".pth", ".ckpt", ".pkl", ".pickle", ".joblib"), PICKLE),
    **dict.fromkeys((".h5", ".hdf5"), HDF5),
    ".safetensors": SAFETENSORS,
}
_HUB_WEIGHTS = re.compile(r"(model|pytorch_model|tf_model|flax_model)(-\d+-of-\d+|\.safetensors\.index)?")
_NOT_MODELS = re.compile(r"(input|output)_\d+\.pb|(keras_metadata|fingerprint)\.pb")
_ARCHIVE = re.compile(r".*\.(zip|tar|tgz|tbz2|txz|gz|bz2|xz|zst|lz4|br|7z|rar|mar|nemo)", re.IGNORECASE)
# Some of these are zip files, and any may be a Git LFS pointer or a dangling link.
_DOCUMENT = re.compile(
    r".*\.(docx|xlsx|pptx|od[tsp]|pdf|md|txt|csv|np[yz]|png|jpe?g|gif|bmp|webp|tiff?|mp4)", re.IGNORECASE
)


def kind_by_name(file: Path, listing: Collection[Path]) -> Kind | None:
    """What kind of model a file's name, and the configuration beside it, say that it is."""
    if file.suffix.lower() == ".onnx":
        return ONNX
    if found := source_format(file):
        return Kind(NAMES[found], exportable=True)
    if _ARCHIVE.fullmatch(file.name):
        return Kind("an archive", UNPACK, may_have_twin=False)
    if re.fullmatch(r"libtriton_.*\.so", file.name):  # Triton prefers a backend in the model's folder to its own
        return Kind("a Triton backend", may_have_twin=False)
    if file.suffix == ".bin":  # also a usual name for ONNX's external data
        if file.stem.startswith("pytorch_model"):
            return Kind("PyTorch", PICKLE)
        return Kind("OpenVINO") if file.with_suffix(".xml") in listing else None
    name = None if _NOT_MODELS.fullmatch(file.name) else _BY_SUFFIX.get(file.suffix.lower())
    return Kind(name, _HINTS.get(file.suffix.lower(), EXPORT)) if name else None


def kind_of(file: Path, listing: Collection[Path]) -> Kind | None:
    """What kind of model a file is. ONNX content outranks any name. Raises OSError if that cannot be told."""
    if is_onnx(file):
        return ONNX
    if file.name.startswith("._"):  # macOS's companions
        return None
    if named := kind_by_name(file, listing):
        return named
    if _DOCUMENT.fullmatch(file.name) or (file.exists() and not file.is_file()):
        return None
    with file.open("rb") as opened:
        if file.name == "MLmodel":
            text = opened.read()
            foreign = b"flavors:" in text and not re.search(rb"\bonnx[\"']?:", text)
            return Kind("an MLflow model of another flavor", may_have_twin=False) if foreign else None
        found = format_of(opened.read(HEAD))
    return Kind(found.name, found.hint, not found.conceals) if found and found is not WEB_PAGE else None


def twin_of(file: Path, exports: list[Path]) -> Path | None:
    """The ONNX file that was evidently exported from this one: its namesake, or the one in its snapshot."""
    for export in exports:
        in_snapshot = export.parent == file.parent / "onnx" or export == file.parent / "model.onnx"
        if export.with_suffix("") == file.with_suffix("") or (in_snapshot and _HUB_WEIGHTS.fullmatch(file.stem)):
            return export
    return None


def safetensors_twin(file: Path, scanned: Collection[Path]) -> Path | None:
    """The safetensors file that timm and transformers load in place of these weights of the same snapshot."""
    twins = (file.with_name(name) for name in (WEIGHTS, INDEX))
    older = _HUB_WEIGHTS.fullmatch(file.stem) and file.suffix in (".bin", ".h5", ".msgpack")
    return next((twin for twin in twins if twin in scanned), None) if older else None


def not_scanned(kind: Kind) -> Inconclusive:
    """The reason that a report gives for a model in another format."""
    hint = f"{kind.hint} Or list it under `exclude` in the policy file."
    return Inconclusive("other_format", f"Not scanned: it is {kind.name}, not ONNX.", hint)
