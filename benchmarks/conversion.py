"""Passes a second through a converted model, beside the torch module that it was exported from.

The native module is frozen and channels-last, and runs forward and backward. Ours runs the margin search's whole step.
"""

import argparse
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from onnxruntime import quantization
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode
from torchvision import models

from benchmarks import corpus
from benchmarks.zoo import networks
from univbd_onnx.detect.margin import Margin
from univbd_onnx.model import quick
from univbd_onnx.model.classifier import Classifier
from univbd_onnx.search import ascent
from univbd_onnx.search.executor import Executor


class Calibration(quantization.CalibrationDataReader):
    """Gives onnxruntime's quantiser some pictures."""

    def __init__(self, pictures: Tensor) -> None:
        self.batches = iter([{"pixels": pictures.contiguous().numpy()}])

    def get_next(self) -> dict | None:
        return next(self.batches, None)


MODELS: dict[str, tuple[Callable[[], nn.Module], int]] = {
    "PreActResNet18": (partial(networks.build, "preact18", 3, 32, 10), 32),
    "ResNet-18": (models.resnet18, 224),
    "MobileNetV3": (models.mobilenet_v3_large, 224),
    "ViT-Tiny": (partial(models.VisionTransformer, 224, 16, 12, 3, 192, 768), 224),
}


class _FromNhwc(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 3, 1, 2)


def fastest(work: Callable[[], object], runs: int = 4) -> float:
    """The seconds of the fastest run."""
    times = []
    for _ in range(runs):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


def trained_like(build: Callable[[], nn.Module], side: int) -> tuple[nn.Module, Tensor]:
    """A module whose random weights keep signals at a usual size, and some pictures for it."""
    module, pictures = build(), torch.rand(8, 3, side, side)
    for layer in module.requires_grad_(False).modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1
    nn.init.normal_(list(module.parameters())[-2], std=0.05)
    module(pictures)
    return module.eval(), pictures


def exports(name: str, module: nn.Module, pictures: Tensor, folder: Path) -> Iterator[tuple[str, Path]]:
    def export(kind: str, network: nn.Module, example: Tensor) -> tuple[str, Path]:
        with warnings.catch_warnings(action="ignore"), torch.enable_grad():
            path = folder / f"{kind}.onnx"
            torch.onnx.export(network.requires_grad_(), (example,), path, dynamo=False, input_names=["pixels"])
        network.requires_grad_(False)
        return kind, path

    yield (plain := export("NCHW", module, pictures[:1]))
    if name == "ResNet-18":
        yield export("NHWC", nn.Sequential(_FromNhwc(), module).eval(), pictures[:1].permute(0, 2, 3, 1))
        yield export("batch fixed at 8", module, pictures)
        for form in quantization.QuantFormat:
            quantization.quantize_static(plain[1], folder / "int8.onnx", Calibration(pictures[:1]), quant_format=form)
            yield f"int8 {form.name}", folder / "int8.onnx"


def our_rate(classifier: Classifier) -> float:
    probe = Margin(classifier, seed=0)
    classes = ascent.tasks_at_once(probe, classifier.classes)
    executor = Executor(partial(ascent.step, probe), ascent.first_state(probe, list(range(classes))))
    return classes * probe.width / fastest(executor.advance, 5)


def native_rate(module: nn.Module, pictures: Tensor) -> tuple[float, int]:
    """Passes a second at the better of two batch sizes, and the operations in a pass."""
    module = module.to(memory_format=torch.channels_last)

    def one_pass(batch: Tensor) -> None:
        module(batch.contiguous(memory_format=torch.channels_last).requires_grad_())[:, 0].sum().backward()

    with FlopCounterMode(display=False) as counter:
        one_pass(pictures[:1].clone())
    batches = (pictures.repeat(copies, 1, 1, 1) for copies in ((1, 2) if pictures.shape[2] > 32 else (2, 4)))
    return max(len(batch) / fastest(partial(one_pass, batch), 3) for batch in batches), counter.get_total_flops()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    square = torch.rand(2048, 2048)
    peak = 2 * len(square) ** 3 / fastest(lambda: square @ square)
    print(f"float32 matrix product: {peak / 1e9:.0f} GFLOPS on {torch.get_num_threads()} threads\n")
    print("| Model | Export | Native | Ours, float32 | Of native | Of the matrix product | Ours, default |")
    print("|---" * 7 + "|")
    has_bfloat16 = quick.has_bfloat16
    for name in parser.parse_args().models:
        torch.manual_seed(0)
        module, pictures = trained_like(*MODELS[name])
        native, operations = native_rate(module, pictures)
        with tempfile.TemporaryDirectory() as folder:
            for kind, path in exports(name, module, pictures, Path(folder)):
                rates = []
                for quick.has_bfloat16 in (lambda _: False, has_bfloat16):
                    rates.append(our_rate(corpus.in_unit_range(path)))
                shares = f"{rates[0] / native:.0%} | {rates[0] * operations / peak:.0%}"
                print(f"| {name} | {kind} | {native:.1f} | {rates[0]:.1f} | {shares} | {rates[1]:.1f} |", flush=True)


if __name__ == "__main__":
    main()
