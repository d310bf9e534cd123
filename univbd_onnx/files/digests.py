"""Digests of models and other files. onnx is imported only for a model that may have external data."""

import hashlib
import mmap
import os
import stat
from collections.abc import Iterable
from pathlib import Path

from univbd_onnx.core.errors import ScanError, as_invalid, unreadable
from univbd_onnx.files import exportable


def weight_names(model: Path) -> list[str]:
    """The names that an ONNX model gives its external data files. Any other file has none."""
    try:
        if not stat.S_ISREG(model.stat().st_mode):  # a pipe or a device may never end
            raise OSError(0, "it is not a regular file", model)
        with model.open("rb") as file:  # most models have none, and need not be parsed
            if not model.stat().st_size or mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ).find(b"location") < 0:
                return []
        from univbd_onnx.files import storage

        return storage.locations(storage.parse(storage.content_of(model)))
    except ScanError:
        return []
    except OSError as error:
        raise unreadable(error) from error


@as_invalid()
def weight_files(model: Path) -> dict[str, Path]:
    """A model's external data, or its parts if it is not ONNX, by their names. Raises ScanError as a scan would."""
    is_exportable = os.path.isfile(model) and exportable.source_format(model)  # noqa: PTH113
    if not (names := exportable.part_names(model) if is_exportable else weight_names(model)):
        return {}
    from univbd_onnx.files.storage import locate

    try:
        beside = model.with_name(exportable.CONFIG) if is_exportable else None  # it may be a link to anywhere
        return {name: beside if beside and name == beside.name else locate(name, model) for name in names}
    except OSError as error:
        raise unreadable(error) from error


def digest_of(paths: Iterable[Path]) -> str:
    """The SHA-256 of these files, one after another."""
    digest = hashlib.sha256()
    try:
        for path in paths:
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
    except OSError as error:
        raise unreadable(error) from error
    return f"sha256:{digest.hexdigest()}"


def model_digest(model: Path) -> str:
    """The digest that a model's report gives. It covers the file and then its external data or its parts."""
    return digest_of([model, *weight_files(model).values()])
