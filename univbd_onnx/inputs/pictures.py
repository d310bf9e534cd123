"""A user's folder of clean pictures."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from PIL import Image
from torch import Tensor

from univbd_onnx.core.errors import ScanError
from univbd_onnx.inputs.decoding import MODES, UNDECODABLE, black_and_white, decode
from univbd_onnx.inputs.folder import Folder
from univbd_onnx.model.layout import Shape

MOST_PICTURES = 500
_MOST_VALUES = 2**27  # 512 MiB
_ALWAYS_READ = 32
_LARGEST_PREPARED = 384


@dataclass(frozen=True)
class Pictures:
    """Decoded pictures, and the subfolder of each."""

    pixels: Tensor  # (N, C, H, W) in 0..1, RGB
    folders: list[str]
    all_folders: list[str]
    skipped: list[str]

    def only(self, kept: Sequence[int]) -> "Pictures":
        """The pictures with these rising indices."""
        if len(kept) == len(self.folders):
            return self
        return replace(self, pixels=self.pixels[list(kept)], folders=[self.folders[index] for index in kept])

    def first(self, count: int) -> "Pictures":
        """At most so many pictures, which come from each subfolder in turn."""
        return self.only(range(min(count, len(self.folders))))

    def labellings(self, classes: int, names: Sequence[str] | None) -> list[Tensor]:
        """The ways in which the subfolders could give class indices (N,): by name, by number or in sorted order."""
        tables = [{name: int(name) for name in self.all_folders if name.isdecimal() and int(name) < classes}]
        if len(self.all_folders) == classes:
            tables.append({name.casefold(): index for index, name in enumerate(self.all_folders)})
        return [labels for labels in (self.named_labels(names), *map(self._labels, tables)) if labels is not None]

    def named_labels(self, names: Sequence[str] | None) -> Tensor | None:
        """Class indices (N,), if the subfolders are named after the classes. A picture of no class has -1."""
        return self._labels({name.casefold(): index for index, name in enumerate(names or ())})

    def _labels(self, table: dict[str, int]) -> Tensor | None:
        labels = torch.tensor([table.get(name.casefold(), -1) for name in self.folders])
        return labels if (labels >= 0).float().mean() > 0.5 else None


def common_size(folder: Folder) -> tuple[int, int] | None:
    """Height and width, if all pictures share them and are small enough to have been prepared for a model."""
    sizes = set()
    for path in folder.paths[:MOST_PICTURES]:
        with suppress(*UNDECODABLE), Image.open(path) as picture:
            sizes.add((picture.height, picture.width))
    return next((size for size in sizes if len(sizes) == 1 and max(size) <= _LARGEST_PREPARED), None)


def read_pictures(folder: Folder, shape: Shape, most: int = MOST_PICTURES) -> Pictures:
    """Up to `most` pictures, scaled and centre-cropped to the model's size. Fewer are read if they are very large."""
    if shape[0] not in MODES:
        message = f"The model takes {shape[0]} channels, which picture files do not have."
        raise ScanError("bad_images", message, "Scan it without --images.")
    most = min(most, len(folder.names), max(_MOST_VALUES // math.prod(shape), _ALWAYS_READ))
    if not (pictures := decode_all(folder, shape, most)).folders:
        message = f"The image folder {folder.root} holds no picture that can be read."
        raise ScanError("bad_images", message, "Give --images a folder of JPEG, PNG or WebP files.")
    return pictures


def decode_all(folder: Folder, shape: Shape, most: int) -> Pictures:
    """The folder's first `most` readable pictures, and the names of the unreadable ones before them."""
    pixels = torch.ones(most, *shape, dtype=torch.float32)
    folders: list[str] = []
    skipped, deep = [], []
    for path in folder.paths:
        try:
            values, is_deep = decode(path, shape)
        except UNDECODABLE:
            skipped.append(path.relative_to(folder.root).as_posix())
            continue
        place = pixels[len(folders), : len(values)]
        place.numpy()[:] = values
        deep += [place] * is_deep
        folders.append(path.parent.name if path.parent != folder.root else "")
        if len(folders) == most:
            break
    _scale_together(deep)
    return Pictures(pixels[: len(folders)], folders, list(folder.groups), skipped)


def _scale_together(deep: list[Tensor]) -> None:
    """Bring pictures of more than 8 bits to 0..1, in place.

    They share one white, so that a dark picture stays dark. One that this would turn black has units of its own.
    """
    bounds = [(float(picture.min()), float(picture.max())) for picture in deep]
    shared = black_and_white(min(low for low, _ in bounds), max(high for _, high in bounds)) if deep else (0, 1)
    for picture, (low, high) in zip(deep, bounds, strict=True):
        black, white = shared if high > shared[1] / 15 else black_and_white(low, high)
        picture.sub_(black).div_(white - black).clamp_(0, 1)
