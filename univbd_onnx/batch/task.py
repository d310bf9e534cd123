"""The unit of work: one model with its settings."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from univbd_onnx.core.errors import ScanError
from univbd_onnx.core.options import Options
from univbd_onnx.core.results import ScanResult
from univbd_onnx.inputs.folder import LISTINGS, Folder

Observer = Callable[[int, int], None]


@dataclass(frozen=True)
class Task:
    """`name` is the path as reports give it. `command` is scan, inspect, trace or repair."""

    name: str
    path: Path
    options: Options
    command: str = "scan"
    keywords: dict[str, Any] = field(default_factory=dict)  # those that only this command takes

    @property
    def folders(self) -> dict[str, Folder]:
        """The pictures that decide a scan, by the name of their setting."""
        places = {name: getattr(self.options, name) for name in LISTINGS}
        return {name: LISTINGS[name](place).scanned for name, place in places.items() if place is not None}

    def perform(self, progress: Observer | None = None) -> ScanResult:
        """Do the work in this process."""
        load_scanner()
        from univbd_onnx.commands import scan as scanner

        if self.command == "inspect":
            return replace(scanner.inspect(self.path, self.options), path=self.name)
        command = getattr(import_module(f"univbd_onnx.commands.{self.command}"), self.command)
        result: ScanResult = command(self.path, self.options, progress, **self.keywords)
        if result.repair:
            result = replace(result, repair=replace(result.repair, original=self.name))
        return result if result.repair and result.repair.saved else replace(result, path=self.name)

    def failed(self, error: ScanError) -> ScanResult:
        return ScanResult.failed(self.name, self.options, error)


@cache
def load_scanner() -> None:
    """Import torch and the rest, whose objects the garbage collector then neither visits nor frees at exit."""
    gc.disable()
    try:
        import univbd_onnx.commands.scan  # noqa: F401
    finally:
        gc.freeze()
        gc.enable()
