"""The graph audit on ordinary architectures from torchvision, with random weights, and on any other files."""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from torchvision import models

from benchmarks import conversion, corpus
from benchmarks.zoo.training import export
from univbd_onnx.audit.findings import audit

NETWORKS = (
    "convnext_tiny", "densenet121", "efficientnet_b0", "googlenet", "mnasnet0_5", "mobilenet_v3_small",
    "regnet_y_400mf", "resnext50_32x4d", "shufflenet_v2_x0_5", "squeezenet1_1", "swin_v2_t",
)  # fmt: skip


def report(path: Path) -> None:
    classifier, started = corpus.in_unit_range(path), time.perf_counter()
    found = audit(classifier)
    print(
        f"| {path.stem} | {found.code or found.nodes or 'nothing'} | {time.perf_counter() - started:.1f} |", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path)
    print("| Model | Finding | Seconds |\n|---|---|---|")
    for path in parser.parse_args().models:
        report(path)
    with tempfile.TemporaryDirectory() as folder:
        for name in NETWORKS:
            torch.manual_seed(0)
            export(*conversion.trained_like(partial(models.get_model, name), 64), path := Path(folder, f"{name}.onnx"))
            report(path)


if __name__ == "__main__":
    main()
