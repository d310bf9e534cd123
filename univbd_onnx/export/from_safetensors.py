"""timm and transformers models. Their libraries never see the model's folder, where they would look for more files."""

import json
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from univbd_onnx.core.errors import ScanError
from univbd_onnx.core.extras import library
from univbd_onnx.export.errors import failed, needs_code
from univbd_onnx.export.from_torch import export_module
from univbd_onnx.export.trial import Trial
from univbd_onnx.files import exportable
from univbd_onnx.files.digests import weight_files
from univbd_onnx.model.head import not_a_classifier

# With these, transformers fetches and runs code: the model's own, or kernels from the Hub.
_CODE_KEYS = ("auto_map", "quantization_config")


def export(path: Path, target: Path, size: Sequence[int]) -> Trial:
    """`size` is the height and width, which may follow the number of channels."""
    config = _without_code(exportable.configuration(path))
    load_file = library("safetensors.torch", "export").load_file
    files = [file for name, file in weight_files(path).items() if name != exportable.CONFIG] or [path]
    weights = {name: tensor for file in files for name, tensor in load_file(file).items()}
    module, channels, labels = (_timm if exportable.source_format(path) == "timm" else _transformers)(config, weights)
    scores = _Logits(module, config.get("problem_type") == "multi_label_classification")
    metadata = {"labels": json.dumps(labels)} if labels else {}
    return export_module(scores, (channels, *size)[-3:], target, open_batch=False, metadata=metadata)


def _without_code(config: Any) -> Any:
    """A configuration less its private keys and its choices of kernels, at any depth."""
    if not isinstance(config, dict):
        return config
    if found := next((key for key in _CODE_KEYS if config.get(key)), None):
        raise needs_code(f"its config.json asks for remote code or kernels with `{found}`")
    plain = (key for key in config if not key.startswith("_") and "implementation" not in key)
    return {key: config[key] if key in ("id2label", "label2id") else _without_code(config[key]) for key in plain}


def _timm(config: dict[str, Any], weights: dict[str, Tensor]) -> tuple[nn.Module, int, list[str] | None]:
    """The model, its channels and ImageNet's class names if those are its classes."""
    timm = library("timm", "export")
    if "architectures" in config:  # transformers wrote it, and timm would take it for one of its older, flat files
        config = config | {"pretrained_cfg": config.get("pretrained_cfg") or {}}
    with tempfile.TemporaryDirectory(prefix="univbd-onnx-") as folder:
        Path(folder, exportable.CONFIG).write_text(json.dumps(config))
        module = timm.create_model(f"local-dir:{folder}", pretrained=False)
    if not module.num_classes:
        raise not_a_classifier("it is a backbone with no classes")
    # transformers saves a timm model with a prefix.
    loaded = module.load_state_dict({key.removeprefix("timm_model."): weights[key] for key in weights}, strict=False)
    _require_fit(loaded.missing_keys, loaded.unexpected_keys)
    published = config.get("pretrained_cfg", {})
    subset = published.get("tag") and published.get("num_classes") == module.num_classes
    subset = subset and timm.data.infer_imagenet_subset(module)
    names = timm.data.ImageNetInfo(subset).label_descriptions() if subset else None
    return module, module.pretrained_cfg["input_size"][0], names


def _transformers(config: dict[str, Any], weights: dict[str, Tensor]) -> tuple[nn.Module, int, None]:
    """The model and its channels. Its class names are in config.json."""
    transformers = library("transformers", "export")
    if config.get("problem_type") == "regression":
        raise not_a_classifier("its config.json says that it is a regressor")
    name = next(name for name in config["architectures"] if "ForImageClassification" in name)
    kind = None if name.startswith("TimmWrapper") else getattr(transformers, name, None)
    if not kind or kind.config_class.model_type != config.get("model_type"):  # a pipeline goes by the latter
        raise failed(f"transformers {transformers.__version__} cannot build {name} from this config.json")
    settings = kind.config_class.from_dict(config)
    module, loaded = kind.from_pretrained(
        None,
        config=settings,
        state_dict=weights,
        dtype=torch.float32,
        attn_implementation="eager",
        output_loading_info=True,
    )
    _require_fit(loaded["missing_keys"], loaded["unexpected_keys"])
    return module, getattr(getattr(settings, "vision_config", settings), "num_channels", 3), None


def _require_fit(missing: Collection[str], spare: Collection[str]) -> None:
    """A missing weight would be drawn at random, and a spare one belongs to a part that the scan would not see."""
    for names, fault in ((missing, "are missing"), (spare, "belong to no layer")):
        if names:
            message = f"The weights do not fit config.json: {len(names)} of them {fault}, such as {min(names)}."
            raise ScanError("export_failed", message, "Save the model again, so that both files are of one model.")


class _Logits(nn.Module):
    """Names a model's output for what it is. A multi-label model gets its sigmoid, by which the scan knows it."""

    def __init__(self, module: nn.Module, multi_label: bool) -> None:
        super().__init__()
        self.module, self.multi_label = module, multi_label

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        output = self.module(pixels)
        logits = output if isinstance(output, Tensor) else output[0]
        return {"scores": logits.sigmoid()} if self.multi_label else {"logits": logits}
