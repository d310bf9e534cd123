"""Results that were kept, each under a key of all that decided it."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cache
from importlib import metadata
from pathlib import Path

from univbd_onnx import __version__
from univbd_onnx.batch.task import Task
from univbd_onnx.core.results import ScanResult
from univbd_onnx.files import exportable
from univbd_onnx.files.digests import digest_of, model_digest
from univbd_onnx.files.writing import write_atomically
from univbd_onnx.inputs.beside import files_beside
from univbd_onnx.inputs.folder import Folder
from univbd_onnx.report.document import from_json, to_json

# These say more about the machine than about the model, so the next run tries again.
_TRANSIENT = {
    "timeout", "crashed", "out_of_memory", "internal_error", "unreadable", "no_device", "cluster_failed",
    "runtime_refused", "conversion_failed", "cross_check_failed", "missing_extra", "export_failed", "export_mismatch",
}  # fmt: skip
_LIBRARIES = ("onnxruntime", "onnxruntime-gpu", "onnx", "onnx2torch", "numpy", "scipy", "pillow", *exportable.LIBRARIES)


@dataclass(frozen=True)
class Key:
    digest: str  # the model's
    name: str


@cache
def tool_digest() -> str:
    """The code that decides a result: the package's own files, and the versions of the libraries that it runs on."""
    package = Path(__file__).parents[1]
    libraries = [(name, each.version) for name in _LIBRARIES for each in metadata.distributions(name=name)]
    own = sorted(path for path in package.rglob("*") if path.suffix in (".py", ".json", ".csv", ".jpg"))
    return f"{__version__} {digest_of(own)} {libraries}"


class Cache:
    """A folder of entries. Each is a checksum and a JSON report."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self._pictures = folder, dict[Folder, object]()

    def key(self, task: Task) -> Key:
        """Raises ScanError if a file cannot be read."""
        settings = {field.name: getattr(task.options, field.name) for field in fields(task.options)}
        for name, folder in task.folders.items():
            if folder not in self._pictures:
                self._pictures[folder] = (
                    folder.names,
                    folder.groups,
                    folder.listed,
                    [digest_of([path]) for path in folder.paths],
                )
            settings[name] = self._pictures[folder]
        if isinstance(settings["labels"], str | Path):
            settings["labels"] = {"file": digest_of([Path(settings["labels"])])}
        digest, beside = model_digest(task.path), [(path.name, digest_of([path])) for path in files_beside(task.path)]
        kind = exportable.source_format(task.path)  # the file's name has a say in it
        return Key(digest, _hashed(json.dumps([tool_digest(), digest, kind, settings, beside])))

    def get(self, key: Key) -> ScanResult | None:
        """A damaged entry is a miss."""
        with suppress(OSError, ValueError):
            checksum, _, report = (self.folder / key.name).read_text(encoding="ascii").partition("\n")
            if checksum == _hashed(key.name + report):
                return replace(from_json(report)[0], cached=True)
        return None

    def put(self, key: Key, result: ScanResult) -> None:
        """Keep a result, unless the failure is transient or the model changed while it waited."""
        if result.reason and result.reason.code not in _TRANSIENT and result.digest in (None, key.digest):
            report = to_json([result])
            write_atomically(self.folder / key.name, f"{_hashed(key.name + report)}\n{report}".encode())


def _hashed(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
