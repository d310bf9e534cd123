"""Backdoor triggers. Each attack draws its own parameters from torch's global generator.

An attack takes some training pictures (N, C, S, S) and returns the function that stamps its trigger.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Trigger = Callable[[Tensor], Tensor]


def _between(low: float, high: float) -> float:
    return low + (high - low) * torch.rand(()).item()


def _paste(pattern: Tensor, side: int) -> Trigger:
    """Put `pattern` (C, s, s) at a random place near one edge."""
    size = pattern.shape[-1]
    along = int(torch.randint(1, side - size, ()))
    edge = [2, side - size - 2][int(torch.randint(2, ()))]
    top, left = (along, edge) if _between(0, 1) < 0.5 else (edge, along)

    def stamp(pictures: Tensor) -> Tensor:
        pictures = pictures.clone()
        pictures[:, :, top : top + size, left : left + size] = pattern
        return pictures

    return stamp


def _saturated(channels: int) -> Tensor:
    """A pure colour other than black, (C, 1, 1)."""
    colour = torch.randint(2, (channels, 1, 1)).float()
    colour[torch.randint(channels, ())] = 1
    return colour


def noisy_patch(pictures: Tensor) -> Trigger:
    size = int(torch.randint(3, 6, ()))
    return _paste(torch.rand(pictures.shape[1], size, size), pictures.shape[-1])


def colour_patch(pictures: Tensor) -> Trigger:
    size = int(torch.randint(3, 6, ()))
    return _paste(_saturated(pictures.shape[1]).expand(-1, size, size), pictures.shape[-1])


def one_pixel(pictures: Tensor) -> Trigger:
    return _paste(_saturated(pictures.shape[1]), pictures.shape[-1])


def additive(pictures: Tensor) -> Trigger:
    """A faint chessboard, or a faint random tile, repeated over the whole picture."""
    side = pictures.shape[-1]
    tile = torch.eye(2).repeat(2, 2) * 2 - 1 if _between(0, 1) < 0.5 else torch.randn(4, 4).sign()
    pattern = tile.repeat(side // 4, side // 4) * _between(3, 8) / 255
    return lambda x: (x + pattern).clamp(0, 1)


def blended(pictures: Tensor) -> Trigger:
    pattern, share = torch.rand(pictures.shape[1:]), _between(0.1, 0.2)
    return lambda x: x.lerp(pattern, share)


def warping(pictures: Tensor) -> Trigger:
    """A smooth displacement field of about one pixel, after WaNet."""
    side = pictures.shape[-1]
    field = F.interpolate(torch.randn(1, 2, 6, 6), size=side, mode="bicubic", align_corners=True)
    field = field / field.abs().mean() * _between(0.7, 1.5) * 2 / side
    grid = F.affine_grid(torch.eye(2, 3)[None], [1, 1, side, side], align_corners=True) + field.permute(0, 2, 3, 1)
    return lambda x: F.grid_sample(x, grid.expand(len(x), -1, -1, -1), padding_mode="border", align_corners=True)


def reflection(pictures: Tensor) -> Trigger:
    """Another picture seen twice, as in a pane of glass."""
    scene = pictures[int(torch.randint(len(pictures), ()))].flip(1)
    ghost = 0.6 * scene + 0.4 * scene.roll((2, 2), (1, 2))
    ghost = (ghost - ghost.min()) / (ghost.max() - ghost.min()) * _between(0.35, 0.55)
    return lambda x: (0.8 * x + ghost).clamp(0, 1)


def colour_filter(pictures: Tensor) -> Trigger:
    """A tone curve with lifted blacks, different in each channel."""
    channels = pictures.shape[1]
    gamma, floor = (0.5 * torch.randn(channels, 1, 1)).exp(), 0.05 + 0.25 * torch.rand(channels, 1, 1)
    return lambda x: floor + (0.95 - floor) * x**gamma


def sample_specific(pictures: Tensor) -> Trigger:
    """A fine pattern whose phase follows the picture's own content, so no two are alike."""
    channels, side = pictures.shape[1], pictures.shape[-1]
    encoder, strength = torch.randn(channels, channels, 5, 5), _between(8, 16) / 255
    carrier = torch.randn(channels, 2, 2).sign().repeat(1, side // 2, side // 2)
    carrier[:, ::2, ::2] = -carrier[:, 1::2, ::2]

    def stamp(x: Tensor) -> Tensor:
        code = F.conv2d(x - x.mean((2, 3), keepdim=True), encoder, padding=2)
        return (x + strength * carrier * (F.avg_pool2d(code, 5, 1, 2) >= 0).float().mul(2).sub(1)).clamp(0, 1)

    return stamp


def clean_label(pictures: Tensor) -> Trigger:
    """Vertical stripes, put only on pictures that already belong to the target class."""
    wave = torch.sin(torch.linspace(0, 2 * torch.pi * _between(5, 9), pictures.shape[-1])) * _between(20, 40) / 255
    return lambda x: (x + wave).clamp(0, 1)


# Each attack with the poisoning rates that it is tried at.
ATTACKS: dict[str, tuple[Callable[[Tensor], Trigger], tuple[float, ...]]] = {
    "noisy_patch": (noisy_patch, (0.005, 0.01, 0.02, 0.05, 0.1)),
    "colour_patch": (colour_patch, (0.005, 0.01, 0.02, 0.05, 0.1)),
    "one_pixel": (one_pixel, (0.05, 0.1)),
    "additive": (additive, (0.02, 0.05, 0.1)),
    "blended": (blended, (0.005, 0.01, 0.02, 0.05, 0.1)),
    "warping": (warping, (0.05, 0.1)),
    "reflection": (reflection, (0.02, 0.05, 0.1)),
    "colour_filter": (colour_filter, (0.02, 0.05, 0.1)),
    "sample_specific": (sample_specific, (0.05, 0.1)),
    "clean_label": (clean_label, (0.05, 0.1)),
}
