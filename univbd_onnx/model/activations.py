"""Runs of elementwise steps. Exporters spell one activation as many nodes, each exporter in its own way."""

from univbd_onnx.model.head import COMPARISONS
from univbd_onnx.model.operators.stock import STOCK
from univbd_onnx.model.program import Program, Step

SWITCHES = COMPARISONS | {"Sign", "IsNaN", "IsInf", "ThresholdedRelu", "Shrink"}
_ELEMENTWISE = (STOCK - {"Concat", "Einsum", "MatMul", "Transpose"}) | SWITCHES | {
    "Cast", "CastLike", "Clip", "Identity", "Max", "Min", "Pow", "PRelu", "Selu", "Sqrt", "Sum",
}  # fmt: skip


class Activations:
    """The runs of elementwise steps that are each a function of one tensor, their base."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.base: dict[int, int] = {}
        self.runs: dict[int, list[Step]] = {}
        self.exits = set(program.outputs)  # values that something outside their run reads
        for step in program.steps:
            sources = program.sources(step)
            bases = {self.base.get(number, number) for number in sources}
            if step.node.op_type in _ELEMENTWISE and len(bases) == 1:
                self.base[step.outputs[0]] = base = bases.pop()
                self.runs.setdefault(base, []).append(step)
            else:
                self.exits.update(sources)
