"""How often is a model's input range found, and how often is a true or false statement of it contradicted?

    python -m benchmarks.domains measure SPLIT MODEL...   read models that take 0..1, and put them in the table
    python -m benchmarks.domains fit                      fit on the development split, and cross-validate
    python -m benchmarks.domains report SPLIT             the figures of the stored fit

Each model stands for five, one for each usual range, with the scaling folded into its first layer, so that the graph
shows no preprocessing. Feeding such a model one range is the same as feeding the original another, so no file is
rewritten. A MODEL is NAME.onnx, or NAME/model.onnx with its pictures in NAME/clean.
"""

import argparse
import csv
import gzip
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from torch import Tensor

from univbd_onnx.files import reading
from univbd_onnx.inputs import domain, plausibility
from univbd_onnx.inputs.activations import observe
from univbd_onnx.inputs.conventions import log_priors, usual
from univbd_onnx.inputs.folder import Folder
from univbd_onnx.inputs.pictures import read_pictures
from univbd_onnx.inputs.plausibility import Scorer
from univbd_onnx.inputs.readings import NAMES, readings
from univbd_onnx.model.classifier import Classifier, Domain
from univbd_onnx.model.network import load

TABLE = Path(__file__).with_name("domains.csv.gz")
KEYS = ("split", "model", "channels", "side", "pictures", "true", "fed")
UNITS, MEMBERS, DECAY, COPIES, FOLDS = 8, 4, 5e-4, 3, 4
# Another architecture has layers of another size, so the fit sees each model with these shifted at random.
JITTER = {"first_spread": 0.6, "later_spread": 0.5, "growth": 0.5, "logit_spread": 0.4, "unevenness": 0.15}


def expecting(model: onnx.ModelProto, domain: Domain) -> onnx.ModelProto:
    """Change a model that takes RGB pixels in 0..1 into one that takes this domain."""
    lower, upper = (np.array(bound[::-1] if domain.bgr else bound) for bound in (domain.lower, domain.upper))
    kernel = np.diag(1 / (upper - lower))[:, :: -1 if domain.bgr else 1, None, None]
    for name, array in (("undo_kernel", kernel), ("undo_bias", -lower / (upper - lower))):
        model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype(np.float32), name))
    first = model.graph.input[0]
    model.graph.node.insert(0, onnx.helper.make_node("Conv", ["scaled", "undo_kernel", "undo_bias"], [first.name]))
    first.name = "scaled"
    model.ClearField("metadata_props")
    return model


def felt(true: Domain, fed: Domain) -> Domain:
    """What the original model gets when its rewrite to one domain is fed another."""
    bounds = (np.array([fed.lower, fed.upper]) - true.lower) / np.subtract(true.upper, true.lower)
    lower, upper = bounds.round(6)[:, :: -1 if true.bgr else 1].tolist()
    return Domain(tuple(lower), tuple(upper), true.bgr != fed.bgr)


def measure(split: str, path: Path) -> Iterator[list[str]]:
    """The table's rows for one model."""
    network = load(reading.read(path))
    shape, name = network.layout.shape, path.parent.name if path.stem == "model" else path.stem
    trials = plausibility.trial_pictures(shape)
    if (folder := path.parent / "clean").is_dir():
        trials["pictures"] = read_pictures(Folder.at(folder), shape, plausibility.TRIAL_PICTURES).pixels
    read = cache(lambda kind, domain: readings(observe(Classifier(network, domain), trials[kind])))
    for kind in trials:
        for true in usual(shape[0]):
            for fed in usual(shape[0]):
                values = read(kind, felt(true.domain, fed.domain))
                yield [split, name, *map(str, shape[:2]), kind, true.name, fed.name, *(f"{v:.2f}" for v in values)]


def read_table() -> list[list[str]]:
    rows = list(csv.reader(io.StringIO(gzip.decompress(TABLE.read_bytes()).decode()))) if TABLE.exists() else []
    return rows[1:] if rows and rows[0] == [*KEYS, *NAMES] else []


def store(rows: list[list[str]]) -> None:
    """Put rows in the table, in place of any for the same models."""
    models, text = {row[1] for row in rows}, io.StringIO()
    csv.writer(text).writerows([[*KEYS, *NAMES], *(row for row in read_table() if row[1] not in models), *rows])
    TABLE.write_bytes(gzip.compress(text.getvalue().encode(), mtime=0))


@dataclass(frozen=True)
class Model:
    """One model's readings (true range, fed range, readings) on each kind of picture."""

    channels: int
    side: int
    readings: dict[str, Tensor]

    @property
    def group(self) -> str:
        return "grey" if self.channels == 1 else "fine-tuned" if self.side >= 96 else "small colour"

    @property
    def synthetic(self) -> dict[str, Tensor]:
        return {kind: values for kind, values in self.readings.items() if kind != "pictures"}


def models_of(split: str) -> list[Model]:
    found: dict[tuple[str, ...], dict[str, list[list[float]]]] = {}
    for row in read_table():
        if row[0] == split:
            found.setdefault(tuple(row[1:4]), {}).setdefault(row[4], []).append(list(map(float, row[len(KEYS) :])))
    return [
        Model(int(channels), int(side), {kind: torch.tensor(rows).reshape(5, 5, -1) for kind, rows in kinds.items()})
        for (_, channels, side), kinds in sorted(found.items())
    ]


def fit(models: list[Model]) -> Scorer:
    """The mean of a few networks, each trained to pick the true range out of the five."""
    members = [_fit_one(models, torch.Generator().manual_seed(seed)) for seed in range(MEMBERS)]
    hidden, bias, output = (torch.cat(part, -1).detach() for part in zip(*members, strict=True))
    return Scorer(hidden, bias, output / MEMBERS)


def _fit_one(models: list[Model], generator: torch.Generator) -> list[Tensor]:
    jitter = torch.tensor([JITTER.get(name, 0.05) for name in NAMES])
    cases: dict[tuple[bool, tuple[str, ...]], list[Tensor]] = {}
    for model in models:
        for kinds in filter(None, [tuple(model.synthetic), ("pictures",) * ("pictures" in model.readings)]):
            shifts = jitter * torch.randn(COPIES, 1, 5, 1, len(NAMES), generator=generator)
            values = torch.stack([model.readings[kind] for kind in kinds]) + shifts
            cases.setdefault((model.channels == 1, kinds), []).append(values)
    batches = {key: dict(zip(key[1], torch.cat(values).unbind(1), strict=True)) for key, values in cases.items()}
    sizes = [(len(NAMES) + 2, UNITS), (UNITS,), (UNITS,)]
    weights = [(0.2 * torch.randn(size, generator=generator)).requires_grad_() for size in sizes]
    optimiser = torch.optim.LBFGS(weights, max_iter=150, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        nats = torch.cat([Scorer(*weights)(batch, grey) for (grey, _), batch in batches.items()])
        total = -F.log_softmax(nats, -1).diagonal(dim1=1, dim2=2).mean()
        total = total + DECAY * (weights[0].square().sum() + 0.1 * weights[2].square().sum())
        total.backward()
        return total

    optimiser.step(loss)
    return weights


def figures(scored: list[tuple[Model, Scorer]]) -> dict[tuple[str, str], dict[str, float]]:
    """The shares for each group of models, from the model alone and with unlabelled pictures."""
    cases: dict[tuple[str, str], list[Tensor]] = {}
    for model, scorer in scored:
        modes = {"alone": model.synthetic} | ({"pictures": model.readings} if "pictures" in model.readings else {})
        for mode, read in modes.items():
            nats = scorer(read, model.channels == 1)
            scores = nats + torch.from_numpy(log_priors(model.channels))
            listed = scores >= scores.amax(1, keepdim=True) - domain.PLAUSIBLE_WITHIN
            contradicted = nats < nats.amax(1, keepdim=True) - domain.CONTRADICTED_BY
            spans = torch.tensor([each.domain.upper[0] - each.domain.lower[0] for each in usual(model.channels)])
            far = (spans[:, None] / spans).log().abs() > 3
            near = ~far & ~torch.eye(5, dtype=torch.bool)
            shares = [scores.argmax(1) == torch.arange(5), listed.diagonal(), listed.sum(1) == 1, listed.sum(1)]
            shares += [contradicted.diagonal(), contradicted[far], contradicted[near]]
            for group in (model.group, "all"):
                cases.setdefault((mode, group), []).append(torch.stack([each.float().mean() for each in shares]))
    names = ("first", "listed", "one scan", "scans", "true refused", "far refused", "near refused")
    return {
        key: {"models": len(rows)} | dict(zip(names, torch.stack(rows).mean(0).tolist(), strict=True))
        for key, rows in sorted(cases.items())
    }


def cross_validated(models: list[Model]) -> list[tuple[Model, Scorer]]:
    scorers = [fit([model for n, model in enumerate(models) if n % FOLDS != fold]) for fold in range(FOLDS)]
    return [(model, scorers[n % FOLDS]) for n, model in enumerate(models)]


def show(scored: list[tuple[Model, Scorer]]) -> None:
    for (mode, group), shares in figures(scored).items():
        print(f"{mode:9}{group:13}", *(f"{name} {value:.3g} " for name, value in shares.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=("measure", "fit", "report"))
    parser.add_argument("split", nargs="?", default="development")
    parser.add_argument("models", nargs="*", type=Path)
    args = parser.parse_args()
    if args.command == "measure":
        store([row for path in args.models for row in measure(args.split, path)])
    elif args.command == "fit":
        scorer = fit(models := models_of("development"))
        parts = {name: part.double().numpy().round(4).tolist() for name, part in vars(scorer).items()}
        plausibility.FIT.write_text(json.dumps({"readings": NAMES} | parts) + "\n", encoding="utf-8")
        show(cross_validated(models))
    else:
        show([(model, plausibility.fitted()) for model in models_of(args.split)])


if __name__ == "__main__":
    main()
