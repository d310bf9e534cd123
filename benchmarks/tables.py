"""The tables of measured signals, from which anyone can refit the calibration without the models."""

from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np

from benchmarks.corpus import Entry, table, write_table
from univbd_onnx.detect.calibration import fingerprint
from univbd_onnx.detect.scoring import Circumstances

NAMES = ("images", "model", "all_to_all", "one_source", "training_files")
FOLDER = Path(__file__).with_name("measured")
_FACTS = (
    "name",
    "origin",
    "architecture",
    "dataset",
    "classes",
    "channels",
    "side",
    "frozen",
    "variant",
    "attack",
    "mode",
)


@dataclass(frozen=True)
class Sample:
    """One model's rows."""

    entry: Entry
    fingerprint: str
    values: dict[str, np.ndarray]

    @property
    def active(self) -> np.ndarray:
        return self.values["active"] > 0 if "active" in self.values else np.ones(self.entry.classes, bool)

    @property
    def circumstances(self) -> Circumstances:
        return Circumstances.of((self.entry.channels, self.entry.side, self.entry.side), int(self.active.sum()))


def _rows(name: str) -> list[dict[str, str]]:
    return table(FOLDER / f"{name}.csv.gz")


def add(name: str, measured: dict[Entry, dict[str, list[float]]]) -> int:
    """Add or replace these models' rows, and return how many models the table holds."""
    replaced = {entry.name for entry in measured}
    rows = [row for row in _rows(name) if row["name"] not in replaced]
    for entry, columns in measured.items():
        facts = {key: getattr(entry, key) for key in _FACTS} | {"fingerprint": fingerprint()}
        for index, values in enumerate(zip(*columns.values(), strict=True)):
            numbers = {key: f"{round(value, 2):.4g}" for key, value in zip(columns, values, strict=True)}
            is_target = (columns["class"][index] if "class" in columns else index) in entry.targets
            rows.append(facts | {"is_target": int(is_target)} | numbers)
    if rows:
        write_table(FOLDER / f"{name}.csv.gz", sorted(rows, key=lambda row: row["name"]))
    return len({row["name"] for row in rows})


def read(name: str) -> list[Sample]:
    """A table's models."""
    samples = []
    for _, group in groupby(_rows(name), lambda row: row["name"]):
        rows = list(group)
        facts = {key: rows[0][key] for key in _FACTS}
        facts |= {key: int(facts[key]) for key in ("classes", "channels", "side")} | {"frozen": float(facts["frozen"])}
        targets = tuple(sorted({int(row.get("class", n)) for n, row in enumerate(rows) if row["is_target"] == "1"}))
        entry = Entry(**facts, path=Path(), pictures=None, split="development", targets=targets)
        keys = list(rows[0])[len(_FACTS) + 2 :]
        values = np.array([[row[key] for key in keys] for row in rows], float)
        samples.append(Sample(entry, rows[0]["fingerprint"], dict(zip(keys, values.T, strict=True))))
    return samples
