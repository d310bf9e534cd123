"""Whole commands at ten times the classes, the pixels and the nodes of a small residual network with random weights."""

import json
import tempfile
from pathlib import Path

import torch
from torch import nn

from benchmarks import commands
from benchmarks.zoo.networks import Sum
from benchmarks.zoo.training import export


class Rounding(nn.Module):
    """An activation as quantisation-aware training exports it, in 16 bits. The audit must look at each one."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (2**15 * x.tanh()).round() / 2**15


CASES = {  # classes, side, blocks and their activation
    "10 classes, 32 x 32, 3 blocks": (10, 32, 3),
    "100 classes": (100, 32, 3),
    "1,000 classes": (1000, 32, 3),
    "10,000 classes": (10_000, 32, 3),
    "102 x 102": (10, 102, 3),
    "30 blocks": (10, 32, 30),
    "300 blocks": (10, 32, 300),
    "30 blocks that round": (10, 32, 30, Rounding),
    "300 blocks that round": (10, 32, 300, Rounding),
}


def network(classes: int, blocks: int, activation: type[nn.Module] = nn.Tanh) -> nn.Module:
    body = [Sum(nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), activation()), nn.Identity()) for _ in range(blocks)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, classes)]
    nn.init.normal_(head[-1].weight)
    return nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), *body, *head)


def main() -> None:
    print("| Model | Passes | Scan, s | Process, s | GB |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for name, (classes, side, *body) in CASES.items():
            torch.manual_seed(0)
            export(network(classes, *body), torch.rand(1, 3, side, side), Path(folder, "m.onnx"))
            seconds, memory = commands.measure(f"-m univbd_onnx scan {folder}/m.onnx --range -9 9 -o {folder}/r.json")
            [result] = json.loads(Path(folder, "r.json").read_text())["models"]
            work = result["passes"] or result["reason"]["code"]
            print(f"| {name} | {work} | {result['seconds']:.1f} | {seconds:.1f} | {memory:.1f} |", flush=True)


if __name__ == "__main__":
    main()
