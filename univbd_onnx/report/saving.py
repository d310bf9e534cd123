"""Report files, which are whole at every moment."""

import importlib
import os
import time
from collections.abc import Sequence
from pathlib import Path

from univbd_onnx.core.results import ScanResult

FORMATS = {".json": "json", ".sarif": "sarif", ".xml": "junit", ".html": "html"}
_WRITERS = {"json": "document", "sarif": "sarif", "junit": "junit", "html": "page"}
_WRITING_SHARE = 0.02  # of a run's time


def render(results: Sequence[ScanResult], kind: str) -> str:
    """A report in any format but text. All are ASCII, so no stream's encoding can spoil them."""
    text: str = getattr(importlib.import_module(f"{__package__}.{_WRITERS[kind]}"), f"to_{kind}")(results)
    return text


def write_atomically(path: Path, text: str) -> None:
    """A reader, or a run that is killed, sees the old file or the new one."""
    path = path.resolve()  # a link stays a link
    unfinished = path.with_name(f".{path.name[:100]}.{os.urandom(4).hex()}")
    try:
        unfinished.write_text(text, encoding="utf-8")
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


class ReportFiles:
    """Files that follow a run, so that a kill leaves what was finished and never an earlier run's pass."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths, self._due = paths, 0.0
        self._written: list[ScanResult] | None = None

    def write(self, results: Sequence[ScanResult]) -> None:
        started = time.monotonic()
        if self._written != list(results):
            for path in self._paths:
                write_atomically(path, render(results, FORMATS[path.suffix.lower()]))
            self._written = list(results)
        self._due = started + min((time.monotonic() - started) / _WRITING_SHARE, 2)

    def write_if_due(self, results: Sequence[ScanResult]) -> None:
        if time.monotonic() >= self._due:
            self.write(results)
