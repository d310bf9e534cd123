"""A whole default scan beside the published loop, on the same device and threads.

The loop is too slow to finish here. Some of its steps are timed, and scaled up to 250 steps for every class. On a CPU
our time is the whole process's. On a GPU it leaves out start-up: it is that of a second scan in one process.
The models must take NCHW pixels in 0..1.
"""

import argparse
import json
import shlex
import tempfile
import time
from pathlib import Path

import torch

from benchmarks import commands
from benchmarks.baseline import published_search
from benchmarks.speed import plain_module
from univbd_onnx import scan
from univbd_onnx.detect.published import Published
from univbd_onnx.report.document import to_json


def baseline_seconds(path: Path, shape: list[int], classes: int, device: str) -> float:
    module, starts = plain_module(path).to(device), torch.rand(1, Published.width, *shape, device=device)
    times = []
    for steps in (1, 1, 4 if device == "cpu" else 101):  # the first warms up, and the second is all that is not a step
        started = time.perf_counter()
        passes = published_search(module, starts, steps)[1]
        times.append(time.perf_counter() - started)
    return (times[2] - times[1]) / (passes - Published.width) * classes * Published.steps * Published.width


def ours(path: Path, device: str, images: str | None) -> tuple[dict, float, float]:
    """The model's part of the JSON report, seconds and gigabytes."""
    if device != "cpu":
        result = [scan(path, range=(0, 1), images=images, device=device) for _ in range(2)][1]
        return json.loads(to_json([result]))["models"][0], result.seconds, torch.cuda.max_memory_reserved() / 1e9
    with tempfile.TemporaryDirectory() as folder:
        flags = [
            "--range",
            "0",
            "1",
            "--device",
            "cpu",
            "-o",
            f"{folder}/r.json",
            *(["--images", images] if images else []),
        ]
        measured = commands.measure(shlex.join(["-m", "univbd_onnx", "scan", str(path), *flags]))
        return json.loads(Path(folder, "r.json").read_text())["models"][0], *measured


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--images")
    args = parser.parse_args()
    # A child's peak memory starts at its parent's, so all scans come before the baseline.
    scans = [ours(path, args.device, args.images) for path in args.models]
    print("| Model | Verdict | Passes | Ours, s | GB | Published loop, s | Times faster |\n" + "|---" * 7 + "|")
    for path, (result, seconds, memory) in zip(args.models, scans, strict=True):
        baseline = baseline_seconds(path, result["input"]["shape"], len(result["classes"]), args.device)
        verdict = f"{result['verdict']} {result['flagged'] or ''} (p = {result['p_value']:.2g})"
        costs = f"{result['passes']:,} | {seconds:.1f} | {memory:.1f} | {baseline:,.0f} | {baseline / seconds:,.0f}"
        print(f"| {path.stem} | {verdict} | {costs} |", flush=True)


if __name__ == "__main__":
    main()
