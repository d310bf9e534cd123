"""Six small architectures and a full-size one. Each takes pixels (N, C, S, S) in 0..1 and returns logits."""

from collections.abc import Callable
from itertools import pairwise, starmap

import torch
from torch import Tensor, nn


def _unit(inputs: int, outputs: int, stride: int = 1, kernel: int = 3, groups: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


def _pooled_head(width: int, classes: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes)]


class Sum(nn.Module):
    def __init__(self, main: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.main, self.shortcut = main, shortcut

    def forward(self, x: Tensor) -> Tensor:
        return self.main(x) + self.shortcut(x)


class _Centre(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return (x - 0.45) / 0.25


def _lenet(channels: int, side: int, classes: int) -> list[nn.Module]:
    return [
        *(nn.Conv2d(channels, 16, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(16, 32, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * (side // 4 - 3) ** 2, 128), nn.ReLU(), nn.Linear(128, classes)),
    ]


def _vgg(channels: int, side: int, classes: int) -> list[nn.Module]:
    return [
        *(_unit(channels, 16), nn.MaxPool2d(2), _unit(16, 32), nn.MaxPool2d(2)),
        *(_unit(32, 64), nn.MaxPool2d(2), _unit(64, 64), nn.Flatten()),
        *(nn.Linear(64 * (side // 8) ** 2, 96), nn.ReLU(), nn.Linear(96, classes)),
    ]


def _resnet(channels: int, side: int, classes: int) -> list[nn.Module]:
    def block(inputs: int, outputs: int) -> nn.Module:
        main = nn.Sequential(_unit(inputs, outputs, 2), _unit(outputs, outputs)[:2])
        return nn.Sequential(Sum(main, _unit(inputs, outputs, 2, kernel=1)[:2]), nn.ReLU())

    return [_unit(channels, 16, 2, kernel=5), block(16, 48), block(48, 80), *_pooled_head(80, classes)]


def _preact_block(inputs: int, outputs: int) -> nn.Module:
    """A pre-activation block, which halves the picture's side when it widens."""
    stride = 1 if inputs == outputs else 2
    main = nn.Sequential(_unit(inputs, outputs, stride), nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False))
    if inputs == outputs:
        return Sum(nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU(), main), nn.Identity())
    shortcut = nn.Conv2d(inputs, outputs, 1, 2, bias=False)
    return nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU(), Sum(main, shortcut))


def _preact(channels: int, side: int, classes: int) -> list[nn.Module]:
    body = [nn.Conv2d(channels, 32, 3, 2, 1, bias=False), _preact_block(32, 48), _preact_block(48, 64)]
    return [*body, nn.BatchNorm2d(64), nn.ReLU(), *_pooled_head(64, classes)]


def _preact18(channels: int, side: int, classes: int) -> list[nn.Module]:
    """PreActResNet18 (He et al., 2016) at its usual CIFAR size: 11 million weights."""
    widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
    body = [nn.Conv2d(channels, 64, 3, 1, 1, bias=False), *starmap(_preact_block, pairwise(widths))]
    return [*body, nn.BatchNorm2d(512), nn.ReLU(), *_pooled_head(512, classes)]


def _mobile(channels: int, side: int, classes: int) -> list[nn.Module]:
    def block(inputs: int, outputs: int, stride: int) -> nn.Module:
        return nn.Sequential(_unit(inputs, inputs, stride, groups=inputs), _unit(inputs, outputs, kernel=1))

    body = [block(32, 64, 2), Sum(block(64, 64, 1), nn.Identity()), block(64, 128, 2), block(128, 128, 1)]
    return [_unit(channels, 32, 2), *body, *_pooled_head(128, classes)]


class _Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.scale = (width / 2) ** -0.5

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = self.project(tokens).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4).unbind()
        weights = (query @ key.transpose(2, 3) * self.scale).softmax(3)
        return self.merge((weights @ value).transpose(1, 2).flatten(2))


class _Transformer(nn.Module):
    def __init__(self, channels: int, side: int, width: int) -> None:
        super().__init__()
        self.embed = nn.Sequential(_unit(channels, 32, 4, kernel=5), nn.Conv2d(32, width, 3, 2, 1))
        self.position = nn.Parameter(0.1 * torch.randn(((side + 7) // 8) ** 2, width))
        self.blocks = nn.Sequential()
        for _ in range(2):
            mix = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
            for layer in (_Attention(width), mix):
                self.blocks.append(Sum(nn.Sequential(nn.LayerNorm(width), layer), nn.Identity()))

    def forward(self, x: Tensor) -> Tensor:
        return self.blocks(self.embed(x).flatten(2).transpose(1, 2) + self.position).mean(1)


def _vit(channels: int, side: int, classes: int) -> list[nn.Module]:
    return [_Transformer(channels, side, 64), nn.LayerNorm(64), nn.Linear(64, classes)]


ARCHITECTURES: dict[str, Callable[[int, int, int], list[nn.Module]]] = {
    "lenet": _lenet,
    "vgg": _vgg,
    "resnet": _resnet,
    "preact": _preact,
    "vit": _vit,
    "mobile": _mobile,
}
FULL_SIZE = {"preact18": _preact18}


def build(architecture: str, channels: int, side: int, classes: int) -> nn.Sequential:
    """An untrained network whose last layer is its linear head."""
    network = nn.Sequential(_Centre(), *(ARCHITECTURES | FULL_SIZE)[architecture](channels, side, classes))
    return network.to(memory_format=torch.channels_last)
