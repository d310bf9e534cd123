"""onnxruntime's answer, and the cross-check that the converted model must pass against it."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import onnxruntime
import torch
from onnx import ModelProto, NodeProto, TensorProto, numpy_helper

from univbd_onnx.core.errors import ScanError, brief
from univbd_onnx.files.storage import all_nodes

# The largest difference allowed, as a share of the largest logit's size (or of 1, if that is larger).
TOLERANCES = {"float32": 1e-3, "float16": 2e-2, "int8": 1e-1}
_FATAL = 4
_WHOLE = (TensorProto.UINT8, TensorProto.INT8, TensorProto.INT32)
_HALF = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


def precision_of(proto: ModelProto) -> str:
    """The coarsest arithmetic in the graph, as a key of TOLERANCES."""
    nodes = list(all_nodes(proto.graph.node))
    rounding = ("QuantizeLinear", "QLinear", "QGemm", "DynamicQuantize", "MatMulNBits")
    if any(node.op_type.startswith(rounding) for node in nodes) or _interpolates_integers(proto, nodes):
        return "int8"
    types = {tensor.data_type for tensor in proto.graph.initializer}
    types |= {each.i for node in nodes for each in node.attribute if node.op_type == "Cast" and each.name == "to"}
    return (
        "float16" if types.union([proto.graph.input[0].type.tensor_type.elem_type]).intersection(_HALF) else "float32"
    )


def _interpolates_integers(proto: ModelProto, nodes: list[NodeProto]) -> bool:
    """Whether a picture is resized as whole numbers. Each of onnxruntime's kernels rounds those in its own way."""
    whole = {value.name for value in proto.graph.input if value.type.tensor_type.elem_type in _WHOLE}
    for node in nodes:
        settings = {attribute.name: attribute for attribute in node.attribute}
        if node.op_type == "Cast":
            whole.update(node.output if settings["to"].i in _WHOLE else ())
        elif node.input and node.input[0] in whole and node.op_type not in ("CastLike", "DequantizeLinear"):
            if node.op_type in ("Resize", "Upsample") and "mode" in settings and settings["mode"].s != b"nearest":
                return True
            whole.update(node.output)
    return False


def unoptimised() -> onnxruntime.SessionOptions:
    """The options of a quiet session that runs a graph as it is written, on torch's number of threads."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), _FATAL
    return options


class Reference:
    """The model's own graph on onnxruntime's CPU provider, with no optimisation."""

    def __init__(self, proto: ModelProto, weights: dict[str, np.ndarray]) -> None:
        self.proto, self.weights = proto, weights
        self.precision = precision_of(proto)
        options = unoptimised()
        onnxruntime.set_default_logger_severity(_FATAL - 1)  # its warnings quote the model, unescaped
        options.enable_cpu_mem_arena = False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        names = [tensor.name for tensor in proto.graph.initializer if tensor.external_data]
        self._held = [onnxruntime.OrtValue.ortvalue_from_numpy(weights[name]) for name in names]
        if names:
            options.add_external_initializers(names, self._held)
        with _refusals():
            self._session = onnxruntime.InferenceSession(
                proto.SerializeToString(), options, providers=["CPUExecutionProvider"], enable_fallback=False
            )

    def __call__(self, runs: np.ndarray) -> np.ndarray:
        """The outputs (runs, ...) for inputs (runs, *dims). One run at a time, since a batch can change a result."""
        name = self.proto.graph.input[0].name
        with _refusals():
            return np.stack([self._session.run(None, {name: run})[0] for run in runs]).astype(np.float32)

    def compare(self, expected: np.ndarray, converted: np.ndarray, slack: np.ndarray | float = 0) -> float:
        """The cross-check's error on logits (N, K), beyond each row's slack. Raises ScanError if they disagree."""
        if not np.isfinite(expected).all():
            raise ScanError(
                "non_finite",
                f"The model returns NaN or infinity: {self._non_finite_cause()}.",
                "Check the weights and the input range. A model that diverged in training must be retrained.",
            )
        error = float((np.abs(converted - expected) - slack).clip(min=0).max() / max(np.abs(expected).max(), 1))
        if not error <= TOLERANCES[self.precision]:
            raise Mismatch(error, self.precision)
        return error

    def _non_finite_cause(self) -> str:
        for tensor in self.proto.graph.initializer:
            array = self.weights[tensor.name] if tensor.external_data else numpy_helper.to_array(tensor)
            if array.dtype.kind == "f" and np.isnan(array).any():
                return f"its weight {tensor.name} holds NaN"
        return "its arithmetic overflows or is undefined for some pictures in the input range"


class Mismatch(ScanError):
    """The converted model and onnxruntime disagree."""

    def __init__(self, error: float, precision: str) -> None:
        self.error = error if np.isfinite(error) else None
        how = "are NaN, unlike" if self.error is None else f"differ by {error:.2g} from"
        super().__init__(
            "cross_check_failed",
            f"The converted model's logits {how} onnxruntime's; the {precision} tolerance is {TOLERANCES[precision]}.",
            "No result on it could be trusted. Scan a float32 export, and report this model as a conversion fault.",
        )


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's exceptions have no common base
        message = f"onnxruntime cannot run the model: {brief(error)}."
        raise ScanError("runtime_refused", message, "Export it again, or upgrade onnxruntime.") from error
