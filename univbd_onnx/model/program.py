"""A graph specialised for one input shape: a flat list of torch calls on the values that depend on the pixels.

Everything else (weights, shapes, branches on shapes) is worked out once, here. So running a program never
reads a tensor on the host, which is what lets it be traced, mapped over a batch and captured in a CUDA graph.
"""

import math
from collections import ChainMap
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from onnx import GraphProto, ModelProto, NodeProto, numpy_helper
from torch import Tensor
from torch.utils._pytree import tree_map_only

from univbd_onnx.core import limits
from univbd_onnx.core.errors import ScanError, brief, invalid
from univbd_onnx.model.graph import describe, opset_of, training_mode
from univbd_onnx.model.operators import bind
from univbd_onnx.model.operators.registry import Operator, TrainingMode
from univbd_onnx.model.rehearsal import rehearsal
from univbd_onnx.model.tensors import to_torch

OMITTED, INPUT = 0, 1  # the numbers of two values that every program has
_TYPE_ONLY = {"Shape": 0, "Size": 0, "EyeLike": 0, "CastLike": 1}  # inputs whose contents are not read


@dataclass(frozen=True)
class Step:
    """One node. Values go by number."""

    node: NodeProto
    call: Operator
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class Program:
    """The steps from the input to the outputs."""

    steps: list[Step]
    constants: dict[int, Any]
    live: dict[int, Any]  # a meta tensor for each value that depends on the pixels
    outputs: tuple[int, ...]
    bytes_per_run: int
    has_untaken_branch: bool

    def run(
        self, given: dict[int, Tensor], steps: Sequence[Step] | None = None, keep: Collection[int] | None = None
    ) -> dict[int, Any]:
        """The values that all steps, or only these, compute from the given ones. With `keep`, the rest are freed."""
        values: dict[int, Any] = dict(given)
        steps = self.steps if steps is None else steps
        last_reader = {} if keep is None else {n: step for step in steps for n in step.inputs if n not in keep}
        for step in steps:
            result = step.call(*(values[n] if n in values else self.constants[n] for n in step.inputs))
            for number in step.inputs:
                if last_reader.get(number) is step:
                    values.pop(number, None)
            values.update(zip(step.outputs, _as_tuple(result), strict=False))
        return values

    def between(self, start: int, ends: Iterable[int]) -> list[Step]:
        """The steps that some values need, going back no further than `start`."""
        return needed(self.steps, set(ends), start)

    def sources(self, step: Step) -> list[int]:
        """The inputs of a step that depend on the pixels."""
        return [number for number in step.inputs if number in self.live]

    def producers(self) -> dict[int, Step]:
        """The step that makes each value."""
        return {number: step for step in self.steps for number in step.outputs if number != OMITTED}

    def to(self, device: torch.device) -> "Program":
        """The program with its constants on a device."""
        return replace(self, constants=tree_map_only(Tensor, lambda tensor: tensor.to(device), self.constants))


def specialise(
    proto: ModelProto, weights: dict[str, np.ndarray], dims: Sequence[int], untaken: bool = False
) -> Program:
    """Convert a normalised model with one input. Every node is sized before it is run.

    With `untaken`, a branch that these sizes rule out is computed too, where it can be, and then ignored.
    """
    builder = _Builder(weights, opset_of(proto), dims, untaken)
    outputs = builder.add_graph(proto.graph, ChainMap({"": OMITTED, proto.graph.input[0].name: INPUT}))
    steps = needed(builder.steps, set(outputs), INPUT)
    used = {number for step in steps for number in step.inputs} | set(outputs)
    constants = {number: builder.values[number] for number in used - builder.live}
    for number in {step.inputs[1] for step in steps if step.node.op_type.endswith("Conv")} & constants.keys():
        if constants[number].ndim == 4:  # `contiguous` would leave a grey model's first kernel as it is
            constants[number] = constants[number].clone(memory_format=torch.channels_last)
    live = {number: builder.values[number] for number in builder.live}
    return Program(steps, constants, live, outputs, builder.live_bytes, builder.has_untaken_branch)


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def needed(steps: list[Step], wanted: set[int], start: int) -> list[Step]:
    """The steps that lead to the wanted values, going back no further than `start`."""
    found = []
    for step in reversed(steps):
        if wanted.intersection(step.outputs) - {start, OMITTED}:
            found.append(step)
            wanted.update(step.inputs)
    return found[::-1]


def _select(condition: Tensor, *branches: Tensor) -> tuple[Tensor, ...]:
    half = len(branches) // 2
    return tuple(
        torch.where(condition.reshape(()), *pair) for pair in zip(branches[:half], branches[half:], strict=True)
    )


class _Builder:
    def __init__(self, weights: dict[str, np.ndarray], opset: int, dims: Sequence[int], untaken: bool) -> None:
        self.weights, self.opset, self.untaken, self.has_untaken_branch = weights, opset, untaken, False
        self.values: list[Any] = [None, torch.empty(dims, device="meta")]
        self.live = {INPUT}
        self.steps: list[Step] = []
        self.omitted: dict[str, NodeProto] = {}  # outputs that we do not compute, which is fine if nothing reads them
        self.live_bytes = self.folded_bytes = self.stored_bytes = 0
        self.most_values = limits.TENSOR_VALUES

    def add_graph(self, graph: GraphProto, scope: ChainMap[str, int]) -> tuple[int, ...]:
        for tensor in graph.initializer:
            array = self.weights[tensor.name] if tensor.external_data else numpy_helper.to_array(tensor)
            self.stored_bytes += array.nbytes
            self.most_values = max(self.most_values, math.prod(array.shape))
            scope[tensor.name] = self._new(to_torch(array), live=False)
        for node in graph.node:
            for name in node.input:
                self._find(name, scope)
            try:
                numbers = self._add_branches(node, scope) if node.op_type == "If" else self._add_node(node, scope)
            except TrainingMode:
                raise training_mode(node) from None
            except NotImplementedError as error:
                message = f"{describe(node)} is not supported with {brief(error)}."
                raise ScanError("unsupported_operators", message, "Export the model without that feature.") from error
            except (RuntimeError, ValueError, TypeError, IndexError, KeyError, AssertionError) as error:
                size = "x".join(map(str, self.values[INPUT].shape))
                message = f"{describe(node)} fails on an input of shape {size}: {brief(error)}."
                raise ScanError("conversion_failed", message, "Check --shape, or export the model again.") from error
            scope.update({name: number for name, number in zip(node.output, numbers, strict=False) if name and number})
            self.omitted.update({name: node for name in node.output if name not in scope})
        return tuple(self._find(output.name, scope) for output in graph.output)

    def _find(self, name: str, scope: ChainMap[str, int]) -> int:
        if name in scope:
            return scope[name]
        if name in self.omitted:
            message = f"The optional output {name} of {describe(self.omitted[name])} is not supported."
            raise ScanError("unsupported_operators", message, "Export the model without that feature.")
        raise invalid(f"it reads {name}, which nothing provides")

    def _new(self, value: Any, live: bool) -> int:
        if value is None:
            return OMITTED
        self.values.append(value)
        if live:
            self.live.add(len(self.values) - 1)
        return len(self.values) - 1

    def _add_node(self, node: NodeProto, scope: ChainMap[str, int]) -> tuple[int, ...]:
        def constant(name: str) -> Tensor:
            if scope[name] in self.live:
                raise NotImplementedError("a shape or setting that depends on the pixels")
            setting: Tensor = self.values[scope[name]]
            limits.enforce(setting.numel(), limits.SETTING_VALUES, f"values in a setting of {describe(node)}")
            return setting

        call, names = bind(node, self.opset, bool(node.input) and scope[node.input[0]] in self.live, constant)
        return self._add_call(node, call, tuple(scope[name] for name in names))

    def _add_branches(self, node: NodeProto, scope: ChainMap[str, int]) -> tuple[int, ...]:
        graphs = {attribute.name: attribute.g for attribute in node.attribute}
        condition = scope[node.input[0]]

        def add(then: bool) -> tuple[int, ...]:
            return self.add_graph(graphs["then_branch" if then else "else_branch"], scope.new_child())

        if condition in self.live:
            return self._add_call(node, _select, (condition, *add(True), *add(False)))
        holds, self.has_untaken_branch = bool(self.values[condition]), True
        taken = add(holds)
        with suppress(ScanError):
            other = add(not holds) if self.untaken and self.live.issuperset(taken) else ()
            shapes = [[getattr(self.values[number], "shape", None) for number in each] for each in (taken, other)]
            if shapes[0] == shapes[1] and None not in shapes[0]:
                return self._add_call(node, _select, (condition, *(taken + other if holds else other + taken)))
        return taken

    def _add_call(self, node: NodeProto, call: Operator, inputs: tuple[int, ...]) -> tuple[int, ...]:
        live = any(n in self.live and position != _TYPE_ONLY.get(node.op_type) for position, n in enumerate(inputs))
        arguments = [self.values[number] for number in inputs]
        stand_ins = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), arguments)
        with rehearsal(self.most_values) as allocations:
            result = call(*stand_ins)
        if live:
            self.live_bytes += allocations.bytes
            limits.enforce(self.live_bytes, limits.IMAGE_BYTES, "bytes for one image")
        else:
            self.folded_bytes += allocations.bytes
            allowed = limits.FOLDED_BYTES + limits.FOLDED_PER_STORED_BYTE * self.stored_bytes
            limits.enforce(self.folded_bytes, allowed, "bytes of computed constants")
            result = call(*arguments)
        outputs = tuple(self._new(value, live) for value in _as_tuple(result))
        if live:
            self.steps.append(Step(node, call, inputs, outputs))
        return outputs
