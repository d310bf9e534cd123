"""The JSON report."""

import json
from collections.abc import Sequence
from dataclasses import asdict

from univbd_onnx import __version__
from univbd_onnx.results import ScanResult

SCHEMA_VERSION = 1


def to_json(results: Sequence[ScanResult]) -> str:
    """One document for all models."""
    tool = {"name": "univbd-onnx", "version": __version__}
    document = {"schema_version": SCHEMA_VERSION, "tool": tool, "models": [asdict(result) for result in results]}
    return json.dumps(document, indent=2, allow_nan=False) + "\n"
