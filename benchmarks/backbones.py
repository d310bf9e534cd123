"""Classifiers of ten classes on pretrained backbones, for timing and for the fit of the input range.

They need timm and the hub, but no data. Each class is one of the package's photographs, seen in random crops.
Only the last layer is fitted.
"""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torchvision import transforms

from benchmarks import conversion
from benchmarks.zoo.training import export, write_pictures
from univbd_onnx.detect.stand_ins import photographs

CLASSES, FITTED_ON, CLEAN = 10, 200, 100
_VIT_NAMES = {  # timm's, and those of Google's checkpoint
    r"^(cls_token)": r"embeddings.\1", "^pos_embed": "embeddings.position_embeddings",
    "^patch_embed.proj": "embeddings.patch_embeddings.projection", "^blocks": "encoder.layer", r"^norm\.": "layernorm.",
    "norm1": "layernorm_before", "norm2": "layernorm_after", "attn.proj": "attention.output.dense",
    "attn.qkv": "attention.attention.{}", "mlp.fc1": "intermediate.dense", "mlp.fc2": "output.dense",
}  # fmt: skip


def _from_timm(name: str, pretrained: bool = True, side: int | None = None) -> nn.Sequential:
    import timm

    size = {"img_size": side} if "patch" in name else {}  # only a transformer is built for one size
    body = timm.create_model(name, pretrained=pretrained, num_classes=0, exportable=True, **size)
    return nn.Sequential(transforms.Normalize(body.pretrained_cfg["mean"], body.pretrained_cfg["std"]), body)


def _vit() -> nn.Sequential:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    network, weights = _from_timm("vit_base_patch16_224", pretrained=False), {}
    stored = load_file(hf_hub_download("google/vit-base-patch16-224", "model.safetensors"))
    for name in network[1].state_dict():
        theirs = name
        for pattern, replacement in _VIT_NAMES.items():
            theirs = re.sub(pattern, replacement, theirs)
        parts = dict.fromkeys(theirs.format(part) for part in ("query", "key", "value"))
        weights[name] = torch.cat([stored[f"vit.{part}"] for part in parts])
    network[1].load_state_dict(weights)
    return network


def _preact() -> nn.Sequential:
    """With random weights, since there are no pretrained ones."""
    return conversion.trained_like(*conversion.MODELS["PreActResNet18"])[0][:-1]


BACKBONES: dict[str, tuple[Callable[[], nn.Sequential], int]] = {
    "PreActResNet18": (_preact, 32),
    "MobileNetV3": (partial(_from_timm, "mobilenetv3_large_100.ra_in1k"), 224),
    "EfficientNet-B0": (partial(_from_timm, "efficientnet_b0.ra_in1k"), 224),
    "ResNet-50": (partial(_from_timm, "resnet50.a1_in1k"), 224),
    "ViT-B": (_vit, 224),
}


@torch.no_grad()
def build(name: str, folder: Path) -> None:
    """Write `model.onnx`, which takes pixels in 0..1, and the pictures `clean/`.

    The name is one of BACKBONES, or that of any timm model, which then takes 128 pixels.
    """
    torch.manual_seed(0)
    make, side = BACKBONES.get(name, (partial(_from_timm, name, side=128), 128))
    body, pixels = make().eval(), photographs(CLEAN + FITTED_ON, (3, side, side))
    labels = torch.arange(len(pixels)) % CLASSES
    features = torch.cat([body(part) for part in pixels[CLEAN:].split(10)])
    centred, wanted = features - features.mean(0), 10 * (F.one_hot(labels[CLEAN:]) - 1 / CLASSES)
    gram, head = centred @ centred.T, nn.Linear(features.shape[1], CLASSES)
    ridge = 0.1 * gram.diagonal().mean() * torch.eye(FITTED_ON)
    head.weight.copy_(torch.linalg.solve(gram + ridge, wanted).T @ centred)
    head.bias.copy_(-head.weight @ features.mean(0))
    write_pictures(folder / "clean", pixels[:CLEAN], labels[:CLEAN])
    export(nn.Sequential(body, head), pixels[:1], folder / "model.onnx")
