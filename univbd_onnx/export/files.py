"""A model's files in, a checked export out. Exports are kept in a cache, by the digest of their source."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import msgspec
import platformdirs

from univbd_onnx.core import extras
from univbd_onnx.core.errors import ScanError
from univbd_onnx.core.results import Export
from univbd_onnx.export.comparison import largest_error
from univbd_onnx.export.errors import as_failure, failed
from univbd_onnx.export.process import export_apart
from univbd_onnx.files import exportable, reading
from univbd_onnx.files.content import HEAD, LFS_POINTER, format_of
from univbd_onnx.files.digests import digest_of, model_digest, weight_files

_MODEL, _RECORD = "model.onnx", "export.json"


@dataclass(frozen=True)
class Record:
    """What is kept beside an export."""

    export: Export
    notes: list[str]
    digest: str  # the export's own, by which a damaged entry is told


def exported(path: Path, kind: str, digest: str, size: Sequence[int] | None) -> tuple[reading.ModelFile, Record]:
    """The export of a model with this digest. Only safetensors need a size: height and width, after any channels."""
    by_torch = kind in ("timm", "transformers")
    for file in (path, *weight_files(path).values()):
        with file.open("rb") as opened:
            if format_of(opened.read(HEAD)) is LFS_POINTER:
                raise ScanError("not_onnx", f"{file.name} is {LFS_POINTER.name}, not a model.", LFS_POINTER.hint)
    for module in (kind, "onnxscript") if by_torch else ("tensorflow", "tf2onnx"):
        if not find_spec(module):
            raise extras.missing(module, "export" if by_torch else "tensorflow")
    if by_torch and not size:
        message = "No file beside the model gives the size of its pictures."
        raise ScanError("shape_needed", message, "Give the size that it was trained on, such as --shape 3 224 224.")
    size = list(size) if size and by_torch else []
    entry = _cache_folder() / hashlib.sha256(f"{digest} {kind} {size} {_exporters()}".encode()).hexdigest()
    if entry.exists():
        with suppress(OSError, ScanError, msgspec.DecodeError):
            return _read(entry)
        shutil.rmtree(entry, ignore_errors=True)

    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=entry.parent) as name, as_failure():
        (folder := Path(name, "entry")).mkdir()
        target = folder / _MODEL
        trial = export_apart(kind, path, target, size)
        if model_digest(path) != digest:
            raise failed("its files changed while they were being read")
        exporter = "torch" if by_torch else "tf2onnx"
        export = Export(kind, f"{exporter} {metadata.version(exporter)}", largest_error(target, trial))
        (folder / _RECORD).write_bytes(msgspec.json.encode(Record(export, trial.notes, model_digest(target))))
        with suppress(OSError):  # another worker may have got there first
            folder.rename(entry)
    return _read(entry)


def _read(entry: Path) -> tuple[reading.ModelFile, Record]:
    record, file = msgspec.json.decode((entry / _RECORD).read_bytes(), type=Record), reading.read(entry / _MODEL)
    if file.digest != record.digest:
        raise failed(f"the export in {entry} is damaged")
    return file, record


def _cache_folder() -> Path:
    """The user's cache, or one for this process alone where that cannot be written, as in many containers."""
    folder = Path(os.environ.get("UNIVBD_ONNX_EXPORTS") or platformdirs.user_cache_path("univbd-onnx") / "exports")
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder):
            return folder
    return Path(_own_folder().name)


@cache
def _own_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="univbd-onnx-", ignore_cleanup_errors=True)


@cache
def _exporters() -> str:
    """The code that decides an export: this package's, and the versions of the libraries."""
    versions = [(name, each.version) for name in exportable.LIBRARIES for each in metadata.distributions(name=name)]
    return f"{digest_of(sorted(Path(__file__).parent.rglob('*.py')))} {versions}"
