"""Image folders as tensors."""

from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor


@cache
def read_folder(folder: Path) -> tuple[Tensor, Tensor]:
    """Pixels (N, C, H, W) as uint8 and labels (N,) from `folder/CLASS/*`."""
    pictures, labels = [], []
    for label, members in enumerate(sorted(folder.iterdir())):
        for path in sorted(members.iterdir()):
            with Image.open(path) as picture:
                pictures.append(np.atleast_3d(np.asarray(picture)))
            labels.append(label)
    return torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2), torch.tensor(labels)


def read_classes(folder: Path, kept: list[int]) -> tuple[Tensor, Tensor]:
    """Pixels in 0..1 of the classes in `kept`, relabelled by their position in it."""
    pixels, labels = read_folder(folder)
    member, position = (labels[:, None] == torch.tensor(kept)).nonzero(as_tuple=True)
    return pixels[member] / 255, position
