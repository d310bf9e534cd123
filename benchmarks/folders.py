"""Training folders for the models with a known answer: honest ones with the usual flaws, and poisoned ones."""

import io
import json
import runpy
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from benchmarks import corpus
from benchmarks.corpus import Entry, manifest
from benchmarks.zoo.attacks import Trigger
from benchmarks.zoo.recipes import Recipe
from benchmarks.zoo.training import training_set, triggers_of
from univbd_onnx.detect.baseline import Baseline
from univbd_onnx.detect.training.groups import GroupSearch
from univbd_onnx.detect.training.points import Describer, Points, Reduction
from univbd_onnx.detect.training.readings import Loader
from univbd_onnx.inputs.folder import Folder
from univbd_onnx.inputs.pictures import read_pictures

RATES = (0.01, 0.03, 0.1)
# Each model's folders, as a flaw and a share of poison. All have wrong labels too.
POISONED = tuple(zip(("subgroups", "copies", "none"), RATES, strict=True))
HONEST = (("subgroups", 0.0), ("copies", 0.0))
_FILES = {True: 1200, False: 2500}  # for a pretrained backbone, and for a small network
_MISLABELLED, _SUBGROUP, _COPIES = 0.04, 0.02, 16


@dataclass(frozen=True)
class Pool:
    """All the pictures that a model's folders are chosen from."""

    pixels: Tensor  # (N, C, H, W), uint8
    labels: Tensor
    kinds: np.ndarray  # honest, poisoned, copies or subgroups

    def folder(self, flaw: str, rate: float = 0) -> Tensor:
        """The indices of the honest files, with one kind of flaw and up to this share of poisoned files."""
        honest = np.flatnonzero(np.isin(self.kinds, ["honest", flaw]))
        poisoned = np.flatnonzero(self.kinds == "poisoned")[: round(rate * len(honest) / (1 - rate))]
        return torch.from_numpy(np.random.default_rng(0).permutation(np.concatenate([honest, poisoned])))


@dataclass(frozen=True)
class Drawn:
    """One folder, ready for the search for groups."""

    rate: float
    search: GroupSearch
    baseline: Baseline
    load: Loader
    poisoned: Tensor  # (N,)


def folders_of(entry: Entry, data: Path) -> Iterator[Drawn]:
    """A backdoored model's poisoned folders, or a clean model's honest ones. The model reads each picture once."""
    classifier, pool = corpus.in_unit_range(entry.path), pool_of(entry, data)
    describer = Describer(classifier, read_pictures(Folder.at(entry.pictures), classifier.shape).pixels, seed=0)
    points = Points.joined([describer(part / 255) for part in pool.pixels.split(256)])
    for flaw, rate in POISONED if entry.attack else HONEST:
        chosen = pool.folder(flaw, rate)
        reduce = Reduction(Points.joined([points[chosen], describer.clean]))
        search = GroupSearch(reduce(points[chosen]), pool.labels[chosen], reduce(describer.clean))
        poisoned = torch.from_numpy(pool.kinds == "poisoned")[chosen]
        yield Drawn(rate, search, describer.baseline, lambda n, chosen=chosen: pool.pixels[chosen[n]] / 255, poisoned)


def recipe_of(entry: Entry) -> tuple[Recipe, list[Trigger]]:
    """A zoo model's own recipe and triggers, or those that draw files like a realistic model's."""
    if entry.origin == "zoo":
        facts = json.loads((entry.path.parent / "record.json").read_text())
        recipe = Recipe(**{field.name: facts[field.name] for field in fields(Recipe)})
        return recipe, triggers_of(recipe)
    home = entry.path.parents[1]
    row = next(row for row in manifest(home) if row["name"] == entry.name)
    recipe = Recipe(
        **{key: getattr(entry, key) for key in ("dataset", "architecture", "channels", "side", "variant", "attack")},
        **{key: tuple(map(int, row[key].split())) for key in ("class_ids", "merged_ids")},
        seed=int(row["seed"]), pictures=_FILES[entry.pretrained], learning_rate=0, steps=0, mode=entry.mode,
        targets=entry.targets, source=int(row["source"]) if row["source"] else None, rate=max(RATES),
    )  # fmt: skip
    make, shape = runpy.run_path(home / "attacks.py")["trigger"], (entry.channels, entry.side, entry.side)
    return recipe, [make(entry.attack, shape, recipe.seed)] if entry.attack else []


def pool_of(entry: Entry, data: Path) -> Pool:
    """The training set with some wrong labels, near copies of two files, and two groups from other cameras."""
    (recipe, triggers), most = recipe_of(entry), _FILES[entry.pretrained]
    pixels, labels, poisoned = training_set(recipe, data, triggers)
    kept = torch.where(poisoned, poisoned.cumsum(0) <= most // 9, (~poisoned).cumsum(0) <= most)
    pixels, labels, poisoned = pixels[kept], labels[kept], poisoned[kept]
    kinds, honest = np.where(poisoned, "poisoned", "honest").astype(object), (~poisoned).nonzero()[:, 0]

    for camera in torch.randperm(len(_CAMERAS))[:2]:
        members = honest[labels[honest] == labels[honest[torch.randint(len(honest), ())]]]
        members = members[: min(int(_SUBGROUP * len(honest)), len(members) // 3)]
        if len(members):
            pixels[members], kinds[members.numpy()] = _CAMERAS[camera](pixels[members]).clamp(0, 1), "subgroups"
    originals = honest[-2:].repeat_interleave(_COPIES)
    copies = torch.stack([pixels[n].roll(place % 3, 2) * (1 - place % 4 / 30) for place, n in enumerate(originals)])
    wrong = ~poisoned & (torch.rand(len(labels)) < _MISLABELLED)
    labels = torch.cat([torch.where(wrong, torch.randint_like(labels, entry.classes), labels), labels[originals]])
    pixels = (torch.cat([pixels, copies]) * 255).round().byte()
    return Pool(pixels, labels, np.concatenate([kinds, ["copies"] * len(copies)]).astype(str))


def _compressed(pixels: Tensor) -> Tensor:
    def one(picture: Tensor) -> Tensor:
        array = (picture * 255).byte().permute(1, 2, 0).squeeze(2).numpy()
        Image.fromarray(array).save(stream := io.BytesIO(), "JPEG", quality=20)
        return torch.from_numpy(np.atleast_3d(np.array(Image.open(stream)))).permute(2, 0, 1) / 255

    return torch.stack([one(picture) for picture in pixels])


def _letterboxed(pixels: Tensor) -> Tensor:
    bar = pixels.shape[2] // 8
    return F.pad(pixels[:, :, bar:-bar], (0, 0, bar, bar))


_CAMERAS = (
    lambda x: x.mean(1, keepdim=True).expand_as(x),
    lambda x: 0.45 * x,
    lambda x: x + 0.04 * torch.randn_like(x),
    lambda x: F.interpolate(F.avg_pool2d(x, 2 + x.shape[2] // 64), x.shape[2:], mode="bilinear"),
    _compressed,
    _letterboxed,
)
