"""What a model's publisher states about its input and classes: in files beside it, or in its metadata."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto

from univbd_onnx.core.errors import ScanError, brief
from univbd_onnx.inputs.beside import configurations, triton_labels, triton_text
from univbd_onnx.inputs.labels import read_labels, read_text
from univbd_onnx.inputs.processors import class_defaults
from univbd_onnx.model.classifier import Domain

_NOMINAL_RANGES = {
    "nominalrange_0_255": (0, 255),
    "normalized_0_1": (0, 1),
    "normalized_1_1": (-1, 1),
    "nominalrange_16_235": (16, 235),
}
_LABEL_KEYS = ("id2label", "labels", "names", "classes", "class_names", "class_labels", "categories")


@dataclass(frozen=True)
class Statement:
    """What one source says. A domain may have one bound for all channels."""

    source: str  # files or metadata
    origin: str
    domain: Domain | None = None
    size: tuple[int, int] | None = None
    labels: list[str] | None = None
    bgr: bool = False
    failure: str | None = None  # why the source cannot be read


def statements(path: Path | None, proto: ModelProto) -> list[Statement]:
    """Every source that is there, the most trusted first."""
    return [*(stated_in_files(path) if path else ()), _metadata(proto)]


def stated_in_files(model: Path) -> Iterator[Statement]:
    """What the files beside a model say, the most trusted first."""
    readers = {
        "processor_config.json": _processor,
        "preprocessor_config.json": _preprocessor,
        "config.json": _config,
        "config.pbtxt": _triton,
    }
    for path in configurations(model):
        name = path.name
        try:
            yield readers[name](path)
        except (ScanError, ValueError, TypeError, KeyError, AttributeError, IndexError) as error:
            yield Statement("files", name, failure=f"{path}, beside the model, cannot be understood: {brief(error)}.")


def _json(path: Path) -> dict[str, Any]:
    content = json.loads(read_text(path, "bad_config"))
    return {key: value for key, value in content.items() if value is not None} if isinstance(content, dict) else {}


def _domain(bounds: np.ndarray, bgr: bool = False) -> Domain:
    """From black and white (2, C) in RGB order."""
    if not (np.isfinite(bounds).all() and (bounds[0] < bounds[1]).all()):
        raise ValueError("its scale and standard deviation must be above 0")
    lower, upper = bounds[:, ::-1].tolist() if bgr else bounds.tolist()
    return Domain(tuple(lower), tuple(upper), bgr)


def _size(size: Any) -> tuple[int, int] | None:
    if isinstance(size, dict):
        size = [size["height"], size["width"]] if "height" in size else size.get("shortest_edge")
    if size is None:
        return None
    return (size, size) if isinstance(size, int) else (int(size[-2]), int(size[-1]))


def _names(names: Any) -> list[str] | None:
    if isinstance(names, dict) and {str(key) for key in names} == {str(index) for index in range(len(names))}:
        names = [names[key] for key in sorted(names, key=int)]
    return list(map(str, names)) if isinstance(names, list) else None


def _preprocessor(path: Path) -> Statement:
    return _image_processor(_json(path), path.name)


def _processor(path: Path) -> Statement:
    """Newer releases of transformers keep the image processor inside the processor's file."""
    return _image_processor(_json(path).get("image_processor", {}), path.name)


def _image_processor(written: dict[str, Any], origin: str) -> Statement:
    """Hugging Face's image processor, step by step."""
    written = {key: value for key, value in written.items() if value is not None}
    if "data_config" in written:  # the wrapper of a timm model
        return _timm(written["data_config"], origin)
    if "do_flip_channels" in written:
        written.setdefault("do_flip_channel_order", written["do_flip_channels"])
    config = class_defaults(written) | written
    cropped = "crop_size" in config and config.get("do_center_crop", True)
    size = _size(config.get("crop_size" if cropped else "size"))
    bgr = bool(config.get("do_flip_channel_order"))
    normalises = config.get("do_normalize", "image_mean" in config)
    if not (bgr or {"do_rescale", "do_normalize", "image_mean"} & config.keys()) or (
        normalises and "image_mean" not in config  # a class that we do not know would supply it
    ):
        return Statement("files", origin, size=size)
    bounds = np.array([[0.0], [255.0]])
    if config.get("do_rescale", True):
        bounds = bounds * config.get("rescale_factor", 1 / 255) - bool(config.get("rescale_offset"))
    with np.errstate(all="ignore"):
        if normalises:
            bounds = (bounds - np.array(config["image_mean"], float)) / np.array(config["image_std"], float)
        if config.get("include_top"):  # EfficientNet divides a second time
            bounds = bounds / np.array(config["image_std"], float)
    return Statement("files", origin, _domain(bounds, bgr), size)


def _timm(config: dict[str, Any], origin: str) -> Statement:
    domain = None
    if config.get("mean") is not None:
        with np.errstate(all="ignore"):
            mean, std = np.array(config["mean"], float), np.array(config["std"], float)
            domain = _domain((np.array([[0.0], [1.0]]) - mean) / std)
    return Statement("files", origin, domain, _size(config.get("input_size")))


def _config(path: Path) -> Statement:
    """The configuration of a transformers or timm model. Older timm files have no `pretrained_cfg` level."""
    config = _json(path)
    flat = config if "architecture" in config or {"mean", "std"} <= config.keys() else {}
    timm = _timm(config.get("pretrained_cfg", flat), path.name)
    names = next((config[key] for key in ("id2label", "label_names", "labels") if key in config), None)
    return replace(timm, size=timm.size or _size(config.get("image_size")), labels=_names(names))


def _triton(path: Path) -> Statement:
    """Triton's model configuration, which gives sizes and labels but no range."""
    text, size = triton_text(path), None
    if found := re.search(r"\binput\b.*?\bdims\s*:\s*\[([-\d,\s]+)\]", text, re.DOTALL):
        dims = [int(dim) for dim in re.findall(r"-?\d+", found[1])][-3:]
        if len(dims) == 3 and min(dims) > 0:
            size = _size(dims[:2] if "FORMAT_NHWC" in text or dims[2] < dims[0] else dims)
    names = triton_labels(path)
    return Statement("files", path.name, size=size, labels=read_labels(names) if names else None)


def _metadata(proto: ModelProto) -> Statement:
    entries = {entry.key.lower(): entry.value for entry in proto.metadata_props}
    bgr = entries.get("image.bitmappixelformat", "").lower().startswith("bgr")
    bounds = _NOMINAL_RANGES.get(entries.get("image.nominalpixelrange", "").lower())
    if bounds is None and any("ultralytics" in entries.get(key, "").lower() for key in ("author", "description")):
        bounds = (0, 1)
    domain = _domain(np.array(bounds, float)[:, None], bgr) if bounds else None
    labels = next((_listed(entries[key]) for key in _LABEL_KEYS if key in entries), None)
    size = tuple(int(side) for side in re.findall(r"\d{1,6}", entries.get("imgsz", "")))
    return Statement("metadata", "the model's metadata", domain, _size(size) if len(size) == 2 else None, labels, bgr)


def _listed(text: str) -> list[str] | None:
    """Names as a JSON or Python list or table, or split by line ends or commas."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return _names(parse(text))
    return [name.strip() for name in text.strip().split("\n" if "\n" in text.strip() else ",")]
