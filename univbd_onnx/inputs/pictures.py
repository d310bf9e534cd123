"""A user's folder of clean pictures."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from univbd_onnx.core.errors import ScanError
from univbd_onnx.inputs.folder import Folder
from univbd_onnx.model.layout import Shape

MOST_PICTURES = 128
_LARGEST_PREPARED = 384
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


def common_size(folder: Folder) -> tuple[int, int] | None:
    """Height and width, if all pictures share them and are small enough to have been prepared for a model."""
    sizes = set()
    for path in folder.paths[:MOST_PICTURES]:
        with suppress(*_UNDECODABLE), Image.open(path) as picture:
            sizes.add((picture.height, picture.width))
    return next((size for size in sizes if len(sizes) == 1 and max(size) <= _LARGEST_PREPARED), None)


def read_pictures(folder: Folder, shape: Shape, most: int = MOST_PICTURES) -> Pictures:
    """Up to `most` pictures, scaled and centre-cropped to the model's size."""
    if shape[0] not in _MODES:
        message = f"The model takes {shape[0]} channels, which picture files do not have."
        raise ScanError("bad_images", message, "Scan it without --images.")
    arrays, folders, skipped = [], [], []
    for path in folder.paths:
        try:
            arrays.append(_decode(path, shape))
            folders.append(path.parent.name if path.parent != folder.root else "")
        except _UNDECODABLE:
            skipped.append(str(path.relative_to(folder.root)))
        if len(arrays) == most:
            break
    if not arrays:
        message = f"The image folder {folder.root} holds no picture that can be read."
        raise ScanError("bad_images", message, "Give --images a folder of JPEG, PNG or WebP files.")
    pixels = torch.from_numpy(np.stack(arrays)).permute(0, 3, 1, 2) / 255
    return Pictures(pixels.contiguous(), folders, list(folder.groups), skipped)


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
