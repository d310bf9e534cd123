"""Models in registries: Hugging Face repositories, and MLflow's models and runs."""

import glob
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from univbd_onnx.batch.folders import shards_of, to_export
from univbd_onnx.core.errors import ScanError, brief
from univbd_onnx.core.extras import library
from univbd_onnx.files.content import is_onnx
from univbd_onnx.files.digests import weight_names
from univbd_onnx.files.exportable import SAVED_MODEL
from univbd_onnx.files.formats import ONNX, kind_by_name

_DESCRIPTIONS = (".json", ".pbtxt", ".txt", ".yaml", ".yml")  # small files, which may describe a model
_MLFLOW_MODEL = re.compile(r"(models:(?://[^/]*)?/(?:[^/]*@[^/]*|[^/]+(?:/[^/]+)?))/?(.*)")


@dataclass(frozen=True)
class Download:
    """A local copy of a registry's folder, with the file or subfolder that the address names."""

    root: Path
    chosen: Path
    absent: frozenset[Path] = frozenset()  # listed by the registry, and not fetched

    def name(self, address: str, path: Path) -> str:
        """The address of a file that is, or is below, the chosen one."""
        return "/".join([address, *path.relative_to(self.chosen).parts])


@contextmanager
def _fetching(address: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the clients' exceptions have no common base
        hint = "Check the name, the version and the client's credentials."
        raise ScanError("download_failed", f"Cannot fetch {address}: {brief(error)}.", hint) from error


def from_hugging_face(address: str, wanted: Callable[[str], bool]) -> Download:
    """Fetch one commit into the client's cache. Weights that will not be scanned are listed, and not downloaded."""
    hub = library("huggingface_hub", "hf")
    with _fetching(address):
        uri = hub.parse_hf_uri(address)
        inside = Path(uri.path_in_repo)
        try:
            about = hub.repo_info(uri.id, repo_type=uri.type, revision=uri.revision)
        except hub.errors.RevisionNotFoundError:
            if not uri.path_in_repo:
                raise
            # The rest may be part of a branch's name, as in @release/1.
            about = hub.repo_info(uri.id, repo_type=uri.type, revision=f"{uri.revision}/{uri.path_in_repo}")
            inside = Path()
        files = {Path(each.rfilename) for each in about.siblings}
        if not (chosen := {file for file in files if file.is_relative_to(inside)}):
            raise FileNotFoundError("the repository has no such file or folder")

        def fetch(some: set[Path]) -> Path:
            patterns = [glob.escape(file.as_posix()) for file in some]
            return Path(hub.snapshot_download(uri.id, repo_type=uri.type, revision=about.sha, allow_patterns=patterns))

        described = {file for file in files if file.suffix in _DESCRIPTIONS}
        root = fetch(described or {min(files, key=lambda file: file.name != ".gitattributes")})
        listing = {root / file for file in files}

        def fetch_listed(paths: Iterable[Path]) -> None:
            if missing := {path.relative_to(root) for path in listing.intersection(paths)} - described:
                fetch(missing)

        asked = [root / file for file in chosen if wanted(Download(Path(), inside).name(address, file))]
        kinds = {path: kind_by_name(path, listing) for path in asked}
        fetch_listed(needed := [path for path in asked if kinds[path] in (None, ONNX)])
        exports = [path for path in needed if kinds[path] is ONNX or is_onnx(path)]
        weights = {path.parent / name for path in exports for name in weight_names(path)}
        others = to_export(kinds, exports)
        variables = [path.with_name("variables") for path in others if path.name == SAVED_MODEL]
        fetch_listed([*weights, *others, *shards_of(others), *(path for path in listing if path.parent in variables)])
    return Download(root, root / inside, frozenset({root / file for file in chosen} - weights))


def from_mlflow(address: str, downloads: ExitStack) -> Download:
    """Fetch a model or a run's artifacts. One file comes with its folder, which holds its weights and settings."""
    mlflow = library("mlflow", "mlflow")

    def fetch(uri: str) -> Path:
        folder = downloads.enter_context(tempfile.TemporaryDirectory(prefix="univbd-onnx-"))
        whole_run = re.fullmatch(r"runs:(//[^/]*)?/[^/]+", uri)  # MLflow wants a slash after the run's id
        return Path(mlflow.artifacts.download_artifacts(artifact_uri=f"{uri}/" if whole_run else uri, dst_path=folder))

    with _fetching(address):
        top, inside = found.groups() if (found := _MLFLOW_MODEL.fullmatch(address)) else (address, "")
        if (root := fetch(top)).is_file():
            if found:  # the version's source is one file
                return Download(root.parent, root.parent / inside)
            top, _, inside = address.rpartition("/")
            root = fetch(top)
        if ".." in Path(inside).parts or not (root / inside).exists():
            raise FileNotFoundError("the model has no such file or folder")
    return Download(root, root / inside)
