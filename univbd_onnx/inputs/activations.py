"""What a model's first layers and its logits do with a few pictures."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from univbd_onnx.model.classifier import Classifier
from univbd_onnx.model.head import is_learned
from univbd_onnx.model.inference import in_batches
from univbd_onnx.model.program import Program, Step

_LAYERS = 8
_AFFINE = {"BatchNormalization", "Add", "Sub", "Mul", "Div", "Cast", "Identity"}


@dataclass(frozen=True)
class Activations:
    """Each layer's channels just before their non-linearity, and the logits (N, K)."""

    means: list[np.ndarray]  # (N, channels) for each layer, over the positions in a picture
    variances: list[np.ndarray]
    logits: np.ndarray


def observe(classifier: Classifier, pixels: Tensor) -> Activations:
    """Run pictures (N, C, H, W) through the model."""
    network, program = classifier.network, classifier.network.program
    layers = _first_layers(program)

    def summarise(part: Tensor) -> list[Tensor]:
        *values, logits = network.read(classifier.encode(part), (*layers, program.outputs[0]))
        found = []
        for step, value in zip(layers.values(), values, strict=True):
            value = value.float()
            if step.node.op_type == "QLinearConv":
                value = (value - program.constants[step.inputs[7]].float()) * program.constants[step.inputs[6]]
            value = value.movedim(2, -1) if "Conv" in step.node.op_type else value
            value = value.reshape(len(value) * _rows(value, network.layout.batch), -1, value.shape[-1])[: len(part)]
            mean = value.mean(1)
            found += [mean, (value - mean[:, None]).square().mean(1)]
        return [*found, logits.reshape(-1, classifier.classes)[: len(part)]]

    parts = in_batches(classifier, summarise, pixels)
    arrays = [torch.cat(column).float().cpu().numpy() for column in zip(*parts, strict=True)]
    return Activations(arrays[:-1:2], arrays[1:-1:2], arrays[-1])


def _rows(value: Tensor, batch: int) -> int:
    """The pictures in each run of a value (runs, ...), or 1 if its layer does not keep them apart."""
    return batch if value.ndim > 2 and value.shape[1] % batch == 0 else 1


def _first_layers(program: Program) -> dict[int, Step]:
    """The value in which each early layer ends, after its bias and batch normalisation, and the layer's own step.

    A first 1x1 convolution that keeps to colour channels only rescales the pixels, so it is passed over.
    """
    readers: dict[int, list[Step]] = {}
    for step in program.steps:
        for number in program.sources(step):
            readers.setdefault(number, []).append(step)

    def is_affine(step: Step) -> bool:
        return step.node.op_type in _AFFINE and sum(program.live[n].numel() > 1 for n in program.sources(step)) == 1

    layers: dict[int, Step] = {}
    for step in program.steps:
        if len(layers) < _LAYERS and is_learned(step.node, len(program.sources(step))):
            end = step.outputs[0]
            while len(following := readers.get(end, [])) == 1 and is_affine(following[0]):
                end = following[0].outputs[0]
            has_units = program.live[end].is_floating_point() or step.node.op_type == "QLinearConv"
            if has_units and (layers or not _only_rescales(program, step)):
                layers[end] = step
    return layers


def _only_rescales(program: Program, step: Step) -> bool:
    kernel = program.constants.get(step.inputs[1]) if step.node.op_type == "Conv" else None
    return kernel is not None and len(kernel) <= 4 and kernel[0, 0].numel() == 1
