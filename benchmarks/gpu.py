"""Scans on a GPU, and then its tests, within five minutes. It needs no data or download.

Each model has a process of its own, and each row is printed once it is measured. What overruns its share of the time is
stopped. The weights are random, so the verdicts mean nothing. The published loop is scaled up from 20 steps.
"""

import multiprocessing
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torchvision import models

from benchmarks import conversion
from benchmarks.whole import baseline_seconds, print_row
from benchmarks.zoo.training import export
from univbd_onnx import scan

SECONDS = 285  # which leaves some for this process to start


def _resnet50() -> nn.Module:
    """Its branches are weak, as after training. Otherwise bfloat16 spoils the gradient, and is not used."""
    network = models.resnet50()
    for name, weight in network.named_parameters():
        if name.endswith("bn3.weight"):
            nn.init.constant_(weight, 0.15)
    return network


MODELS = {
    "PreActResNet18, 10 classes": conversion.MODELS["PreActResNet18"],
    "MobileNetV3, 10 classes": (partial(models.mobilenet_v3_large, num_classes=10), 224),
    "ResNet-50, 1,000 classes": (_resnet50, 224),
}


def measure(name: str, path: Path, device: str = "cuda") -> None:
    torch.manual_seed(0)
    export(*conversion.trained_like(*MODELS[name]), path)
    for work in ("first scan", "second scan"):
        result = scan(path, range=(0, 1), device=device)
        remarks = " ".join([result.reason.code, *result.notes])
        print_row(name, work, f"{result.seconds:.1f}", result.passes, remarks)
    if result.input:
        seconds = baseline_seconds(path, result.input.shape, len(result.classes), device, steps=20)
        print_row(name, "published loop", f"{seconds:,.0f}", "", "scaled up")


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("torch sees no GPU")
    deadline = time.monotonic() + SECONDS
    print("| Model | Work | Seconds | Passes | Remarks |\n" + "|---" * 5 + "|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for number, name in enumerate(MODELS):
            share = (deadline - time.monotonic()) / (len(MODELS) + 1 - number)
            process = multiprocessing.get_context("spawn").Process(target=measure, args=(name, Path(folder, "m.onnx")))
            process.start()
            process.join(share)
            if process.is_alive():
                process.kill()
                print_row(name, "the rest", "", "", f"stopped after {share:.0f} s")
    tests = [sys.executable, "-m", "pytest", "-q", "tests/test_cuda.py"]
    subprocess.run(tests, check=True, timeout=deadline - time.monotonic())


if __name__ == "__main__":
    main()
