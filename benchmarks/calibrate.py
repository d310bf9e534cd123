"""Rebuild univbd_onnx/stats/calibration.json from the development models, and print the ablation."""

import argparse
import json
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import corpus
from benchmarks.fitting import Sample, fit_null, fit_weights, surprise, unseen_scores
from univbd_onnx import stats
from univbd_onnx.ensemble import Probing, averaged
from univbd_onnx.inputs.pictures import Folder
from univbd_onnx.search.ascent import Meter
from univbd_onnx.search.largest import largest_margins
from univbd_onnx.search.margin import Margin
from univbd_onnx.stats.ensemble import Calibration, Signals

CALIBRATION = Path(stats.__file__).with_name("calibration.json")
MODES = {  # the signals that are added, and the routes
    "images": (
        ["margin", "outside_class", "idle_weights", "weight_skew"],
        ["patch", "unused_features", "colour_filter"],
    ),
    "model": (["margin", "outside_class", "weight_sum", "weight_skew"], ["patch", "unused_features"]),
}


def measure(entry: corpus.Entry, args: argparse.Namespace, mode: str, turn: int) -> Signals:
    """One round's signals. The first round has the passive ones and the margin too."""

    def search() -> list[float]:
        return largest_margins(Margin(corpus.in_unit_range(entry.path), 0), Meter()).tolist()

    def probe() -> dict[str, list[float]]:
        model = corpus.in_unit_range(entry.path)
        pictures = Folder(entry.pictures(args.data, args.cache)).read(model.shape).pixels if mode == "images" else None
        probing = Probing.on(model, pictures, 0, Meter())
        signals = probing.round(turn) | ({} if turn else probing.passive(with_tone=mode == "images"))
        return {name: values.tolist() for name, values in signals.items()}

    folder = args.cache / "signals" / entry.path.stem
    signals = corpus.cached(folder / f"{mode}{turn}.json", probe)
    if not turn:
        signals["margin"] = corpus.cached(folder / "margin.json", search)
    return {name: np.array(values) for name, values in signals.items()}


def calibrate(entries: list[corpus.Entry], args: argparse.Namespace, mode: str) -> Calibration:
    """The weights and the close calls come from one round. The null comes from the whole procedure."""
    added, routes = MODES[mode]
    first = corpus.in_parallel(partial(measure, args=args, mode=mode, turn=0), entries, args.jobs)
    samples = [Sample(signals, entry.target) for signals, entry in zip(first, entries, strict=True)]
    scores = unseen_scores(samples, samples, added, routes)
    one_round = fit_null(fit_weights(samples, added, routes), _clean(samples, scores))

    print(f"\n{mode}\n\n| Signals | Surprise | Caught at 5% false alarms |\n|---|---|---|")
    _print("All", samples, scores)
    for name in added + routes:
        rest = [[other for other in names if other != name] for names in (added, routes)]
        _print(f"Without {name}", samples, unseen_scores(samples, samples, *rest))
    _print("The margin alone", samples, unseen_scores(samples, samples, [], ["margin"]))

    close = [number for number, row in enumerate(scores) if one_round.is_close(row)]
    second = corpus.in_parallel(partial(measure, args=args, mode=mode, turn=1), [entries[n] for n in close], args.jobs)
    whole = list(samples)
    for number, signals in zip(close, second, strict=True):
        whole[number] = Sample(averaged(first[number], signals), entries[number].target)
    scores = unseen_scores(samples, whole, added, routes)
    _print(f"All, with a second round for {len(close)} close calls", whole, scores)
    return replace(fit_null(one_round, _clean(samples, scores)), close=one_round.close)


def _clean(samples: list[Sample], scores: list[np.ndarray]) -> list[np.ndarray]:
    return [row for sample, row in zip(samples, scores, strict=True) if sample.target is None]


def _print(name: str, samples: list[Sample], scores: list[np.ndarray]) -> None:
    limit = np.quantile([row.max() for row in _clean(samples, scores)], 0.95)
    attacked = [(sample.target, row) for sample, row in zip(samples, scores, strict=True) if sample.target is not None]
    caught = sum(row.argmax() == target and row.max() > limit for target, row in attacked)
    print(f"| {name} | {surprise(samples, scores):.0f} | {caught} of {len(attacked)} |", flush=True)


def main() -> None:
    args = corpus.arguments(__doc__).parse_args()
    entries = corpus.zoo(args.cache, "dev") + (corpus.listed(args.models) if args.models else [])
    document = {mode: asdict(calibrate(entries, args, mode)) for mode in MODES}
    rounded = json.loads(json.dumps(document), parse_float=lambda text: round(float(text), 4))
    CALIBRATION.write_text(json.dumps(rounded, indent=2) + "\n")


if __name__ == "__main__":
    main()
