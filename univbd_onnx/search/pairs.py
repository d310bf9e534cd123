"""Tasks from one class to another. A picture's class is the one that the model gives it."""

import torch
from torch import Tensor

from univbd_onnx.search.ordinary import Ordinary
from univbd_onnx.search.probe import margins
from univbd_onnx.search.shared import HELD_OUT, Task

LEAST_MEMBERS = 8


class Pairs:
    """The pictures of each class that has enough of them. A pair's number is source * K + target."""

    def __init__(self, ordinary: Ordinary) -> None:
        self.ordinary, self.classes = ordinary, ordinary.classifier.classes
        predicted = ordinary.logits.argmax(1).cpu()
        members = {int(index): (predicted == index).nonzero()[:, 0] for index in predicted.unique()}
        self.members = {index: found for index, found in members.items() if len(found) >= LEAST_MEMBERS}
        usual = int(torch.tensor([len(found) for found in self.members.values()] or [0]).median())
        self._held_out = min(usual // 2, HELD_OUT)

    def __call__(self, number: int) -> Task:
        source, target = divmod(number, self.classes)
        members = self.members[source]
        judges = min(len(members) // 2, self._held_out)
        return Task(target, members[judges:], members[torch.arange(self._held_out) % judges])

    def lead(self, source: int) -> Tensor:
        """The usual margin of a class's own pictures."""
        logits = self.ordinary.logits[self.members[source]]
        return margins(logits[None], torch.tensor([source], device=logits.device)).median()
