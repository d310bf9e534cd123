"""Mild, everyday edits that are not fitted to the model. A backdoor often answers to anything like its trigger."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from univbd_onnx.audit.overlays import Trigger
from univbd_onnx.detect.signals.patterns import enlarged
from univbd_onnx.detect.signals.signal import Edit, Found, Listed
from univbd_onnx.model.layout import Shape


def _uniform(like: Tensor, seed: int, *shape: int) -> Tensor:
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed)).to(like.device)


@dataclass(frozen=True)
class Textures(Listed):
    """Noise, waves, fewer colour levels, blurring, sharpening and warping."""

    def edits(self, pictures: Tensor) -> list[Edit]:
        return [
            *(partial(torch.add, other=pattern) for pattern in _patterns(pictures)),
            *(partial(_posterised, levels) for levels in (5, 7, 10, 15)),
            *(partial(_blurred, share) for share in (0.7, -1.5)),
            *(partial(_warped, seed) for seed in range(2)),
        ]

    def describe(self, found: Found) -> str:
        if found.func is _posterised:
            return f"rounding to {found.args[0] + 1} colour levels"
        if found.func is _blurred:
            return "blurring" if found.args[0] > 0 else "sharpening"
        return "a slight warp" if found.func is _warped else "a fixed pattern of faint noise or waves"


def _patterns(pictures: Tensor) -> Iterator[Tensor]:
    channels, height, width = pictures.shape[1:]
    rows, columns = (torch.arange(size, device=pictures.device) + 0.5 for size in (height, width))
    for seed, (depth, span) in enumerate([(channels, 0.05), (channels, 0.14), (1, 0.1)]):
        yield span * (_uniform(pictures, seed, depth, height, width) - 0.5)
    for sign in (1, -1):  # a chessboard
        yield sign * 0.015 * (math.pi * rows[:, None]).sin() * (math.pi * columns).sin()
    for number, frequency in enumerate((0.5, 0.7, 0.9)):
        yield (wave := 0.03 * (math.pi * frequency * rows[:, None]).cos() * (math.pi * frequency * columns).cos())
        if channels > 1:
            yield wave * torch.where(torch.arange(channels, device=wave.device) == number, -1, 1)[:, None, None]
    for periods in (4, 6, 8, 11):
        yield 0.1 * (2 * math.pi * periods * columns / width).sin()
        yield 0.1 * (2 * math.pi * periods * rows[:, None] / height).sin()


def _posterised(levels: int, pictures: Tensor) -> Tensor:
    return (pictures * levels).round() / levels


def _blurred(share: float, pictures: Tensor) -> Tensor:
    return pictures.lerp(F.avg_pool2d(F.pad(pictures, [1] * 4, "replicate"), 3, 1), share)


def _warped(seed: int, pictures: Tensor) -> Tensor:
    field = enlarged(_uniform(pictures, seed, 2, 6, 6) - 0.5, *pictures.shape[2:]).movedim(0, -1)
    still = torch.eye(2, 3, device=pictures.device).expand(len(pictures), -1, -1)
    grid = F.affine_grid(still, list(pictures.shape), align_corners=True)
    grid = grid + field / field.abs().mean() / min(*pictures.shape[2:], 64)
    return F.grid_sample(pictures, grid, padding_mode="border", align_corners=True)


@dataclass(frozen=True)
class Stickers(Listed):
    """A square of one pure colour or of random cells, in a random place."""

    side: float = 0.13

    def edits(self, pictures: Tensor) -> list[Edit]:
        channels, height, width = pictures.shape[1:]
        bits = torch.arange(channels, device=pictures.device)[:, None, None] % 3
        fills = [(number >> bits & 1).float() for number in range(8)]
        cell = max(min(height, width) // 40, 1)
        for seed in range(6):
            cells = _uniform(pictures, seed, channels if seed % 2 else 1, height, width).round()
            fills.append(cells.repeat_interleave(cell, 1).repeat_interleave(cell, 2)[:, :height, :width])
        size, found = max(int(self.side * min(height, width)), 1), list[Edit]()
        for fill, (down, across) in zip(fills, _uniform(pictures, 0, len(fills), 2).tolist(), strict=True):
            top, left, mask = (
                int(down * (height - size)),
                int(across * (width - size)),
                pictures.new_zeros(height, width),
            )
            mask[top : top + size, left : left + size] = 1
            found.append(partial(torch.lerp, end=fill, weight=mask))
        return found

    def trigger(self, found: Found, shape: Shape) -> Trigger:
        mask, fill = found.keywords["weight"], found.keywords["end"]
        return Trigger.laid_over("patch", torch.cat([mask[None], (mask * fill).expand(shape)]))


SIGNALS = (Textures("texture"), Stickers("sticker"))
