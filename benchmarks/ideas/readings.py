"""Measuring each idea's readings on one model."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import corpus
from benchmarks.corpus import Entry
from benchmarks.zoo import networks
from univbd_onnx.detect.baseline import Baseline, Task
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


class Observers:
    """Further views of a model's response to a change, each prepared on the clean pictures."""

    @torch.no_grad()
    def __init__(self, entry: Entry, baseline: Baseline) -> None:
        self.baseline, self._public = baseline, backbone(entry.architecture, entry.side)
        self._layers = [baseline.layers[1], *find_layers(baseline.classifier, _MORE_DEPTHS)[:-1]]
        self._clean, self._late = self._features(baseline.pictures)
        self._views = {
            name: linear_view(baseline, each, name == "within_classes") for name, each in self._clean.items()
        }
        self._twin = twin_of(baseline, self._late)

    def _features(self, pixels: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """Each view's features (N, C), and the late map that the twin reads."""
        _, last, *more = read(self.baseline.model, pixels, self._layers)
        maps = {f"depth_{depth}".replace(".", ""): each.mean(1) for depth, each in zip(_MORE_DEPTHS, more, strict=True)}
        return maps | {"within_classes": last.mean(1), "backbone": self._public(pixels)}, more[-1]

    def gain(self, changed: Tensor, task: Task) -> Tensor:
        """How far the margin of some changed pictures is above that of the task's held-out ones."""
        logits = predict(self.baseline.model, changed), self.baseline.logits[task.held_out]
        after, before = (self.baseline.margins(each[None], torch.tensor([task.target])).mean() for each in logits)
        return after - before

    @torch.no_grad()
    def __call__(self, changed: Tensor, task: Task) -> tuple[dict[str, Tensor], Tensor]:
        """All readings of one change, and its direction in the last map."""
        baseline, held_out, last = self.baseline, task.held_out, self.baseline.statistics[1]
        values = readings(baseline, changed[None], held_out[None], torch.tensor([task.target]))
        values, (seen, late) = {name: each[0] for name, each in values.items()}, self._features(changed)
        for name, view in self._views.items():
            novelty, predicted = view(seen[name], held_out, task.target)
            values |= {f"{name}_novelty": novelty, f"{name}_unused": values["rise"] - predicted}
        twin_rise = (self._twin(late) - self._twin(self._late[held_out]))[:, task.target].mean()
        values["twin_unused"] = values["rise"] - twin_rise
        values["half_gain"] = self.gain(baseline.pictures[held_out[:6]].lerp(changed[:6], 0.5), task)
        shift = (seen["within_classes"] - self._clean["within_classes"][held_out]).mean(0) * last.scale
        return values, shift / last.distance(shift)


def likeness(directions: Tensor, precision: Tensor) -> dict[str, list[float]]:
    """The mean cosine of each direction (signals, classes, C) with its own class's others, and with other classes'."""
    cosines, columns = torch.einsum("sac,cd,tbd->satb", directions, precision, directions), {}
    signals, classes, _ = directions.shape
    for name, each in zip(SIGNALS, cosines, strict=True):
        own = each.diagonal(dim1=0, dim2=2).sum(0)
        columns[f"{name}.agreement"] = ((own - 1) / (signals - 1)).tolist()
        columns[f"{name}.commonness"] = ((each.sum((1, 2)) - own) / signals / (classes - 1)).tolist()
    return columns


def measured(entry: Entry, seed: int) -> dict[str, list[float]]:
    """The scan's readings and those of each idea, with a row for each class."""
    torch.manual_seed(0)
    classifier = corpus.in_unit_range(entry.path)
    baseline = Baseline(classifier, read_pictures(Folder.at(entry.pictures), classifier.shape).pixels, seed)
    tasks = list(map(baseline.task, range(entry.classes)))
    found = dict(fit(baseline, [each for each in SIGNALS.values() if isinstance(each, Fitted)], tasks, Meter()))
    natural = dict(fit(baseline, [SIGNALS["patch"], SIGNALS["pattern"]], tasks, Meter(), search=NaturalSearch))
    observers, columns, directions = Observers(entry, baseline), {"active": baseline.active.int().tolist()}, []
    for signal in SIGNALS.values():
        edits = [] if signal in found else best_edits(baseline, signal, range(entry.classes))
        for task in tasks:
            pictures, own = baseline.pictures[task.held_out], [task.target]
            changed = edits[task.target](pictures) if edits else signal.apply(pictures[None], found[signal][own])[0]
            values, direction = observers(changed.clamp(0, 1), task)
            if signal in natural:
                values["natural_gain"] = observers.gain(signal.apply(pictures[None], natural[signal][own])[0], task)
            directions.append(direction)
            for name, value in values.items():
                columns.setdefault(f"{signal.name}.{name}", []).append(float(value))
    return columns | likeness(
        torch.stack(directions).unflatten(0, (len(SIGNALS), -1)), baseline.statistics[1].precision
    )
