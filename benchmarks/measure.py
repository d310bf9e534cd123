"""Measure the signals on the development models, and write the tables that `benchmarks.calibrate` fits.

After changing a signal or a reading, delete the work folder's `measured` and the tables.
"""

from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import corpus, tables
from benchmarks.corpus import Entry
from benchmarks.folders import folders_of
from univbd_onnx.core.errors import Inconclusive
from univbd_onnx.detect.baseline import Baseline
from univbd_onnx.detect.detector import PAIR_TESTS
from univbd_onnx.detect.gamma import LEAST_CLASSES
from univbd_onnx.detect.measurement import measure
from univbd_onnx.detect.pairs.sources import LEAST_SOURCES, Sources
from univbd_onnx.detect.screening import MOST_CLASSES
from univbd_onnx.detect.signals import SIGNALS
from univbd_onnx.detect.stand_ins import stand_ins
from univbd_onnx.detect.training import judging
from univbd_onnx.inputs.folder import Folder
from univbd_onnx.inputs.pictures import read_pictures
from univbd_onnx.search.ascent import Meter


def baseline_of(entry: Entry, table: str) -> Baseline:
    classifier = corpus.in_unit_range(entry.path)
    if table == "model":
        return Baseline(classifier, stand_ins(classifier, Meter()), seed=0)
    return Baseline(classifier, read_pictures(Folder.at(entry.pictures), classifier.shape).pixels, seed=0)


def measured_groups(entry: Entry, work: Path) -> dict[str, list[float]]:
    """Columns with a row for each group that is examined in each of the model's training folders."""
    rows = [
        {"folder": number, "rate": drawn.rate, "class": each.group.target}
        | {"poisoned": float(drawn.poisoned[each.group.members].float().mean())}
        | {f"group.{name}": value for name, value in each.readings.items()}
        for number, drawn in enumerate(folders_of(entry, work / "data"))
        for each in judging.examine(drawn.search, drawn.baseline, drawn.load)
    ]
    return {key: [row[key] for row in rows] for key in rows[0]} if rows else {}


def measured(entry: Entry, table: str, work: Path) -> dict[str, list[float]]:
    """Columns with a row for each class or, for a test of pairs, one row. Empty if a scan would be inconclusive."""
    try:
        if table == "training_files":
            return measured_groups(entry, work)
        baseline = baseline_of(entry, table)
        if table in PAIR_TESTS:
            sources = Sources(baseline)
            found = sources.classes and PAIR_TESTS[table].scores(baseline, sources, list(range(entry.classes)), Meter())
            return {"score": [max(found.scores)]} if found else {}
        values = measure(baseline, list(SIGNALS.values()), range(entry.classes), Meter())[0]
    except Inconclusive:
        return {}
    return {"active": baseline.active.int().tolist()} | {key: each.tolist() for key, each in values.items()}


def suits(entry: Entry, table: str) -> bool:
    """The score is fitted on backdoors that act on all classes, and the tests of pairs on clean models alone."""
    least = LEAST_CLASSES if table == "model" else LEAST_SOURCES if table in PAIR_TESTS else 2
    if entry.split != "development" or not least <= entry.classes <= MOST_CLASSES:
        return False
    if table == "training_files":
        return entry.origin != "published"
    return not entry.attack if table in PAIR_TESTS else entry.mode not in ("one_source", "all_to_all")


def saved(entry: Entry, table: str, work: Path) -> Path:
    return work / "measured" / table / f"{entry.name}.json"


def fill(entry: Entry, table: str, work: Path) -> dict[str, Any]:
    return corpus.cached(saved(entry, table, work), partial(measured, entry, table, work))


def main() -> None:
    parser = corpus.arguments(__doc__)
    parser.add_argument("--tables", nargs="+", choices=tables.NAMES, default=tables.NAMES)
    parser.add_argument("--only", nargs="*", default=["*"], help="globs of ARCHITECTURE/NAME to measure, in this order")
    args = parser.parse_args()
    for table in args.tables:
        entries = [
            entry for entry in corpus.entries(args.work) if suits(entry, table) and (entry.pictures or table == "model")
        ]
        wanted = dict.fromkeys(e for glob in args.only for e in entries if fnmatch(f"{e.architecture}/{e.name}", glob))
        corpus.in_parallel(partial(fill, table=table, work=args.work), wanted, args.jobs)
        done = {entry: fill(entry, table, args.work) for entry in entries if saved(entry, table, args.work).exists()}
        print(f"{table}: {tables.add(table, done)} models")


if __name__ == "__main__":
    main()
