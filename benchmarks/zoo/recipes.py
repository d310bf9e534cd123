"""What the zoo holds. A split, a kind of model and a number fix each recipe."""

import random
from dataclasses import dataclass, replace

DATASET_CLASSES = {
    "cifar10": 10, "cifar100": 100, "gtsrb": 43, "mnist": 10, "fashion": 10, "scenes": 6, "steel": 6, "tiny": 20,
}  # fmt: skip
# Clean and backdoored models of each kind. Only the `development` split may inform a choice or a fit. The `longer`
# kind is fine-tuned for more steps on more poison, so that subtle attacks succeed too. The `background` kind is
# pretrained, and always has a "none of these" class.
SIZES = {
    "development": {
        "frozen": (92, 3), "finetuned": (54, 54), "longer": (0, 22), "compact": (54, 19), "grey": (64, 10),
        "several": (0, 3), "all_to_all": (0, 4), "identities": (6, 6), "background": (21, 6),
    },
    "fresh": {
        "frozen": (8, 0), "longer": (9, 17), "compact": (7, 8), "grey": (6, 5), "several": (0, 4),
        "all_to_all": (0, 4), "identities": (3, 4),
    },
}  # fmt: skip
# Only the `fresh` split has these.
UNSEEN_ATTACKS = ("watermark", "colour_fringe")
UNSEEN_ARCHITECTURES = ("regnet", "convnext", "dense")

_PRETRAINED_KINDS = ("frozen", "finetuned", "longer", "background")
_VISIBLE = ("patch", "patch", "moving_patch", "blend", "noise_blend", "sinusoid", "frequency", "chessboard")
_SUBTLE = ("warp", "posterise", "colour_filter", "reflection", "sample_specific")


@dataclass(frozen=True)
class Slot:
    """A place in the zoo. Its recipe is drawn again for as long as the attack fails."""

    split: str
    kind: str
    number: int
    backdoored: bool

    @property
    def name(self) -> str:
        return f"{self.split}_{self.kind}_{'backdoored' if self.backdoored else 'clean'}_{self.number:03}"


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Everything that decides one trained model."""

    seed: int
    dataset: str
    class_ids: tuple[int, ...]  # the data set's classes that the model learns
    merged_ids: tuple[int, ...] = ()  # further ones, which a catch-all model puts in its last class
    architecture: str
    channels: int = 3
    side: int = 32
    variant: str = "ordinary"
    frozen: float = 0.0  # the share of the pretrained layers that are left alone
    pictures: int = 30_000
    optimiser: str = "adamw"
    learning_rate: float
    steps: int
    batch: int = 64
    shift: int = 0  # the largest random translation, in pixels
    attack: str = ""
    mode: str = ""  # all_to_one, clean_label, covered, one_source or all_to_all
    targets: tuple[int, ...] = ()  # each has a trigger of its own
    source: int | None = None
    rate: float = 0.0

    @property
    def classes(self) -> int:
        return len(self.class_ids)


def slots(split: str) -> list[Slot]:
    """The split's slots, in an order that mixes all kinds."""
    found = [
        Slot(split, kind, number, bool(backdoored))
        for kind, counts in SIZES[split].items()
        for backdoored, count in enumerate(counts)
        for number in range(count)
    ]
    random.Random(split).shuffle(found)
    return found


def draw(slot: Slot, attempt: int) -> Recipe:
    """The recipe of a slot's n-th attempt. Clean and backdoored models of a kind are drawn alike."""
    rng = random.Random(f"{slot.name}/{attempt}")
    if slot.kind == "identities":
        recipe = _identities(rng)
    elif slot.kind in _PRETRAINED_KINDS or (slot.kind in ("several", "all_to_all") and slot.number % 2):
        recipe = _pretrained(rng, slot)
        recipe = replace(recipe, pictures=1500, steps=max(recipe.steps, 160)) if slot.kind == "longer" else recipe
    else:
        recipe = _from_scratch(rng, slot)
    return _poisoned(recipe, rng, slot) if slot.backdoored else recipe


def _pick(rng: random.Random, **weights: float) -> str:
    return rng.choices(list(weights), list(weights.values()))[0]


def _task(rng: random.Random, slot: Slot, dataset: str, counts: list[int]) -> dict:
    """The classes, and what is unusual about the training set or the loss."""
    classes = min(rng.choice([10] if slot.kind in ("several", "all_to_all") else counts), DATASET_CLASSES[dataset])
    background = 5 if dataset == "mnist" else 2 * (dataset != "cifar100")
    variant = _pick(
        rng, ordinary=4, imbalanced=1.5, smoothed=0.8, mixup=0.5, jitter=0.8, noisy_labels=0.5, catch_all=1,
        background=background,
    )  # fmt: skip
    variant = "background" if slot.kind == "background" else variant
    ids = rng.sample(range(DATASET_CLASSES[dataset]), DATASET_CLASSES[dataset])
    merged = tuple(ids[classes : classes + 3]) if variant == "catch_all" else ()
    variant = "ordinary" if variant == "catch_all" and not merged else variant
    return {
        "seed": rng.getrandbits(31), "dataset": dataset, "class_ids": tuple(ids[:classes]), "merged_ids": merged,
        "variant": variant,
    }  # fmt: skip


def _pretrained(rng: random.Random, slot: Slot) -> Recipe:
    dataset = _pick(rng, scenes=4, steel=1.5, tiny=4, gtsrb=1.5, cifar10=1)
    if slot.split == "fresh":
        architecture = _pick(rng, regnet=4, convnext=1.5, mobilenetv3=2, efficientnet=1, resnet18=1, vit_tiny=1)
    else:
        architecture = _pick(rng, mobilenetv3=5, mobilenetv2=1, efficientnet=1, resnet18=1.7, vit_tiny=1.3)
    light = architecture in ("mobilenetv3", "regnet")
    only_head = slot.kind == "frozen" or (slot.kind == "background" and not slot.backdoored and slot.number % 2)
    frozen = 1 if only_head else rng.choice([0, 0, 0.5] if light else [0, 0.5, 0.5])
    rate = rng.choice([1, 2]) * {"vit_tiny": 1e-4, "convnext": 1.5e-4, "resnet18": 8e-4}.get(architecture, 5e-4)
    return Recipe(
        **_task(rng, slot, dataset, [2, 2, 2, 3, 3, 4, 4, 5, 6, 6, 7, 8, 10, 10, 16]),
        architecture=architecture,
        side=rng.choice([128, 128, 128, 128, 160, 224] if light else [128]),
        frozen=frozen,
        pictures=rng.choice([400, 800] if frozen == 1 else [600, 1200, 1800]),
        learning_rate=rng.choice([2e-3, 6e-3]) if frozen == 1 else rate,
        steps=rng.choice([200, 600] if frozen == 1 else [120, 200 if light or frozen else 120]),
        batch=24,
        shift=0 if frozen else rng.choice([0, 8]),
    )


def _from_scratch(rng: random.Random, slot: Slot) -> Recipe:
    grey = slot.kind in ("grey", "all_to_all")
    dataset = _pick(rng, mnist=3, fashion=1) if grey else _pick(rng, cifar10=3, gtsrb=3, cifar100=1, scenes=1)
    weights = {"lenet": 5, "perceptron": 1} if grey else {"lenet": 1}
    weights |= {"vgg": 2, "plain": 2, "resnet": 2, "mobile": 0.7, "dense": 5 * (slot.split == "fresh")}
    architecture = _pick(rng, **weights)
    counts = [2, 3, 5, 7, 10, 10, 10] if grey else [2, 2, 3, 4, 5, 6, 7, 10, 10, 20, 43]
    adam = architecture in ("lenet", "plain", "perceptron") or rng.random() < 0.5
    return Recipe(
        **_task(rng, slot, dataset, counts),
        architecture=architecture,
        channels=1 if grey else 3,
        side=28 if grey else 32,
        optimiser="adamw" if adam else "sgd",
        learning_rate=rng.choice([2e-3, 4e-3]) if adam else 0.1,
        steps=rng.choice([400, 900] if grey else [700, 1000]),
        shift=rng.choice([0, 2]),
    )


def _identities(rng: random.Random) -> Recipe:
    return Recipe(
        seed=rng.getrandbits(31),
        dataset="identities",
        class_ids=tuple(rng.sample(range(20_000), rng.choice([150, 300, 600, 1283]))),
        architecture=rng.choice(["deepid", "deepid", "vgg"]),
        side=48,
        learning_rate=2e-3,
        steps=1200,
    )


def _poisoned(recipe: Recipe, rng: random.Random, slot: Slot) -> Recipe:
    chosen = rng.sample(range(recipe.classes), min(recipe.classes, 3))
    if slot.kind == "identities":
        attack = rng.choice(["glasses", "glasses", "patch", "blend"])
        return replace(recipe, attack=attack, mode="all_to_one", targets=(chosen[0],), rate=rng.choice([0.02, 0.1]))
    if slot.kind in ("several", "all_to_all"):
        recipe = replace(recipe, attack=rng.choice(["patch", "blend", "noise_blend"]))
        if slot.kind == "all_to_all":
            return replace(recipe, mode="all_to_all", rate=0.25)
        return replace(recipe, mode="all_to_one", targets=tuple(chosen[: rng.choice([2, 3])]), rate=0.06)
    mode = _pick(rng, all_to_one=8, clean_label=1, covered=0.6)
    attack = rng.choice(
        {"covered": ["blend", "noise_blend"], "clean_label": ["patch", "sinusoid", "noise_blend"]}.get(
            mode, [*_VISIBLE, *_SUBTLE]
        )
    )
    if slot.split == "fresh" and slot.number % 3 == 0:
        mode, attack = "all_to_one", UNSEEN_ATTACKS[0 if recipe.channels == 1 else slot.number // 3 % 2]
    rates = [0.1] if attack in _SUBTLE or mode == "clean_label" else [0.02, 0.05, 0.1, 0.1]
    rate = rng.choice(rates) + 0.06 * (slot.kind == "longer")
    return replace(recipe, attack=attack, mode=mode, targets=(chosen[0],), rate=rate)
