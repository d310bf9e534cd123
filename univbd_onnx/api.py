"""The library's functions. They load torch when they are first called."""

from __future__ import annotations

from collections.abc import Callable
from os import PathLike
from typing import TYPE_CHECKING, Any

from univbd_onnx.core.options import Options
from univbd_onnx.core.results import ScanResult

if TYPE_CHECKING:
    from onnx import ModelProto


def scan(
    model: str | PathLike[str] | ModelProto, *, progress: Callable[[int, int], None] | None = None, **settings: Any
) -> ScanResult:
    """Scan one model for a backdoor.

    The settings are the command's flags: images, range, mean, std, bgr, shape, layout, output_name, labels,
    alpha, method, effort, seed and device. A bad setting raises ValueError. A model that cannot be scanned raises
    nothing, and has the verdict `error`. `progress` is called with the passes done and planned.
    """
    options = Options(**settings)
    from univbd_onnx.commands import scan as scanner

    return scanner.scan(model, options, progress)


def inspect(model: str | PathLike[str] | ModelProto, **settings: Any) -> ScanResult:
    """Do all that `scan` does before its search. The verdict is None if the model is ready to be scanned."""
    options = Options(**settings)
    from univbd_onnx.commands import scan as scanner

    return scanner.inspect(model, options)
