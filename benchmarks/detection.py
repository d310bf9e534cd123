"""Catches and false alarms of `scan`, with the range given and all else at its default.

A catch names a right target first. After changing the scanner, delete the work folder's `results/current`.
"""

import csv
import json
import os
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from scipy import stats

from benchmarks import corpus
from benchmarks.corpus import Entry
from benchmarks.zoo.recipes import UNSEEN_ARCHITECTURES, UNSEEN_ATTACKS
from univbd_onnx.core.options import Options
from univbd_onnx.detect import rates
from univbd_onnx.detect.screening import MOST_CLASSES

ROOT = Path(__file__).parents[1]
MODES = ("images", "model", "thorough", "univbd")
Outcomes = dict[Entry, dict[str, Any]]
GROUPS: dict[str, Callable[[Entry], bool]] = {
    "All": lambda e: True,
    "Final split": lambda e: e.split == "final",
    "Fresh": lambda e: e.split == "fresh",
    "Published set": lambda e: e.origin == "published",
    "Development split": lambda e: e.origin == "realistic" and e.split == "development",
    "Fine-tuned": lambda e: e.pretrained and e.frozen < 1,
    "Frozen backbone": lambda e: e.frozen == 1,
    "From scratch": lambda e: not e.pretrained,
    "2 to 4 classes": lambda e: e.classes < 5,
    "5 to 7 classes": lambda e: 5 <= e.classes <= 7,
    "8 classes or more": lambda e: e.classes >= 8,
    "Background or catch-all class": lambda e: e.variant in ("background", "catch_all"),
    "Grey": lambda e: e.channels == 1,
    "Unseen architecture": lambda e: e.architecture in UNSEEN_ARCHITECTURES,
    "Unseen trigger": lambda e: e.attack in UNSEEN_ATTACKS,
}
APART: dict[str, Callable[[Entry], bool]] = {
    "Several targets": lambda e: len(e.targets) > 1,
    "All to all": lambda e: e.mode == "all_to_all",
    "One source class": lambda e: e.mode == "one_source",
    "More than 100 classes": lambda e: e.classes > MOST_CLASSES,
}


def outcomes(entries: list[Entry], mode: str, checkout: Path, folder: Path, jobs: int) -> Outcomes:
    """Scan with the code in a checkout, unless the outcome is in the folder already."""
    folder.mkdir(parents=True, exist_ok=True)
    with_pictures = mode in ("images", "thorough")
    saved = {e: folder / f"{e.name}-{mode}.json" for e in entries if e.pictures or not with_pictures}
    settings = {"thorough": {"effort": "thorough"}, "univbd": {"method": "univbd"}}.get(mode, {})
    work = [
        (str(path), str(e.path), settings | ({"images": str(e.pictures)} if with_pictures else {}))
        for e, path in saved.items()
        if not path.exists()
    ]

    def run(part: list) -> None:
        environment = os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
        command = [sys.executable, "-P", ROOT / "benchmarks/scan_worker.py"]
        subprocess.run(command, input=json.dumps(part), text=True, env=environment, check=True)

    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(run, filter(None, (work[n::jobs] for n in range(jobs)))))
    return {entry: json.loads(path.read_text()) for entry, path in saved.items()}


def names_a_target(entry: Entry, found: dict[str, Any]) -> bool:
    return entry.mode == "all_to_all" or found["top"] in entry.targets


def cell(among: Outcomes) -> str:
    """Backdoors caught, then clean models flagged, with a star if that is significantly above alpha."""
    attacked = [f["verdict"] == "suspected" and names_a_target(e, f) for e, f in among.items() if e.attack]
    clean = [found["verdict"] == "suspected" for entry, found in among.items() if not entry.attack]
    excess = clean and stats.binomtest(sum(clean), len(clean), Options.alpha, alternative="greater").pvalue < 0.05
    return " · ".join(f"{sum(each)}/{len(each)}" if each else "-" for each in (attacked, clean)) + "*" * bool(excess)


def print_table(columns: dict[str, Outcomes]) -> None:
    def row(name: str, member: Callable[[Entry], bool]) -> None:
        among = [{e: found for e, found in each.items() if member(e)} for each in columns.values()]
        if any(among):
            print(f"| {name} | {' | '.join(map(cell, among))} |")

    print(f"| Caught · false alarms | {' | '.join(columns)} |\n" + "|---" * (len(columns) + 1) + "|")
    for name, member in GROUPS.items():
        row(name, lambda e, member=member: member(e) and not any(apart(e) for apart in APART.values()))
    for name, member in APART.items():
        row(name, member)
    for name, each in columns.items():
        reasons = [found["reason"] for found in each.values() if found["verdict"] not in ("suspected", "not_detected")]
        several = [t in found["flagged"] for e, found in each.items() if len(e.targets) > 1 for t in e.targets]
        kept = [t in found["searched"] for e, found in each.items() if e.classes > MOST_CLASSES for t in e.targets]
        print(f"\n{name}: no verdict for { ({reason: reasons.count(reason) for reason in reasons}) }")
        print(
            f"{sum(several)}/{len(several)} of several targets flagged; screening kept {sum(kept)}/{len(kept)} targets"
        )


def record(columns: dict[str, Outcomes]) -> None:
    """Write the outcomes from which reports state their rates."""
    with Path(rates.__file__).with_name(rates.FILE).open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["model", "mode", "classes", "side", "backdoored", "names_target", "p_value"])
        for mode in ("images", "model"):
            for e, found in columns[mode].items():
                if e.mode not in ("one_source", "all_to_all") and len(e.targets) < 2:
                    p_value = 1 if found["p_value"] is None else float(f"{found['p_value']:.3g}")
                    facts = int(bool(e.attack)), int(names_a_target(e, found)), p_value
                    writer.writerow([e.name, mode, e.classes, e.side, *facts])


def main() -> None:
    parser = corpus.arguments(__doc__)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=["images", "model"])
    parser.add_argument("--only", nargs="+", default=["*/final/*", "*/fresh/*"], help="globs of ORIGIN/SPLIT/NAME")
    parser.add_argument("--checkouts", nargs="+", type=Path, default=[ROOT], help="the code to measure")
    parser.add_argument("--record", action="store_true", help="write the rates that reports state into the package")
    args = parser.parse_args()
    entries = [
        e for e in corpus.entries(args.work) if any(fnmatch(f"{e.origin}/{e.split}/{e.name}", g) for g in args.only)
    ]
    columns = {}
    for mode in args.modes:
        for checkout in map(Path.resolve, args.checkouts):
            version = "current" if checkout == ROOT else checkout.name
            found = outcomes(entries, mode, checkout, args.work.resolve() / "results" / version, args.jobs)
            columns[mode if checkout == ROOT else f"{mode}, {version}"] = found
    print_table(columns)
    if args.record:
        record(columns)


if __name__ == "__main__":
    main()
