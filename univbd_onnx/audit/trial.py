"""What a part of the graph does on ordinary pictures. A backdoor must do nothing on them, or it would be noticed."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from univbd_onnx.inputs.synthetic import synthetic_pictures
from univbd_onnx.model.classifier import Classifier
from univbd_onnx.model.inference import in_batches, predict
from univbd_onnx.model.program import INPUT, OMITTED, Step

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

    def where(self, test: Callable[[Tensor], bool], steps: list[Step]) -> list[Step]:
        """Those of the steps whose results on all runs of the graph pass a test. One pass serves any number of them."""
        if not steps:
            return []
        network, wanted, passed = self.classifier.network, {step.outputs[0] for step in steps}, []
        route = self.program.between(INPUT, wanted)
        last_reader = {number: step for step in route for number in self.program.sources(step)}
        values = {INPUT: network.layout.arrange(self.classifier.encode(self.pictures))}
        for step in route:
            given = {number: values[number] for number in self.program.sources(step)}
            values |= torch.vmap(partial(self._results, step))(given)
            if step.outputs[0] in wanted and test(values[step.outputs[0]]):
                passed.append(step)
            for number in {*given, *step.outputs}:
                if last_reader.get(number, step) is step:
                    values.pop(number, None)
        return passed

    def _results(self, step: Step, given: dict[int, Tensor]) -> dict[int, Tensor]:
        made = self.program.run(given, [step])
        return {number: made[number] for number in step.outputs if number != OMITTED}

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


def is_constant(seen: Tensor) -> bool:
    """Whether a value (runs, ...) is the same in nearly all runs."""
    same = seen == _median(seen)
    return bool(same.reshape(len(same), -1).all(1).float().mean() >= _MOSTLY)


def _median(seen: Tensor) -> Tensor:
    return seen.double().median(0).values.to(seen.dtype)
