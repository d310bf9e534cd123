"""The unit of work: one model with its settings."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from univbd_onnx.core.errors import ScanError
from univbd_onnx.core.options import Options
from univbd_onnx.core.results import ScanResult

Observer = Callable[[int, int], None]


@dataclass(frozen=True)
class Task:
    """`name` is the path as reports give it. `command` is scan or inspect."""

    name: str
    path: Path
    options: Options
    command: str = "scan"

    def perform(self, progress: Observer | None = None) -> ScanResult:
        """Do the work in this process."""
        load_scanner()
        from univbd_onnx.commands import scan as scanner

        if self.command == "inspect":
            return replace(scanner.inspect(self.path, self.options), path=self.name)
        return replace(scanner.scan(self.path, self.options, progress), path=self.name)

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
