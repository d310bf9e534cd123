"""The library's functions also take a torch module, and work on an export of it."""

import copy
import hashlib
import tempfile
from collections.abc import Callable
from dataclasses import replace
from os import PathLike
from pathlib import Path

import torch
from onnx import ModelProto
from torch import nn

from univbd_onnx.core.errors import ScanError
from univbd_onnx.core.extras import library
from univbd_onnx.core.options import Options
from univbd_onnx.core.results import Export, ScanResult
from univbd_onnx.export.comparison import largest_error
from univbd_onnx.export.errors import as_failure
from univbd_onnx.export.from_torch import export_module

Saved = str | PathLike[str] | ModelProto
Model = Saved | nn.Module


def on_model(model: Model, options: Options, command: Callable[[Saved], ScanResult]) -> ScanResult:
    """Run a command on a model, or on the export of a module. The module itself is left as it was."""
    if not isinstance(model, nn.Module):
        return command(model)
    if options.shape is None:
        raise ValueError("a torch module needs shape, such as shape=(3, 224, 224)")
    channels, height, width = options.shape
    shape = (height, width, channels) if options.layout == "NHWC" else options.shape
    with tempfile.TemporaryDirectory(prefix="univbd-onnx-", ignore_cleanup_errors=True) as folder:
        target = Path(folder, "model.onnx")
        try:
            library("onnxscript", "export")
            with torch.inference_mode(False), torch.autocast("cpu", enabled=False), torch.device("cpu"), as_failure():
                digest = _digest(model)
                trial = export_module(copy.deepcopy(model), shape, target, open_batch=True)
                export = Export("torch", f"torch {torch.__version__}", largest_error(target, trial))
        except ScanError as error:
            return ScanResult.failed(None, options, error)
        return replace(command(target), path=None, digest=digest, export=export)


def _digest(module: nn.Module) -> str:
    """The SHA-256 of the names and bytes of a module's tensors. Its code is not covered."""
    digest = hashlib.sha256()
    for name, tensor in module.state_dict().items():
        if isinstance(tensor, torch.Tensor):
            digest.update(name.encode())
            digest.update(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return f"sha256:{digest.hexdigest()}"
