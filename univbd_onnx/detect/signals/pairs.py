"""Probes from one class to another. A picture's class is the one that the model gives it."""

import torch
from torch import Tensor

from univbd_onnx.detect.signals.ordinary import Ordinary
from univbd_onnx.detect.signals.patch import Patch
from univbd_onnx.detect.signals.shared import HELD_OUT, Shared, Task
from univbd_onnx.detect.signals.shift import Shift
from univbd_onnx.search.executor import State

LEAST_MEMBERS = 8
_TURNS = 40  # pictures that a source's queue is filled up to


class Sources:
    """The classes that have enough pictures. Those of each are split, to fit a change on and to judge it."""

    def __init__(self, ordinary: Ordinary) -> None:
        self.classes, self._predicted = ordinary.classifier.classes, ordinary.logits.argmax(1).cpu()
        members = {int(index): (self._predicted == index).nonzero()[:, 0] for index in self._predicted.unique()}
        members = {index: found for index, found in members.items() if len(found) >= LEAST_MEMBERS}
        self.indices = list(members)
        judges = min(int(torch.tensor([len(found) for found in members.values()] or [0]).median()) // 2, HELD_OUT)
        halves = {index: min(len(found) // 2, judges) for index, found in members.items()}
        self.held_out = {index: found[torch.arange(judges) % halves[index]] for index, found in members.items()}
        rest = {index: found[halves[index] :] for index, found in members.items()}
        self.fitted_on = {index: found[torch.arange(_TURNS) % len(found)] for index, found in rest.items()}

    def pair(self, source: int, target: int) -> Task:
        return Task(target, self.fitted_on[source], self.held_out[source])

    def contrasted(self, number: int) -> Task:
        """For the pair source * K + target: two pictures of the source, then one of a third class, and so on."""
        source, target = divmod(number, self.classes)
        mixed = self.everyone(0).fitted_on
        third = mixed[~torch.isin(self._predicted[mixed], torch.tensor([source, target]))][: _TURNS // 2]
        queue = torch.cat([self.fitted_on[source].reshape(-1, 2), third[:, None]], 1)
        return Task(target, queue.flatten(), self.held_out[source])

    def everyone(self, _: int) -> Task:
        """Each source in turn. There is no target."""
        fitted_on, held_out = (torch.stack(list(each.values())) for each in (self.fitted_on, self.held_out))
        return Task(0, fitted_on.T.flatten(), held_out.flatten())


class _ByClass(Shared):
    def classes_in_hand(self, state: State) -> Tensor:
        """Of this step's pictures (S, width, 1)."""
        return self.ordinary.logits[state["queue"][:, : self.width]].argmax(2, keepdim=True)


class _Contrast(_ByClass):
    """Move the source towards the target, and other classes not. What helps every class alike cancels out."""

    def objective(self, state: State) -> Tensor:
        logits, source = self.logits(self.images(state)), self.classes_in_hand(state)[:, :1]
        ends = (
            logits.gather(2, end.expand(-1, self.width, 1))[..., 0] for end in (state["target"][:, None, None], source)
        )
        towards = torch.sub(*ends)
        return torch.cat([towards[:, :2], -towards[:, 2:]], 1)


class _Away(_ByClass):
    """Move every picture out of its own class. Only a change that acts on each class differently can do that."""

    def objective(self, state: State) -> Tensor:
        logits = self.logits(self.images(state))
        return logits.mean(2) - logits.gather(2, self.classes_in_hand(state))[..., 0]


class ContrastPatch(_Contrast, Patch):
    pass


class ContrastShift(_Contrast, Shift):
    pass


class AwayPatch(_Away, Patch):
    pass


class AwayShift(_Away, Shift):
    pass
