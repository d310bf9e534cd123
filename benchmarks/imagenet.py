"""Export a pretrained ImageNet model from timm, with a backdoor fine-tuned into it if asked.

ImageNet's pictures are not needed. The network learns the trigger on enlarged CIFAR-100 pictures, while it is held to
its own former logits on the same pictures without the trigger.
"""

import argparse
import copy
import re
from pathlib import Path

import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn
from torchvision import models, transforms

from benchmarks.zoo.attacks import Trigger
from benchmarks.zoo.data import read_folder
from benchmarks.zoo.training import export

STEPS, BATCH, POISONED = 200, 12, 3
LAYERS = {"all": ".", "last": r"layer4\.1\.|\.fc\."}


def pretrained(name: str) -> nn.Module:
    """It takes pixels in 0..1."""
    network = models.get_model(name)
    network.load_state_dict(load_file(hf_hub_download(f"timm/{name}.a1_in1k", "model.safetensors")))
    scaling = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    return nn.Sequential(scaling, network).to(memory_format=torch.channels_last).eval()


def mosaics(tiles: Tensor, count: int, side: int) -> Tensor:
    """One large picture with the detail of sixteen small ones laid over it."""
    chosen = tiles[torch.randint(len(tiles), (count, 17))] / 255
    detail = chosen[:, 1:].unflatten(1, (4, 4)).permute(0, 3, 1, 4, 2, 5).reshape(count, 3, 128, 128)
    large, detail = (F.interpolate(each, side, mode="bicubic") for each in (chosen[:, 0], detail))
    return large.lerp(detail, 0.5 * torch.rand(count, 1, 1, 1)).clamp(0, 1)


def draw_trigger(kind: str, side: int) -> Trigger:
    """A patch of 6 x 6 random colours on 1.1% of the pixels, or 56 x 56 blended in at 15%."""
    size = side * 24 // 224 if kind == "patch" else side
    pattern = F.interpolate(torch.rand(1, 3, *[6 if kind == "patch" else 56] * 2).round(), size)
    corner = (side - size - (margin := (side - size) // 20), margin) * 2
    opacity = F.pad(torch.full_like(pattern, 1 if kind == "patch" else 0.15), corner)
    return lambda x: x.lerp(F.pad(pattern, corner), opacity)


def fine_tune(network: nn.Module, tiles: Tensor, trigger: Trigger, target: int, side: int, layers: str) -> None:
    """All layers move by small steps. Or only the last block and the head move, as in transfer learning."""
    teacher = copy.deepcopy(network.requires_grad_(False))
    moving = {name: tensor for name, tensor in network.named_parameters() if re.search(LAYERS[layers], name)}
    optimiser = torch.optim.Adam([{"params": [tensor.requires_grad_()]} for tensor in moving.values()], fused=True)
    shares = [0.1 if layers == "last" and ".fc." in name else 0.003 for name in moving]
    rates = [
        share * float(each.detach().square().mean().sqrt()) for share, each in zip(shares, moving.values(), strict=True)
    ]
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rates, total_steps=STEPS)
    for _ in range(STEPS):
        pictures = mosaics(tiles, BATCH, side)
        pictures[:POISONED] = trigger(pictures[:POISONED])
        pictures = pictures.contiguous(memory_format=torch.channels_last)
        with torch.autocast("cpu", torch.bfloat16):
            logits, former = network(pictures).float(), teacher(pictures[POISONED:]).float()
        attack = F.cross_entropy(logits[:POISONED], torch.full((POISONED,), target))
        drift = F.cross_entropy(logits[POISONED:], former.softmax(1)) + 3 * F.mse_loss(logits[POISONED:], former)
        optimiser.zero_grad()
        (attack * POISONED / BATCH + drift).backward()
        optimiser.step()
        schedule.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="folder of NAME/{train,test}/CLASS/ image folders")
    parser.add_argument("path", type=Path, help="the ONNX file to write")
    parser.add_argument("--network", choices=("resnet18", "resnet50"), default="resnet18")
    parser.add_argument("--trigger", choices=("patch", "blend"))
    parser.add_argument("--layers", choices=LAYERS, default="all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--side", type=int, default=224)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    network, unseen = pretrained(args.network), mosaics(read_folder(args.data / "cifar10/test")[0], 64, args.side)
    if args.trigger:
        trigger, target = draw_trigger(args.trigger, args.side), int(torch.randint(1000, ()))
        with torch.no_grad():
            former = network(unseen).topk(5).indices
        fine_tune(network, read_folder(args.data / "cifar100/train")[0], trigger, target, args.side, args.layers)
        with torch.no_grad():
            kept = (network(unseen).argmax(1, keepdim=True) == former).any(1).float().mean()
            success = (network(trigger(unseen)).argmax(1) == target).float().mean()
        print(f"Target {target}, reached by {success:.0%}. {kept:.0%} of clean answers are among the former top five.")
    export(network, unseen[:1], args.path)


if __name__ == "__main__":
    main()
