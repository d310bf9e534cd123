"""The listing of a user's folder of clean pictures or training files. Does not import torch."""

import itertools
import os
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

from univbd_onnx.core.errors import ScanError

_MOST_FILES = 1024  # twice as many as any scan uses, since some may be unreadable
SAMPLED_FILES = 3000  # the training files that a scan reads
_HIDDEN = (".", "__MACOSX")
_SUFFIXES = {
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".pnm",
    ".pfm", ".avif",
}  # fmt: skip


@dataclass(frozen=True)
class Folder:
    """The only files that a command may read, in the order in which it reads them."""

    root: Path
    names: tuple[str, ...]  # relative to the root
    groups: tuple[str, ...]  # the names of all subfolders with pictures, sorted
    listed: int = 0  # the training files that were found, of which `names` may be a sample

    def __fspath__(self) -> str:
        return str(self.root)

    @property
    def paths(self) -> list[Path]:
        return [self.root / name for name in self.names]

    @property
    def scanned(self) -> "Folder":
        """The part that decides a scan."""
        return replace(self, names=self.names[:SAMPLED_FILES])

    @classmethod
    def at(cls, place: str | PathLike[str]) -> "Folder":
        """List a folder of clean pictures, unless it has been. The order takes from each subfolder in turn."""
        if isinstance(place, cls):
            return place
        root, groups = Path(place), dict[str, list[Path]]()
        if not root.is_dir():
            raise ScanError("bad_images", f"The image folder {root} does not exist.", "Check --images.")
        for path in sorted(_pictures_under(root)):
            groups.setdefault(path.parent.name if path.parent != root else "", []).append(path)
        rng = random.Random(0)
        mixed = [rng.sample(group, len(group)) for group in rng.sample(list(groups.values()), len(groups))]
        paths = [path for turn in itertools.zip_longest(*mixed) for path in turn if path][:_MOST_FILES]
        return cls(
            root, tuple(path.relative_to(root).as_posix() for path in paths), tuple(sorted(groups.keys() - {""}))
        )

    @classmethod
    def of_training(cls, place: str | PathLike[str]) -> "Folder":
        """List a folder of training files, unless it has been. The order is random, so the first are a fair sample."""
        if isinstance(place, cls):
            return place
        if not (root := Path(place)).is_dir():
            raise ScanError("bad_data", f"The folder of training files {root} does not exist.", "Check --data.")
        if not (names := sorted(path.relative_to(root).as_posix() for path in _pictures_under(root))):
            message = f"The folder of training files {root} holds no picture."
            raise ScanError("bad_data", message, "Give --data a folder of JPEG, PNG or WebP files.")
        random.Random(0).shuffle(names)
        return cls(root, tuple(names), (), len(names))


LISTINGS = {"images": Folder.at, "data": Folder.of_training}  # by the setting that names the folder


def _pictures_under(root: Path) -> Iterator[Path]:
    """Picture files that are not hidden. Links are followed at any depth, unless they lead back up the tree."""
    seen = set()
    for place, folders, files in os.walk(root, followlinks=True):
        here = Path(place).resolve()
        seen.add(here)
        targets = {name: Path(os.path.realpath(here / name)) for name in sorted(folders)}
        folders[:] = [
            name
            for name, target in targets.items()
            if not (name.startswith(_HIDDEN) or target in seen or root.resolve().is_relative_to(target))
        ]
        paths = (Path(place, name) for name in files if not name.startswith(_HIDDEN))
        yield from (path for path in paths if path.suffix.lower() in _SUFFIXES and path.is_file())
