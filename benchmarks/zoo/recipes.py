"""What the zoo holds, and which part of it is kept for the final figures."""

import random
from dataclasses import dataclass

from benchmarks.zoo.attacks import ATTACKS
from benchmarks.zoo.networks import ARCHITECTURES

KEPT_BACK_ATTACK = "sample_specific"
KEPT_BACK_ARCHITECTURE = "mobile"
SIZES = {"dev": (100, 63), "final": (60, 60)}  # clean, backdoored
DATASET_CLASSES = {"cifar10": 10, "cifar100": 100, "gtsrb": 43, "mnist": 10}
HARDSHIPS = ("imbalance", "smoothing", "adversarial", "fine_tuned", "int8")

# (data set, class count): how often it is drawn.
_TASKS = {
    ("cifar10", 5): 2, ("cifar10", 7): 2, ("cifar10", 10): 7,
    ("mnist", 5): 1, ("mnist", 7): 1, ("mnist", 10): 3,
    ("gtsrb", 6): 1, ("gtsrb", 12): 2, ("gtsrb", 20): 2, ("gtsrb", 43): 2,
    ("cifar100", 15): 1, ("cifar100", 30): 1, ("cifar100", 100): 1,
}  # fmt: skip


@dataclass(frozen=True)
class Slot:
    """A place in the zoo. Its recipe is drawn again for as long as the attack fails."""

    split: str
    number: int
    attack: str | None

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


def slots(split: str) -> list[Slot]:
    """The split's slots, in an order that mixes clean and backdoored ones."""
    clean, backdoored = SIZES[split]
    attacks = [name for name in ATTACKS if split == "final" or name != KEPT_BACK_ATTACK]
    kinds = [None] * clean + [attacks[i % len(attacks)] for i in range(backdoored)]
    random.Random(split).shuffle(kinds)
    return [Slot(split, number, attack) for number, attack in enumerate(kinds)]


def draw(slot: Slot, attempt: int) -> Recipe:
    """The recipe of a slot's n-th attempt."""
    rng = random.Random(f"{slot.name}/{attempt}")
    [(dataset, classes)] = rng.choices(list(_TASKS), list(_TASKS.values()))
    architecture = rng.choice([a for a in ARCHITECTURES if slot.split == "final" or a != KEPT_BACK_ARCHITECTURE])
    # Backdoored models get the hardships too, so that a hardship is no sign of being clean.
    hard = rng.random() < (0.25 if slot.attack else 0.5)
    return Recipe(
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
