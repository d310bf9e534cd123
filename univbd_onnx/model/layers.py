"""The inner layers that a scan reads: a few late feature maps, and the features that the last layer reads.

They are chosen by the flow of values and by where the nonlinear steps are, not by names or by the number of nodes. So
two files that compute the same thing give the same layers.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from univbd_onnx.model.classifier import Classifier
from univbd_onnx.model.head import is_learned
from univbd_onnx.model.program import INPUT, Program, Step

_QUANTISING = {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"}
_REARRANGING = {"Identity", "Cast", "Dropout", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"}
_AFFINE = {"Add", "Sub", "Mul", "Neg", "Sum", "BatchNormalization", "Concat", "Split", "Slice", "Gather", "Pad"}


@dataclass(frozen=True)
class Layer:
    """A value through which everything that leads to the logits passes."""

    value: int
    shape: tuple[int, ...]  # for one run of the graph
    grid: tuple[int, int, int, int]  # the same as (pictures, positions, channels, positions)

    @property
    def channels(self) -> int:
        return self.grid[2]

    @property
    def positions(self) -> int:
        return self.grid[1] * self.grid[3]

    def unpack(self, runs: Tensor) -> Tensor:
        """The program's values (runs, *shape) as activations (N, positions, channels)."""
        return runs.reshape(-1, *self.grid[1:]).transpose(2, 3).flatten(1, 2)

    def pack(self, activations: Tensor) -> Tensor:
        """The inverse of `unpack`. The last run is filled up with copies."""
        if spare := -len(activations) % self.grid[0]:
            activations = torch.cat([activations, activations[:1].expand(spare, -1, -1)])
        return activations.reshape(-1, *self.grid[1::2], self.channels).transpose(2, 3).reshape(-1, *self.shape)


def read(classifier: Classifier, pixels: Tensor, layers: Sequence[Layer]) -> tuple[Tensor, ...]:
    """The logits (N, K) of pixels (N, C, H, W), followed by each layer's activations (N, positions, channels)."""
    network, count = classifier.network, len(pixels)
    wanted = (network.program.outputs[0], *(layer.value for layer in layers))
    logits, *values = network.read(classifier.encode(pixels), wanted)
    activations = (layer.unpack(value)[:count].float() for layer, value in zip(layers, values, strict=True))
    return logits.reshape(-1, network.classes)[:count].float(), *activations


def logits_from(classifier: Classifier, layer: Layer, activations: Tensor) -> Tensor:
    """The logits (N, K) that the rest of the network makes of a layer's activations (N, positions, channels)."""
    network = classifier.network
    (logits,) = network.read_from(layer.value, layer.pack(activations), network.program.outputs)
    return logits.reshape(-1, network.classes)[: len(activations)].float()


def find_layers(classifier: Classifier, depths: Sequence[float]) -> list[Layer]:
    """A feature map at each of these shares of the way to the last one, followed by the features.

    A network without feature maps gives its hidden layers in their place. The classifier's faster version for
    steering has the same layers.
    """
    program, made_by = classifier.network.program, classifier.network.program.producers()
    also_steered = set(_cuts(classifier.steering.network.program))
    cuts = [value for value in _cuts(program) if value in also_steered]
    features = _layer(classifier, _feature_value(classifier, cuts), made_by)
    earlier = [_layer(classifier, value, made_by) for value in cuts[: cuts.index(features.value) + 1]]
    stages = _stages(program, [layer for layer in earlier if layer.positions > 1]) or _stages(program, earlier)
    last = max(stages, default=0)
    chosen = [min(stages, key=lambda stage: abs(stage - depth * last), default=None) for depth in depths]
    return [*(features if stage is None else stages[stage] for stage in chosen), features]


def _cuts(program: Program) -> list[int]:
    """The values that alone carry all that is still needed, in order."""
    last_read = {number: place for place, step in enumerate(program.steps) for number in program.sources(step)}
    alive, cuts = {INPUT}, [INPUT]
    for place, step in enumerate(program.steps):
        alive -= {number for number in step.inputs if last_read.get(number) == place}
        alive |= {number for number in step.outputs if number in last_read}
        if len(alive) == 1 and (value := next(iter(alive))) != cuts[-1] and isinstance(program.live[value], Tensor):
            cuts.append(value)
    return cuts


def _is_learned(program: Program, step: Step) -> bool:
    return is_learned(step.node, len(program.sources(step)))


def _is_affine(program: Program, step: Step) -> bool:
    op, sources = step.node.op_type, program.sources(step)
    is_product = (op == "Mul" and len(sources) > 1) or (op == "Div" and step.inputs[1] in sources)
    return not is_product and (op in _QUANTISING | _REARRANGING | _AFFINE | {"Div"} or _is_learned(program, step))


def _feature_value(classifier: Classifier, cuts: list[int]) -> int:
    """What the last learned layer reads. Learned layers with nothing nonlinear between them count as one."""
    program, made_by = classifier.network.program, classifier.network.program.producers()
    found, end = None, program.outputs[0]
    for cut in reversed(cuts):
        steps, end = program.between(cut, [end]), cut
        if found is not None and not all(_is_affine(program, step) and not _rectifies(program, step) for step in steps):
            break
        if any(_is_learned(program, step) for step in steps):
            if found is not None and _layer(classifier, cut, made_by).positions > 1:
                break
            found = cut
    return INPUT if found is None else found


def _rectifies(program: Program, step: Step) -> bool:
    """Whether a step quantises to a range that starts at zero, which is how quantised files hold a ReLU."""
    op = step.node.op_type
    position = {"QuantizeLinear": 2, "QLinearConv": 7, "QLinearMatMul": 7, "QGemm": 8}.get(op)
    if position is None or len(step.inputs) <= position:
        return op == "QuantizeLinear"
    zero = program.constants.get(step.inputs[position])
    return zero is not None and not zero.is_floating_point() and bool((zero == torch.iinfo(zero.dtype).min).all())


def _layer(classifier: Classifier, value: int, made_by: dict[int, Step]) -> Layer:
    network = classifier.network
    shape, batch = tuple(network.program.live[value].shape), network.layout.batch
    whole = math.prod(shape) // batch
    sizes = shape[1:] if shape[:1] == (batch,) else shape
    if value == INPUT or len(sizes) not in (2, 3) or sum(size > 1 for size in sizes) < 2:
        return Layer(value, shape, (batch, 1, whole, 1))
    # Convolutions put the channels first, and dense layers last. A transposition moves them to the other end.
    first, number = True, value
    while number in made_by and not _is_learned(network.program, step := made_by[number]):
        if step.node.op_type == "Transpose":
            first = not first
        number = network.program.sources(step)[0]
    first ^= number in made_by and "Conv" not in made_by[number].node.op_type
    channels = sizes[0] if first else sizes[-1]
    return Layer(
        value, shape, (batch, 1, channels, whole // channels) if first else (batch, whole // channels, channels, 1)
    )


def _stages(program: Program, layers: list[Layer]) -> dict[int, Layer]:
    """By the number of learned layers before it, the last of these layers at each depth."""
    depths, count = {}, 0
    for step in program.steps:
        count += _is_learned(program, step)
        depths.update(dict.fromkeys(step.outputs, count))
    return {depths[layer.value]: layer for layer in layers if depths.get(layer.value)}
