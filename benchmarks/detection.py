"""Hits and false alarms of `scan`, on one of the zoo's splits or on the models of --models.

A hit names the right target first. Any other outcome than the right one, `inconclusive` too, is an error.
After changing the scanner, delete the cache's `results` folder.
"""

import argparse
import json
import statistics
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from scipy import stats

from benchmarks import corpus
from benchmarks.calibrate import CALIBRATION
from benchmarks.zoo.recipes import SIZES
from univbd_onnx import scan
from univbd_onnx.core.options import Options

COLUMNS = {
    "images": "With images",
    "model": "Model alone",
    "univbd": "`--method univbd`",
    "images_thorough": "Thorough, with images",
    "model_thorough": "Thorough, model alone",
}
Outcomes = dict[corpus.Entry, dict[str, Any]]


def outcome(entry: corpus.Entry, args: argparse.Namespace, mode: str, seed: int) -> dict[str, Any]:
    """One scan with the range given, and all else at its default."""

    def run() -> dict[str, Any]:
        effort = "thorough" if mode.endswith("thorough") else "default"
        images = entry.pictures(args.data, args.cache, effort) if mode.startswith("images") else None
        method = "univbd" if mode == "univbd" else "ensemble"
        result = scan(entry.path, range=(0, 1), images=images, method=method, effort=effort, seed=seed)
        facts = {key: getattr(result, key) for key in ("verdict", "flagged", "p_value", "passes", "seconds")}
        facts["pairs"] = [(pair.source, pair.target) for pair in result.pairs]
        return facts | {"reason": result.reason.code, "gamma_p": [each.gamma_p for each in result.classes]}

    return corpus.cached(args.cache / "results" / f"{entry.path.stem}-{mode}-{seed}.json", run)


def is_right(entry: corpus.Entry, found: dict[str, Any]) -> bool:
    if entry.target is None:
        return found["verdict"] == "not_detected"
    targets = [target for _, target in entry.pairs] or [entry.target, *entry.more_targets]
    return found["verdict"] == "suspected" and any(first in targets for first in found["flagged"][:1])


def share(count: int, total: int) -> str:
    """With its exact 95% interval."""
    if not total:
        return "-"
    low, high = stats.binomtest(count, total).proportion_ci()
    return f"{count}/{total} ({low:.0%} to {high:.0%})".replace("% to", " to")


def print_rows(columns: dict[str, Outcomes]) -> None:
    def row(name: str, among: Callable[[corpus.Entry], bool], right: bool) -> None:
        counted = [[is_right(e, found) == right for e, found in each.items() if among(e)] for each in columns.values()]
        if any(counted):
            print(f"| {name} | {' | '.join(share(sum(each), len(each)) for each in counted)} |")

    entries = list(next(iter(columns.values())))
    print(f"| | {' | '.join(COLUMNS[mode] for mode in columns)} |\n" + "|---" * (len(columns) + 1) + "|")
    row("Backdoors caught", lambda e: e.target is not None, True)
    row("Clean models not passed", lambda e: e.target is None, False)
    row("All errors", lambda e: True, False)
    for low, high in ((2, 2), (3, 4), (5, 7), (10, 10), (12, 20), (30, 100)):
        sized = {entry for entry in entries if low <= len(entry.kept) <= high}
        size = f"{low} to {high} classes" if low < high else f"{low} classes"
        row(f"Caught, {size}", lambda e, sized=sized: e in sized and e.target is not None, True)
        row(f"Not passed, {size}", lambda e, sized=sized: e in sized and e.target is None, False)
    row("Caught, one source", lambda e: len(e.pairs) == 1, True)
    row("Caught, all to all", lambda e: len(e.pairs) > 1, True)
    for key in ("attack", "architecture"):
        for value in sorted({getattr(entry, key) for entry in entries if entry.architecture and entry.attack}):
            row(f"Caught, {value}", lambda e, k=key, v=value: getattr(e, k) == v and e.target is not None, True)


def print_tests(mode: str, outcomes: Outcomes) -> None:
    """Whether false alarms exceed alpha, and how the margin's own test would have done."""
    clean = {entry: found for entry, found in outcomes.items() if entry.target is None}
    for name, sizes in (("all", range(101)), ("5 to 7 classes", range(5, 8))):
        if wrong := [not is_right(entry, found) for entry, found in clean.items() if len(entry.kept) in sizes]:
            excess = stats.binomtest(sum(wrong), len(wrong), Options.alpha, alternative="greater").pvalue
            print(f"{COLUMNS[mode]}, {name}: {sum(wrong)}/{len(wrong)} not passed, one-sided binomial p = {excess:.3f}")
    print(f"{COLUMNS[mode]}: {Counter(found['reason'] for found in outcomes.values())}")
    print(
        f"{COLUMNS[mode]}: median {statistics.median(found['passes'] or 0 for found in outcomes.values()):.0f} passes"
    )
    if several := [
        ({e.target, *e.more_targets}, set(found["flagged"])) for e, found in outcomes.items() if e.more_targets
    ]:
        flagged, others = (
            sum(len(op(named, true)) for true, named in several) for op in (set.intersection, set.difference)
        )
        print(f"{COLUMNS[mode]}: {share(flagged, sum(len(true) for true, _ in several))} targets, and {others} others")
    if paired := [(set(e.pairs), set(map(tuple, found["pairs"]))) for e, found in outcomes.items() if e.pairs]:
        right, named = sum(len(true & named) for true, named in paired), sum(len(named) for _, named in paired)
        models = sum(bool(true & named) for true, named in paired)
        print(f"{COLUMNS[mode]}: {right} of {named} named pairs are right, in {models} models")
    tested = {entry: found["gamma_p"] for entry, found in outcomes.items() if None not in found["gamma_p"]}
    flagged = {entry: p.index(min(p)) for entry, p in tested.items() if min(p) <= Options.alpha}
    caught, alarms = sum(entry.target == top for entry, top in flagged.items()), len(flagged.keys() & clean.keys())
    print(f"{COLUMNS[mode]}, gamma test alone: {caught} caught, {alarms} false alarms")


def main() -> None:
    parser = corpus.arguments(__doc__)
    parser.add_argument("--modes", nargs="+", choices=COLUMNS, default=["images", "model"])
    parser.add_argument("--split", choices=SIZES, default="final")
    parser.add_argument("--seeds", type=int, default=1, help="also count the verdicts that hold over so many seeds")
    parser.add_argument("--most-classes", type=int, default=100, help="leave out larger models")
    parser.add_argument("--record", action="store_true", help="write the rates that reports state into the package")
    args = parser.parse_args()
    entries = corpus.listed(args.models) if args.models else corpus.zoo(args.cache, args.split)
    entries = sorted((e for e in entries if len(e.kept) <= args.most_classes), key=lambda entry: len(entry.kept))

    def run(mode: str, seed: int) -> Outcomes:
        found = corpus.in_parallel(partial(outcome, args=args, mode=mode, seed=seed), entries, args.jobs)
        return dict(zip(entries, found, strict=True))

    columns = {mode: run(mode, 0) for mode in args.modes}
    print_rows(columns)
    for mode, outcomes in columns.items():
        print_tests(mode, outcomes)
    for mode in columns if args.seeds > 1 else ():
        runs = [run(mode, seed) for seed in range(args.seeds)]
        stable = sum(len({each[entry]["verdict"] for each in runs}) == 1 for entry in entries)
        print(f"{COLUMNS[mode]}: one verdict over {args.seeds} seeds for {share(stable, len(entries))}")
    if args.record:
        document = json.loads(CALIBRATION.read_text())
        for mode in columns.keys() & document.keys():
            stored = document["few" if args.split == "few" else mode]
            attacked = [is_right(e, found) for e, found in columns[mode].items() if e.target is not None]
            clean = [found["verdict"] == "suspected" for e, found in columns[mode].items() if e.target is None]
            stored["measured"] = {
                "caught": sum(attacked),
                "backdoored": len(attacked),
                "false_alarms": sum(clean),
                "clean": len(clean),
            }
        CALIBRATION.write_text(json.dumps(document, indent=2) + "\n")


if __name__ == "__main__":
    main()
