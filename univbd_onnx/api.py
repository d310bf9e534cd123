"""The library's functions. They load torch when they are first called.

A bad setting raises ValueError. A model or folder that cannot be used raises nothing, and gives the verdict `error`.
A model is a file, a saved model's folder, an `onnx.ModelProto`, or a torch module together with `shape`.
`progress` is called with the work done and planned.
"""

from __future__ import annotations

from collections.abc import Callable
from os import PathLike
from typing import TYPE_CHECKING, Unpack

from univbd_onnx.core.options import MAX_LOSS, Options, Settings
from univbd_onnx.core.results import ScanResult

if TYPE_CHECKING:
    from univbd_onnx.commands.modules import Model

Place = str | PathLike[str]
Progress = Callable[[int, int], None]


def scan(
    model: Model,
    *,
    images: Place | None = None,
    data: Place | None = None,
    progress: Progress | None = None,
    **settings: Unpack[Settings],
) -> ScanResult:
    """Scan one model for a backdoor. The keywords are the command's flags."""
    options = Options(images=images, data=data, **settings)
    from univbd_onnx.commands import modules
    from univbd_onnx.commands import scan as command

    return modules.on_model(model, options, lambda saved: command.scan(saved, options, progress))


def inspect(
    model: Model, *, images: Place | None = None, data: Place | None = None, **settings: Unpack[Settings]
) -> ScanResult:
    """Do all that `scan` does before its search. The verdict is None if the model is ready to be scanned."""
    options = Options(images=images, data=data, **settings)
    from univbd_onnx.commands import modules
    from univbd_onnx.commands import scan as command

    return modules.on_model(model, options, lambda saved: command.inspect(saved, options))


def trace(
    model: Model,
    *,
    images: Place,
    data: Place,
    target: int | str | None = None,
    progress: Progress | None = None,
    **settings: Unpack[Settings],
) -> ScanResult:
    """Find the training files that look poisoned, as the result's `suspect_files`. `target` is an index or a name."""
    options = Options(images=images, data=data, **settings)
    from univbd_onnx.commands import modules
    from univbd_onnx.commands import trace as command

    return modules.on_model(model, options, lambda saved: command.trace(saved, options, progress, target=target))


def repair(
    model: Place,
    *,
    images: Place,
    save: Place,
    target: int | str | None = None,
    max_loss: float = MAX_LOSS,
    data: Place | None = None,
    progress: Progress | None = None,
    **settings: Unpack[Settings],
) -> ScanResult:
    """Save a copy of an ONNX file with its backdoor removed, and scan the copy. The result's `repair` has the cost."""
    options = Options(images=images, data=data, **settings)
    from univbd_onnx.commands import repair as command

    return command.repair(model, options, progress, save=save, target=target, max_loss=max_loss)
