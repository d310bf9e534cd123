"""The JSON report: writing it, reading it back, and its schema."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import msgspec

from univbd_onnx import __version__
from univbd_onnx.core.results import ScanResult, Waiver


@dataclass(frozen=True)
class Tool:
    name: Literal["univbd-onnx"]
    version: str


@dataclass(frozen=True)
class Report:
    """A report of univbd-onnx. Later releases may add keys without changing `schema_version`."""

    schema_version: Literal[1]
    tool: Tool
    models: list[ScanResult]


def to_json(results: Sequence[ScanResult]) -> str:
    """One document for all models."""
    report = Report(1, Tool("univbd-onnx", __version__), list(results))
    return json.dumps(msgspec.to_builtins(report), indent=2, allow_nan=False) + "\n"


def from_json(text: str | bytes) -> list[ScanResult]:
    """Raises ValueError for anything but a report. A waiver is judged again by today's date."""
    return [
        replace(result, waiver=Waiver.today(result.waiver.reason, result.waiver.expires)) if result.waiver else result
        for result in msgspec.convert(json.loads(text), Report).models
    ]


def merged(results: Iterable[ScanResult]) -> list[ScanResult]:
    """Without exact repeats, and without the unfinished models that another report has finished."""
    distinct = list({repr(result): result for result in results}.values())
    unfinished = {id(result) for result in distinct if result.reason and result.reason.code == "interrupted"}
    finished = {result.path for result in distinct if id(result) not in unfinished}
    return [result for result in distinct if id(result) not in unfinished or result.path not in finished]


def schema() -> dict[str, Any]:
    """The JSON Schema that docs/report.schema.json holds."""
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | msgspec.json.schema(Report)
