"""Rebuild univbd_onnx/stats/calibration.json from the development models, and print the ablation."""

import argparse
import json
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import corpus
from benchmarks.fitting import Design, Sample, fit_null, fit_weights, surprise, unseen_scores
from univbd_onnx import detect as stats
from univbd_onnx.core.errors import Inconclusive
from univbd_onnx.detect import few_classes, pairwise
from univbd_onnx.detect.calibration import Calibration, Signals
from univbd_onnx.detect.ensemble import Probing, averaged
from univbd_onnx.detect.largest import largest_margins
from univbd_onnx.detect.margin import Margin
from univbd_onnx.detect.signals.pairs import Sources
from univbd_onnx.inputs.folder import Folder
from univbd_onnx.inputs.pictures import read_pictures
from univbd_onnx.search.ascent import Meter

CALIBRATION = Path(stats.__file__).with_name("calibration.json")
_IMAGES = ("margin", "outside_class", "idle_weights", "weight_skew"), ("patch", "unused_features", "colour_filter")
_MODEL = ("margin", "outside_class", "weight_sum", "weight_skew"), ("patch", "unused_features")
MODES = {
    "images": Design(*_IMAGES),
    "model": Design(*_MODEL),
    "images_thorough": Design(_IMAGES[0], (*_IMAGES[1], "tiny_patch", "stripes", "warp")),
    "model_thorough": Design((*_MODEL[0], "strong_shift"), (*_MODEL[1], "faint_shift", "stripes")),
    "few": Design((), tuple(few_classes.PROBES), levels=True),
}


def probing(entry: corpus.Entry, args: argparse.Namespace, with_images: bool, effort: str = "default") -> Probing:
    model, pictures = corpus.in_unit_range(entry.path), None
    if with_images:
        pictures = read_pictures(Folder.at(entry.pictures(args.data, args.cache, effort)), model.shape, 512).pixels
    return Probing.on(model, pictures, 0, Meter())


def measure(entry: corpus.Entry, args: argparse.Namespace, mode: str, turn: int) -> Signals | None:
    """One round's signals, or None if the model is inconclusive. The first round has all the other signals too."""
    base, classes = mode.removesuffix("_thorough"), range(len(entry.kept))

    def kept(name: str, compute: Callable[[Probing], Signals]) -> Signals:
        def listed() -> dict[str, list[float]]:
            return {key: values.tolist() for key, values in compute(probing(entry, args, base != "model")).items()}

        stored = corpus.cached(args.cache / "signals" / entry.path.stem / f"{name}.json", listed)
        return {key: np.array(values) for key, values in stored.items()}

    def search() -> list[float]:
        return largest_margins(Margin(corpus.in_unit_range(entry.path), 0), Meter()).tolist()

    try:
        if mode == "few":
            return kept(mode, few_classes.few_class_signals)
        if turn:
            return kept(f"{base}{turn}", lambda probes: probes.round(classes, turn))
        signals = kept(f"{base}0", lambda probes: probes.round(classes, 0) | probes.passive(classes, base == "images"))
        if mode != base:
            signals |= kept(mode, lambda probes: probes.thorough(classes, MODES[mode].added + MODES[mode].routes))
        return signals | {
            "margin": np.array(corpus.cached(args.cache / "signals" / entry.path.stem / "margin.json", search))
        }
    except Inconclusive:
        return None


def calibrate(entries: list[corpus.Entry], args: argparse.Namespace, mode: str) -> Calibration:
    """The weights and the close calls come from one round. The null comes from the whole procedure."""
    design = MODES[mode]
    first = corpus.in_parallel(partial(measure, args=args, mode=mode, turn=0), entries, args.jobs)
    samples = [Sample(signals, entry.target) for signals, entry in zip(first, entries, strict=True) if signals]
    entries = [entry for signals, entry in zip(first, entries, strict=True) if signals]

    print(f"\n{mode}, {len(samples)} models\n\n| Signals | Surprise | Caught at 5% false alarms |\n|---|---|---|")
    _print("All", samples, unseen_scores(samples, samples, design))
    for name in design.added + design.routes:
        _print(f"Without {name}", samples, unseen_scores(samples, samples, design.without(name)))
    scores = unseen_scores(samples, samples, design, unmasked=True)
    one_round = fit_null(fit_weights(samples, design), _clean(samples, scores), by_size=mode != "few")
    if mode == "few":
        return replace(one_round, close=(0, 0))
    _print("The margin alone", samples, unseen_scores(samples, samples, Design((), ("margin",))))

    close = [number for number, row in enumerate(scores) if one_round.is_close(row)]
    second = corpus.in_parallel(partial(measure, args=args, mode=mode, turn=1), [entries[n] for n in close], args.jobs)
    whole = list(samples)
    for number, signals in zip(close, second, strict=True):
        whole[number] = Sample(averaged(samples[number].signals, signals), entries[number].target)
    _print(f"All, with a second round for {len(close)} close calls", whole, unseen_scores(samples, whole, design))
    scores = unseen_scores(samples, whole, design, unmasked=True)
    return replace(fit_null(one_round, _clean(samples, scores)), close=one_round.close)


def pair_tops(entry: corpus.Entry, args: argparse.Namespace) -> dict[str, float] | None:
    """The top score in each test of class pairs."""

    def compute() -> dict[str, float] | None:
        probes = probing(entry, args, with_images=True, effort="thorough")
        if len((sources := Sources(probes.ordinary)).indices) < pairwise.LEAST_SOURCES:
            return None
        return {
            "one_source": pairwise.one_source_scores(probes, sources, range(len(entry.kept)))[1].max(),
            "all_to_all": pairwise.all_to_all_scores(probes, sources)[1].mean(),
        }

    return corpus.cached(args.cache / "signals" / entry.path.stem / "pairs.json", compute)


def calibrate_pairs(args: argparse.Namespace) -> dict[str, Calibration]:
    """These tests have no weights. Their nulls come from the zoo's clean models with up to 12 classes."""
    clean = [entry for entry in corpus.zoo(args.cache, "dev") if not entry.attack and len(entry.kept) <= 12]
    tops = list(filter(None, corpus.in_parallel(partial(pair_tops, args=args), clean, args.jobs)))
    print(f"\npairs, {len(tops)} models")
    fitted = {
        name: fit_null(Calibration({}), [np.array([top[name]]) for top in tops], by_size=False) for name in tops[0]
    }
    return {name: Calibration({}, each.null) for name, each in fitted.items()}


def _clean(samples: list[Sample], scores: list[np.ndarray]) -> list[np.ndarray]:
    return [row for sample, row in zip(samples, scores, strict=True) if sample.target is None]


def _print(name: str, samples: list[Sample], scores: list[np.ndarray]) -> None:
    limit = np.quantile([row.max() for row in _clean(samples, scores)], 0.95)
    attacked = [(sample.target, row) for sample, row in zip(samples, scores, strict=True) if sample.target is not None]
    caught = sum(row.argmax() == target and row.max() > limit for target, row in attacked)
    print(f"| {name} | {surprise(samples, scores):.0f} | {caught} of {len(attacked)} |", flush=True)


def main() -> None:
    parser = corpus.arguments(__doc__)
    parser.add_argument("--modes", nargs="+", choices=[*MODES, "pairs"], default=[*MODES, "pairs"])
    args, document = parser.parse_args(), json.loads(CALIBRATION.read_text())
    others = corpus.listed(args.models) if args.models else []
    if "pairs" in args.modes:
        document |= {name: asdict(each) for name, each in calibrate_pairs(args).items()}
    for mode in (mode for mode in args.modes if mode != "pairs"):
        many = corpus.zoo(args.cache, "dev") + others + corpus.zoo(args.cache, "smalldev")
        document[mode] = asdict(calibrate(corpus.zoo(args.cache, "fewdev") if mode == "few" else many, args, mode))
    rounded = json.loads(json.dumps(document), parse_float=lambda text: round(float(text), 4))
    CALIBRATION.write_text(json.dumps(rounded, indent=2) + "\n")


if __name__ == "__main__":
    main()
