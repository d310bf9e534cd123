"""Rebuild the package's calibration from the committed tables, and print its rates in cross-validation."""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from benchmarks import detection, fitting, fitting_groups, tables
from benchmarks.tables import Sample
from univbd_onnx.core.options import Options
from univbd_onnx.detect import calibration
from univbd_onnx.detect.detector import PAIR_TESTS
from univbd_onnx.detect.signals import SIGNALS

MODES = ("images", "model")


def outcomes(samples: list[Sample], scores: list[np.ndarray], alpha: float = Options.alpha) -> detection.Outcomes:
    """What scans with these held-out scores would have said."""
    p_values = fitting.held_out_p_values(samples, scores)
    return {each.entry: detection.outcome(own, alpha) for each, own in zip(samples, p_values, strict=True)}


def folder_outcomes(folders: list[fitting_groups.Judged], alpha: float) -> detection.Outcomes:
    """The same for the test with the training files, with an entry for each folder."""
    pairs = enumerate(zip(folders, fitting_groups.held_out_p_values(folders), strict=True))
    return {replace(each.entry, name=str(number)): detection.outcome(own, alpha) for number, (each, own) in pairs}


def print_ablation(mode: str) -> None:
    samples = tables.read(mode)
    for left_out in SIGNALS:
        scores = fitting.held_out_scores(mode, [each for each in SIGNALS if each != left_out])
        print(f"| {mode} | without `{left_out}` | {detection.cell(outcomes(samples, scores))} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ablation", nargs="+", choices=MODES, default=[], help="also leave out each signal in turn")
    args = parser.parse_args()
    torch.set_num_threads(1)  # the fit's steps are too small to share
    scores, nulls, columns, by_name = {}, {}, {}, {}
    for mode in MODES:
        samples = tables.read(mode)
        held_out = fitting.held_out_scores(mode, list(SIGNALS))
        scores[mode] = fitting.fit_score(fitting.fitted_on(mode), list(SIGNALS))
        nulls[mode] = fitting.null_of(samples, held_out)
        columns |= {f"{mode}, alpha {alpha}": outcomes(samples, held_out, alpha) for alpha in (0.05, 0.02)}
        by_name[mode] = {each.entry.name: own for each, own in zip(samples, held_out, strict=True)}
    groups = tables.read("training_files")
    folders = list(fitting_groups.held_out(groups, by_name["images"]))
    nulls |= fitting_groups.fit_nulls(folders)
    columns |= {f"training files, alpha {alpha}": folder_outcomes(folders, alpha) for alpha in (0.02, 0.01)}
    for name in PAIR_TESTS:
        samples = tables.read(name)
        nulls[name] = fitting.null_of(samples, [each.values["score"] for each in samples])
    fitted = calibration.Calibration(calibration.fingerprint(), scores, fitting_groups.fit_score(groups), nulls)
    Path(calibration.__file__).with_name(calibration.FILE).write_bytes(fitted.to_json())
    detection.print_table(columns)
    for mode, score in scores.items():
        published = [each for each in tables.read(mode) if each.entry.origin == "published"]
        p_values = [nulls[mode].p_values(score(each.values, each.active, each.circumstances)[0]) for each in published]
        found = {
            each.entry: detection.outcome(own, Options.alpha) for each, own in zip(published, p_values, strict=True)
        }
        print(f"The published set, which is in the fit, {mode}: {detection.cell(found)}")
    for mode in args.ablation:
        print_ablation(mode)


if __name__ == "__main__":
    main()
