"""A task together with the files that it reads, for a machine that does not have them."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from univbd_onnx.batch.task import Task
from univbd_onnx.core.errors import unreadable
from univbd_onnx.files.digests import weight_files
from univbd_onnx.inputs.beside import files_beside
from univbd_onnx.inputs.folder import Folder
from univbd_onnx.inputs.labels import read_labels

Files = dict[str, bytes]  # by relative path


@dataclass(frozen=True)
class Parcel:
    """The task's path is relative to where its files are unpacked. Its pictures travel apart, since many share them."""

    task: Task
    files: Files

    @classmethod
    def of(cls, task: Task) -> "Parcel":
        """Raises ScanError if a file cannot be read."""
        model = task.path.parent.resolve() / task.path.name
        places = {model: model} | {path: path for path in files_beside(model)}
        places |= {model.parent / name: path for name, path in weight_files(task.path).items()}
        # The names of the folders above a model say which layout it is in.
        root = Path(os.path.commonpath([place.parent for place in places])).parent
        files = _read({place.relative_to(root).as_posix(): path for place, path in places.items()})
        labels = task.options.labels
        options = (
            replace(task.options, labels=read_labels(Path(labels))) if isinstance(labels, str | Path) else task.options
        )
        return cls(replace(task, path=model.relative_to(root), options=options), files)

    def unpacked(self, folder: Path, pictures: dict[str, Files]) -> Task:
        """`pictures` holds the files of each of the task's folders."""
        for top, files in (("model", self.files), *pictures.items()):
            for name, content in files.items():
                path = folder / top / name
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
        moved: dict[str, Any] = {name: replace(each, root=folder / name) for name, each in self.task.folders.items()}
        options = replace(self.task.options, **moved)
        return replace(self.task, path=folder / "model" / self.task.path, options=options)


def pictures_of(folder: Folder) -> Files:
    return _read(dict(zip(folder.names, folder.paths, strict=True)))


def _read(paths: dict[str, Path]) -> Files:
    try:
        return {name: path.read_bytes() for name, path in paths.items()}
    except OSError as error:
        raise unreadable(error) from error
