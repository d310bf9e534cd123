"""From what the user names to model files: paths, folders, Hugging Face repositories and MLflow models."""

import glob
import importlib
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from types import ModuleType

from univbd_onnx.core.errors import Inconclusive, ScanError, brief, unreadable
from univbd_onnx.files.formats import is_onnx, not_scanned, other_format, twin_of


@dataclass
class Source:
    """A model's name in reports, and either its file or the reason why it cannot be scanned."""

    name: str
    file: Path | None = None
    error: ScanError | None = None
    notes: list[str] = field(default_factory=list)


def find(given: str, wanted: Callable[[str], bool], downloads: ExitStack) -> list[Source]:
    """The models in one place whose names are wanted. Temporary downloads last as long as the stack."""
    try:
        if given.startswith("hf://"):
            return _hugging_face(given.rstrip("/"), wanted)
        if given.startswith("models:/"):
            return _folder(_mlflow(given, downloads), given.rstrip("/"), wanted)
    except ScanError as error:
        return [Source(given, error=error)]
    if os.path.isdir(given):  # noqa: PTH112  (Path.is_dir raises without permission)
        return _folder(Path(given), None, wanted)
    return [Source(name, Path(given))] if wanted(name := str(Path(given))) else []


def nothing_in(place: str) -> Source:
    return Source(place, error=Inconclusive("no_model", "No model was found there.", "Check the path and `exclude`."))


def _folder(root: Path, address: str | None, wanted: Callable[[str], bool]) -> list[Source]:
    def name(relative: PurePosixPath | Path) -> str:
        return f"{address}/{relative.as_posix()}" if address else str(root / relative)

    failures: list[OSError] = []
    found = _models(
        [PurePosixPath(path.relative_to(root).as_posix()) for path in _walk(root, failures)], root, name, wanted
    )
    closed = [Source(name(Path(error.filename).relative_to(root)), error=unreadable(error)) for error in failures]
    return found + [source for source in closed if wanted(source.name)]


def _walk(root: Path, failures: list[OSError]) -> Iterator[Path]:
    """Follows links to folders, each once."""
    seen = {root.resolve()}
    for folder, subfolders, files in os.walk(root, onerror=failures.append, followlinks=True):
        yield from (Path(folder, name) for name in files if not name.startswith("._"))  # macOS's companions
        places = {Path(folder, name).resolve(): name for name in sorted(subfolders, reverse=True) if name != ".git"}
        subfolders[:] = sorted(name for place, name in places.items() if place not in seen)
        seen.update(places)


def _models(
    files: list[PurePosixPath], root: Path, name: Callable[[PurePosixPath], str], wanted: Callable[[str], bool]
) -> list[Source]:
    files, listing = sorted(file for file in files if wanted(name(file))), set(files)
    found = {file: Source(name(file), root / file) for file in files if is_onnx(file)}
    exports = list(found)
    for file in files:
        if kind := other_format(file, listing):
            if twin := twin_of(file, exports):
                found[twin].notes.append(f"Not scanned: {name(file)} ({kind}). The verdict is for the ONNX file alone.")
            else:
                found[file] = Source(name(file), root / file, not_scanned(kind))
    return [found[file] for file in sorted(found)]


def client(module: str, extra: str) -> ModuleType:
    """The library of an optional extra."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        hint = f"Install it with the extra: pip install 'univbd-onnx[{extra}]'."
        raise ScanError(
            "missing_extra", f"This needs {module}, which cannot be imported: {brief(error)}.", hint
        ) from error


def _download_failed(address: str, error: Exception) -> ScanError:
    hint = "Check the name, the version and the client's credentials."
    return ScanError("download_failed", f"Cannot fetch {address}: {brief(error)}.", hint)


def _hugging_face(address: str, wanted: Callable[[str], bool]) -> list[Source]:
    """Weights in other formats are listed, and not downloaded."""
    hub = client("huggingface_hub", "hf")
    repository, _, revision = address.removeprefix("hf://").partition("@")

    def name(file: PurePosixPath) -> str:
        return f"{address}/{file}"

    try:
        about = hub.model_info(repository, revision=revision or None)
        files = {PurePosixPath(each.rfilename) for each in about.siblings}
        unwanted = {file for file in files if other_format(file, files) or not wanted(name(file))}
        root = Path()
        if any(map(is_onnx, files - unwanted)):
            ignored = [glob.escape(str(file)) for file in unwanted if is_onnx(file) or other_format(file, files)]
            root = Path(hub.snapshot_download(repository, revision=revision or None, ignore_patterns=ignored))
    except Exception as error:  # the client's exceptions have no common base
        raise _download_failed(address, error) from error
    found = _models(list(files), root, name, wanted)
    return [Source(source.name, error=source.error) if source.error else source for source in found]


def _mlflow(address: str, downloads: ExitStack) -> Path:
    mlflow = client("mlflow", "mlflow")
    folder = downloads.enter_context(tempfile.TemporaryDirectory(prefix="univbd-onnx-"))
    try:
        return Path(mlflow.artifacts.download_artifacts(artifact_uri=address, dst_path=folder))
    except Exception as error:
        raise _download_failed(address, error) from error
