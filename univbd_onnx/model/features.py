"""The input of a model's last learned layer, and how the logits follow it."""

import math

import torch
from torch import Tensor

from univbd_onnx.model.classifier import Classifier
from univbd_onnx.model.head import is_learned
from univbd_onnx.model.program import INPUT, Program

_QUANTISING = {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"}


class Features:
    """D numbers for each picture. A map or a sequence of tokens is averaged over its positions."""

    def __init__(self, classifier: Classifier) -> None:
        self.classifier, network = classifier, classifier.network
        self._value, convolved = _cut(network.program)
        shape = network.program.live[self._value].shape
        whole = math.prod(shape) // network.layout.batch
        axis = 1 if convolved else len(shape) - 1
        self.size = whole if not convolved and (self._value == INPUT or shape[axis] == 1) else shape[axis]
        # One run's values as (pictures, positions, D, positions).
        self._grid = (network.layout.batch, 1, self.size, -1) if convolved else (network.layout.batch, -1, self.size, 1)

    def __call__(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Logits (N, K) and features (N, D) of pixels (N, C, H, W)."""
        network, count = self.classifier.network, len(pixels)
        logits, values = network.read(self.classifier.encode(pixels), (network.program.outputs[0], self._value))
        features = values.float().reshape(len(values), *self._grid).mean((2, 4)).flatten(0, 1)
        return logits.reshape(-1, network.classes)[:count], features[:count]

    def weights(self, pixels: Tensor) -> Tensor:
        """The slope (K, D) of the logits in the features, at one picture (1, C, H, W). A linear head's weights."""
        network = self.classifier.network
        program, values = network.program, self.classifier.encode(pixels)
        run, at = network.layout.arrange(values)[0], network.read(values, (self._value,))[0][0]
        head = program.between(self._value, program.outputs)

        def logits(shift: Tensor) -> Tensor:
            shifted = (at.reshape(self._grid) + shift[:, None]).reshape(at.shape)
            result: Tensor = program.run({INPUT: run} | {self._value: shifted}, head)[program.outputs[0]]
            return result.reshape(-1, network.classes)[0]

        slopes: Tensor = torch.func.jacrev(logits, chunk_size=64)(torch.zeros(self.size, device=at.device))
        return slopes


def _cut(program: Program) -> tuple[int, bool]:
    """The value that the last learned layer reads, before any quantisation, and whether that layer convolves."""
    made_by = program.producers()
    for step in reversed(program.steps):
        sources = program.sources(step)
        if is_learned(step.node, len(sources)):
            value = sources[0]
            while value in made_by and made_by[value].node.op_type in _QUANTISING:
                value = made_by[value].inputs[0]
            return value, "Conv" in step.node.op_type
    return INPUT, False
