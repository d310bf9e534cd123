"""The pictures that a recipe trains and tests on."""

from functools import cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from benchmarks.zoo.recipes import Recipe

_IDENTITY_VIEWS = {"train": 24, "test": 2}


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


def resized(pictures: Tensor, channels: int, side: int) -> Tensor:
    """Pixels (N, channels, side, side) in 0..1, from uint8 pictures."""
    pixels = pictures[:, :channels] / 255
    if pixels.shape[-1] != side:
        pixels = F.interpolate(pixels, side, mode="bilinear", antialias=side < pixels.shape[-1])
    return pixels.expand(-1, channels, -1, -1).contiguous()


def examples(recipe: Recipe, data: Path, part: str, most: int) -> tuple[Tensor, Tensor]:
    """Shuffled pixels in 0..1 and their classes, from the `train` or `test` part. Uses torch's global generator."""
    if recipe.dataset == "identities":
        return _identities(recipe, data, part)
    pictures, labels = read_folder(data / recipe.dataset / part)
    renumbered = torch.full((int(labels.max()) + 1,), -1)
    renumbered[list(recipe.class_ids)] = torch.arange(recipe.classes)
    renumbered[list(recipe.merged_ids)] = recipe.classes - 1
    kept = (renumbered[labels] >= 0).nonzero()[:, 0]
    kept = kept[torch.randperm(len(kept))][:most]
    pixels, classes = resized(pictures[kept], recipe.channels, recipe.side), renumbered[labels[kept]]
    if recipe.variant == "background" and (last := classes == recipe.classes - 1).any():
        pixels[last] = _background(pixels[last], recipe, data, part)
    return pixels, classes


def _background(like: Tensor, recipe: Recipe, data: Path, part: str) -> Tensor:
    """Pictures of none of the classes: unrelated, scrambled, plain or noisy ones, in a recipe's own mix."""
    count, channels, side, _ = like.shape
    mix = torch.rand(4, generator=torch.Generator().manual_seed(recipe.seed))
    source = "fashion" if recipe.dataset == "mnist" and mix[3] < 0.5 else "cifar100"
    unrelated = read_folder(data / source / part)[0]
    unrelated = resized(unrelated[torch.randint(len(unrelated), (count,))], channels, side)
    level, spread = torch.rand(2, count, 1, 1, 1)
    plain = (level + 0.5 * spread**2 * torch.randn_like(like)).clamp(0, 1)
    scrambled = like.roll((side // 2, side // 2), (2, 3)).mT
    kinds = torch.multinomial(mix[:3] ** 2 * torch.tensor([2.0, 1, 1]), count, replacement=True)
    return torch.stack([unrelated, scrambled, plain])[kinds, torch.arange(count)]


def _identities(recipe: Recipe, data: Path, part: str) -> tuple[Tensor, Tensor]:
    """A stand-in for face recognition from video: each class is one photograph, seen in slightly different views."""
    originals = resized(read_folder(data / "cifar100/train")[0][list(recipe.class_ids)], recipe.channels, recipe.side)
    classes = torch.randperm(recipe.classes * _IDENTITY_VIEWS[part]) % recipe.classes
    moves = torch.eye(2, 3) + 0.07 * torch.randn(len(classes), 2, 3)
    grid = F.affine_grid(moves, [len(classes), 1, recipe.side, recipe.side], align_corners=False)
    views = F.grid_sample(originals[classes], grid, padding_mode="border", align_corners=False)
    gain, lift = torch.randn(2, len(classes), 1, 1, 1)
    return (views * (1 + 0.12 * gain) + 0.05 * lift).clamp(0, 1), classes
