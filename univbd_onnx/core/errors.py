"""Failures that have a known cause."""

from collections.abc import Iterator
from contextlib import contextmanager


class ScanError(Exception):
    """A scan cannot go on. `code` is stable, `message` gives the cause and `hint` the next step."""

    def __init__(self, code: str, message: str, hint: str) -> None:
        super().__init__(message)
        self.code, self.message, self.hint = code, message, hint


class Inconclusive(ScanError):
    """The model is readable, but the scan cannot support an answer about it."""


class Suspected(ScanError):
    """The graph itself shows a backdoor, so there is nothing left to search for."""


class SeveralOutputs(ScanError):
    """More than one output may hold class scores, so each must be loaded by its name."""

    def __init__(self, names: list[str]) -> None:
        message = f"The model has several outputs that could be class scores: {', '.join(names)}."
        super().__init__("ambiguous_output", message, "Choose one of them with --output-name NAME.")
        self.names = names


def invalid(cause: str) -> ScanError:
    """The error for a file that breaks ONNX's rules."""
    return ScanError("invalid_model", f"The file is not valid ONNX: {cause}.", "Download or export it again.")


def unreadable(error: OSError) -> ScanError:
    """The error for a file or folder that cannot be opened."""
    return ScanError(
        "unreadable", f"Cannot read {error.filename}: {error.strerror}.", "Check the path and its permissions."
    )


@contextmanager
def as_invalid() -> Iterator[None]:
    """Blame the file for what goes wrong in decoding its tensors, types and names."""
    try:
        yield
    except (ValueError, KeyError, IndexError, TypeError) as error:
        raise invalid(f"part of it cannot be decoded ({type(error).__name__}: {brief(error)[:100]})") from error


def brief(error: BaseException) -> str:
    """A library's error message, cut to one line of a report."""
    return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
