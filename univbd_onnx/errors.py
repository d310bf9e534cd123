"""Failures that have a known cause."""


class ScanError(Exception):
    """A scan cannot go on. `code` is stable, `message` gives the cause and `hint` the next step."""

    def __init__(self, code: str, message: str, hint: str) -> None:
        super().__init__(message)
        self.code, self.message, self.hint = code, message, hint


class Inconclusive(ScanError):
    """The model is readable, but the scan cannot support an answer about it."""


def brief(error: BaseException) -> str:
    """A library's error message, cut to one line of a report."""
    return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
