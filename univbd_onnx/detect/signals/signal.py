"""What a signal is: one kind of change to pictures that a trigger could be, and the way to find its best instance."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Generator, Tensor

from univbd_onnx.audit.overlays import Trigger
from univbd_onnx.core import signals
from univbd_onnx.model.layout import Shape

Edit = Callable[[Tensor], Tensor]  # from pixels (N, C, H, W) to pixels, which may leave the range 0..1
Found = Any  # what a signal found for one class: the parameters of a `Fitted` one, or an edit of a `Listed` one


@dataclass(frozen=True)
class Signal(ABC):
    """`name` is the key in reports, in the calibration, and in `core/signals.py`, which has the words for it."""

    name: str
    meaning: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "meaning", signals.meaning(self.name))

    @abstractmethod
    def trigger(self, found: Found, shape: Shape) -> Trigger:
        """The change that was found for one class, as an overlay if it can be one."""

    def describe(self, found: Found) -> str:
        """That change in a few words."""
        return signals.CHANGES[self.name]


@dataclass(frozen=True)
class Fitted(Signal):
    """A change whose parameters `x` (S, ...) are fitted by gradient ascent, for S classes at a time.

    `apply` and `move` are traced once, so they must not read a tensor's value in Python.
    """

    @abstractmethod
    def first(self, shape: Shape, generator: Generator) -> Tensor:
        """The parameters that one ascent starts from, with three axes."""

    @abstractmethod
    def apply(self, pictures: Tensor, x: Tensor) -> Tensor:
        """Pictures (S, G, C, H, W), each row under its own change."""

    @abstractmethod
    def move(self, x: Tensor, velocity: Tensor, gradient: Tensor, decay: Tensor) -> tuple[Tensor, Tensor]:
        """The next parameters and velocity. `decay` (S, 1, 1, 1) falls from 1 to 0 during the ascent."""

    def trigger(self, found: Tensor, shape: Shape) -> Trigger:
        return Trigger("filter", lambda pictures: self.apply(pictures[None], found[None])[0])


@dataclass(frozen=True)
class Listed(Signal):
    """A fixed list of edits, of which each class takes the one that favours it most.

    Trying them costs the same for any number of classes, and finds triggers that have no gradient to follow.
    """

    @abstractmethod
    def edits(self, pictures: Tensor) -> list[Edit]:
        """The edits, for the size and device of these pictures."""

    def trigger(self, found: Edit, shape: Shape) -> Trigger:
        return Trigger("filter", found)
