"""How often the scan is right on models like this one, at the scan's own alpha."""

import csv
from importlib import resources

from univbd_onnx.core.results import Measured
from univbd_onnx.detect.gamma import LEAST_CLASSES
from univbd_onnx.detect.scoring import LARGE_SIDE
from univbd_onnx.detect.screening import MOST_CLASSES

FILE = "rates.csv"  # the outcomes on models that played no part in tuning; `benchmarks.detection` writes it


def kind_of(classes: int, side: int) -> str:
    """The group of models that share one measured rate, in words."""
    if classes > MOST_CLASSES:
        return f"more than {MOST_CLASSES} classes"
    count = f"2 to {LEAST_CLASSES - 1}" if classes < LEAST_CLASSES else f"{LEAST_CLASSES} to {MOST_CLASSES}"
    return f"{count} classes and pictures " + (
        f"under {LARGE_SIDE} px" if side < LARGE_SIDE else f"from {LARGE_SIDE} px"
    )


def measured(mode: str, classes: int, side: int, alpha: float) -> Measured | None:
    """The rates for this mode and kind of model, if both backdoored and clean ones were measured."""
    kind, flagged = kind_of(classes, side), {"0": list[bool](), "1": list[bool]()}
    for row in csv.DictReader(resources.files(__package__).joinpath(FILE).read_text().splitlines()):
        if row["mode"] == mode and kind_of(int(row["classes"]), int(row["side"])) == kind:
            counts = row["backdoored"] == "0" or row["names_target"] == "1"
            flagged[row["backdoored"]].append(counts and float(row["p_value"]) <= alpha)
    clean, backdoored = flagged.values()
    if not (clean and backdoored):
        return None
    return Measured(sum(backdoored), len(backdoored), sum(clean), len(clean), kind, alpha)
