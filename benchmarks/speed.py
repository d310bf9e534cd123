"""The margin search beside the published loop, on the same models, device and threads.

The models must take NCHW pixels in 0..1, and be ones that stock onnx2torch converts: it gives the baseline
its torch module. Our time includes tracing and onnxruntime's check of the final images.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import onnx
import onnx2torch
import torch

from benchmarks import corpus
from benchmarks.baseline import published_search
from univbd_onnx.detect.largest import largest_margins
from univbd_onnx.detect.margin import Margin
from univbd_onnx.model.classifier import Classifier
from univbd_onnx.search.ascent import Meter


def ours(classifier: Classifier) -> tuple[np.ndarray, float]:
    """The margins, and the seconds that they took."""
    started = time.perf_counter()
    found = largest_margins(Margin(classifier, seed=0), Meter())
    return found, time.perf_counter() - started


def plain_module(path: Path) -> torch.nn.Module:
    """The model as ordinary torch layers. onnx2torch wants their weights as initializers."""
    model = onnx.load(path)
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in list(model.graph.node):
        if node.op_type == "Constant" or (node.op_type == "Identity" and node.input[0] in stored):
            model.graph.initializer.append(stored[node.input[0]] if node.input else node.attribute[0].t)
            model.graph.initializer[-1].name = node.output[0]
            model.graph.node.remove(node)
    return onnx2torch.convert(model).eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    print("| Model | Published loop, s | Ours, s | Times faster | Classes that reach its margin |\n" + "|---" * 5 + "|")
    rows = []
    for path in args.models:
        classifier = corpus.in_unit_range(path, args.device)
        if not rows:
            ours(classifier)  # start-up: torch imports its tracer on first use
        found, seconds = ours(classifier)
        module = plain_module(path).to(args.device)
        started = time.perf_counter()
        expected, _ = published_search(
            module, torch.rand(classifier.classes, 32, *classifier.shape, device=args.device)
        )
        rows.append((time.perf_counter() - started, seconds, int((found >= expected).sum()), classifier.classes))
        _print(path.stem, *rows[-1])
    _print("All", *np.sum(rows, axis=0))


def _print(name: str, baseline: float, seconds: float, reached: int, classes: int) -> None:
    print(
        f"| {name} | {baseline:.1f} | {seconds:.2f} | {baseline / seconds:.0f} | {reached:.0f} of {classes:.0f} |",
        flush=True,
    )


if __name__ == "__main__":
    main()
