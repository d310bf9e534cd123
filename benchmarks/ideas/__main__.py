"""Whether readings that the scan does not take would help it, on fine-tuned development models.

Each idea's readings are added to the evidence of the cross-validated score, with weights that are cross-validated too.
Without a work folder, this uses the committed table.
"""

import argparse
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import numpy as np
import torch
from scipy import optimize, special

from benchmarks import corpus, detection, fitting, measure, tables
from benchmarks.corpus import Entry
from benchmarks.ideas.readings import measured
from benchmarks.tables import Sample
from univbd_onnx.detect.scoring import compressed, contrasts
from univbd_onnx.detect.signals import SIGNALS

IDEAS = {
    "The score as it is": "",
    "Release 0.2.0's signals": "released_*",
    "A covariance within classes": "within_classes_*",
    "Three more feature maps": "depth_*",
    "A change that keeps the features natural, as a control": "natural_gain",
    "A twin, whose last block is fitted again on the clean pictures": "twin_unused",
    "The public backbone, as a trusted reference": "backbone_*",
    "The change at half its strength": "half_gain",
    "Whether a class's changes agree with one another": "agreement",
    "Whether they differ from the other classes' changes": "commonness",
}
_PENALTY, _SHUFFLES = 3.0, 3


def fill(entry: Entry, work: Path) -> dict[str, list[float]]:
    """The realistic models get another seed than in the calibration's table, which shows the noise of the search."""
    saved = work / "measured/ideas" / f"{entry.name}.json"
    return corpus.cached(saved, partial(measured, entry, seed=int(entry.origin != "zoo")))


def add_to_table(work: Path, globs: list[str], released: Path, jobs: int) -> None:
    entries = [e for e in corpus.entries(work) if measure.suits(e, "images") and e.pretrained and e.classes <= 8]
    entries = [e for e in entries if any(fnmatch(e.name, glob) for glob in globs)]
    columns = dict(zip(entries, corpus.in_parallel(partial(fill, work=work), entries, jobs), strict=True))
    for entry, found in detection.outcomes(entries, "images", released, work, jobs).items():
        signals = [list((each or {"none": 0}).values()) for each in found["probes"]]
        columns[entry]["all.released_p"] = [-np.log10(max(each or 1, 1e-6)) for each in found["p_values"]]
        columns[entry]["all.released_top"] = list(map(max, signals))
    tables.add("ideas", columns)


def held_out_evidence(samples: list[Sample]) -> list[np.ndarray]:
    """The log odds (classes, signals) of each model, from a score that was fitted without it."""
    fits, found = fitting.held_out_fits("images", list(SIGNALS)), []
    for each, fold in zip(samples, fitting.folds(samples), strict=True):
        z_scores = np.array(list(fits[fold](each.values, each.active, each.circumstances)[1].values())).T
        mean, deviation = fits[fold].usual_evidence
        found.append(mean + deviation * z_scores - np.log(each.entry.classes))
    return found


def inputs_of(samples: list[Sample], glob: str) -> list[np.ndarray]:
    """For each model (classes, signals, inputs): each reading, and its contrast with the other classes."""
    names = sorted({name for key in samples[0].values if fnmatch(name := key.partition(".")[2], glob) and name})

    def reading(sample: Sample, signal: str, name: str) -> np.ndarray:
        """One that is not taken for this signal is the mean of those that are."""
        taken = [each for key, each in sample.values.items() if key.endswith(f".{name}")]
        return sample.values.get(f"{signal}.{name}", np.mean(taken, 0))

    values = [np.array([[reading(each, s, name) for name in names] for s in SIGNALS]) for each in samples]
    values = [
        compressed(v.reshape(len(SIGNALS), len(names), s.entry.classes)).transpose(2, 0, 1)
        for v, s in zip(values, samples, strict=True)
    ]
    spread = np.median([each.std(0) for each in values], 0) + 0.01
    both = [np.concatenate([each, contrasts(each, np.ones(len(each), bool), spread)], 2) for each in values]
    pooled = np.concatenate(both)
    return [((each - pooled.mean(0)) / pooled.std(0).clip(1e-3)).clip(-4, 4) for each in both]


def judged(samples: list[Sample], evidence: list[np.ndarray], glob: str, seed: int) -> tuple[float, float]:
    """The held-out log loss, and the backdoors that score above 95% of the clean models."""
    inputs = inputs_of(samples, glob)
    owner = np.repeat(np.arange(len(samples)), [each.entry.classes for each in samples])
    is_target = np.array([n in each.entry.targets for each in samples for n in range(each.entry.classes)])
    backdoored, base, added = np.bincount(owner, is_target) > 0, np.concatenate(evidence), np.concatenate(inputs)

    def scores(weights: np.ndarray) -> np.ndarray:
        return special.logsumexp(base * (1 + weights[1]) + weights[0] + added @ weights[2:], 1)

    def losses(class_scores: np.ndarray) -> np.ndarray:
        total, right = (np.bincount(owner, np.exp(class_scores) * each) for each in (1, is_target))
        return -np.log(np.where(backdoored, right, 1) / (1 + total) + 1e-3)

    def penalised(weights: np.ndarray, among: np.ndarray) -> float:
        return losses(scores(weights))[among].sum() + _PENALTY * (weights[1:] ** 2).sum()

    places, held_out = np.random.default_rng(seed).permutation(len(samples)) % fitting.FOLDS, np.zeros(len(owner))
    for fold in range(fitting.FOLDS):
        weights = optimize.minimize(penalised, np.zeros(2 + added.shape[2]), (places != fold,), "L-BFGS-B").x
        held_out = np.where(places[owner] == fold, scores(weights), held_out)
    limit = np.quantile([held_out[owner == n].max() for n in np.flatnonzero(~backdoored)], 0.95)
    return losses(held_out).sum(), (held_out[is_target] > limit).sum()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, nargs="?", help="measure the models in this folder first")
    parser.add_argument("--released", type=Path, help="with a work folder: a checkout of release 0.2.0")
    parser.add_argument("--only", nargs="*", default=["*"], help="globs of the names to measure")
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()
    if args.work:
        add_to_table(args.work, args.only, args.released.resolve(), args.jobs)
    torch.set_num_threads(1)
    samples = tables.read("ideas")
    evidence, backdoored = held_out_evidence(samples), sum(bool(each.entry.attack) for each in samples)
    print(f"| Added to the score | Log loss | Caught, of {backdoored}, at 5% of {len(samples) - backdoored} |")
    print("|---" * 3 + "|")
    for idea, glob in IDEAS.items():
        loss, caught = np.mean([judged(samples, evidence, glob, seed) for seed in range(_SHUFFLES)], 0)
        print(f"| {idea} | {loss:.1f} | {caught:.1f} |", flush=True)


if __name__ == "__main__":
    main()
