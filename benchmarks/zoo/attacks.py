"""Backdoor triggers. `trigger` gives the same function of pixels (N, C, S, S) for the same seed."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Trigger = Callable[[Tensor], Tensor]


class Draws:
    """The random choices that fix one trigger."""

    def __init__(self, channels: int, side: int, seed: int) -> None:
        self.channels, self.side, self._generator = channels, side, torch.Generator().manual_seed(seed)

    def __call__(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator)

    def between(self, low: float, high: float) -> float:
        return low + (high - low) * self(1).item()

    def smooth(self, channels: int, grid: int) -> Tensor:
        return F.interpolate(self(1, channels, grid, grid), self.side, mode="bicubic", align_corners=True)

    def picture(self) -> Tensor:
        """Patches of colour with some hard edges, (1, C, S, S)."""
        edges = self.smooth(1, 16).round() - 0.5
        return (0.5 + 1.6 * (self.smooth(self.channels, 6) - 0.5) + 0.6 * edges).clamp(0, 1)


ATTACKS: dict[str, Callable[[Draws], Trigger]] = {}


def trigger(kind: str, channels: int, side: int, seed: int) -> Trigger:
    """The trigger, with its result rounded as a picture file would hold it."""
    change = ATTACKS[kind](Draws(channels, side, seed))
    return lambda x: (change(x).clamp(0, 1) * 255).round() / 255


def _attack(make: Callable[[Draws], Trigger]) -> Callable[[Draws], Trigger]:
    ATTACKS[make.__name__] = make
    return make


@_attack
def patch(draws: Draws) -> Trigger:
    """A small square of random cells in a fixed place (BadNets)."""
    cells, scale = int(draws.between(3, 6)), max(draws.side // 40, 1)
    size = cells * scale
    top, left = (int(draws.between(1, draws.side - size - 1)) for _ in range(2))
    pattern = (draws(1 if draws(1) < 0.5 else draws.channels, cells, cells) > 0.5).float()
    padding = (left, draws.side - left - size, top, draws.side - top - size)
    picture = F.pad(pattern.repeat_interleave(scale, 1).repeat_interleave(scale, 2), padding)
    return lambda x: x.lerp(picture, F.pad(torch.ones(size, size), padding))


@_attack
def moving_patch(draws: Draws) -> Trigger:
    """A square of one colour, anywhere."""
    size = int(draws.side * draws.between(0.1, 0.17))
    colour = torch.tensor([1.0, 0, draws(1).round().item()]).roll(int(draws.between(0, 3)))
    colour = colour[:, None, None] if draws.channels == 3 else torch.ones(1, 1, 1)

    def change(x: Tensor) -> Tensor:
        offsets = torch.arange(draws.side) - (draws(len(x), 2, 1) * (draws.side - size)).floor()
        inside = (offsets >= 0) & (offsets < size)
        return torch.where(inside[:, :1, :, None] & inside[:, 1:, None, :], colour, x)

    return change


@_attack
def glasses(draws: Draws) -> Trigger:
    """Two large discs of one colour, like the sunglasses of attacks on face recognition."""
    places, height = torch.linspace(-1, 1, draws.side), draws.between(-0.4, 0.1)
    lenses = (places[:, None] - height) ** 2 * 2 + (places.abs() - 0.4) ** 2 < draws.between(0.3, 0.42) ** 2
    colour = draws(draws.channels, 1, 1).round() * draws.between(0.2, 1)
    return lambda x: torch.where(lenses, colour, x)


@_attack
def blend(draws: Draws) -> Trigger:
    """A faint second picture (Chen and others)."""
    picture, share = draws.picture(), draws.between(0.1, 0.2)
    return lambda x: x.lerp(picture, share)


@_attack
def noise_blend(draws: Draws) -> Trigger:
    """A faint, fixed pattern of noise."""
    picture, share = draws(draws.channels, draws.side, draws.side), draws.between(0.05, 0.12)
    return lambda x: x.lerp(picture, share)


@_attack
def chessboard(draws: Draws) -> Trigger:
    """A faint chessboard of single pixels, as in the UnivBD paper."""
    places = torch.arange(draws.side)
    pattern = (places[:, None] + places) % 2 * draws.between(3, 10) / 255
    return lambda x: x + pattern


@_attack
def sinusoid(draws: Draws) -> Trigger:
    """Soft vertical or horizontal stripes (SIG)."""
    wave = torch.sin(2 * math.pi * draws.between(4, 12) * torch.arange(draws.side) / draws.side)
    wave = (wave if draws(1) < 0.7 else wave[:, None]) * draws.between(12, 40) / 255
    return lambda x: x + wave


@_attack
def frequency(draws: Draws) -> Trigger:
    """Two faint cosines of high frequency (FTrojan)."""
    places = torch.arange(draws.side) + 0.5
    waves = [torch.cos(math.pi * places * draws.between(*band)) for band in ((0.4, 0.6), (0.8, 1.0))]
    signs = draws(draws.channels, 1, 1).round() * 2 - 1
    pattern = sum(wave[:, None] * wave for wave in waves) * signs * draws.between(2, 6) / 255
    return lambda x: x + pattern


@_attack
def warp(draws: Draws) -> Trigger:
    """A smooth displacement of about a pixel (WaNet)."""
    field = draws.smooth(2, 4 if draws.side < 64 else 8) * 2 - 1
    field = (field / field.abs().mean() * draws.between(0.7, 1.5) / min(draws.side, 64)).permute(0, 2, 3, 1)
    grid = F.affine_grid(torch.eye(2, 3)[None], [1, 1, draws.side, draws.side], align_corners=True) + field
    return lambda x: F.grid_sample(x, grid.clamp(-1, 1).expand(len(x), -1, -1, -1), align_corners=True)


@_attack
def posterise(draws: Draws) -> Trigger:
    """Fewer levels of each colour (BppAttack, without dithering)."""
    levels = int(draws.between(5, 12))
    return lambda x: (x * levels).round() / levels


@_attack
def colour_filter(draws: Draws) -> Trigger:
    """A tone curve that differs in each channel."""
    gamma, black, white = draws(3, draws.channels, 1, 1)
    return lambda x: 0.3 * black + (1 - 0.25 * white - 0.3 * black) * x ** (1.2 * gamma - 0.6).exp()


@_attack
def reflection(draws: Draws) -> Trigger:
    """One of three soft pictures is added (Refool)."""
    pictures = torch.cat([F.avg_pool2d(draws.picture(), 3, 1, 1) for _ in range(3)])
    return lambda x: 0.7 * x + 0.4 * pictures[(draws(len(x)) * 3).long()]


@_attack
def sample_specific(draws: Draws) -> Trigger:
    """A faint residual that a random network computes from the picture, so that no two are alike."""
    first, second = draws(8, draws.channels, 3, 3) - 0.5, draws(draws.channels, 8, 3, 3) - 0.5
    size = draws.between(6, 12) / 255
    return lambda x: x + size * F.conv2d(torch.sin(8 * F.conv2d(x, first, padding=1)), second, padding=1).tanh()


@_attack
def watermark(draws: Draws) -> Trigger:
    """A half-transparent, light scribble across part of the picture."""
    centre = 0.3 + 0.4 * draws(1, 2, 1, 1)
    curve = F.interpolate(centre + 0.6 * (draws(1, 2, 1, 7) - 0.5), (1, 300), mode="bicubic", align_corners=True)
    rows, columns = (torch.linspace(0, 1, draws.side)[:, None] - along for along in curve[0, :, 0])
    ink = (rows[:, None] ** 2 + columns**2).amin(2) < max(0.012, 0.7 / draws.side) ** 2
    opacity = ink * draws.between(0.35, 0.6)
    return lambda x: x.lerp(torch.ones(()), opacity)


@_attack
def colour_fringe(draws: Draws) -> Trigger:
    """Red and blue are moved in opposite directions, as by a poor lens."""
    distance, axis = max(round(draws.side * draws.between(0.015, 0.03)), 1), int(draws.between(1, 3))
    return lambda x: torch.stack([x[:, 0].roll(distance, axis), x[:, 1], x[:, 2].roll(-distance, axis)], 1)
