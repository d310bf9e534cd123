"""How many learned layers lie before and after each value, and where branches of unlike depth meet."""

from collections.abc import Iterator
from dataclasses import dataclass

from univbd_onnx.model.activations import Activations
from univbd_onnx.model.head import is_learned
from univbd_onnx.model.program import INPUT, Program, Step

_FAR_FEWER = 3  # times


@dataclass(frozen=True)
class Join:
    """A branch, whose last value is `value`, meets the rest of the network at `step`."""

    step: Step
    value: int
    depth: int
    main_depth: int
    from_pixels: bool  # it shares no learned layer with the rest
    late: bool

    @property
    def shallow(self) -> bool:
        return _FAR_FEWER * self.depth <= self.main_depth > 0


class Paths:
    """Depths count the learned layers on the longest path. So a residual connection is as deep as all before it."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.before, self._layers = {INPUT: 0}, {INPUT: 0}  # a value's learned ancestors, one bit for each
        self._ranges = set[int]()  # the scales and zero points of dynamic quantisation
        count = 0
        for step in program.steps:
            sources, learned = program.sources(step), is_learned(step.node, len(program.sources(step)))
            layers, count = learned << count, count + learned
            for number in sources:
                layers |= self._layers[number]
            for number in step.outputs:
                self.before[number], self._layers[number] = max(self.before[n] for n in sources) + learned, layers
            if step.node.op_type == "DynamicQuantizeLinear" or self._ranges.issuperset(sources):
                self._ranges.update(step.outputs[step.node.op_type == "DynamicQuantizeLinear" :])
        self.depth = self.before[program.outputs[0]]
        self.after = {program.outputs[0]: 0}
        for step in reversed(program.steps):
            sources = program.sources(step)
            left = max(self.after.get(number, 0) for number in step.outputs) + is_learned(step.node, len(sources))
            self.after |= {number: max(self.after.get(number, 0), left) for number in sources}

    def is_shallow(self, value: int) -> bool:
        return _FAR_FEWER * self.before[value] <= self.depth

    def joins(self) -> Iterator[Join]:
        """Every branch that comes straight from the pixels, or is far shallower than what it meets."""
        activations = Activations(self.program).base  # in these a tensor only meets itself
        for step in (step for step in self.program.steps if step.outputs[0] not in activations):
            sources = [number for number in dict.fromkeys(self.program.sources(step)) if number not in self._ranges]
            deepest = sorted(sources, key=self.before.__getitem__)[-2:]
            for value in sources if len(sources) > 1 else ():
                main = deepest[0] if value == deepest[1] else deepest[1]
                left = self.after.get(step.outputs[0], 0)
                late = max(self.before[main], self.before[value]) > 0 and (left <= 1 or _FAR_FEWER * left <= self.depth)
                apart = not self._layers[value] & self._layers[main]
                join = Join(step, value, self.before[value], self.before[main], apart, late)
                if value != INPUT and (join.from_pixels or join.shallow):
                    yield join

    def own_steps(self, join: Join) -> list[Step]:
        """The steps that serve the branch alone. A residual connection has none."""
        others = [number for number in self.program.sources(join.step) if number != join.value]
        branch = self.program.between(INPUT, [join.value])
        # Both sides of a blend read the gate, so only what leads into a learned layer counts as the main path.
        learned = [s for s in self.program.between(INPUT, others) if is_learned(s.node, len(self.program.sources(s)))]
        mine = {id(step) for step in branch}
        main = self.program.between(INPUT, [step.outputs[0] for step in learned if id(step) not in mine])
        shared = {id(step) for step in main}
        return [step for step in branch if id(step) not in shared]
