"""Models with a known answer. docs/results.md describes the folders that they come from."""

import argparse
import csv
import gzip
import io
import json
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.zoo.networks import PRETRAINED
from univbd_onnx.files import reading
from univbd_onnx.inputs.conventions import ranged
from univbd_onnx.inputs.folder import Folder
from univbd_onnx.model import network
from univbd_onnx.model.classifier import Classifier

PICTURES = 100


@dataclass(frozen=True, kw_only=True)
class Entry:
    """A model that takes pixels in 0..1. A clean one has no attack, mode or targets."""

    name: str
    path: Path
    pictures: Path | None  # about 100 clean ones, in class folders
    origin: str  # zoo, realistic or published
    split: str  # development, final or fresh
    dataset: str
    classes: int
    architecture: str = ""
    channels: int = 3
    side: int = 32
    frozen: float = 0.0
    variant: str = ""
    attack: str = ""
    mode: str = ""
    targets: tuple[int, ...] = ()

    @property
    def pretrained(self) -> bool:
        return self.architecture in PRETRAINED


def entries(work: Path) -> list[Entry]:
    """Every model that is ready in the work folder."""
    return [*_realistic(work / "realistic"), *_published(work), *_zoo(work / "zoo")]


def manifest(folder: Path) -> list[dict[str, str]]:
    """The rows that describe a folder's models."""
    return table(folder / "manifest.csv")


def table(path: Path) -> list[dict[str, Any]]:
    """The rows of a CSV file, which may be compressed or missing."""
    content = path.read_bytes() if path.exists() else b""
    return list(csv.DictReader((gzip.decompress(content) if path.suffix == ".gz" else content).decode().splitlines()))


def write_table(path: Path, rows: list[dict[str, Any]]) -> None:
    writer = csv.DictWriter(text := io.StringIO(), list(max(rows, key=len)), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    path.write_bytes(
        gzip.compress(text.getvalue().encode(), mtime=0) if path.suffix == ".gz" else text.getvalue().encode()
    )


def _in_folder(folder: Path, facts: dict[str, Any], **more: Any) -> Entry:
    return Entry(
        name=folder.name,
        path=folder / "model.onnx",
        pictures=folder / "clean",
        channels=int(facts["channels"]),
        side=int(facts["side"]),
        frozen=float(facts["frozen"]),
        **{key: facts[key] for key in ("split", "dataset", "architecture", "variant", "attack", "mode")},
        **more,
    )


def _targets(row: dict[str, str]) -> tuple[int, ...]:
    return (int(row["target"]),) if row["target"] else ()


def _realistic(folder: Path) -> Iterator[Entry]:
    for row in manifest(folder):
        yield _in_folder(
            folder / row["name"], row, origin="realistic", classes=int(row["classes"]), targets=_targets(row)
        )


def _zoo(folder: Path) -> Iterator[Entry]:
    for path in sorted(folder.glob("*/record.json")):
        facts = json.loads(path.read_text())
        yield _in_folder(
            path.parent, facts, origin="zoo", classes=len(facts["class_ids"]), targets=tuple(facts["targets"])
        )


def _published(work: Path) -> Iterator[Entry]:
    for row in manifest(work / "models"):
        dataset = row["dataset"].split()[0]
        mode = "one_source" if "source-specific" in row["attack"] else "all_to_one"
        yield Entry(
            name=row["name"],
            path=work / "models" / f"{row['name']}.onnx",
            pictures=_some_pictures(work / "data" / dataset / "test", work / "pictures" / dataset),
            origin="published",
            split="development",
            dataset=dataset,
            classes=int(row["classes"]),
            channels=1 if dataset == "mnist" else 3,
            side=28 if dataset == "mnist" else 96 if dataset == "visual" else 32,
            attack=row["attack"],
            mode=mode if row["attack"] else "",
            targets=_targets(row),
        )


def _some_pictures(source: Path, links: Path) -> Path | None:
    """A folder of links to some pictures of each class."""
    if source.is_dir() and not links.is_dir():
        for path in Folder.at(source).paths[:PICTURES]:
            (links / path.parent.name).mkdir(parents=True, exist_ok=True)
            (links / path.parent.name / path.name).symlink_to(path.resolve())
    return links if links.is_dir() else None


def in_unit_range(path: Path, device: str = "cpu") -> Classifier:
    """A model that takes pixels in 0..1."""
    loaded = network.load(reading.read(path)).to(torch.device(device))
    return Classifier(loaded, ranged(0, 1, loaded.layout.shape[0]).domain)


def arguments(description: str | None) -> argparse.ArgumentParser:
    """The arguments that the detection benchmarks share."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "work", type=Path, help="the folder of models and data; results are kept there, so a run resumes"
    )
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
