"""Models with a known answer: the zoo's, and those in a folder with a manifest.csv."""

import argparse
import csv
import itertools
import json
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from univbd_onnx.files import reading
from univbd_onnx.inputs.conventions import ranged
from univbd_onnx.model import network
from univbd_onnx.model.classifier import Classifier

PICTURES = 100


@dataclass(frozen=True)
class Entry:
    """A model that takes pixels in 0..1. `target` and `attack` are None if it is clean."""

    path: Path
    dataset: str
    kept: tuple[int, ...]
    attack: str | None
    target: int | None
    architecture: str = ""
    more_targets: tuple[int, ...] = ()
    pairs: tuple[tuple[int, ...], ...] = ()

    def pictures(self, data: Path, cache: Path, effort: str = "default") -> Path:
        """A folder of links to test pictures of the model's classes, without labels: 100, or 24 a class if thorough."""
        count = PICTURES if effort == "default" else max(PICTURES, 24 * len(self.kept))
        folder = cache / "pictures" / (self.path.stem + f"-{count}" * (count != PICTURES))
        if not folder.is_dir():
            classes = sorted((data / self.dataset / "test").iterdir())
            turns = itertools.zip_longest(*(sorted(classes[index].iterdir()) for index in self.kept))
            unfinished = folder.with_suffix(f".{os.getpid()}")
            unfinished.mkdir(parents=True)
            for number, path in enumerate([path for turn in turns for path in turn if path][:count]):
                (unfinished / f"{number}{path.suffix}").symlink_to(path.resolve())
            unfinished.rename(folder)
        return folder


def in_unit_range(path: Path, device: str = "cpu") -> Classifier:
    """A model that takes pixels in 0..1."""
    loaded = network.load(reading.read(path)).to(torch.device(device))
    return Classifier(loaded, ranged(0, 1, loaded.layout.shape[0]).domain)


def zoo(cache: Path, split: str) -> list[Entry]:
    """The models of one split that have been trained."""
    entries = []
    for path in sorted(cache.glob(f"{split}_*.json")):
        r = json.loads(path.read_text())
        facts = r["dataset"], tuple(r["kept"]), r["attack"], r["target"], r["architecture"]
        pairs = tuple(map(tuple, r.get("pairs", ())))
        entries.append(Entry(path.with_suffix(".onnx"), *facts, tuple(r.get("more_targets", ())), pairs))
    return entries


def listed(folder: Path) -> list[Entry]:
    """The models in a manifest that have enough classes to be tested."""
    entries = []
    for row in csv.DictReader((folder / "manifest.csv").read_text().splitlines()):
        if (classes := int(row["classes"])) >= 5:
            target = int(row["target"]) if row["target"] else None
            path, dataset = folder / f"{row['name']}.onnx", row["dataset"].split()[0]
            entries.append(Entry(path, dataset, tuple(range(classes)), row["attack"] or None, target))
    return entries


def arguments(description: str | None) -> argparse.ArgumentParser:
    """The arguments that the detection benchmarks share."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="folder of NAME/{train,test}/CLASS/ image folders")
    parser.add_argument("cache", type=Path, help="the zoo; results are kept in its subfolders, so a run resumes")
    parser.add_argument("--models", type=Path, help="a folder of other models, with a manifest.csv")
    parser.add_argument("--jobs", type=int, default=2)
    return parser


def cached(path: Path, compute: Callable[[], Any]) -> Any:
    """A JSON value that is computed once."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(f".{os.getpid()}")
        unfinished.write_text(json.dumps(compute()))
        unfinished.replace(path)
    return json.loads(path.read_text())


def in_parallel(function: Callable[[Any], Any], items: Iterable[Any], jobs: int) -> list[Any]:
    """Map over processes of one thread each."""
    with ProcessPoolExecutor(jobs, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        return list(pool.map(function, items))
