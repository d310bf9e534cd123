"""What a signal is: one kind of change to pictures that a trigger could be, and the way to find its best instance."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from torch import Generator, Tensor

from univbd_onnx.model.layout import Shape

Edit = Callable[[Tensor], Tensor]  # from pixels (N, C, H, W) to pixels, which may leave the range 0..1


@dataclass(frozen=True)
class Signal:
    """`name` is the key in reports and in the calibration. `meaning` says what a high value shows."""

    name: str
    meaning: str


@dataclass(frozen=True)
class Fitted(Signal, ABC):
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

    def overlay(self, x: Tensor, shape: Shape) -> tuple[str, Tensor] | None:
        """One change as a `patch` or a `blend` of opacity and colour (1 + C, H, W), if it can be shown as one."""
        return None


@dataclass(frozen=True)
class Listed(Signal, ABC):
    """A fixed list of edits, of which each class takes the one that favours it most.

    Trying them costs the same for any number of classes, and finds triggers that have no gradient to follow.
    """

    @abstractmethod
    def edits(self, pictures: Tensor) -> list[Edit]:
        """The edits, for the size and device of these pictures."""
