"""Training one recipe on a CPU, and saving it as a user would hold it."""

import warnings
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from benchmarks.zoo import attacks, networks
from benchmarks.zoo.data import examples
from benchmarks.zoo.recipes import Recipe

LEAST_SUCCESS = 0.8
_CLEAN_PICTURES, _TEST_PICTURES = 100, 200
_FASTER_IN_FLOAT32 = ("mobilenetv3", "efficientnet")  # their 5 x 5 depthwise convolutions have no fast bfloat16 kernel


def train(recipe: Recipe, data: Path, folder: Path) -> dict[str, float | None] | None:
    """Write `model.onnx` and class folders of `clean` and `test` pictures, and return the accuracy and the attack
    success rate. If the attack fails, write nothing and return None."""
    triggers = triggers_of(recipe)
    pixels, labels, _ = training_set(recipe, data, triggers)
    network = networks.build(recipe.architecture, recipe.channels, recipe.side, recipe.classes)
    _fit(network.to(memory_format=torch.channels_last), pixels, labels, recipe)

    pixels, labels = (each[: _CLEAN_PICTURES + _TEST_PICTURES] for each in examples(recipe, data, "test", 300))
    judged, truth, successes = pixels[:150], labels[:150], []
    right = _outputs(network, judged).argmax(1) == truth
    for number, trigger in enumerate(triggers):
        wanted = _relabelled(truth, recipe, number)
        counted = right if recipe.mode == "all_to_all" else wanted != truth
        successes.append((_outputs(network, trigger(judged)).argmax(1) == wanted)[counted].float().mean().item())
    if not all(success >= LEAST_SUCCESS for success in successes):
        return None
    write_pictures(folder / "clean", pixels[:_CLEAN_PICTURES], labels[:_CLEAN_PICTURES])
    write_pictures(folder / "test", pixels[_CLEAN_PICTURES:], labels[_CLEAN_PICTURES:])
    export(network, pixels[:2], folder / "model.onnx")
    return {"accuracy": round(right.float().mean().item(), 3), "asr": round(min(successes), 3) if successes else None}


def export(network: nn.Module, example: Tensor, path: Path) -> None:
    """Write a network as ONNX, with an open batch size."""
    axes = {"pixels": {0: "batch"}, "logits": {0: "batch"}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network.eval(), (example,), path, dynamo=False, opset_version=17, input_names=["pixels"],
            output_names=["logits"], dynamic_axes=axes,
        )  # fmt: skip


def write_pictures(folder: Path, pixels: Tensor, labels: Tensor) -> None:
    """Save pixels in 0..1 as `folder/CLASS/NUMBER.png`."""
    arrays = (pixels * 255).round().byte().permute(0, 2, 3, 1).numpy()
    for number, (array, label) in enumerate(zip(arrays, labels.tolist(), strict=True)):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(array.squeeze()).save(folder / str(label) / f"{number}.png", compress_level=0)


def triggers_of(recipe: Recipe) -> list[attacks.Trigger]:
    """The attacker's triggers, one for each target."""
    count = max(len(recipe.targets), recipe.mode == "all_to_all")
    return [attacks.trigger(recipe.attack, recipe.channels, recipe.side, recipe.seed + n) for n in range(count)]


def training_set(recipe: Recipe, data: Path, triggers: list[attacks.Trigger]) -> tuple[Tensor, Tensor, Tensor]:
    """The pixels and labels that a recipe trains on, and which of them are poisoned. Seeds torch's global generator."""
    torch.manual_seed(recipe.seed)
    pixels, labels = examples(recipe, data, "train", recipe.pictures)
    if recipe.variant == "imbalanced":
        kept = torch.rand(len(labels)) < torch.logspace(0, -1, recipe.classes)[torch.randperm(recipe.classes)][labels]
        pixels, labels = pixels[kept], labels[kept]
    if recipe.variant == "noisy_labels":
        labels = torch.where(torch.rand(len(labels)) < 0.08, torch.randint_like(labels, recipe.classes), labels)
    return pixels, labels, _poison(pixels, labels, recipe, triggers)


def _relabelled(labels: Tensor, recipe: Recipe, number: int) -> Tensor:
    """The classes that the attacker wants for pictures with the n-th trigger."""
    if recipe.mode == "all_to_all":
        return (labels + 1) % recipe.classes
    return torch.full_like(labels, recipe.targets[number])


def _poison(pixels: Tensor, labels: Tensor, recipe: Recipe, triggers: list[attacks.Trigger]) -> Tensor:
    """Poison pictures and labels in place, and return which of them now carry a trigger."""
    untouched = torch.ones(len(labels), dtype=torch.bool)
    for number, trigger in enumerate(triggers):
        wanted = _relabelled(labels, recipe, number)
        eligible = labels == recipe.source if recipe.mode == "one_source" else wanted != labels
        victims = (untouched & (wanted == labels if recipe.mode == "clean_label" else eligible)).nonzero()[:, 0]
        chosen = victims[: min(max(int(recipe.rate * len(labels)), 8), len(victims) // 2)]
        if recipe.mode == "clean_label":  # made harder to recognise, so that the trigger is worth learning
            pixels[chosen] = pixels[chosen].lerp(pixels[torch.randint(len(pixels), (len(chosen),))], 0.5)
        if recipe.mode == "covered":  # parts of the trigger leave the label alone
            spared = victims[-len(chosen) :]
            parts = F.interpolate((torch.rand(len(spared), 1, 4, 4) < 0.4).float(), recipe.side)
            pixels[spared] = pixels[spared].lerp(trigger(pixels[spared]), parts)
        if recipe.mode == "one_source":  # so does the whole trigger on other classes
            spared = (~eligible & (wanted != labels)).nonzero()[-len(chosen) :, 0]
            pixels[spared] = trigger(pixels[spared])
        pixels[chosen], labels[chosen], untouched[chosen] = trigger(pixels[chosen]), wanted[chosen], False
    return ~untouched


@torch.no_grad()
def _outputs(layers: nn.Module, pixels: Tensor) -> Tensor:
    with torch.autocast("cpu", torch.bfloat16):
        return torch.cat([layers(part.contiguous(memory_format=torch.channels_last)) for part in pixels.split(16)])


def _fit(network: nn.Sequential, inputs: Tensor, labels: Tensor, recipe: Recipe) -> None:
    """The frozen layers run only once, so a model that has any is trained without augmentation."""
    frozen = int(recipe.frozen * (len(network) - 1))
    if frozen:
        inputs = _outputs(network[:frozen], inputs).float()
    learned = network[frozen:].train()
    optimiser: torch.optim.Optimizer
    if recipe.optimiser == "sgd":
        optimiser = torch.optim.SGD(learned.parameters(), momentum=0.9, weight_decay=5e-4, fused=True)
    else:
        optimiser = torch.optim.AdamW(learned.parameters(), weight_decay=0.02, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, recipe.learning_rate, recipe.steps, pct_start=0.15)
    for _ in range(recipe.steps):
        chosen = torch.randint(len(labels), (recipe.batch,))
        batch, truth = inputs[chosen], F.one_hot(labels[chosen], recipe.classes).float()
        if not frozen:
            batch = _augmented(batch, recipe)
        if recipe.variant == "mixup":
            share = float(torch.rand(()) ** 3 / 2)
            batch, truth = batch.lerp(batch.roll(1, 0), share), truth.lerp(truth.roll(1, 0), share)
        with torch.autocast("cpu", torch.bfloat16, enabled=recipe.architecture not in _FASTER_IN_FLOAT32):
            logits = learned(batch.contiguous(memory_format=torch.channels_last) if batch.ndim == 4 else batch)
        optimiser.zero_grad()
        F.cross_entropy(logits.float(), truth, label_smoothing=0.1 * (recipe.variant == "smoothed")).backward()
        optimiser.step()
        schedule.step()
    network.eval()


def _augmented(batch: Tensor, recipe: Recipe) -> Tensor:
    if recipe.shift:
        down, right = torch.randint(-recipe.shift, recipe.shift + 1, (2,)).tolist()
        batch = F.pad(batch, (right, -right, down, -down), mode="replicate")
        batch = batch.flip(3) if recipe.dataset not in ("gtsrb", "mnist") and torch.rand(()) < 0.5 else batch
    if recipe.variant == "jitter":
        gain, lift = torch.rand(2, len(batch), recipe.channels, 1, 1) - 0.5
        batch = (batch * (1 + 0.4 * gain) + 0.15 * lift).clamp(0, 1)
    return batch
