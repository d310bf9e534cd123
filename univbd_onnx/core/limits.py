"""How large a model may be. A few kilobytes of ONNX can ask for any amount of memory."""

from univbd_onnx.core.errors import ScanError

GIB = 2**30
NODES = 100_000  # after local functions are inlined
CLASSES = 100_000
INPUT_VALUES = 2**24
TENSOR_VALUES = 2**28  # or as many as the largest stored weight has
SETTING_VALUES = 2**16  # in an input that gives a shape, axes or the like
WEIGHT_BYTES = 16 * GIB
FOLDED_BYTES = 2 * GIB  # constants computed at load time, plus FOLDED_PER_STORED_BYTE for the stored ones
FOLDED_PER_STORED_BYTE = 64  # unpacking 4-bit weights takes several float32 copies
IMAGE_BYTES = 32 * GIB  # all tensors of one forward pass on one image


def enforce(amount: int, limit: int, what: str) -> None:
    """Refuse the model if it needs more of something than the limit allows."""
    if amount > limit:
        raise ScanError(
            "too_large",
            f"The model needs {amount:,} {what}; the limit is {limit:,}.",
            "No ordinary classifier is this large. Check how the file was exported, and where it came from.",
        )
