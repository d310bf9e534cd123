"""An input that wakes an idle part of the graph.

Gradients do not cross a gate, so the ascent runs on a stand-in: each decision keeps its result, and gets the slope
of what it decides on.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from univbd_onnx.audit.overlays import judge
from univbd_onnx.audit.trial import Trial
from univbd_onnx.core.results import Evidence
from univbd_onnx.model.inference import predict
from univbd_onnx.model.operators.registry import OPERATORS
from univbd_onnx.model.program import Program, Step

_STEPS, _STARTS, _MOST_TRIED = 120, 3, 4


def _same(x: Tensor, *_: Any) -> Tensor:
    return x


_SLOPES: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("Greater", "GreaterOrEqual"), torch.sub),
    **dict.fromkeys(("Less", "LessOrEqual"), lambda a, b: b - a),
    **dict.fromkeys(("And", "Or", "Xor"), torch.add),
    **dict.fromkeys(("Sign", "Sigmoid", "HardSigmoid", "Tanh", "Softsign", "Erf", "Exp", "Softplus"), _same),
    **dict.fromkeys(("Relu", "Clip", "ThresholdedRelu", "Shrink", "Cast", "CastLike", "QuantizeLinear"), _same),
    **dict.fromkeys(("Where", "If"), lambda condition, a, b: b + condition * (a - b)),
    "Equal": lambda a, b: -(a - b).abs(),
    "Not": torch.neg,
}


def fire(trial: Trial, value: int) -> Evidence | None:
    """A trigger that changes the value, and through it the class that onnxruntime gives."""
    classifier, usual = trial.classifier, trial.usual(value)
    without = trial.held(value, usual)
    try:
        found = [_ascend(trial, value, usual.float(), leaky) for leaky in (True, False)]
    except (RuntimeError, TypeError):  # an operator that cannot take the stand-in's types, or has no gradient at all
        return None
    pictures, touched = (torch.cat(parts) for parts in zip(*found, strict=True))
    classes = classifier.reference(pictures).argmax(1)
    fired = (classes != predict(without, pictures).argmax(1)).nonzero()[:, 0].tolist()
    tried = []
    for number in sorted(fired, key=lambda number: float(touched[number].sum()))[:_MOST_TRIED]:
        target, overlay = int(classes[number]), torch.cat([touched[number], pictures[number]])
        if len(others := trial.pictures[trial.logits.argmax(1) != target]):
            tried.append(judge(overlay, "gate", target, others, classifier.reference))
    return max((each for each in tried if each.share), key=lambda each: each.share, default=None)


def _ascend(trial: Trial, value: int, usual: Tensor, leaky: bool) -> tuple[Tensor, Tensor]:
    """Pictures that push the value's sum up and down. Also the pixels that they changed."""
    model = trial.classifier.running(
        replace(trial.program, steps=[_sloped(s, trial.program, leaky) for s in trial.program.steps])
    )
    batch = model.network.layout.batch
    x = trial.pictures[:_STARTS].repeat(2, 1, 1, 1)
    way = torch.tensor([1.0, -1.0]).repeat_interleave(_STARTS)[:, None, None, None]
    best, record = x, torch.zeros(len(x))
    touched = torch.zeros_like(x[:, :1], dtype=torch.bool)
    for step in range(_STEPS + 1):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            exact = (255 * x).round() / 255
            pixels = (exact.detach() + (x - x.detach())).repeat_interleave(batch, 0)  # a whole run for each
            reached = model.network.read(model.encode(pixels), (value,))[0].float()
            (gradient,) = torch.autograd.grad(reached.sum(), x)
        moved = (reached.detach() - usual).reshape(len(x), -1).abs().amax(1)
        best, record = torch.where((moved > record)[:, None, None, None], exact.detach(), best), record.fmax(moved)
        direction = way * gradient.nan_to_num(0).sign()
        touched |= direction.abs().amax(1, keepdim=True) > 0
        x = (x + direction * 0.2 * math.exp(-6 * step / _STEPS)).clamp(0, 1)
    return best, touched.float()


def _sloped(step: Step, program: Program, leaky: bool) -> Step:
    """With `leaky`, the gradient also passes a ReLU that is off, and reaches every element of a minimum."""
    op = step.node.op_type
    slope = None if op == "Relu" and not leaky else _SLOPES.get(op)
    if leaky and op in ("ReduceMin", "ReduceMax", "ReduceProd") and isinstance(step.call, partial):
        slope = partial(OPERATORS["ReduceSum"], **step.call.keywords)
    types = [getattr(program.live.get(number), "dtype", None) for number in step.inputs]

    def call(*inputs: Any) -> Any:
        if slope is None or len(step.outputs) > 1:
            return step.call(*inputs)
        result = step.call(*map(_restored, inputs, types))
        soft = slope(*(x.float() for x in inputs if x is not None))
        return (result[0] if isinstance(result, tuple) else result).float() + (soft - soft.detach())

    return replace(step, call=call)


def _restored(x: Any, dtype: torch.dtype | None) -> Any:
    """An input without its gradient. The stand-in holds truth values as floats."""
    return x if dtype is None else x.detach().bool() if dtype == torch.bool else x.detach()
