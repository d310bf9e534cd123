"""Catches and false alarms of `scan`, with the range given and all else at its default.

A catch names a right target first. After changing the scanner, delete the work folder's `results/current`.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from benchmarks import corpus
from benchmarks.corpus import Entry
from benchmarks.zoo.recipes import UNSEEN_ARCHITECTURES, UNSEEN_ATTACKS
from univbd_onnx.core.options import Options
from univbd_onnx.detect import rates
from univbd_onnx.detect.screening import MOST_CLASSES

ROOT = Path(__file__).parents[1]
RECORDED = ROOT / "benchmarks/measured/outcomes.csv"
VERDICTS = ("suspected", "not_detected")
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


def outcomes(entries: list[Entry], mode: str, checkout: Path, work: Path, jobs: int) -> Outcomes:
    """Scan with the code in a checkout, unless the outcome is in the work folder already."""
    folder = work.resolve() / "results" / ("current" if checkout == ROOT else checkout.name)
    folder.mkdir(parents=True, exist_ok=True)
    with_pictures = mode in ("images", "thorough")
    saved = {e: folder / f"{e.name}-{mode}.json" for e in entries if e.pictures or not with_pictures}
    settings = {"thorough": {"effort": "thorough"}, "univbd": {"method": "univbd"}}.get(mode, {})
    scans = [
        (str(path), str(e.path), settings | ({"images": str(e.pictures)} if with_pictures else {}))
        for e, path in saved.items()
        if not path.exists()
    ]

    def run(part: list) -> None:
        environment = os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
        command = [sys.executable, "-P", ROOT / "benchmarks/scan_worker.py"]
        subprocess.run(command, input=json.dumps(part), text=True, env=environment, check=True)

    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(run, filter(None, (scans[n::jobs] for n in range(jobs)))))
    return {entry: json.loads(path.read_text()) for entry, path in saved.items()}


def outcome(p_values: np.ndarray, alpha: float) -> dict[str, Any]:
    """What a scan with these p-values for its classes says."""
    flagged = np.flatnonzero(p_values <= alpha).tolist()
    verdict = "suspected" if flagged else "not_detected"
    return {"verdict": verdict, "top": int(p_values.argmin()), "flagged": flagged, "p_value": float(p_values.min())}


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
        reasons = [found["reason"] for found in each.values() if found["verdict"] not in VERDICTS]
        several = [t in found["flagged"] for e, found in each.items() if len(e.targets) > 1 for t in e.targets]
        kept = [t in found["searched"] for e, found in each.items() if e.classes > MOST_CLASSES for t in e.targets]
        print(f"\n{name}: no verdict for { ({reason: reasons.count(reason) for reason in reasons}) }")
        print(
            f"{sum(several)}/{len(several)} of several targets flagged; screening kept {sum(kept)}/{len(kept)} targets"
        )


def record(columns: dict[str, Outcomes]) -> None:
    """Replace these columns in the committed table of outcomes, and write the part that reports state."""
    rows = [row for row in corpus.table(RECORDED) if row["mode"] not in columns]
    for mode, each in columns.items():
        for e, found in each.items():
            p_value = 1 if found["verdict"] not in VERDICTS else float(f"{found['p_value']:.3g}")
            facts = {"model": e.name, "mode": mode, "classes": e.classes, "side": e.side}
            facts |= {"backdoored": int(bool(e.attack)), "names_target": int(names_a_target(e, found))}
            more = {key: getattr(e, key) for key in ("architecture", "channels", "frozen", "variant", "attack")}
            more |= {"kind": "several" if len(e.targets) > 1 else e.mode, "verdict": found["verdict"]}
            rows.append(facts | {"p_value": p_value} | more)
    corpus.write_table(RECORDED, rows)
    stated = [
        row for row in rows if "," not in row["mode"] and row["kind"] not in ("one_source", "all_to_all", "several")
    ]
    corpus.write_table(Path(rates.__file__).with_name(rates.FILE), [dict(list(row.items())[:7]) for row in stated])


def arguments(description: str | None) -> argparse.ArgumentParser:
    """The arguments of a benchmark on the held-out models."""
    parser = corpus.arguments(description)
    parser.add_argument("--only", nargs="+", default=["*/final/*", "*/fresh/*"], help="globs of ORIGIN/SPLIT/NAME")
    parser.add_argument("--record", action="store_true", help="keep the outcomes, from which reports state their rates")
    return parser


def chosen(args: argparse.Namespace) -> list[Entry]:
    entries = corpus.entries(args.work)
    return [e for e in entries if any(fnmatch(f"{e.origin}/{e.split}/{e.name}", glob) for glob in args.only)]


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=["images", "model"])
    parser.add_argument("--checkouts", nargs="+", type=Path, default=[ROOT], help="the code to measure")
    args = parser.parse_args()
    columns = {}
    for mode in args.modes:
        for checkout in map(Path.resolve, args.checkouts):
            found = outcomes(chosen(args), mode, checkout, args.work, args.jobs)
            columns[mode if checkout == ROOT else f"{mode}, {checkout.name}"] = found
    print_table(columns)
    if args.record:
        record(columns)


if __name__ == "__main__":
    main()
