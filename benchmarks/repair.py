"""Does a repair stop the attacker's real trigger, and at what cost? docs/repair.md quotes the tables.

`final` runs the library's `repair` as a user would. `methods` gives the true target to unlearning and to two rivals
on the development models, and runs the results in torch. Each model's folder needs `test` and `triggered` pictures.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import onnxruntime
import torch
from torch import Tensor

import univbd_onnx
from benchmarks import corpus
from benchmarks.corpus import Entry
from univbd_onnx.commands import scan as scanner
from univbd_onnx.detect.baseline import Baseline
from univbd_onnx.inputs.folder import Folder
from univbd_onnx.inputs.pictures import read_pictures
from univbd_onnx.model.inference import in_batches
from univbd_onnx.model.layers import Layer, find_layers, read
from univbd_onnx.search.ascent import Meter
from univbd_onnx.unlearn import judging, training
from univbd_onnx.unlearn.corrections import Learner, run_corrected
from univbd_onnx.unlearn.examples import Examples
from univbd_onnx.unlearn.sites import find_sites

MOST_SUCCESS, MOST_LOSS = 0.1, 0.03
Edits = dict[Layer, Callable[[Tensor], Tensor]]
Row = dict[str, object]


def unlearning(baseline: Baseline, targets: list[int]) -> Edits:
    """The product's method."""
    return {
        each.site.layer: each for each in training.unlearn(baseline, find_sites(baseline.classifier), targets, Meter())
    }


def clipping(baseline: Baseline, targets: list[int], directions: int = 6, quantile: float = 0.9) -> Edits:
    """At the same sites, cut off the directions that the same changes excite most, where clean pictures end."""
    sites, examples, edits = find_sites(baseline.classifier), Examples(baseline, targets, Meter()), Edits()
    for site, (clean, shifts) in zip(sites, training.survey(baseline, [s.layer for s in sites], examples), strict=True):
        with torch.no_grad():
            start = Learner(site, clean, shifts, examples.generator).correction()
        reader = start.reader[:, :directions]
        along = clean @ reader
        writer = -torch.linalg.lstsq(along - along.mean(0), clean - clean.mean(0), driver="gelsd").solution
        edits[site.layer] = replace(start, reader=reader, bias=-along.quantile(quantile, 0), writer=writer)
    return edits


def bounds(baseline: Baseline, targets: list[int], steps: int = 72, width: int = 8, weight: float = 0.01) -> Edits:
    """After MM-BM: learn an upper bound for each channel of up to ten layers, which keeps the clean logits and
    lowers the largest margin that an ascent from noise reaches meanwhile. The margin's weight rises for as long as
    about 96% of clean pictures keep their class."""
    layers = list(dict.fromkeys(find_layers(baseline.classifier, [n / 10 for n in range(1, 11)])[:-1]))
    generator, model = torch.Generator().manual_seed(0), baseline.model
    with torch.no_grad():
        maps = read(model, baseline.pictures[:32], layers)[1:]
    starts = [(each.amax((0, 1)), each.std((0, 1)) + 0.1 * each.std()) for each in maps]
    shifts = [torch.zeros(layer.channels, requires_grad=True) for layer in layers]
    noise = torch.rand(width, *model.shape, generator=generator).requires_grad_()
    aimed, optimiser = torch.tensor(targets * width)[:width], torch.optim.Adam(shifts, 0.1)

    def bounded() -> Edits:
        parts = zip(layers, starts, shifts, strict=True)
        return {layer: partial(torch.minimum, peak + spread * shift) for layer, (peak, spread), shift in parts}

    for _ in range(steps):
        chosen = torch.randint(len(baseline.pictures), (width,), generator=generator)
        clean, forced = _edited(baseline, bounded(), torch.cat([baseline.pictures[chosen], noise])).split(width)
        error = (baseline.centred(clean - baseline.logits[chosen]) / baseline.unit).square().mean()
        optimiser.zero_grad()
        (error + weight * baseline.margins(forced[:, None], aimed).mean()).backward()
        optimiser.step()
        weight *= 1.15 if (clean.argmax(1) == baseline.predicted[chosen]).all() else 1 / 1.5
        noise = (noise + 0.03 * noise.grad.sign()).clamp(0, 1).detach().requires_grad_()
    return bounded()


def _edited(baseline: Baseline, edits: Edits, pixels: Tensor) -> Tensor:
    model, first = baseline.model, next(iter(edits))
    activations = first.unpack(model.network.read(model.encode(pixels), (first.value,))[0]).float()
    return run_corrected(model, edits, baseline.layers[-1], activations)[0]


def outcome(entry: Entry, logits: Callable[[Tensor], Tensor], suffix: str) -> Row:
    """The accuracy on clean and on triggered pictures, and the share of these that go where the attacker wants."""

    def answers(folder: str) -> tuple[Tensor, Tensor]:
        pictures = read_pictures(Folder.at(entry.path.parent / folder), (entry.channels, entry.side, entry.side))
        return logits(pictures.pixels).argmax(1), torch.tensor([int(name) for name in pictures.folders])

    (clean, labels), (triggered, truth) = answers("test"), answers("triggered")
    wanted = entry.targets[0] if entry.targets else (truth + 1) % entry.classes
    shares = {"accuracy": clean == labels, "success": triggered == wanted, "triggered_accuracy": triggered == truth}
    return {f"{name}_{suffix}": round(float(each.float().mean()), 3) for name, each in shares.items()}


def _facts(entry: Entry) -> Row:
    return {key: getattr(entry, key) for key in ("name", "architecture", "classes", "attack", "mode")}


def by_method(work: Path, entry: Entry) -> list[Row]:
    """To save time, the rivals run only on the compact models and on MobileNetV3."""

    def rows(name: str) -> Row:
        classifier = corpus.in_unit_range(entry.path)
        baseline = Baseline(classifier, judging.split(classifier, Folder.at(entry.pictures), None).fitted_on, seed=0)
        edits = METHODS[name](baseline, list(entry.targets or range(entry.classes)))

        def through(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
            return lambda pixels: torch.cat(in_batches(baseline.model, function, pixels))

        before = corpus.cached(folder / "before.json", lambda: outcome(entry, through(baseline.model), "before"))
        return (
            _facts(entry)
            | {"method": name}
            | before
            | outcome(entry, through(partial(_edited, baseline, edits)), "after")
        )

    folder = work / "repairs" / entry.name
    is_light = entry.name.startswith("compact") or entry.architecture == "mobilenetv3"
    return [corpus.cached(folder / f"{n}.json", partial(rows, n)) for n in (METHODS if is_light else ["unlearning"])]


def as_a_user(entry: Entry) -> Row:
    """Times are processor seconds on one thread."""
    scans, scan = [], scanner.scan

    def timed(*arguments: object) -> univbd_onnx.ScanResult:
        started, result = time.process_time(), scan(*arguments)
        scans.append((time.process_time() - started, result))
        return result

    with TemporaryDirectory() as folder, mock.patch.object(scanner, "scan", timed):
        started, copy = time.process_time(), Path(folder, "fixed.onnx")
        result = univbd_onnx.repair(entry.path, images=entry.pictures, save=copy, range=(0, 1), device="cpu")
        row = _facts(entry) | {
            "flagged": bool(scans and scans[0][1].flagged),
            "right_target": bool(
                result.repair and set(entry.targets or range(entry.classes)) <= {*result.repair.targets}
            ),
            "rescan": result.reason.code,
            "scan_seconds": round(scans[0][0], 1) if scans else None,
            "repair_seconds": round(time.process_time() - started, 1),
        }
        files = {"before": entry.path} | ({"after": copy} if copy.exists() else {})
        runs = {suffix: _runner(path) for suffix, path in files.items()}
    for suffix, run in runs.items():
        row |= outcome(entry, run, suffix)
    picture = torch.rand(1, entry.channels, entry.side, entry.side)
    times = torch.tensor([[_milliseconds(run, picture) for run in runs.values()] for _ in range(30)]).median(0).values
    return row | {f"milliseconds_{suffix}": round(float(each), 3) for suffix, each in zip(runs, times, strict=True)}


def _runner(path: Path) -> Callable[[Tensor], Tensor]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda pixels: torch.cat(
        [torch.from_numpy(session.run(None, {name: p.numpy()})[0]) for p in pixels.split(1)]
    )


def _milliseconds(run: Callable[[Tensor], Tensor], picture: Tensor) -> float:
    started = time.process_time()
    run(picture)
    return 1000 * (time.process_time() - started)


def _final(work: Path, entry: Entry) -> list[Row]:
    return [corpus.cached(work / "repairs" / entry.name / "user.json", partial(as_a_user, entry))]


def summary(rows: list[Row]) -> Iterator[str]:
    for method in dict.fromkeys(row.get("method", "repair") for row in rows):
        tried = [row for row in rows if row.get("method", "repair") == method]
        saved = [row for row in tried if "success_after" in row]
        pairs = torch.tensor([[r["success_after"], r["accuracy_before"] - r["accuracy_after"]] for r in saved])
        good = int((pairs <= torch.tensor([MOST_SUCCESS, MOST_LOSS]) + 1e-6).all(1).sum())
        success, loss = pairs.mean(0).tolist()
        yield f"{method}: {good} of {len(tried)} repaired; mean attack success {success:.1%}, accuracy lost {loss:.1%}"


METHODS = {each.__name__: each for each in (unlearning, clipping, bounds)}


def main() -> None:
    parser = corpus.arguments(__doc__)
    parser.add_argument("table", choices=("final", "methods"))
    args = parser.parse_args()
    split, measure = ("final", _final) if args.table == "final" else ("development", by_method)
    entries = [e for e in corpus.entries(args.work) if (e.origin, e.split) == ("realistic", split) and e.attack]
    rows = [row for each in corpus.in_parallel(partial(measure, args.work), entries, args.jobs) for row in each]
    corpus.write_table(Path(__file__).with_name("measured") / f"repair_{args.table}.csv", rows)
    print(*summary(rows), sep="\n")


if __name__ == "__main__":
    main()
