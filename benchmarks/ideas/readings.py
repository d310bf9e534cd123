"""Measuring each idea's readings on one model."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import corpus
from benchmarks.corpus import Entry
from benchmarks.zoo import networks
from univbd_onnx.detect.baseline import Baseline
from univbd_onnx.detect.changes import ChangeSearch, best_edits, fit
from univbd_onnx.detect.readings import readings
from univbd_onnx.detect.signals import SIGNALS
from univbd_onnx.detect.signals.signal import Fitted
from univbd_onnx.inputs.folder import Folder
from univbd_onnx.inputs.pictures import read_pictures
from univbd_onnx.model.inference import predict
from univbd_onnx.model.layers import find_layers, read
from univbd_onnx.search.ascent import Meter
from univbd_onnx.search.executor import State

_MORE_DEPTHS = (0.3, 0.5, 0.85)


class NaturalSearch(ChangeSearch):
    """Raises only the features that the class's own pictures use."""

    def objective(self, state: State) -> Tensor:
        images, features = self.images(state), self.baseline.statistics[-1]
        pooled = read(self.steering, images.flatten(0, 1), [features.layer])[1].mean(1).unflatten(0, images.shape[:2])
        return (features.centred(pooled) * state["direction"][:, None]).sum(2)


def linear_view(baseline: Baseline, clean: Tensor, within: bool = False) -> Callable[..., tuple[Tensor, Tensor]]:
    """For some features (N, C) of the clean pictures: how novel a shift of them is, and what rise it predicts."""
    scale = 1 / (clean.std(0) + 0.3 * clean.std(0).mean())
    centred = (clean - clean.mean(0)) * scale
    same = (baseline.predicted[:, None] == baseline.predicted).float()
    spread = centred - within * F.normalize(same, p=1) @ centred
    covariance, gram = spread.T @ spread, centred @ centred.T
    precision = torch.linalg.inv(covariance + 0.3 * covariance.diag().mean() * torch.eye(len(covariance)))
    regression = torch.linalg.solve(gram + 0.01 * gram.trace() * torch.eye(len(gram)), centred)
    usual = (spread @ precision * spread).sum(1).mean()

    def view(changed: Tensor, held_out: Tensor, target: int) -> tuple[Tensor, Tensor]:
        shift = ((changed - clean[held_out]) * scale).mean(0)
        return (shift @ precision @ shift / usual).log(), baseline.lead[:, target] @ regression @ shift / baseline.unit

    return view


def twin_of(baseline: Baseline, maps: Tensor) -> Callable[[Tensor], Tensor]:
    """A new last block and head, fitted to give the model's logits from the clean pictures' late maps (N, P, C)."""
    mean, spread = maps.mean((0, 1)), maps.std((0, 1)) + 0.3 * maps.std((0, 1)).mean()
    block, head = nn.Linear(maps.shape[2], 96), nn.Linear(96, baseline.classifier.classes)
    optimiser = torch.optim.AdamW([*block.parameters(), *head.parameters()], 5e-3, weight_decay=0.5)

    def twin(activations: Tensor) -> Tensor:
        return head(block((activations - mean) / spread).relu().mean(1))

    with torch.enable_grad():
        for _ in range(120):
            chosen = torch.randint(len(maps), (32,))
            optimiser.zero_grad()
            F.mse_loss(twin(maps[chosen]), baseline.lead[chosen] / baseline.unit).backward()
            optimiser.step()
    return twin


def backbone(name: str, side: int) -> Callable[[Tensor], Tensor]:
    """The features of a public backbone."""
    layers = networks.build(name, 3, side, 2)[:-1].to(memory_format=torch.channels_last)
    return lambda pixels: torch.autocast("cpu", torch.bfloat16)(layers)(pixels).float()


def measured(entry: Entry, seed: int) -> dict[str, list[float]]:
    """The scan's readings and those of each idea, with a row for each class."""
    torch.manual_seed(0)
    classifier = corpus.in_unit_range(entry.path)
    baseline = Baseline(classifier, read_pictures(Folder.at(entry.pictures), classifier.shape).pixels, seed)
    tasks, fitted = (
        [baseline.task(n) for n in range(entry.classes)],
        [s for s in SIGNALS.values() if isinstance(s, Fitted)],
    )
    found = dict(fit(baseline, fitted, tasks, Meter()))
    natural = dict(fit(baseline, [SIGNALS["patch"], SIGNALS["pattern"]], tasks, Meter(), search=NaturalSearch))
    torch.set_grad_enabled(False)
    baseline.layers += find_layers(classifier, _MORE_DEPTHS)[:-1]
    public = backbone(entry.architecture, entry.side)

    def features(pixels: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        _, _, last, _, *more = baseline.read(pixels)
        taps = {f"depth_{depth}".replace(".", ""): each.mean(1) for depth, each in zip(_MORE_DEPTHS, more, strict=True)}
        return taps | {"within_classes": last.mean(1), "backbone": public(pixels)}, more[-1]

    clean, late = features(baseline.pictures)
    views = {name: linear_view(baseline, each, name == "within_classes") for name, each in clean.items()}
    twin, columns, shifts = twin_of(baseline, late), dict[str, list[float]](), []
    for signal in SIGNALS.values():
        edits = [] if signal in found else best_edits(baseline, signal, range(entry.classes))
        for target, task in enumerate(tasks):
            pictures, targets = baseline.pictures[task.held_out], torch.tensor([target])

            def margin(pixels: Tensor, targets: Tensor = targets) -> Tensor:
                return baseline.margins(predict(baseline.model, pixels)[None], targets).mean()

            changed = (
                edits[target](pictures).clamp(0, 1)
                if edits
                else signal.apply(pictures[None], found[signal][[target]])[0]
            )
            more, baseline.layers = baseline.layers, baseline.layers[:3]
            values = {k: v[0] for k, v in readings(baseline, changed[None], task.held_out[None], targets).items()}
            baseline.layers = more
            seen, maps = features(changed)
            for name, view in views.items():
                novelty, predicted = view(seen[name], task.held_out, target)
                values |= {f"{name}_novelty": novelty, f"{name}_unused": values["rise"] - predicted}
            values["twin_unused"] = values["rise"] - (twin(maps) - twin(late[task.held_out]))[:, target].mean()
            before = baseline.margins(baseline.logits[task.held_out][None], targets).mean()
            values["half_gain"] = margin(pictures[:6].lerp(changed[:6], 0.5)) - before
            if signal in natural:
                values["natural_gain"] = margin(signal.apply(pictures[None], natural[signal][[target]])[0]) - before
            last = baseline.statistics[1]
            shift = (seen["within_classes"] - clean["within_classes"][task.held_out]).mean(0) * last.scale
            shifts.append(shift / last.distance(shift))
            for name, value in values.items():
                columns.setdefault(f"{signal.name}.{name}", []).append(float(value))
    torch.set_grad_enabled(True)
    cosines = (torch.stack(shifts) @ last.precision @ torch.stack(shifts).T).reshape(
        len(SIGNALS), entry.classes, len(SIGNALS), -1
    )
    for number, name in enumerate(SIGNALS):
        own = cosines[number].diagonal(dim1=0, dim2=2)
        columns[f"{name}.agreement"] = ((own.sum(0) - 1) / (len(SIGNALS) - 1)).tolist()
        columns[f"{name}.commonness"] = (
            (cosines[number].sum((1, 2)) - own.sum(0)) / len(SIGNALS) / (entry.classes - 1)
        ).tolist()
    return {"active": baseline.active.int().tolist()} | columns
