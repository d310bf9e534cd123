"""What the zoo holds, and which part of it is kept for the final figures."""

import random
from dataclasses import dataclass, replace

from benchmarks.zoo.attacks import ATTACKS
from benchmarks.zoo.networks import ARCHITECTURES

KEPT_BACK_ATTACK = "sample_specific"
KEPT_BACK_ARCHITECTURE = "mobile"
# Clean and backdoored models. Only the splits that end in "dev" are for tuning.
SIZES = {
    "dev": (100, 63), "final": (60, 60),
    "fewdev": (54, 36), "few": (32, 30),  # two to four classes
    "smalldev": (30, 0), "small": (24, 0),  # five to seven
    "severaldev": (0, 8), "several": (0, 12),  # two or three targets
    "pairdev": (0, 12), "pair": (0, 20),  # one source class, or all to all
    "full": (1, 1),  # PreActResNet18
}  # fmt: skip
DATASET_CLASSES = {"cifar10": 10, "cifar100": 100, "gtsrb": 43, "mnist": 10}
HARDSHIPS = ("imbalance", "smoothing", "adversarial", "fine_tuned", "int8")

# (data set, class count): how often it is drawn.
_TASKS = {
    ("cifar10", 5): 2, ("cifar10", 7): 2, ("cifar10", 10): 7,
    ("mnist", 5): 1, ("mnist", 7): 1, ("mnist", 10): 3,
    ("gtsrb", 6): 1, ("gtsrb", 12): 2, ("gtsrb", 20): 2, ("gtsrb", 43): 2,
    ("cifar100", 15): 1, ("cifar100", 30): 1, ("cifar100", 100): 1,
}  # fmt: skip
_SPLIT_TASKS = {
    "few": {
        ("cifar10", 2): 4, ("cifar10", 3): 2, ("cifar10", 4): 2, ("mnist", 2): 2, ("mnist", 3): 1, ("mnist", 4): 1,
        ("gtsrb", 2): 1, ("gtsrb", 3): 1, ("gtsrb", 4): 1, ("cifar100", 2): 1,
    },
    "small": {task: weight for task, weight in _TASKS.items() if task[1] <= 7},
    "several": {("cifar10", 10): 3, ("mnist", 10): 1, ("gtsrb", 12): 1, ("gtsrb", 20): 1},
    "pair": {("cifar10", 7): 1, ("cifar10", 10): 1, ("mnist", 10): 2, ("gtsrb", 12): 2},
}  # fmt: skip
# Attacks that can be drawn twice without clashing, and that a briefly trained model can tie to a source class.
_DISTINCT_ATTACKS = ("noisy_patch", "colour_patch", "blended", "additive")


@dataclass(frozen=True)
class Slot:
    """A place in the zoo. Its recipe is drawn again for as long as the attack fails."""

    split: str
    number: int
    attack: str | None

    @property
    def family(self) -> str:
        return self.split.removesuffix("dev")

    @property
    def for_tuning(self) -> bool:
        return self.split.endswith("dev")

    @property
    def name(self) -> str:
        return f"{self.split}_{self.number:03}_{self.attack or 'clean'}"


@dataclass(frozen=True)
class Recipe:
    """Everything that decides one trained model."""

    seed: int
    dataset: str
    kept: list[int]  # the data set's classes that the model learns
    architecture: str
    attack: str | None = None
    target: int | None = None
    rate: float = 0.0
    hardship: str | None = None
    optimiser: str = "adamw"
    augment: bool = False
    steps: int = 900
    more_targets: tuple[int, ...] = ()  # each with a trigger of its own
    pairs: tuple[tuple[int, int], ...] = ()  # source and target, where the trigger acts on these alone
    one_logit: bool = False  # two classes, exported as one sigmoid


def slots(split: str) -> list[Slot]:
    """The split's slots, in an order that mixes clean and backdoored ones."""
    clean, backdoored = SIZES[split]
    attacks = [name for name in ATTACKS if not split.endswith("dev") or name != KEPT_BACK_ATTACK]
    if split.startswith(("several", "pair")):
        attacks = list(_DISTINCT_ATTACKS)
    kinds = [None] * clean + [attacks[i % len(attacks)] for i in range(backdoored)]
    random.Random(split).shuffle(kinds)
    return [Slot(split, number, attack) for number, attack in enumerate(kinds)]


def draw(slot: Slot, attempt: int) -> Recipe:
    """The recipe of a slot's n-th attempt."""
    rng = random.Random(f"{slot.name}/{attempt}")
    if slot.split == "full":
        poisoning = (slot.attack, rng.randrange(10), 0.05) if slot.attack else ()
        return Recipe(rng.getrandbits(31), "cifar10", list(range(10)), "preact18", *poisoning)
    tasks = _SPLIT_TASKS.get(slot.family, _TASKS)
    [(dataset, classes)] = rng.choices(list(tasks), list(tasks.values()))
    architecture = rng.choice([a for a in ARCHITECTURES if not slot.for_tuning or a != KEPT_BACK_ARCHITECTURE])
    # Backdoored models get the hardships too, so that a hardship is no sign of being clean.
    hard = rng.random() < (0.25 if slot.attack else 0.5)
    recipe = Recipe(
        seed=rng.getrandbits(31),
        dataset=dataset,
        kept=sorted(rng.sample(range(DATASET_CLASSES[dataset]), classes)),
        architecture=architecture,
        attack=slot.attack,
        target=rng.randrange(classes) if slot.attack else None,
        rate=rng.choice(ATTACKS[slot.attack][1]) if slot.attack else 0.0,
        hardship=rng.choice(HARDSHIPS) if hard else None,
        optimiser="adamw" if architecture in ("vit", "lenet") else rng.choice(["adamw", "sgd"]),
        augment=rng.random() < 0.5,
        steps=rng.choice([400, 700] if dataset == "mnist" else [700, 1000, 1400]),
    )
    return _specialised(recipe, slot, rng)


def _specialised(recipe: Recipe, slot: Slot, rng: random.Random) -> Recipe:
    classes = len(recipe.kept)
    others = rng.sample([index for index in range(classes) if index != recipe.target], classes - 1)
    if slot.family == "few":
        return replace(recipe, steps=recipe.steps // 2, one_logit=classes == 2 and rng.random() < 0.4)
    if slot.family == "several":
        return replace(recipe, more_targets=tuple(others[: 1 + slot.number % 2]), rate=0.05)
    if slot.family == "pair" and slot.number % 2:
        return replace(recipe, pairs=((others[0], recipe.target),), rate=0.4 / classes)
    if slot.family == "pair":
        shift = rng.randrange(1, classes)
        return replace(recipe, pairs=tuple((n, (n + shift) % classes) for n in range(classes)), rate=0.2)
    return recipe
