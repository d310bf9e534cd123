"""Why a model is not exported."""

from collections.abc import Iterator
from contextlib import contextmanager

from univbd_onnx.core.errors import Inconclusive, ScanError, brief
from univbd_onnx.files.content import MODELSCAN

BY_HAND = "Export it to ONNX yourself, as docs/formats.md shows, and scan that file."


def needs_code(cause: str) -> Inconclusive:
    """The refusal of a model that cannot be loaded without running something that it names or holds."""
    message = f"Not scanned: {cause}, and no code from a model is ever run."
    return Inconclusive("model_has_code", message, f"{BY_HAND} That runs its code. {MODELSCAN}")


def failed(cause: str) -> ScanError:
    """The error for a model that its own framework cannot load or export."""
    return ScanError("export_failed", f"The model cannot be exported to ONNX: {cause}.", BY_HAND)


@contextmanager
def as_failure() -> Iterator[None]:
    """Report a framework's exceptions, which have no common base, by their first cause."""
    try:
        yield
    except (ScanError, MemoryError):
        raise
    except Exception as error:
        first: BaseException = error
        while first.__cause__:
            first = first.__cause__
        raise failed(f"{type(first).__name__}: {brief(first)}") from error
