"""The unit of work: one model with its settings."""

import gc
import hashlib
import mmap
import stat
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from univbd_onnx.core.errors import ScanError, as_invalid, unreadable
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


def weight_files(model: Path) -> dict[str, Path]:
    """A model's external data files, by the names that it gives them. Raises ScanError as a scan would."""
    try:
        if not stat.S_ISREG(model.stat().st_mode):  # a pipe or a device may never end
            raise OSError(0, "it is not a regular file", model)
        with model.open("rb") as file:  # most models have none, and need not be parsed
            if not model.stat().st_size or mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ).find(b"location") < 0:
                return {}
        from univbd_onnx.files import storage

        with as_invalid():
            return {
                name: storage.locate(name, model)
                for name in storage.locations(storage.parse(storage.content_of(model)))
            }
    except OSError as error:
        raise unreadable(error) from error


def digest_of(paths: Iterable[Path]) -> str:
    """Of these files, one after another. For a model and its weight files, this is the digest in its report."""
    digest = hashlib.sha256()
    try:
        for path in paths:
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
    except OSError as error:
        raise unreadable(error) from error
    return f"sha256:{digest.hexdigest()}"


def model_digest(model: Path) -> str:
    return digest_of([model, *weight_files(model).values()])
