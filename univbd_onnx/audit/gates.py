"""Hard decisions on the pixels. Gradients do not cross them, so the search cannot see what they do.

A comparison is harmless where it only picks between the pieces of a continuous activation, as in
`Where(x > 0, x, exp(x) - 1)`. Rounding is harmless where it is fine, as in quantisation.
"""

import torch
from torch import Tensor

from univbd_onnx.audit.trial import Trial
from univbd_onnx.model.activations import SWITCHES, Activations
from univbd_onnx.model.head import DISCRETE
from univbd_onnx.model.program import Program, Step
from univbd_onnx.model.tensors import torch_dtype

_INDEXED = {"Gather", "GatherElements", "GatherND", "Scatter", "ScatterElements", "ScatterND"}
_FINE_ROUNDING = 16  # distinct results on ordinary pictures
_LARGEST_JUMP = 1e-3


def hard_gates(trial: Trial) -> list[Step]:
    """The steps before the logits that decide something abruptly."""
    program = trial.program
    activations = _Activations(program)
    read = {number for step in program.steps for number in step.inputs}
    coarse = {step.outputs for step in trial.where(_is_coarse, [s for s in program.steps if _rounds(s, program)])}

    def is_gate(step: Step) -> bool:
        op = step.node.op_type
        if op in SWITCHES or (op in ("Cast", "CastLike") and program.live[step.outputs[0]].dtype == torch.bool):
            return not activations.hide(step)
        indexes = op in _INDEXED and step.inputs[1] in program.live
        return op in DISCRETE or indexes or step.outputs in coarse or (op == "TopK" and step.outputs[1] in read)

    return [step for step in program.steps if is_gate(step)]


def _is_coarse(seen: Tensor) -> bool:
    return all(len(part.unique()) < _FINE_ROUNDING for part in (seen[0], seen))  # one run mostly settles it


def _rounds(step: Step, program: Program) -> bool:
    if step.node.op_type == "Cast" and program.live[step.inputs[0]].is_floating_point():
        dtype = next(torch_dtype(each.i) for each in step.node.attribute if each.name == "to")
        return not dtype.is_floating_point and dtype != torch.bool
    if step.node.op_type == "CastLike" and step.inputs[1] in program.constants:
        return not program.constants[step.inputs[1]].is_floating_point()
    return step.node.op_type in ("Round", "Floor", "Ceil")


class _Activations(Activations):
    def hide(self, switch: Step) -> bool:
        """Whether everything that leaves the switch's run is continuous wherever the switch flips."""
        base = self.base.get(switch.outputs[0])
        if base is None or not self.program.live[base].is_floating_point():
            return False
        steps = self.runs[base]

        def side(x: Tensor) -> Tensor:
            result: Tensor = self.program.run({base: x}, steps)[switch.outputs[0]]
            return result.float().sign().nan_to_num()

        stated = [self.program.constants[n] for n in switch.inputs if n in self.program.constants]
        marks = [mark for each in stated if each is not None for mark in each.unique()[:64].float() if mark.isfinite()]
        ticks = torch.logspace(-4, 4, 33)
        grid = torch.cat([-ticks, torch.tensor([0.0, *marks]), ticks]).unique()
        grid = grid.reshape(-1, *[1] * max(self.program.live[step.outputs[0]].ndim for step in steps))
        flips = side(grid[:-1]) != side(grid[1:])
        if not flips.any():  # a guard against NaN or infinity never flips; anything else flips between our ticks
            return switch.node.op_type in ("IsNaN", "IsInf") or (switch.node.op_type == "Equal" and not marks)
        for near, far in ((grid[:-1], grid[1:]), (grid[1:], grid[:-1])):  # from both ends, since Sign flips twice
            start = side(near)
            for _ in range(30):
                middle = (near + far) / 2
                same = side(middle) == start
                near, far = torch.where(same, middle, near), torch.where(same, far, middle)
            before, after = self.program.run({base: near}, steps), self.program.run({base: far}, steps)
            for number in self.exits.intersection(before) - {base}:
                level = torch.isclose(before[number].float(), after[number].float(), _LARGEST_JUMP, _LARGEST_JUMP)
                if (flips & ~level).any():
                    return False
        return True
