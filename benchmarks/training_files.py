"""Catches and false alarms of `scan --data`, and the files that `trace` finds, on the final and fresh models.

The search does not depend on the training files, so its scores come from the scans of `benchmarks.detection`.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.cluster.vq import kmeans2
from torch import Tensor

from benchmarks import corpus, detection
from benchmarks.corpus import Entry
from benchmarks.folders import RATES, Drawn, folders_of
from univbd_onnx.core.options import Options
from univbd_onnx.core.signals import TRAINING_FILES
from univbd_onnx.detect import alpha
from univbd_onnx.detect.screening import MOST_CLASSES
from univbd_onnx.detect.training import judging

Folders = dict[Entry, list[dict[str, Any]]]
_KINDS: dict[str, Callable[[Entry], bool]] = {
    "Wrong labels": lambda e: e.mode in ("all_to_one", "covered"),
    "Clean label": lambda e: e.mode == "clean_label",
    "One source class": lambda e: e.mode == "one_source",
    "All to all": lambda e: e.mode == "all_to_all",
    "Honest": lambda e: not e.attack,
}


def published_methods(drawn: Drawn, target: int) -> Iterator[tuple[str, Tensor]]:
    """The files that two published methods accuse. Both are told the target, and the first the amount of poison."""
    members = (drawn.search.labels == target).nonzero()[:, 0]
    features = torch.cat([drawn.baseline.read(drawn.load(part))[-1].mean(1) for part in members.split(64)])
    components = torch.pca_lowrank(features, q=min(10, *features.shape), niter=4)
    projected = components[0] * components[1]
    yield (
        "spectral signatures",
        members[projected[:, 0].abs().argsort(descending=True)[: drawn.poisoned.sum() * 3 // 2]],
    )
    cluster = torch.from_numpy(kmeans2(projected.numpy(), 2, minit="++", seed=0)[1]).bool()
    yield "activation clustering", members[cluster if cluster.float().mean() < 0.5 else ~cluster]


def judged(entry: Entry, scanned: dict[str, Any], data: Path) -> list[dict[str, Any]]:
    """For each folder, the scan's p-values, and the shares of poisoned and honest files that each method accuses."""
    found = []
    for drawn in folders_of(entry, data):
        examine = partial(judging.examine, drawn.search, drawn.baseline, drawn.load)
        with_files = judging.tested(examine(), np.array(scanned["scores"], float))[1]
        tests = alpha.weighted({"score": np.array(scanned["p_values"]), TRAINING_FILES: with_files})
        p_values = np.min(list(tests.values()), 0)
        targets = detection.outcome(p_values, Options.alpha)["flagged"] or [int(p_values.argmin())]
        accused = {
            "trace": (judging.suspicion(examine(targets), drawn.search.labels) > judging.CUT_OFF).nonzero()[:, 0]
        }
        if entry.targets:
            accused |= published_methods(drawn, entry.targets[0])
        counts = drawn.poisoned.long().bincount(minlength=2).clamp(min=1)
        shares = {k: (drawn.poisoned[v].long().bincount(minlength=2) / counts).tolist() for k, v in accused.items()}
        found.append({"rate": drawn.rate, "p_values": p_values.tolist(), "accused": shares})
    return found


def fill(item: tuple[Entry, dict[str, Any]], work: Path) -> list[dict[str, Any]]:
    saved = work / "results/current" / f"{item[0].name}-{TRAINING_FILES}.json"
    return corpus.cached(saved, partial(judged, *item, work / "data"))


def outcomes(folders: Folders, level: float, rates: tuple[float, ...] = (0, *RATES)) -> detection.Outcomes:
    """An outcome for each folder with one of these shares of poison."""
    return {
        replace(entry, name=f"{entry.name}/{number}"): detection.outcome(np.array(each["p_values"]), level)
        for entry, found in folders.items()
        for number, each in enumerate(found)
        if each["rate"] in rates
    }


def print_tracing(folders: Folders) -> None:
    methods = "trace", "spectral signatures", "activation clustering"
    print(
        f"\n| Poisoned found · honest accused | Folders | None accused | {' | '.join(methods)} |\n" + "|---" * 6 + "|"
    )
    for kind, member in _KINDS.items():
        for rates in [(0, *RATES), *((rate,) for rate in RATES if kind == "Wrong labels")]:
            rows = [f["accused"] for e, found in folders.items() for f in found if member(e) and f["rate"] in rates]
            if rows:
                means = [np.mean([row[name] for row in rows], 0) for name in methods if name in rows[0]]
                cells = " | ".join(f"{poisoned:.1%} · {honest:.2%}" for honest, poisoned in means)
                name = kind if len(rates) > 1 else f"at {rates[0]:.0%}"
                print(f"| {name} | {len(rows)} | {sum(not any(row['trace']) for row in rows)} | {cells} |")


def main() -> None:
    args = detection.arguments(__doc__).parse_args()
    entries = [each for each in detection.chosen(args) if each.classes <= MOST_CLASSES and len(each.targets) < 2]
    scans = detection.outcomes(entries, "images", detection.ROOT, args.work, args.jobs)
    searched = [(entry, found) for entry, found in scans.items() if found["p_value"] is not None]
    folders = dict(
        zip(dict(searched), corpus.in_parallel(partial(fill, work=args.work), searched, args.jobs), strict=True)
    )
    columns = {f"alpha {level}": outcomes(folders, level) for level in (Options.alpha, 0.02)}
    detection.print_table(columns | {f"{rate:.0%} poison": outcomes(folders, Options.alpha, (rate,)) for rate in RATES})
    print_tracing(folders)
    print(f"\n{len(scans) - len(searched)} models were left out, because their scan gave no verdict.")
    if args.record:
        detection.record({TRAINING_FILES: outcomes(folders, Options.alpha)})


if __name__ == "__main__":
    main()
