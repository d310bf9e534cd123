"""Whole scans on the CPU beside the published loop, on the same threads. Each row is printed once it is measured.

Our time is the whole process's, with `--range 0 1` and again with no flags. The loop is too slow to finish: three of
its steps are timed, and scaled up to 250 steps for every class.
"""

import argparse
import json
import multiprocessing
import shlex
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks import commands
from benchmarks.backbones import BACKBONES, build
from benchmarks.baseline import published_search
from benchmarks.speed import plain_module
from univbd_onnx.detect.published import Published

COLUMNS = (
    "Model", "Pictures", "Verdict", "Passes", "Ours, s", "GB", "Published loop, s", "Times faster", "No flags, s",
    "Against `--range`",
)  # fmt: skip


def baseline_seconds(path: Path, shape: list[int], classes: int, device: str = "cpu", steps: int = 3) -> float:
    """The published loop's whole time, scaled up from so many steps after one that warms up."""
    module, starts, calls = plain_module(path).to(device), torch.rand(1, Published.width, *shape, device=device), []
    module.register_forward_pre_hook(lambda *_: calls.append(time.perf_counter()))
    published_search(module, starts, steps + 1)
    return (calls[-1] - calls[1]) / (len(calls) - 2) * Published.steps * classes


def ours(path: Path, *flags: str) -> tuple[dict, float, float]:
    """The model's part of the JSON report, seconds and gigabytes."""
    with tempfile.TemporaryDirectory() as folder:
        command = ["-m", "univbd_onnx", "scan", str(path), "--device", "cpu", "-o", f"{folder}/r.json", *flags]
        measured = commands.measure(shlex.join(command))
        return json.loads(Path(folder, "r.json").read_text())["models"][0], *measured


def apart(function: Callable[..., Any], *arguments: object) -> Any:
    """Call a function in another process. A scan's peak memory starts at this process's, which so stays small."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def measure(name: str, path: Path, folders: list[Path | None]) -> None:
    """Print a row for each folder of pictures."""
    baseline = None
    for folder in folders:
        images, pictures = (["--images", str(folder)], "with") if folder else ([], "without")
        result, seconds, memory = ours(path, "--range", "0", "1", *images)
        if not result["passes"]:
            print_row(name, pictures, f"{result['verdict']}: {result['reason']['code']}")
            continue
        baseline = baseline or apart(baseline_seconds, path, result["input"]["shape"], len(result["classes"]))
        plain, unflagged, _ = ours(path, *images)
        ratio = f"{unflagged / seconds:.2f}" if plain["passes"] else plain["reason"]["code"]
        costs = f"{result['passes']:,}", f"{seconds:.1f}", f"{memory:.1f}", f"{baseline:,.0f}"
        print_row(name, pictures, result["verdict"], *costs, f"{baseline / seconds:.0f}", f"{unflagged:.1f}", ratio)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = f"some of {', '.join(BACKBONES)}, or ONNX files that take NCHW pixels in 0..1"
    parser.add_argument("models", nargs="*", default=list(BACKBONES), help=names)
    parser.add_argument("--pictures", nargs="+", choices=["without", "with"], default=["without", "with"])
    parser.add_argument("--images", type=Path, help="the pictures for ONNX files")
    parser.add_argument("--work", type=Path, help="a folder that keeps the built models for the next run")
    args = parser.parse_args()
    if unknown := [name for name in args.models if name not in BACKBONES and not Path(name).is_file()]:
        parser.error(f"{unknown[0]} is no model; give {names}")
    print_row(*COLUMNS)
    print("|---" * len(COLUMNS) + "|", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.models:
            path, images = Path(name), args.images
            if name in BACKBONES:
                folder = Path(args.work or scratch, name)
                path, images = folder / "model.onnx", folder / "clean"
                if not path.exists():
                    apart(build, name, folder)
            folders = {"without": None} | ({"with": images} if images else {})
            measure(name, path, [folders[each] for each in args.pictures if each in folders])


if __name__ == "__main__":
    main()
