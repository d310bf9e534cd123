"""Fitting the score's weights and its null to a table of measured signals."""

import zlib
from collections.abc import Sequence
from itertools import compress

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from benchmarks import tables
from benchmarks.tables import Sample
from univbd_onnx.detect.scoring import Null, Scaling, Score, compressed, contrasts, evidence

FOLDS = 5
_HIDDEN, _NETWORKS, _ITERATIONS = 8, 4, 50
_PENALTIES = {"direct": 8, "hidden": 4, "hidden_bias": 1, "hidden_context": 1, "output": 1, "bias": 0.5, "context": 0.3}
_MISSABLE = 0.003  # some backdoors leave no trace in the readings, and must not bend the fit
_PUBLISHED_WEIGHT = 6  # few other models come from other people's training code
_CENSORED = 0.6
_CAUTION = 0.25  # the null is raised by this many of its scales, about one standard error of its 95th percentile


def fit_score(samples: Sequence[Sample], signals: list[str]) -> Score:
    """The weights that best tell which class of a model, if any, is a target. Several small networks are averaged."""
    readings = list(dict.fromkeys(key.partition(".")[2] for key in samples[0].values if "." in key))
    values = [np.array([[each.values[f"{s}.{r}"] for s in signals] for r in readings]).T for each in samples]
    scaling = _scaling([own for own, each in zip(values, samples, strict=True) if not each.entry.targets])
    owner = torch.arange(len(samples)).repeat_interleave(torch.tensor(list(map(len, values))))
    inputs = np.concatenate([scaling.inputs(own, each.active) for own, each in zip(values, samples, strict=True)])
    numbers = np.array([each.circumstances.numbers for each in samples])
    data = torch.from_numpy(inputs).float(), torch.from_numpy(numbers).float()[owner]
    is_target = torch.tensor([n in each.entry.targets for each in samples for n in range(each.entry.classes)])

    fits = [_network(*data, owner, is_target, seed) for seed in range(_NETWORKS)]
    weights = {name: torch.cat([fit[name] for fit in fits], -1) for name in _PENALTIES if name.startswith("hidden")}
    weights["output"] = torch.cat([fit["output"] for fit in fits]) / _NETWORKS
    weights |= {name: sum(fit[name] for fit in fits) / _NETWORKS for name in _PENALTIES.keys() - weights.keys()}
    usual = evidence(weights, *data)[torch.tensor([not each.entry.targets for each in samples])[owner]].numpy()
    arrays = {name: weights[name].double().numpy() for name in _PENALTIES}
    return Score(signals, readings, scaling, arrays, np.array([usual.mean(0), usual.std(0)], float))


def _scaling(clean: list[np.ndarray]) -> Scaling:
    """Each clean model counts once, whatever its number of classes."""
    values = [compressed(table) for table in clean]
    others = [np.array([np.median(np.delete(each, n, 0), 0) for n in range(len(each))]) for each in values]
    spread = np.median([np.abs(each - rest).mean(0) for each, rest in zip(values, others, strict=True)], 0) + 0.01
    both = [np.concatenate([each, contrasts(each, np.ones(len(each), bool), spread)], 2) for each in values]
    mean = np.mean([each.mean(0) for each in both], 0)
    return Scaling(spread, mean, np.sqrt(np.mean([((each - mean) ** 2).mean((0, 1)) for each in both], 0)) + 1e-3)


def _network(inputs: Tensor, circumstances: Tensor, owner: Tensor, is_target: Tensor, seed: int) -> dict[str, Tensor]:
    """Minimise the log loss of a choice between `no backdoor` and each of a model's classes."""
    (_, signals, width), context, generator = inputs.shape, circumstances.shape[1], torch.Generator().manual_seed(seed)
    weights = {
        "direct": torch.full((width,), 0.02),
        "hidden": 0.05 * torch.randn(width, _HIDDEN, generator=generator),
        "hidden_bias": torch.zeros(signals, _HIDDEN),
        "hidden_context": torch.zeros(context, _HIDDEN),
        "output": 0.1 * torch.randn(_HIDDEN, generator=generator),
        "bias": torch.zeros(signals),
        "context": torch.zeros(context, signals),
    }
    classes, level = owner.bincount(), torch.zeros((), requires_grad=True)
    backdoored = owner.bincount(is_target.double()) > 0
    learned = [level, *(each.requires_grad_() for each in weights.values())]
    optimiser = torch.optim.LBFGS(learned, max_iter=_ITERATIONS, history_size=10, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        odds = (evidence(weights, inputs, circumstances) + level).double().exp().sum(1) / classes[owner]
        total, right = (odds.new_zeros(len(classes)).index_add(0, owner, each) for each in (odds, odds * is_target))
        chances = torch.where(backdoored, right / (1 + total) + _MISSABLE, 1 / (1 + total))
        value = sum(_PENALTIES[name] * each.square().sum() for name, each in weights.items()) - chances.log().sum()
        value.backward()
        return value.detach()

    optimiser.step(loss)
    return {name: (each + level * (name == "bias")).detach() for name, each in weights.items()}


def fit_null(tops: Sequence[float]) -> Null:
    """A Gumbel distribution for clean models' top scores. Of the lower ones, only their number matters to the fit."""
    tops, floor = np.array(tops), np.quantile(tops, _CENSORED)
    censored = stats.CensoredData(tops[tops > floor], left=np.full((tops <= floor).sum(), floor))
    location, scale = map(float, stats.gumbel_r.fit(censored))
    return Null(location + _CAUTION * scale, scale)


def folds(samples: Sequence[Sample]) -> np.ndarray:
    """Each model's fold, which is the same in every table."""
    return np.array([zlib.crc32(each.entry.name.encode()) % FOLDS for each in samples])


def fitted_on(mode: str) -> list[Sample]:
    """The samples that a mode's score learns from. Stand-ins give few and noisy ones, so real pictures' are added."""
    own = tables.read(mode)
    published = [each for each in own if each.entry.origin == "published"]
    return own + published * (_PUBLISHED_WEIGHT - 1) + (tables.read("images") if mode != "images" else [])


def held_out_fits(mode: str, signals: list[str]) -> list[Score]:
    """For each fold, the score that is fitted without its models."""
    samples = fitted_on(mode)
    return [fit_score(list(compress(samples, folds(samples) != fold)), signals) for fold in range(FOLDS)]


def held_out_scores(mode: str, signals: list[str]) -> list[np.ndarray]:
    """The scores of each model in a mode's table, under weights that were fitted without it."""
    samples, fits = tables.read(mode), held_out_fits(mode, signals)
    pairs = zip(samples, folds(samples), strict=True)
    return [fits[fold](each.values, each.active, each.circumstances)[0] for each, fold in pairs]


def null_of(samples: Sequence[Sample], scores: Sequence[np.ndarray], among: np.ndarray | None = None) -> Null:
    """The null of the clean models, or of those that `among` marks."""
    chosen = [n for n, each in enumerate(samples) if not each.entry.targets and (among is None or among[n])]
    return fit_null([scores[n].max() for n in chosen])


def held_out_p_values(samples: Sequence[Sample], scores: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Each model's p-values, under a null that was fitted without it."""
    places = folds(samples)
    nulls = [null_of(samples, scores, places != fold) for fold in range(FOLDS)]
    return [nulls[place].p_values(own) for own, place in zip(scores, places, strict=True)]
