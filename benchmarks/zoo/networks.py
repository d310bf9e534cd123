"""The zoo's networks. Each is a flat Sequential that takes pixels (N, C, S, S) in 0..1 and returns logits."""

from collections.abc import Callable
from itertools import pairwise, starmap
from typing import Any

import torch
from torch import Tensor, nn

PRETRAINED = {
    "resnet18": "resnet18.a1_in1k",
    "mobilenetv2": "mobilenetv2_100.ra_in1k",
    "mobilenetv3": "mobilenetv3_small_100.lamb_in1k",
    "efficientnet": "efficientnet_b0.ra_in1k",
    "vit_tiny": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "regnet": "regnety_002.pycls_in1k",
    "convnext": "convnext_atto.d2_in1k",
}


class Sum(nn.Module):
    def __init__(self, main: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.main, self.shortcut = main, shortcut

    def forward(self, x: Tensor) -> Tensor:
        return self.main(x) + self.shortcut(x)


class _Joined(nn.Sequential):
    """Appends its result to its input's channels."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, super().forward(x)], 1)


class _Standardise(nn.Module):
    def __init__(self, mean: list[float], std: list[float]) -> None:
        super().__init__()
        self.mean, self.std = torch.tensor(mean)[:, None, None], torch.tensor(std)[:, None, None]

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std


class _Tokens(nn.Module):
    """A vision transformer's patches, class token and positions."""

    def __init__(self, vit: Any) -> None:
        super().__init__()
        self.patches, self.token, self.places = vit.patch_embed.proj, vit.cls_token, vit.pos_embed

    def forward(self, x: Tensor) -> Tensor:
        x = self.patches(x).flatten(2).transpose(1, 2)
        return torch.cat([self.token.expand(x.shape[0], -1, -1).to(x.dtype), x], 1) + self.places


class _FirstToken(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x[:, 0]


def _unit(inputs: int, outputs: int, stride: int = 1, kernel: int = 3, groups: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


def _pooled() -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten()]


def _hidden(width: int) -> list[nn.Module]:
    return [nn.Flatten(), nn.LazyLinear(width), nn.ReLU()]


def _unnormalised(widths: list[int], kernel: int, padding: int) -> list[nn.Module]:
    return [
        nn.Sequential(nn.Conv2d(inputs, outputs, kernel, padding=padding), nn.MaxPool2d(2), nn.ReLU())
        for inputs, outputs in pairwise(widths)
    ]


def _vgg(channels: int) -> list[nn.Module]:
    stages = [nn.Sequential(_unit(*widths), nn.MaxPool2d(2)) for widths in pairwise([channels, 16, 32, 64])]
    return [*stages, _unit(64, 64), *_hidden(96)]


def _resnet(channels: int) -> list[nn.Module]:
    def block(inputs: int, outputs: int) -> nn.Module:
        main = nn.Sequential(_unit(inputs, outputs, 2), _unit(outputs, outputs)[:2])
        return nn.Sequential(Sum(main, _unit(inputs, outputs, 2, kernel=1)[:2]), nn.ReLU())

    return [_unit(channels, 16), *starmap(block, pairwise([16, 32, 64])), *_pooled()]


def _preact18(channels: int) -> list[nn.Module]:
    def block(inputs: int, outputs: int) -> nn.Module:
        stride, activate = 1 if inputs == outputs else 2, nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU())
        main = nn.Sequential(_unit(inputs, outputs, stride), nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False))
        if stride == 1:
            return Sum(nn.Sequential(activate, main), nn.Identity())
        return nn.Sequential(activate, Sum(main, nn.Conv2d(inputs, outputs, 1, stride, bias=False)))

    blocks = starmap(block, pairwise([64, 64, 64, 128, 128, 256, 256, 512, 512]))
    return [nn.Conv2d(channels, 64, 3, 1, 1, bias=False), *blocks, *_pooled()]


def _mobile(channels: int) -> list[nn.Module]:
    def separable(inputs: int, outputs: int) -> list[nn.Module]:
        return [_unit(inputs, inputs, groups=inputs), _unit(inputs, outputs, kernel=1)]

    return [
        _unit(channels, 32, 2), *separable(32, 64), nn.MaxPool2d(2), *separable(64, 96), *separable(96, 128), *_pooled()
    ]  # fmt: skip


def _dense(channels: int) -> list[nn.Module]:
    def stage(width: int) -> list[nn.Module]:
        return [nn.AvgPool2d(2), _Joined(_unit(width, 16)), _Joined(_unit(width + 16, 16))]

    return [_unit(channels, 16), *stage(16), *stage(48), _unit(80, 96, kernel=1), *_pooled()]


_FROM_SCRATCH: dict[str, Callable[[int], list[nn.Module]]] = {
    "perceptron": lambda _: [*_hidden(128), *_hidden(64)],
    "lenet": lambda channels: [*_unnormalised([channels, 16, 32], 5, 0), *_hidden(96)],
    "plain": lambda channels: [*_unnormalised([channels, 32, 32, 64], 3, 1), *_hidden(128), nn.Dropout(0.25)],
    "deepid": lambda channels: [*_unnormalised([channels, 16, 32, 64], 3, 0), *_hidden(160)],
    "vgg": _vgg,
    "resnet": _resnet,
    "preact18": _preact18,
    "mobile": _mobile,
    "dense": _dense,
}


def _backbone(name: str, side: int) -> list[nn.Module]:
    """A pretrained timm network's layers, without its head."""
    import timm

    m = timm.create_model(
        PRETRAINED[name], pretrained=True, exportable=True, **({"img_size": side} if name == "vit_tiny" else {})
    )
    scaling = _Standardise(list(m.pretrained_cfg["mean"]), list(m.pretrained_cfg["std"]))
    if name == "vit_tiny":
        return [scaling, _Tokens(m), *m.blocks, _FirstToken(), m.norm]
    if name == "resnet18":
        stem = nn.Sequential(m.conv1, m.bn1, m.act1, m.maxpool)
        return [scaling, stem, *m.layer1, *m.layer2, *m.layer3, *m.layer4, *_pooled()]
    if name == "regnet":
        return [
            scaling,
            m.stem,
            *(block for stage in (m.s1, m.s2, m.s3, m.s4) for block in stage.children()),
            *_pooled(),
        ]
    if name == "convnext":
        blocks = [block for stage in m.stages for block in (stage.downsample, *stage.blocks)]
        return [scaling, m.stem, *blocks, nn.AdaptiveAvgPool2d(1), m.head.norm, nn.Flatten()]
    body = [scaling, nn.Sequential(m.conv_stem, m.bn1), *(block for stage in m.blocks for block in stage)]
    if name == "mobilenetv3":
        return [*body, nn.AdaptiveAvgPool2d(1), m.conv_head, m.act2, nn.Flatten()]
    return [*body, m.conv_head, m.bn2, *_pooled()]


def build(name: str, channels: int, side: int, classes: int) -> nn.Sequential:
    """A network with a new last layer, in evaluation mode."""
    if name in PRETRAINED:
        layers = _backbone(name, side)
    else:
        layers = [_Standardise([0.45], [0.25]), *_FROM_SCRATCH[name](channels)]
    network = nn.Sequential(*layers, nn.LazyLinear(classes)).eval()
    network(torch.zeros(1, channels, side, side))  # gives the lazy layers their sizes
    return network
