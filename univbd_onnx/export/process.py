"""A model's files are exported in a process of their own.

The frameworks write to stderr, change torch's settings and keep their memory, and TensorFlow can crash beside torch.
"""

import json
import logging
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from univbd_onnx.core.errors import Inconclusive, ScanError
from univbd_onnx.export.errors import failed
from univbd_onnx.export.trial import Trial

_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "-1", "HF_HUB_OFFLINE": "1", "KERAS_BACKEND": "tensorflow"}


def export_apart(kind: str, source: Path, target: Path, size: list[int]) -> Trial:
    """Write the export to the target. Only safetensors have a size."""
    with tempfile.TemporaryDirectory(prefix="univbd-onnx-") as name:
        folder = Path(name)
        (folder / "request.json").write_text(json.dumps([kind, str(source), str(target), size]))
        run_child(folder)
        answer = json.loads((folder / "answer.json").read_bytes())
        if "error" in answer:
            raise (Inconclusive if answer["inconclusive"] else ScanError)(*answer["error"])
        with np.load(folder / "trial.npz") as arrays:
            inputs, *outputs = arrays.values()
    return Trial(inputs, outputs, answer["quantised"], answer["notes"])


def run_child(folder: Path) -> None:
    """Run `child.py` on a request. It ends when its stdin closes, and so also when this process is killed."""
    # With -P the working directory, which may be the model's, is not searched for modules.
    command = [sys.executable, "-P", "-m", "univbd_onnx.export.child", str(folder)]
    modules = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
    threads = dict.fromkeys(("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS"), str(torch.get_num_threads()))
    environment = os.environ | _ENVIRONMENT | threads | {"PYTHONPATH": modules}
    with (
        (folder / "log").open("wb") as log,
        subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=log, stderr=log) as child,
    ):
        status = child.wait()
    logging.getLogger(__name__).debug("The exporter wrote: %a", (folder / "log").read_text(errors="replace"))
    if status:
        raise failed(f"the exporter's process ended with status {status}")
