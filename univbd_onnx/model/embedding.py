"""Telling an embedding from class scores. Both are one row of numbers for each picture.

No single sign is enough: SqueezeNet's scores are pooled maps, and a classifier may have 512 classes. So a row counts
as an embedding only if it has the width of a hidden layer and is also made, or named, like one.
"""

import math
import re

import torch
from torch import Tensor

from univbd_onnx.core.errors import ScanError
from univbd_onnx.model.head import RESHAPING, is_learned
from univbd_onnx.model.program import Program, Step

_SCORE_NAME = re.compile(r"(?<!pre_)(?<!pre)logit|score|prob|predict|class(?!_?token)", re.IGNORECASE)
_FEATURE_NAME = re.compile(r"emb(ed|s?$)|feat|pool(er|ed)|hidden|latent|descriptor|pre_?logit|token", re.IGNORECASE)
_POOLS = {
    "GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool", "AveragePool", "MaxPool", "ReduceMean", "ReduceMax",
    "QLinearGlobalAveragePool", "QLinearAveragePool",
}  # fmt: skip
_ACTIVATIONS = {"Relu", "LeakyRelu", "PRelu", "Elu", "Selu", "Gelu", "HardSwish", "Mish", "Swish", "QuickGelu"}
_LAYER_NORMS = {"LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization", "SkipLayerNormalization"}
_POOLED = "is a pooled feature map, with no class layer after it"
_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Pow", "Clip", "Gather", "Slice", "Transpose"}


def is_feature_width(width: int) -> bool:
    """Whether hidden layers commonly have this width, and sets of classes seldom do."""
    return width >= 64 and width % 32 == 0


def is_named_as_scores(output: str) -> bool:
    """Whether an output's name says that it holds class scores."""
    return bool(_SCORE_NAME.search(output)) and "/" not in output  # a path names the layers, and not the output


def check_graph(program: Program, output: str, width: int) -> None:
    """Refuse a row of raw numbers if the graph shows that it is an embedding."""
    if is_named_as_scores(output) or not _may_be_features(width):
        return
    if is_feature_width(width) and _FEATURE_NAME.search(output) and "/" not in output:
        raise _refusal(output, width, "is named like one")
    if evidence := _hidden_layer(program, width):
        raise _refusal(output, width, evidence)


def check_response(rows: Tensor, output: str) -> None:
    """Refuse raw numbers (N, K) that are directions, which is how embeddings are compared."""
    unit = torch.allclose(rows.norm(dim=1), torch.ones_like(rows[:, 0]), atol=5e-3)
    if unit and _may_be_features(rows.shape[1]) and not is_named_as_scores(output):
        raise _refusal(output, rows.shape[1], "has length 1 for every picture")


def _may_be_features(width: int) -> bool:
    return width >= 32 and width % 8 == 0 and width % 100 != 0


def _hidden_layer(program: Program, width: int) -> str | None:
    """Go back from the output to the last layer, and say what makes that a hidden layer, if anything does."""
    made_by, value = program.producers(), program.outputs[0]
    pooled = activated = False
    while step := made_by.get(value):
        op, sources = step.node.op_type, program.sources(step)
        if op in _LAYER_NORMS or (op == "Div" and _divides_by_deviation(step, program, made_by)):
            return "comes from a layer normalisation, with no class layer after it"
        if is_learned(step.node, len(sources)):
            return _judge_layer(step, program, width, pooled, activated)
        if len(set(sources)) > 1:
            sizes = {number: program.live[number].numel() for number in sources}
            if op == "Mul" and (pooled or len(set(sizes.values())) == 1):  # as in x * sigmoid(x), or a channel gate
                value, activated = min(sources, key=lambda number: (-sizes[number], number)), True
                continue
            joins = op in ("Add", "Sum", "QLinearAdd") or (op == "Concat" and is_feature_width(width))
            return _POOLED if pooled and joins and program.live[value].ndim == 4 else None
        if op in _POOLS:
            pooled = True
        elif op in _ACTIVATIONS or op == "BatchNormalization":
            activated = True
        elif op not in RESHAPING | _ARITHMETIC:
            return None
        value = sources[0]
    return None


def _judge_layer(step: Step, program: Program, width: int, pooled: bool, activated: bool) -> str | None:
    """A class layer reads each position alone, and makes fewer numbers than it reads or an uncommon count of them."""
    kernels = [program.constants.get(number) for number in step.inputs[1:]]
    kernel = next((each for each in kernels if isinstance(each, Tensor) and each.ndim >= 2), None)
    if kernel is None:
        return None
    if pooled and "Conv" in step.node.op_type:
        spatial, widens = math.prod(kernel.shape[2:]) > 1, kernel.shape[1] <= width
        return _POOLED if (spatial and width % 32 == 0) or (widens and is_feature_width(width)) else None
    if activated and is_feature_width(width):
        return "comes from a hidden layer's activation or normalisation, with no class layer after it"
    return None


def _divides_by_deviation(step: Step, program: Program, made_by: dict[int, Step]) -> bool:
    """Whether this is the division in a layer normalisation that is spelled out, as it is before opset 17."""
    return [made_by[n].node.op_type for n in program.sources(step) if n in made_by] == ["Sub", "Sqrt"]


def _refusal(output: str, width: int, evidence: str) -> ScanError:
    return ScanError(
        "not_a_classifier",
        f"The model is not an image classifier: its output {output} is an embedding. "
        f"That row of {width:,} numbers {evidence}.",
        "Scan the model with its class layer attached. If these are class scores, export it with a softmax at the end.",
    )
