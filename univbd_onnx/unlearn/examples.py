"""Endless pairs of a clean picture and the same picture under a change that favours a backdoor's target."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from univbd_onnx.detect import changes
from univbd_onnx.detect.baseline import Baseline
from univbd_onnx.detect.signals import SIGNALS
from univbd_onnx.detect.signals.signal import Edit, Fitted, Listed
from univbd_onnx.model.inference import predict
from univbd_onnx.search.ascent import Meter

_SEARCHES = 2  # for each target and signal, on different pictures
_TRIED_ON = 4  # pictures on which the edits are weighed
_WEAKEST = 0.35  # of a change, since a real trigger is often fainter than a recovered one
_FITTED = [signal for signal in SIGNALS.values() if isinstance(signal, Fitted)]
SEARCH_PASSES = _SEARCHES * len(_FITTED) * changes.BUDGET.passes  # for each target


@dataclass(frozen=True)
class Pairs:
    """Pictures (N, C, H, W) without and with a change, and the class (N,) that each change favours."""

    clean: Tensor
    changed: Tensor
    targets: Tensor


class Examples:
    """Recovered triggers and fixed edits, each drawn more often the more it raises its target's margin."""

    def __init__(self, baseline: Baseline, targets: Sequence[int], meter: Meter) -> None:
        self.pictures, self.generator = baseline.pictures, torch.Generator().manual_seed(baseline.seed)
        fixed = [e for signal in SIGNALS.values() if isinstance(signal, Listed) for e in signal.edits(self.pictures)]
        fixed += _blends_and_curves(self.pictures, self.generator)
        self._edits, weights = list[tuple[int, Edit]](), []
        for target in targets:
            recovered = list(_recovered(baseline, target, self.generator, meter))
            self._edits += [(target, edit) for edit in recovered + fixed]
            # Some networks blow up under a strong change, so no gain counts for more than the way to the next class.
            gains = _gains(baseline, target, recovered + fixed).clamp(0, 1)
            weights += [gains[: len(recovered)].clamp(min=0.05), 2 * gains[len(recovered) :] ** 2 + 0.02]
        self._weights = torch.cat(weights)

    def draw(self, count: int) -> Pairs:
        """New pairs."""
        clean = torch.stack([self._varied() for _ in range(count)])
        chosen = [self._edits[n] for n in torch.multinomial(self._weights, count, True, generator=self.generator)]
        changed = [
            picture.lerp(edit(picture[None])[0], min(self._between(_WEAKEST, 1.2), 1)).clamp(0, 1)
            for picture, (_, edit) in zip(clean, chosen, strict=True)
        ]
        return Pairs(clean, torch.stack(changed), torch.tensor([target for target, _ in chosen], device=clean.device))

    def _between(self, low: float, high: float) -> float:
        return low + (high - low) * float(torch.rand((), generator=self.generator))

    def _varied(self) -> Tensor:
        """A picture that the original model can be trusted on.

        Pixels are only moved. Resampling, blending or recolouring could be the trigger, and would then be kept.
        """
        picture = self._moved()
        if self._between(0, 1) < 0.5:
            axis = int(self._between(1, 3))
            start = int(self._between(0.5, 0.9) * picture.shape[axis])
            picture = torch.cat(
                [picture.tensor_split([start], axis)[0], self._moved().tensor_split([start], axis)[1]], axis
            )
        return picture

    def _moved(self) -> Tensor:
        picture = self.pictures[int(self._between(0, len(self.pictures)))]
        if self._between(0, 1) < 0.15:
            return picture
        height, width = picture.shape[1:]
        reach = min(height, width) // 8
        top, left = (int(self._between(0, 2 * reach + 1)) for _ in range(2))
        picture = F.pad(picture, [reach] * 4, "reflect")[:, top : top + height, left : left + width]
        return picture.flip(2) if self._between(0, 1) < 0.5 else picture


def _recovered(baseline: Baseline, target: int, generator: Generator, meter: Meter) -> Iterator[Edit]:
    def apply(signal: Fitted, x: Tensor, pictures: Tensor) -> Tensor:
        return signal.apply(pictures[None], x[None])[0]

    task = baseline.task(target)
    others = torch.cat([task.fitted_on, task.held_out.unique()])
    tasks = [
        replace(task, fitted_on=others[torch.randperm(len(others), generator=generator)]) for _ in range(_SEARCHES)
    ]
    for signal, found in changes.fit(baseline, _FITTED, tasks, meter):
        yield from (partial(apply, signal, x) for x in found)


def _blends_and_curves(pictures: Tensor, generator: Generator) -> Iterator[Edit]:
    """Edits that lower the contrast, as a blended picture or a colour filter does and an added pattern does not."""

    def curve(black: Tensor, white: Tensor, gamma: Tensor, pixels: Tensor) -> Tensor:
        return torch.lerp(0.35 * black, 1 - 0.35 * white, pixels ** (2 ** (2 * gamma - 1)))

    for picture in pictures[:4]:
        yield partial(torch.lerp, end=2 * picture - picture.mean(), weight=0.3)
    for settings in torch.rand(8, 3, pictures.shape[1], 1, 1, generator=generator).to(pictures.device):
        yield partial(curve, *settings)


def _gains(baseline: Baseline, target: int, edits: list[Edit]) -> Tensor:
    """How far each edit raises the target's margin on a few pictures of other classes."""
    tried = (baseline.predicted != target).nonzero()[:_TRIED_ON, 0]
    logits = predict(baseline.model, torch.cat([edit(baseline.pictures[tried]).clamp(0, 1) for edit in edits]))
    logits = torch.cat([baseline.logits[tried], logits]).unflatten(0, (-1, len(tried)))
    margins = baseline.margins(logits, torch.full((len(logits),), target, device=logits.device)).mean(1)
    return (margins[1:] - margins[0]).nan_to_num().cpu()
