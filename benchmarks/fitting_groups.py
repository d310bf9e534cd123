"""Fitting the score of a group of training files, and its two nulls, to the table of measured groups."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from benchmarks import fitting
from benchmarks.corpus import Entry
from benchmarks.tables import Sample
from univbd_onnx.detect.scoring import Null
from univbd_onnx.detect.training.scoring import GroupScore, by_class, with_search

_PENALTY, _ITERATIONS = 2.0, 15


@dataclass(frozen=True)
class Judged:
    """One folder's scores for each class, under weights that were fitted without its model."""

    entry: Entry
    fold: int
    rate: float
    files: np.ndarray
    combined: np.ndarray  # with the search's


def _readings(sample: Sample) -> dict[str, np.ndarray]:
    return {key.removeprefix("group."): each for key, each in sample.values.items() if key.startswith("group.")}


def fit_score(samples: Sequence[Sample]) -> GroupScore:
    """A logistic regression with a ridge, by Newton's method, that tells the groups that are mostly poison."""
    names = list(_readings(samples[0]))
    values = {name: np.concatenate([_readings(each)[name] for each in samples]) for name in names}
    poisoned = np.concatenate([each.values["poisoned"] for each in samples]) > 0.5
    table = np.array(list(values.values()))
    score = GroupScore(names, table.mean(1), table.std(1), np.zeros(len(names) + 1))
    inputs, ridge = score.inputs(values), np.diag([_PENALTY] * len(names) + [0])
    for _ in range(_ITERATIONS):
        chances = special.expit(score(values))
        curvature = inputs.T * (chances * (1 - chances)) @ inputs + ridge
        score.weights[:] -= np.linalg.solve(curvature, inputs.T @ (chances - poisoned) + ridge @ score.weights)
    return score


def held_out(samples: Sequence[Sample], search_scores: dict[str, np.ndarray]) -> Iterator[Judged]:
    """Every folder of the models for which the search's held-out scores are known."""
    places = fitting.folds(samples)
    for fold in range(fitting.FOLDS):
        score = fit_score([each for each, place in zip(samples, places, strict=True) if place != fold])
        for sample, place in zip(samples, places, strict=True):
            if place == fold and sample.entry.name in search_scores:
                values, log_odds = sample.values, score(_readings(sample))
                for rows in (values["folder"] == number for number in np.unique(values["folder"])):
                    groups = zip(values["class"][rows].astype(int), log_odds[rows], strict=True)
                    files = by_class(groups, sample.entry.classes)
                    combined = with_search(files, search_scores[sample.entry.name])
                    yield Judged(sample.entry, fold, values["rate"][rows][0], files, combined)


def fit_nulls(folders: Sequence[Judged]) -> dict[str, Null]:
    """The nulls of an honest folder's top score, with and without the search."""
    honest = [each for each in folders if not each.entry.attack]
    return {
        "training_files": fitting.fit_null([each.combined.max() for each in honest]),
        "files_alone": fitting.fit_null([each.files.max() for each in honest]),
    }


def held_out_p_values(folders: Sequence[Judged]) -> list[np.ndarray]:
    """Each folder's p-values with the search, under a null that was fitted without its model."""
    nulls = [fit_nulls([each for each in folders if each.fold != fold]) for fold in range(fitting.FOLDS)]
    return [nulls[each.fold]["training_files"].p_values(each.combined) for each in folders]
