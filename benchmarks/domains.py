"""How often is a model's input range found, and how often is a true or false statement of it contradicted?

    python -m benchmarks.domains measure SPLIT MODEL...   read models that take 0..1, and put them in the table
    python -m benchmarks.domains fit                      fit on the development split
    python -m benchmarks.domains validate                 the figures on held-out development models
    python -m benchmarks.domains report SPLIT             the figures of the stored fit

Each model stands for five, one for each usual range, with the scaling folded into its first layer, so that the graph
shows no preprocessing. Feeding such a model one range is the same as feeding the original another, so no file is
rewritten. A MODEL is NAME.onnx, NAME/model.onnx with its pictures in NAME/clean, or timm/NAME for a backbone
that gets a small head here.
"""

import argparse
import csv
import gzip
import io
import json
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import backbones
from univbd_onnx.files import reading
from univbd_onnx.inputs import domain, plausibility
from univbd_onnx.inputs.activations import Activations, observe
from univbd_onnx.inputs.conventions import log_priors, usual
from univbd_onnx.inputs.folder import Folder
from univbd_onnx.inputs.pictures import read_pictures
from univbd_onnx.inputs.plausibility import Scorer
from univbd_onnx.inputs.readings import NAMES, readings
from univbd_onnx.inputs.weighing import Weighed, allow_for_plain_networks
from univbd_onnx.model.classifier import Classifier, Domain
from univbd_onnx.model.network import load

TABLE = Path(__file__).with_name("domains.csv.gz")
KEYS = ("split", "model", "channels", "side", "widths", "pictures", "true", "fed", "answers")
UNITS, MEMBERS, DECAY, COPIES, FOLDS = 8, 4, 5e-4, 4, 4
BACKBONE_COPIES = 24  # a backbone with few models is seen at least this often
# Another architecture has other readings, so the fit sees each model with them shifted at random by about this much.
JITTER = dict.fromkeys(NAMES, 0.25) | {"first_spread": 1, "later_spread": 0.9, "growth": 1, "logit_spread": 0.5}
JITTER |= {"unevenness": 0.4, "layers": 0.6, "classes": 0.6}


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
    if path.parts[0] == "timm":
        with tempfile.TemporaryDirectory() as folder:
            backbones.build(path.name, Path(folder, path.name))
            yield from measure(split, Path(folder, path.name, "model.onnx"))
        return
    network = load(reading.read(path))
    shape, name = network.layout.shape, path.parent.name if path.stem == "model" else path.stem
    trials = plausibility.trial_pictures(shape)
    if (folder := path.parent / "clean").is_dir():
        trials["pictures"] = read_pictures(Folder.at(folder), shape, plausibility.TRIAL_PICTURES).pixels
    seen = cache(lambda kind, domain: observe(Classifier(network, domain), trials[kind]))
    for kind, true, fed in product(trials, usual(shape[0]), usual(shape[0])):
        yield table_row(
            (split, name, *shape[:2]), (kind, true.name, fed.name), seen(kind, felt(true.domain, fed.domain))
        )


def table_row(model: tuple[object, ...], case: tuple[str, ...], seen: Activations) -> list[str]:
    widths, answers = (" ".join(map(str, each)) for each in ([m.shape[1] for m in seen.means], seen.logits.argmax(1)))
    return [*map(str, model), widths, *case, answers, *(f"{value:.2f}" for value in readings(seen))]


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
    widths: str  # of its first layers, which tells one backbone from another
    readings: dict[str, Tensor]
    answers: dict[str, Tensor]  # (true range, fed range, pictures)

    @property
    def group(self) -> str:
        return "grey" if self.channels == 1 else "fine-tuned" if self.side >= 96 else "small colour"

    @property
    def synthetic(self) -> dict[str, Tensor]:
        return {kind: values for kind, values in self.readings.items() if kind != "pictures"}


def models_of(split: str) -> list[Model]:
    found: dict[tuple[str, ...], dict[str, list[list[str]]]] = {}
    for row in read_table():
        if row[0] == split:
            found.setdefault(tuple(row[1:5]), {}).setdefault(row[5], []).append(row[len(KEYS) - 1 :])
    models = []
    for (_, channels, side, widths), kinds in sorted(found.items()):
        values = {kind: torch.tensor([list(map(float, row[1:])) for row in rows]) for kind, rows in kinds.items()}
        answers = {kind: torch.tensor([list(map(int, row[0].split())) for row in rows]) for kind, rows in kinds.items()}
        square = ({kind: each.reshape(5, 5, -1) for kind, each in part.items()} for part in (values, answers))
        models.append(Model(int(channels), int(side), widths, *square))
    return models


def fit(models: list[Model]) -> Scorer:
    """The mean of a few networks, each trained to pick the true range out of the five."""
    members = [_fit_one(models, torch.Generator().manual_seed(seed)) for seed in range(MEMBERS)]
    hidden, bias, output = (torch.cat(part, -1).detach() for part in zip(*members, strict=True))
    return Scorer(hidden, bias, output / MEMBERS)


def _fit_one(models: list[Model], generator: torch.Generator) -> list[Tensor]:
    jitter = torch.tensor([JITTER[name] for name in NAMES])
    cases: dict[tuple[bool, tuple[str, ...]], list[Tensor]] = {}
    alike = Counter(model.widths for model in models)
    for model in models:
        copies = max(COPIES, BACKBONE_COPIES // alike[model.widths] * (model.group == "fine-tuned"))
        for kinds in filter(None, [tuple(model.synthetic), ("pictures",) * ("pictures" in model.readings)]):
            shifts = jitter * torch.randn(copies, 1, 5, 1, len(NAMES), generator=generator)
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


def outcomes(model: Model, scorer: Scorer, kinds: list[str]) -> Iterator[tuple[str, float]]:
    """What the scan's own rules make of the five rewrites of a model, with no statement and with each possible one."""
    candidates = usual(model.channels)
    nats = scorer({kind: model.readings[kind] for kind in kinds}, model.channels == 1)
    for row, true in enumerate(candidates):
        weighed = []
        for column, fed in enumerate(candidates):
            read = {kind: model.readings[kind][row, column] for kind in kinds}
            answers = torch.cat([model.answers[kind][row, column] for kind in kinds])
            weighed.append(Weighed(fed, float(nats[row, column]), read, answers))
        weighed = allow_for_plain_networks(weighed)
        listed = domain.infer(weighed, log_priors(model.channels).tolist(), 2, None).candidates
        yield from (("first", listed[0] == true), ("listed", true in listed), ("one scan", len(listed) == 1))
        for claimed in weighed:
            kind = "true" if claimed.candidate == true else "near" if claimed.candidate.is_near(true) else "far"
            evidence = domain.evidence_against(claimed, weighed[candidates.index(listed[0])], weighed, 2)
            yield f"{kind} refused", evidence is not None


def figures(scored: list[tuple[Model, Scorer]]) -> dict[tuple[str, str], dict[str, float]]:
    """The shares for each group of models, from the model alone and with unlabelled pictures."""
    cases: dict[tuple[str, str], dict[str, list[float]]] = {}
    for model, scorer in scored:
        modes = {"alone": model.synthetic} | ({"pictures": model.readings} if "pictures" in model.readings else {})
        for mode, kinds in modes.items():
            for (name, value), group in product(outcomes(model, scorer, list(kinds)), (model.group, "all")):
                cases.setdefault((mode, group), {}).setdefault(name, []).append(value)
    return {
        key: {"cases": len(found["first"])} | {name: float(np.mean(found[name])) for name in sorted(found)}
        for key, found in sorted(cases.items())
    }


def cross_validated(models: list[Model]) -> list[tuple[Model, Scorer]]:
    scorers = [fit([model for n, model in enumerate(models) if n % FOLDS != fold]) for fold in range(FOLDS)]
    return [(model, scorers[n % FOLDS]) for n, model in enumerate(models)]


def show(scored: list[tuple[Model, Scorer]]) -> None:
    for (mode, group), shares in figures(scored).items():
        print(f"{mode:9}{group:13}", *(f"{name} {value:.3g} " for name, value in shares.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=("measure", "fit", "validate", "report"))
    parser.add_argument("split", nargs="?", default="development")
    parser.add_argument("models", nargs="*", type=Path)
    args = parser.parse_args()
    if args.command == "measure":
        store([row for path in args.models for row in measure(args.split, path)])
    elif args.command == "fit":
        scorer = fit(models_of("development"))
        parts = {name: part.double().numpy().round(4).tolist() for name, part in vars(scorer).items()}
        plausibility.FIT.write_text(json.dumps({"readings": NAMES} | parts) + "\n", encoding="utf-8")
    elif args.command == "validate":
        show(cross_validated(models_of("development")))
    else:
        show([(model, plausibility.fitted()) for model in models_of(args.split)])


if __name__ == "__main__":
    main()
