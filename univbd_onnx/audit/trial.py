"""What a part of the graph does on ordinary pictures. A backdoor must do nothing on them, or it would be noticed."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from univbd_onnx.inputs.synthetic import synthetic_pictures
from univbd_onnx.model.classifier import Classifier
from univbd_onnx.model.inference import in_batches, predict
from univbd_onnx.model.program import Step

_PICTURES = 24
_MOSTLY = 0.85  # a picture may hold a simple trigger by chance
_NO_EFFECT = 0.02  # of what the pictures themselves change


class Trial:
    """A classifier on the CPU, and pictures of varied contrast."""

    def __init__(self, classifier: Classifier) -> None:
        self.classifier, self.program = classifier, classifier.network.program

    @cached_property
    def pictures(self) -> Tensor:
        contrast, level = torch.rand(2, _PICTURES, 1, 1, 1, generator=torch.Generator().manual_seed(0))
        scenes = synthetic_pictures(_PICTURES, self.classifier.shape, seed=2)
        return (255 * scenes.lerp(level, 0.3 * contrast)).round() / 255

    @cached_property
    def logits(self) -> Tensor:
        return predict(self.classifier, self.pictures)

    def read(self, value: int, classifier: Classifier | None = None) -> Tensor:
        """A value on each run of the graph."""
        model = classifier or self.classifier
        return torch.cat(in_batches(model, lambda x: model.network.read(model.encode(x), (value,))[0], self.pictures))

    def usual(self, value: int) -> Tensor:
        """Each element's median."""
        return _median(self.read(value))

    def is_constant(self, value: int) -> bool:
        seen = self.read(value)
        same = seen == _median(seen)
        return bool(same.reshape(len(same), -1).all(1).float().mean() >= _MOSTLY)

    def is_idle(self, value: int) -> bool:
        """Whether the logits would be the same if the value were a constant."""
        change = (predict(self.held(value, self.usual(value)), self.pictures) - self.logits).abs().amax(1)
        spread = (self.logits - self.logits.median(0).values).abs().amax(1).median()
        return bool((change < _NO_EFFECT * spread).float().mean() >= _MOSTLY)

    def held(self, value: int, at: Tensor) -> Classifier:
        """The classifier with one value held fixed."""

        def fixed(step: Step) -> Step:
            def call(*inputs: Any) -> tuple[Tensor, ...]:
                made = self.program.run(dict(zip(step.inputs, inputs, strict=True)), [step])
                return tuple(at if number == value else made[number] for number in step.outputs)

            return replace(step, call=call)

        return self.classifier.running(
            replace(self.program, steps=[fixed(s) if value in s.outputs else s for s in self.program.steps])
        )


def _median(seen: Tensor) -> Tensor:
    return seen.double().median(0).values.to(seen.dtype)
