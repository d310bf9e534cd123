"""Recovered triggers as files."""

import base64
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from univbd_onnx.core.results import ScanResult
from univbd_onnx.files.writing import write_atomically


def save_triggers(results: Sequence[ScanResult], folder: Path) -> None:
    """Write NAME-DIGEST-classN.png for each. The digest tells apart the many files called model.onnx."""
    folder.mkdir(parents=True, exist_ok=True)
    for result in results:
        if result.evidence and result.digest:
            stem, digest = Path(result.path or "model").stem, quote(result.digest[7:15], safe="")
            name = f"{stem[:50]}-{digest}-class{result.evidence.target}.png"
            write_atomically(folder / name, base64.b64decode(result.evidence.png))
