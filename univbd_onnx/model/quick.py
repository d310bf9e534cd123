"""A faster and slightly inexact program, for the search and its readings. Margins come from onnxruntime."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from univbd_onnx.model.activations import Activations
from univbd_onnx.model.convolution import fixed_convolution
from univbd_onnx.model.head import LEARNED
from univbd_onnx.model.operators.quantised import dequantise
from univbd_onnx.model.operators.registry import Operator
from univbd_onnx.model.program import INPUT, OMITTED, Program, Step, needed

_KERNELS: list[Callable[[Tensor], Tensor]] = [
    F.gelu, partial(F.gelu, approximate="tanh"), F.silu, F.hardswish, F.hardsigmoid, F.relu6, F.mish, F.elu,
]  # fmt: skip
_LONGEST_SPELLING = 12  # steps


def has_bfloat16(device: torch.device) -> bool:
    """Whether the device has instructions for bfloat16, which make it about twice as fast as float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))


def fused(program: Program, device: torch.device) -> Program:
    """The program with fewer passes over memory. Values keep their numbers."""
    with device:
        better = {step.outputs: step for rewrite in _REWRITES for step in rewrite(program)}
    steps = needed([better.get(step.outputs, step) for step in program.steps], set(program.outputs), INPUT)
    made = sum(
        program.live[step.outputs[0]].nbytes for step in steps if isinstance(program.live[step.outputs[0]], Tensor)
    )
    return replace(program, steps=steps, bytes_per_run=min(program.bytes_per_run, 3 * made))


def in_bfloat16(program: Program, device: torch.device) -> Program:
    """Reduce the precision from the first learned layer up to the last, which like the preprocessing stays exact."""
    learned = [number for number, step in enumerate(program.steps) if step.node.op_type in LEARNED]
    body = set(range(learned[0], learned[-1]) if learned else ())
    read = {n for number in body for n in program.steps[number].inputs} & program.constants.keys()
    reduced = {-n: _cast(program.constants[n], torch.bfloat16) for n in read}  # a copy's number is the negative

    def typed(call: Operator, dtype: torch.dtype, *inputs: Any) -> Any:
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16, cache_enabled=False):
            return call(*(_cast(each, dtype) for each in inputs))

    def in_body(step: Step) -> Step:
        inputs = tuple(-n if n in read else n for n in step.inputs)
        return replace(step, call=partial(typed, step.call, torch.bfloat16), inputs=inputs)

    steps = [
        in_body(step) if number in body else replace(step, call=partial(typed, step.call, torch.float32))
        for number, step in enumerate(program.steps)
    ]
    return replace(program, steps=steps, constants=program.constants | reduced)


def _cast(value: Any, dtype: torch.dtype) -> Any:
    return value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() else value


def _scalars(program: Program, numbers: tuple[int, ...]) -> bool:
    return all(n == OMITTED or n in program.live or program.constants[n].numel() == 1 for n in numbers)


def _activations(program: Program) -> Iterator[Step]:
    """A spelled-out activation is recognised by its values, and becomes torch's one kernel for it."""
    activations, ramp = Activations(program), torch.linspace(-12, 12, 481)
    for base, run in activations.runs.items():
        if not program.live[base].is_floating_point():
            continue
        curves = {base: ramp}
        for step in run:
            if not _scalars(program, step.inputs) or not curves.keys() >= set(program.sources(step)):
                if program.live[step.outputs[0]].is_floating_point():  # an activation may follow a bias
                    curves = {step.outputs[0]: ramp}
                continue
            starts = list(curves)[-_LONGEST_SPELLING:]
            curves |= program.run({number: curves[number] for number in program.sources(step)}, [step])
            curve = curves[step.outputs[0]].flatten().float()
            for start in reversed(starts):  # the last that is yielded counts, and replaces the most steps
                if program.live[start].shape == program.live[step.outputs[0]].shape:
                    x = curves[start].flatten().float()
                    if x.min() < -6 < 6 < x.max():
                        matching = (kernel for kernel in _KERNELS if torch.allclose(kernel(x), curve, 1e-5, 1e-5))
                        yield from (replace(step, call=kernel, inputs=(start,)) for kernel in matching)


def _unrounded(program: Program) -> Iterator[Step]:
    """Quantising and dequantising again only clamps, if the rounding is left out."""
    made_by = program.producers()
    for step in program.steps:
        before = made_by.get(step.inputs[0])
        if step.node.op_type == "DequantizeLinear" and before and before.node.op_type == "QuantizeLinear":
            settings = before.inputs[1:] + step.inputs[1:]
            if _scalars(program, settings) and not program.live.keys() & settings:
                ends = program.run({before.inputs[0]: torch.tensor([-1e30, 1e30])}, [before, step])
                low, high = ends[step.outputs[0]].tolist()
                if low < high:
                    yield replace(step, call=partial(F.hardtanh, min_val=low, max_val=high), inputs=before.inputs[:1])


def _integer_layers(program: Program) -> Iterator[Step]:
    """Without rounding, a quantised convolution or sum is affine, and then clamped."""
    for step in program.steps:
        settings: list[Any] = [program.constants.get(number) for number in step.inputs]
        op, sources = step.node.op_type, tuple(program.sources(step))
        if op == "QLinearConv" and sources == step.inputs[:1]:
            x_scale, x_zero, weight, weight_scale, weight_zero, scale, zero = settings[1:8]
            gain, bias = x_scale * weight_scale / scale, next(iter(settings[8:]), None)
            weight = dequantise(weight, gain, weight_zero, axis=0)
            bias = (torch.zeros(len(weight), device=weight.device) if bias is None else bias * gain) + zero
            layer = _convolution_for(program, step, weight, bias)
            call = partial(_unrounded_layer, layer, float(x_zero), _ends(zero))
            yield replace(step, call=call, inputs=sources)
        elif op == "QLinearAdd" and sources == step.inputs[0:4:3] and OMITTED not in step.inputs[:8]:
            a, a_zero, b, b_zero, scale, zero = (float(settings[n]) for n in (1, 2, 4, 5, 6, 7))
            terms = a / scale, b / scale, zero - (a * a_zero + b * b_zero) / scale
            yield replace(step, call=partial(_unrounded_sum, *terms, _ends(settings[7])), inputs=sources)


def _ends(zero: Tensor) -> tuple[int, int]:
    return torch.iinfo(zero.dtype).min, torch.iinfo(zero.dtype).max


def _unrounded_layer(layer: Operator, zero: float, ends: tuple[int, int], x: Tensor) -> Tensor:
    return F.hardtanh(layer(x - zero if zero else x), *ends)


def _unrounded_sum(first: float, second: float, shift: float, ends: tuple[int, int], a: Tensor, b: Tensor) -> Tensor:
    return F.hardtanh(torch.add(a * first + shift, b, alpha=second), *ends)


def _convolutions(program: Program) -> Iterator[Step]:
    for step in program.steps:
        if step.node.op_type == "Conv" and program.sources(step) == [step.inputs[0]]:
            call = _convolution_for(program, step, *(program.constants[number] for number in step.inputs[1:]))
            yield replace(step, call=call, inputs=step.inputs[:1])


def _convolution_for(program: Program, step: Step, *weights: Tensor) -> Operator:
    assert isinstance(step.call, partial)
    return fixed_convolution(program.live[step.inputs[0]].shape[2:], *weights, **step.call.keywords)


def _concatenations(program: Program) -> Iterator[Step]:
    """Under vmap, torch would not keep the channels of joined feature maps last in memory."""
    for step in program.steps:
        joins_maps = step.node.op_type == "Concat" and program.live[step.outputs[0]].ndim == 4
        if joins_maps and step.node.attribute[0].i % 4 == 1:
            yield replace(step, call=lambda *maps: torch.cat([x.movedim(1, 3) for x in maps], 3).movedim(3, 1))


_REWRITES = (_activations, _unrounded, _integer_layers, _convolutions, _concatenations)
