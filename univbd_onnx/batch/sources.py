"""From what the user names to model files: paths, folders and addresses in registries."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from univbd_onnx.batch.folders import Source, models_in
from univbd_onnx.batch.registries import from_hugging_face, from_mlflow
from univbd_onnx.core.errors import Inconclusive, ScanError


def find(given: str, wanted: Callable[[str], bool], downloads: ExitStack) -> list[Source]:
    """The models in one place whose names are wanted. Temporary downloads last as long as the stack."""
    if given.startswith(("hf://", "models:/", "runs:/")):
        try:
            return _in_registry(given.rstrip("/"), wanted, downloads)
        except ScanError as error:
            return [Source(given, error=error)]
    if os.path.isdir(given):  # noqa: PTH112  (Path.is_dir raises without permission)
        return models_in(Path(given), str, lambda path: wanted(str(path)))
    return [Source(name, Path(given))] if wanted(name := str(Path(given))) else []


def nothing_in(place: str) -> Source:
    """The entry for a place that holds no model."""
    return Source(place, error=Inconclusive("no_model", "No model was found there.", "Check the path and `exclude`."))


def _in_registry(address: str, wanted: Callable[[str], bool], downloads: ExitStack) -> list[Source]:
    copy = from_hugging_face(address, wanted) if address.startswith("hf://") else from_mlflow(address, downloads)
    found = models_in(
        copy.root,
        lambda path: copy.name(address, path),
        lambda path: path.is_relative_to(copy.chosen) and wanted(copy.name(address, path)),
        copy.absent,
    )
    named_file = not found and copy.chosen.is_file() and wanted(address)  # its scan will say what is wrong with it
    return [Source(address, copy.chosen)] if named_file else found
