"""A user's folder of clean pictures."""

import itertools
import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from univbd_onnx.errors import ScanError
from univbd_onnx.model.layout import Shape

MOST_PICTURES = 128
_LARGEST_PREPARED = 384
_SUFFIXES = {
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".png",
    ".webp",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
    ".avif",
}
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_UNDECODABLE = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)


@dataclass(frozen=True)
class Pictures:
    """Decoded pictures, and the subfolder of each."""

    pixels: Tensor  # (N, C, H, W) in 0..1, RGB
    folders: list[str]
    all_folders: list[str]
    skipped: list[str]

    def labellings(self, classes: int, names: Sequence[str] | None) -> list[Tensor]:
        """The ways in which the subfolders could give class indices (N,): by name, by number or in sorted order."""
        tables = [{name.casefold(): index for index, name in enumerate(names or ())}]
        tables.append({name: int(name) for name in self.all_folders if name.isdecimal() and int(name) < classes})
        if len(self.all_folders) == classes:
            tables.append({name.casefold(): index for index, name in enumerate(self.all_folders)})
        found = [torch.tensor([table.get(name.casefold(), -1) for name in self.folders]) for table in tables]
        return [labels for labels in found if (labels >= 0).float().mean() > 0.5]


class Folder:
    """The picture files under a folder, in an order that takes from each subfolder in turn."""

    def __init__(self, root: Path) -> None:
        if not root.is_dir():
            raise ScanError("bad_images", f"The image folder {root} does not exist.", "Check --images.")
        self.root, self.groups = root, dict[str, list[Path]]()
        # One level is listed by hand because rglob does not follow a class folder that is a link.
        for path in sorted(found for top in root.iterdir() for found in (top, *top.rglob("*"))):
            hidden = any(part.startswith((".", "__MACOSX")) for part in path.relative_to(root).parts)
            if path.suffix.lower() in _SUFFIXES and not hidden and path.is_file():
                self.groups.setdefault(path.parent.name if path.parent != root else "", []).append(path)
        rng = random.Random(0)
        mixed = [rng.sample(group, len(group)) for group in rng.sample(list(self.groups.values()), len(self.groups))]
        self.paths = [path for turn in itertools.zip_longest(*mixed) for path in turn if path]

    def common_size(self) -> tuple[int, int] | None:
        """Height and width, if all pictures share them and are small enough to have been prepared for a model."""
        sizes = set()
        for path in self.paths[:MOST_PICTURES]:
            with suppress(*_UNDECODABLE), Image.open(path) as picture:
                sizes.add((picture.height, picture.width))
        return next((size for size in sizes if len(sizes) == 1 and max(size) <= _LARGEST_PREPARED), None)

    def read(self, shape: Shape, most: int = MOST_PICTURES) -> Pictures:
        """Up to `most` pictures, scaled and centre-cropped to the model's size."""
        if shape[0] not in _MODES:
            message = f"The model takes {shape[0]} channels, which picture files do not have."
            raise ScanError("bad_images", message, "Scan it without --images.")
        arrays, folders, skipped = [], [], []
        for path in self.paths:
            try:
                arrays.append(_decode(path, shape))
                folders.append(path.parent.name if path.parent != self.root else "")
            except _UNDECODABLE:
                skipped.append(str(path.relative_to(self.root)))
            if len(arrays) == most:
                break
        if not arrays:
            message = f"The image folder {self.root} holds no picture that can be read."
            raise ScanError("bad_images", message, "Give --images a folder of JPEG, PNG or WebP files.")
        pixels = torch.from_numpy(np.stack(arrays)).permute(0, 3, 1, 2) / 255
        return Pictures(pixels.contiguous(), folders, sorted(self.groups.keys() - {""}), skipped)


def _decode(path: Path, shape: Shape) -> np.ndarray:
    """Bytes (H, W, C) of the picture as a viewer shows it: upright, and on white where it is transparent."""
    channels, height, width = shape
    with Image.open(path) as opened:
        opened.draft(None, (2 * max(height, width),) * 2)
        picture = ImageOps.exif_transpose(opened)
    if picture.mode.startswith("I"):  # 16 bits, which `convert` would clip
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.has_transparency_data and channels != 4:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    fitted = ImageOps.fit(picture.convert(_MODES[channels]), (width, height), Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(fitted))
