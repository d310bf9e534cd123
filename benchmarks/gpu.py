"""The GPU's tests, and then its benchmark on a PreActResNet18 and a ResNet-50. It needs no data or download.

The weights are random, so the verdicts mean nothing. The work is the same, unless a scan has a close call.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torchvision import models

from benchmarks import conversion
from benchmarks.zoo.training import export


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("torch sees no GPU")
    subprocess.run([sys.executable, "-m", "pytest", "-q", "tests/test_cuda.py"], check=True)
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{name}.onnx") for name in ("preact18", "resnet50")]
        for path, network in zip(paths, (conversion.MODELS["PreActResNet18"], (models.resnet50, 224)), strict=True):
            export(*conversion.trained_like(*network), path)
        subprocess.run([sys.executable, "-m", "benchmarks.whole", "--device", "cuda", *paths], check=True)


if __name__ == "__main__":
    main()
