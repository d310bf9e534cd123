"""Which of a model's outputs may hold class scores. Any of them may be the one that a deployment reads."""

from collections.abc import Collection, Sequence

from onnx import GraphProto, TensorProto, ValueInfoProto

from univbd_onnx.core.errors import ScanError, SeveralOutputs
from univbd_onnx.model.embedding import is_feature_width, is_named_as_scores
from univbd_onnx.model.graph import ancestors, describe
from univbd_onnx.model.head import COMPARISONS, DISCRETE, LEARNED, RESHAPING, Flow, Head, not_a_classifier, not_scores

_KINDS = ("softmax", "binary", "sigmoid", "label", "probabilities", "logits")  # the most telling first
_REAL = (TensorProto.UNDEFINED, TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)
# What an exporter does to features on their way out of the graph: pooling, picking a token and normalising.
_PACKAGING = RESHAPING | {
    "GlobalAveragePool", "GlobalMaxPool", "AveragePool", "ReduceMean", "Gather", "Slice", "Expand",
    "LpNormalization", "LayerNormalization", "ReduceL2", "ReduceSum", "Abs", "Pow", "Sqrt", "Clip", "Div",
}  # fmt: skip


class Outputs:
    """The outputs of a sorted graph. Those that share their logits, such as a label and a softmax, count as one."""

    def __init__(self, graph: GraphProto) -> None:
        self.graph, self.flow = graph, Flow(graph)
        self._declared = {output.name: output for output in graph.output if output.name in self.flow.live}
        self._heads = {name: self.flow.head(name) for name in self._declared}
        best: dict[str, Head] = {}
        for head in sorted(self._heads.values(), key=lambda head: _KINDS.index(head.kind)):
            best.setdefault(self.flow.unscaled(head.logits), head)
        self._distinct = [head for head in self._heads.values() if head in best.values()]
        rows = [head for head in self._distinct if _may_be_row(self._declared[head.output])]
        self._needs = {head: self._values_behind(head.logits) for head in rows}
        rows = [head for head in rows if not any(self._summarises(head, other) for other in rows)] or rows
        self._scores = [head for head in rows if not any(self._is_features(head, other) for other in rows)]

    def choose(self, wanted: str | None) -> Head:
        """The head of the named output, or the only one. Raises SeveralOutputs if there is a choice to make."""
        names = ", ".join(output.name for output in self.graph.output)
        outputs = [output for name, output in self._declared.items() if wanted in (None, name)]
        if not outputs:
            cause = f"is called {wanted} and depends on the input" if wanted else "depends on its input"
            raise ScanError(
                "no_output", f"None of the model's outputs ({names}) {cause}.", "Check the export and --output-name."
            )
        if not wanted and any(_is_boxes(output) for output in outputs):
            raise not_a_classifier(f"its outputs ({names}) include boxes, as an object detector's do")
        if not any(map(_may_be_row, outputs)) or not (wanted or self._scores):
            raise not_scores(_sizes(outputs[0]))
        if not wanted and len(self._scores) > 1:
            raise SeveralOutputs([head.output for head in self._scores])
        return self._heads[wanted] if wanted else self._scores[0]

    def beside(self, chosen: Head) -> list[str]:
        """The names of the outputs that have other logits than the chosen one, or none."""
        own = self.flow.unscaled(chosen.logits)
        return [head.output for head in self._distinct if self.flow.unscaled(head.logits) != own]

    def gates_beside(self, chosen: Head) -> list[str]:
        """Decisions that reach an output round the chosen logits, such as an overridden label.

        Those inside an independent head are left to that head's own audit.
        """
        after = self.flow.dependants({self.flow.unscaled(chosen.logits)})
        logits = {chosen.logits} | {head.logits for head in self._scores if head.logits not in after}
        checked = {name for node in ancestors(self.graph, logits) for name in node.output}
        bypassing = self.flow.dependants({value.name for value in self.graph.input}, blocked=logits) - checked
        mixed = [name for name, output in self._declared.items() if name in after and _may_be_row(output)]
        deciding = COMPARISONS | DISCRETE | {"Where", "Sign", "Floor", "Ceil", "Round"}
        return [describe(n) for n in ancestors(self.graph, mixed) if n.op_type in deciding and n.output[0] in bypassing]

    def _values_behind(self, value: str) -> set[str]:
        return {name for node in ancestors(self.graph, [value]) for name in node.output} & self.flow.live

    def _operators(self, values: Collection[str]) -> set[str]:
        return {self.flow.made_by[name].op_type for name in values}

    def _summarises(self, head: Head, other: Head) -> bool:
        """Whether an output is one figure that is worked out from the other's logits, such as an entropy."""
        output = self._declared[head.output]
        tensor = output.type.tensor_type
        single = tensor.HasField("shape") and all(size == 1 for size in _sizes(output)[1:])
        return (
            head != other
            and head.kind in ("logits", "probabilities")
            and (single or (tensor.elem_type not in _REAL and max(_sizes(output)[1:], default=0) <= 1))
            and self.flow.unscaled(other.logits) in self._needs[head]
            and not self._operators(self._needs[head] - self._needs[other]) & LEARNED
        )

    def _is_features(self, head: Head, other: Head) -> bool:
        """Whether an output only exports what a later layer of the other reads."""
        if head.kind != "logits" or is_named_as_scores(head.output):
            return False
        mine, theirs = self._needs[head], self._needs[other]
        wide = is_feature_width(max(_sizes(self._declared[head.output])[1:], default=0))
        return (
            self._operators(mine - theirs) <= _PACKAGING
            and bool(self._operators(theirs - mine) & LEARNED)
            and (wide or not self.flow.ends_in_learned_layer(head.logits))
        )


def _sizes(output: ValueInfoProto) -> Sequence[int]:
    return [dim.dim_value for dim in output.type.tensor_type.shape.dim]


def _is_boxes(output: ValueInfoProto) -> bool:
    sizes = _sizes(output)
    return len(sizes) == 3 and sizes[1] != 1 and sizes[2] == 4


def _may_be_row(output: ValueInfoProto) -> bool:
    return sum(size > 1 for size in _sizes(output)[1:]) <= 1
