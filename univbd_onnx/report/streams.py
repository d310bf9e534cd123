"""Streams that cannot end a run, and that carry no command to a CI runner."""

import io
import os
import re
from contextlib import suppress
from typing import Any, TextIO

# GitHub obeys ::name:: after leading blanks and ##[name] anywhere. Azure has ##vso[, and TeamCity ##teamcity[.
_COMMAND = re.compile(r"^[^\S\n]*:(?=:)|(?<=#)#(?=\w*\[)", re.MULTILINE)


def inert(text: str, escape: str = "\\{1}") -> str:
    """Text with one character of each runner command escaped. `escape` is formatted with its code and itself."""

    def escaped(found: re.Match[str]) -> str:
        return found[0][:-1] + escape.format(ord(found[0][-1]), found[0][-1])

    return _COMMAND.sub(escaped, text)


class Stream:
    """A stand-in for stdout or stderr. It sees text after wrapping, and keeps a failure instead of raising it."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream or io.StringIO()  # Python has None for a closed descriptor
        self.failure: OSError | None = None
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(inert(text))
            self._stream.flush()
        except OSError as error:
            if not isinstance(error, BrokenPipeError):  # a reader such as `head` has had all that it wants
                self.failure = error
            with suppress(OSError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self._stream.fileno())  # or Python would fail again as it exits
        return len(text)
