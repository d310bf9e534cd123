"""The program that exports one model. It reads a request from a folder, and writes the trial or the error there."""

import json
import os
import sys
import threading
import traceback
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from univbd_onnx.core.errors import Inconclusive, ScanError
from univbd_onnx.export.errors import as_failure


def answer(folder: Path) -> None:
    """Carry out the request in a folder."""
    kind, source, target, size = json.loads((folder / "request.json").read_bytes())
    outcome: dict[str, Any]
    try:
        with as_failure():
            if size:
                trial = import_module("univbd_onnx.export.from_safetensors").export(Path(source), Path(target), size)
            else:
                trial = import_module(f"univbd_onnx.export.from_{kind}").export(Path(source), Path(target))
        np.savez(folder / "trial.npz", trial.inputs, *trial.outputs)
        outcome = {"quantised": trial.quantised, "notes": trial.notes}
    except ScanError as error:
        traceback.print_exc()
        outcome = {"error": [error.code, error.message, error.hint], "inconclusive": isinstance(error, Inconclusive)}
    (folder / "answer.json").write_text(json.dumps(outcome))


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    answer(Path(sys.argv[1]))
    os._exit(0)  # the frameworks take seconds to shut down
