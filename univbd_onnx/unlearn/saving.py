"""Where the repaired copy goes, and writing it there without touching the original."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

from onnx import ModelProto

from univbd_onnx.core.errors import ScanError
from univbd_onnx.files.storage import locate, locations, tensors_of
from univbd_onnx.files.writing import write_atomically


class Destination:
    """The copy's path, and a file of its own beside it for each of the original's external data files."""

    def __init__(self, path: Path, original: Path, proto: ModelProto) -> None:
        """Raises ScanError if the copy cannot be written there, or would replace a part of the original."""
        self.path, names = path, locations(proto)
        self._sources = {name: locate(name, original) for name in names}
        self._renamed = {
            name: f"{path.name}.{number}.data" if len(names) > 1 else f"{path.name}.data"
            for number, name in enumerate(names)
        }
        with self._writing():
            for file in (path, *(path.parent / name for name in self._renamed.values())):
                if file.exists() and any(file.samefile(part) for part in (original, *self._sources.values())):
                    raise _bad_save(f"Writing {file} would overwrite the original model or its weights.")
                if file.exists() and not file.is_file():
                    raise _bad_save(f"Cannot write {file}: it is there already, and is not a file.")
            for folder in (path.parent, Path(os.path.realpath(path, strict=path.is_symlink())).parent):
                TemporaryFile(dir=folder).close()

    @contextmanager
    def staged(self, proto: ModelProto) -> Iterator[Path]:
        """The model as a file in a hidden folder, to be checked. It is moved into place unless the block raises."""
        for entry in (entry for tensor in tensors_of(proto) for entry in tensor.external_data):
            if entry.key == "location":
                entry.value = self._renamed.get(entry.value, entry.value)
        content = proto.SerializeToString()
        with self._writing(), TemporaryDirectory(prefix=".univbd-onnx-", dir=self.path.parent) as folder:
            for name, source in self._sources.items():
                shutil.copyfile(source, Path(folder, self._renamed[name]))
            (model := Path(folder, self.path.name)).write_bytes(content)
            yield model
            for name in self._renamed.values():  # the model comes last, so that it never lacks its weights
                Path(folder, name).replace(self.path.parent / name)
            write_atomically(self.path, content)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise _bad_save(f"Cannot write {self.path}: {error.strerror}.") from error


def _bad_save(message: str) -> ScanError:
    return ScanError("bad_save", message, "Give --save a new file's name, in a folder that you can write to.")
