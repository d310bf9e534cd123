"""One recipe becomes one ONNX file, with its accuracy and attack success rate."""

import warnings
from itertools import starmap
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import torch.nn.functional as F
from onnxruntime import quantization
from torch import Tensor, nn

from benchmarks.zoo import networks
from benchmarks.zoo.attacks import ATTACKS, Trigger
from benchmarks.zoo.data import read_classes
from benchmarks.zoo.recipes import DATASET_CLASSES, Recipe

BATCH = 64
Backdoor = tuple[Trigger, Tensor]  # a trigger, and the class that it sends each class to


def train(recipe: Recipe, data: Path, path: Path) -> dict[str, float | None]:
    """Train, write the model to `path`, and measure that file on the test pictures."""
    torch.manual_seed(recipe.seed)
    pictures, labels = read_classes(data / recipe.dataset / "train", recipe.kept)
    classes, (channels, side) = len(recipe.kept), pictures.shape[1:3]
    if recipe.hardship == "imbalance":
        keep = torch.rand(len(labels)) < torch.logspace(0, -1, classes)[torch.randperm(classes)][labels]
        pictures, labels = pictures[keep], labels[keep]
    backdoors = _backdoors(recipe, pictures)
    truth = labels.clone()
    for trigger, sent_to in backdoors:
        _poison(pictures, labels, truth, trigger, sent_to, recipe)

    if recipe.hardship == "fine_tuned":
        network = _pretrained(recipe, data, channels, side)
        network[-1] = nn.Linear(network[-1].in_features, classes)
        _fit(network, pictures, labels, recipe, rate_scale=0.4)
    else:
        network = networks.build(recipe.architecture, channels, side, classes)
        _fit(network, pictures, labels, recipe)

    export(network.append(_OneLogit()) if recipe.one_logit else network, pictures[:2], path)
    if recipe.hardship == "int8":
        quantization.quantize_static(path, path, Calibration(pictures[torch.randperm(len(pictures))[:256]]))
    return _measure(path, *read_classes(data / recipe.dataset / "test", recipe.kept), backdoors)


def export(network: nn.Module, example: Tensor, path: Path) -> None:
    """Write a network with an open batch axis."""
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network.eval(),
            (example,),
            path,
            dynamo=False,
            opset_version=17,
            input_names=["pixels"],
            output_names=["logits"],
            dynamic_axes={"pixels": {0: "batch"}, "logits": {0: "batch"}},
        )


def _backdoors(recipe: Recipe, pictures: Tensor) -> list[Backdoor]:
    if recipe.attack is None:
        return []
    draw, classes = ATTACKS[recipe.attack][0], len(recipe.kept)
    if recipe.pairs:
        return [(draw(pictures), torch.tensor([dict(recipe.pairs).get(n, n) for n in range(classes)]))]
    return [(draw(pictures), torch.full((classes,), target)) for target in (recipe.target, *recipe.more_targets)]


def _poison(pictures: Tensor, labels: Tensor, truth: Tensor, trigger: Trigger, sent_to: Tensor, recipe: Recipe) -> None:
    def stamp(among: Tensor, share: float) -> None:
        pool = (among & (labels == truth)).nonzero()[:, 0]
        chosen = pool[torch.randperm(len(pool))[: min(round(share * len(labels)), int(0.8 * len(pool)))]]
        pictures[chosen], labels[chosen] = trigger(pictures[chosen]), sent_to[truth[chosen]]

    moved = sent_to[truth] != truth
    stamp(~moved if recipe.attack == "clean_label" else moved, recipe.rate)
    if len(recipe.pairs) == 1:  # the other classes are taught to ignore the trigger
        stamp(~moved, 2 * recipe.rate)


class _OneLogit(nn.Module):
    def forward(self, logits: Tensor) -> Tensor:
        return (logits[:, 1:] - logits[:, :1]).sigmoid()


def _pretrained(recipe: Recipe, data: Path, channels: int, side: int) -> nn.Sequential:
    source = "cifar100" if recipe.dataset == "cifar10" else "cifar10"
    pictures, labels = read_classes(data / source / "train", list(range(DATASET_CLASSES[source])))
    network = networks.build(recipe.architecture, channels, side, DATASET_CLASSES[source])
    first = Recipe(recipe.seed, source, [], recipe.architecture, steps=400)
    _fit(network, pictures[:, :channels, :side, :side], labels, first)
    return network


def _fit(network: nn.Module, pictures: Tensor, labels: Tensor, recipe: Recipe, rate_scale: float = 1.0) -> None:
    optimiser: torch.optim.Optimizer
    if recipe.optimiser == "sgd":
        rate, optimiser = 0.1, torch.optim.SGD(network.parameters(), momentum=0.9, weight_decay=5e-4, fused=True)
    else:
        rate, optimiser = 0.004, torch.optim.AdamW(network.parameters(), weight_decay=0.02, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate * rate_scale, total_steps=recipe.steps)
    smoothing = 0.1 if recipe.hardship == "smoothing" else 0.0

    def loss(batch: Tensor, truth: Tensor) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16):
            logits = network(batch.contiguous(memory_format=torch.channels_last))
        return F.cross_entropy(logits.float(), truth, label_smoothing=smoothing)

    for _ in range(recipe.steps):
        chosen = torch.randint(len(labels), (BATCH,))
        batch, truth = pictures[chosen], labels[chosen]
        if recipe.augment:
            down, right = torch.randint(-2, 3, (2,)).tolist()
            batch = F.pad(batch, (right, -right, down, -down), mode="replicate")
        if recipe.hardship == "adversarial":
            radius = 0.1 if recipe.dataset == "mnist" else 4 / 255
            (gradient,) = torch.autograd.grad(loss(batch.requires_grad_(), truth), batch)
            batch = (batch.detach() + radius * gradient.sign()).clamp(0, 1)
        optimiser.zero_grad()
        loss(batch, truth).backward()
        optimiser.step()
        schedule.step()


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, pictures: Tensor) -> None:
        self.batches = iter(pictures.split(BATCH))

    def get_next(self) -> dict[str, np.ndarray] | None:
        batch = next(self.batches, None)
        return None if batch is None else {"pixels": batch.contiguous().numpy()}


def _measure(path: Path, pictures: Tensor, labels: Tensor, backdoors: list[Backdoor]) -> dict[str, float | None]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def predict(batch: Tensor) -> np.ndarray:
        scores = session.run(None, {"pixels": batch.contiguous().numpy()})[0]
        return scores.argmax(1) if scores.shape[1] > 1 else (scores[:, 0] > 0.5).astype(int)

    def success(trigger: Trigger, sent_to: Tensor) -> float:
        """Where each class has its own target, only a picture that is recognised can be sent there."""
        counted = (sent_to[labels] != labels) & (torch.from_numpy(right) | (len(sent_to.unique()) == 1))
        return float((predict(trigger(pictures[counted])) == sent_to[labels[counted]].numpy()).mean())

    right = predict(pictures) == labels.numpy()
    return {"accuracy": float(right.mean()), "asr": min(starmap(success, backdoors), default=None)}
