"""Report files, which are whole at every moment."""

import importlib
import os
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from univbd_onnx.core.results import ScanResult
from univbd_onnx.files.writing import write_atomically
from univbd_onnx.report.document import to_json
from univbd_onnx.report.streams import inert

FORMATS = {".json": "json", ".sarif": "sarif", ".xml": "junit", ".html": "html"}
_WRITERS = {"sarif": "sarif", "junit": "junit", "html": "page"}


def render(results: Sequence[ScanResult], kind: str, started: datetime | None = None) -> str:
    """A report in any format but text. All are ASCII, so no stream's encoding can spoil them."""
    if kind == "json":
        text = to_json(results, started)
    else:
        text = getattr(importlib.import_module(f"{__package__}.{_WRITERS[kind]}"), f"to_{kind}")(results)
    return inert(text, "\\u{0:04x}" if kind in ("json", "sarif") else "&#{0};")


def save(results: Sequence[ScanResult], path: Path, started: datetime | None = None) -> None:
    """Write a report in its suffix's format. If that fails, the file is emptied, since it may hold an earlier pass."""
    try:
        write_atomically(path, render(results, FORMATS[path.suffix.lower()], started).encode())
    except Exception:
        with suppress(OSError):
            os.truncate(path, 0)
        raise
