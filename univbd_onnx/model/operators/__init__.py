"""ONNX operators as differentiable torch functions: onnx2torch's where they are right, ours elsewhere."""

from univbd_onnx.model.operators import (  # noqa: F401  (importing registers them)
    attention,
    elementwise,
    experimental,
    fused,
    indexing,
    linear,
    normalisation,
    pooling,
    quantised,
    reductions,
    resampling,
    shapes,
)
from univbd_onnx.model.operators.binding import SUPPORTED, bind, full_name

__all__ = ["SUPPORTED", "bind", "full_name"]
