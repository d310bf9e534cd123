"""A loaded model: pictures in the model's own units go in, logits come out."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from univbd_onnx.core import limits
from univbd_onnx.core.errors import ScanError, as_invalid
from univbd_onnx.files.reading import ModelFile
from univbd_onnx.model import embedding, graph
from univbd_onnx.model.head import add_rival, not_a_classifier, not_scores, unsquash
from univbd_onnx.model.layout import Layout, Shape, layouts
from univbd_onnx.model.outputs import Outputs
from univbd_onnx.model.program import INPUT, Program, specialise
from univbd_onnx.model.reference import Mismatch, Reference

_ROUNDING, _MAGNIFIED = 2**-21, 20  # a few units in the last place, and a factor for the rounding in later layers

FILLED_ON = {"cuda"}  # the kinds of device on which a batch is filled up with copies
_CHEAP_BYTES, _CHEAP_RUNS = 2**30, 128  # a batch this small takes a GPU about as long as launching its kernels


@dataclass(frozen=True)
class Network:
    """The converted model beside onnxruntime's. Both take values (N, C, H, W) and give logits (N, K)."""

    program: Program
    reference: Reference
    layout: Layout
    classes: int
    output_kind: str
    side_gates: list[str]
    device: torch.device
    output_name: str = ""
    other_outputs: tuple[str, ...] = ()  # those that do not come from these logits

    def __call__(self, values: Tensor) -> Tensor:
        return self.read(values, self.program.outputs)[0].reshape(-1, self.classes)[: len(values)]

    def read(self, values: Tensor, wanted: tuple[int, ...]) -> tuple[Tensor, ...]:
        """Any of the program's values, each (runs, ...).

        The graph always runs at its own batch size, mapped over the pictures. So a batch size that is baked
        into a Reshape does no harm, and one picture cannot change another's result.
        """
        return self.read_from(INPUT, self.layout.arrange(values), wanted)

    def read_from(self, start: int, runs: Tensor, wanted: tuple[int, ...]) -> tuple[Tensor, ...]:
        """The same, going on from the contents (runs, ...) of one value."""
        steps = self.program.between(start, wanted)

        def one_run(run: Tensor) -> tuple[Tensor, ...]:
            computed = self.program.run({start: run}, steps, keep=wanted)
            return tuple(computed[number] for number in wanted)

        spare = self._filled_size(len(runs)) - len(runs)
        filled = torch.cat([runs, runs[:1].detach().expand(spare, *runs.shape[1:])]) if spare else runs
        return tuple(result[: len(runs)] if spare else result for result in torch.vmap(one_run)(filled))

    def _filled_size(self, runs: int) -> int:
        """cuDNN plans every convolution anew for each batch size, so a GPU is given few sizes, all powers of two."""
        if self.device.type not in FILLED_ON:
            return runs
        cheap = min(_CHEAP_BYTES // max(self.program.bytes_per_run, 1), _CHEAP_RUNS)
        return 1 << (max(runs, cheap // 2 + 1) - 1).bit_length()

    def cross_check(self, values: Tensor) -> tuple[np.ndarray, float]:
        """onnxruntime's logits and the converted model's error, both on the values as the input's type stores them."""
        expected, runs = self.expected(values), torch.from_numpy(self.layout.stored(values).astype(np.float32))
        with torch.no_grad():
            (converted,) = self.read_from(INPUT, runs.to(self.device), self.program.outputs)
        converted = converted.reshape(-1, self.classes)[: len(values)]
        compare = partial(self.reference.compare, expected, converted.float().cpu().numpy())
        try:
            return expected, compare()
        except Mismatch:
            if self.reference.precision != "float32":
                raise
            # Where activations explode, rounding alone moves the logits, and onnxruntime then disagrees with itself.
            nudged = np.stack([self.expected(values * (1 + sign * _ROUNDING)) for sign in (1, -1)])
            return expected, compare(slack=_MAGNIFIED * np.abs(nudged - expected).max((0, 2))[:, None])

    def expected(self, values: Tensor) -> np.ndarray:
        """onnxruntime's logits."""
        expected = self.reference(self.layout.stored(values))
        shape = tuple(self.program.live[self.program.outputs[0]].shape)
        if expected.shape[1:] != shape:
            message = f"The converted model's logits have shape {shape}, and onnxruntime's {expected.shape[1:]}."
            raise ScanError("cross_check_failed", message, "Report this model as a conversion fault.")
        return expected.reshape(-1, self.classes)[: len(values)]

    def to(self, device: torch.device) -> "Network":
        """The network with its weights on a device."""
        return replace(self, program=self.program.to(device), device=device)


@as_invalid()
def load(
    file: ModelFile,
    *,
    shape: Shape | None = None,
    size: tuple[int, int] | None = None,
    order: str | None = None,
    output: str | None = None,
) -> Network:
    """Convert a model, on the CPU. `size` fills an open height and width; the other settings are the user's.

    Raises SeveralOutputs if `output` is None and more than one output may hold class scores.
    """
    proto = graph.normalise(file.proto)
    outputs = Outputs(proto.graph)
    head = outputs.choose(output)
    side_gates, others = outputs.gates_beside(head), tuple(outputs.beside(head))
    unsquash(outputs.flow.made_by.get(head.logits))
    graph.prune(proto.graph, head.logits)
    graph.check_operators(proto)

    failures = []
    for layout in layouts(proto.graph, shape, size, order):
        try:
            program = specialise(proto, file.weights, layout.dims)
            if (classes := _count_classes(program, layout)) == 1:
                head, classes = add_rival(proto.graph, head), 2
                program = specialise(proto, file.weights, layout.dims)
        except ScanError as error:
            failures.append(error)
        else:
            if head.kind == "logits":
                embedding.check_graph(program, head.output, classes)
            reference, cpu = Reference(proto, file.weights), torch.device("cpu")
            network = Network(program, reference, layout, classes, head.kind, side_gates, cpu, head.output, others)
            if layout.name == "flat" and layout.shape[0] > 1 and order is None and _interleaves_channels(network):
                return replace(network, layout=replace(layout, channels_last=True))
            return network
    raise failures[0]


def _interleaves_channels(network: Network) -> bool:
    """Whether a flat input holds whole pixels one after another, rather than whole channels.

    A trained model weighs a pixel much like the one below it. That one is a row of one channel further on in the
    first order, and a row of all channels further on in the second.
    """
    channels, _, width = network.layout.shape
    with torch.enable_grad():
        values = torch.full((1, *network.layout.shape), 0.5, requires_grad=True)
        slopes = torch.autograd.grad(network(values)[0, 0], values)[0].flatten()
    planar, interleaved = (torch.cosine_similarity(slopes[lag:], slopes[:-lag], 0) for lag in (width, channels * width))
    return bool(interleaved > planar + 0.1)


def _count_classes(program: Program, layout: Layout) -> int:
    if program.outputs[0] not in program.live:
        raise not_a_classifier("its output does not depend on its input")
    sizes = list(program.live[program.outputs[0]].shape)
    wide = [size for size in sizes[layout.batch > 1 :] if size != 1]
    if len(wide) > 1 or 0 in wide or (layout.batch > 1 and sizes[:1] != [layout.batch]):
        raise not_scores(sizes)
    limits.enforce(math.prod(wide), limits.CLASSES, "classes")
    return math.prod(wide)
