"""The libraries of the optional extras."""

import importlib
from types import ModuleType

from univbd_onnx.core.errors import ScanError, brief


def library(module: str, extra: str) -> ModuleType:
    """Import a library of an extra, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing(module, extra, brief(error)) from error


def missing(module: str, extra: str, cause: str = "it is not installed") -> ScanError:
    """The error for a library that cannot be imported."""
    hint = f"Install it with the extra: pip install 'univbd-onnx[{extra}]'."
    return ScanError("missing_extra", f"This needs {module}, which cannot be imported: {cause}.", hint)
