"""The JSON report: writing it, reading it back, and its schema."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Annotated, Any, Literal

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
    started: Annotated[datetime, msgspec.Meta(tz=True)] | None = None  # None in a merged report


def to_json(results: Sequence[ScanResult], started: datetime | None = None) -> str:
    """One document for all models."""
    report = Report(1, Tool("univbd-onnx", __version__), list(results), started)
    return json.dumps(msgspec.to_builtins(report), indent=2, allow_nan=False) + "\n"


def read(text: str | bytes) -> Report:
    """Raises ValueError for anything but a report. A waiver is judged again by today's date."""
    report = msgspec.convert(json.loads(text), Report)
    models = [
        replace(result, waiver=Waiver.today(result.waiver.reason, result.waiver.expires)) if result.waiver else result
        for result in report.models
    ]
    return replace(report, models=models)


def from_json(text: str | bytes) -> list[ScanResult]:
    """The results in a report."""
    return read(text).models


def merged(reports: Sequence[Report]) -> list[ScanResult]:
    """All results without exact repeats. An unfinished model is dropped only if a later run has finished it."""
    finished = [
        (report.started, {each.path for each in report.models if not (_unfinished(each) or each.traced)})
        for report in reports
    ]

    def superseded(result: ScanResult, started: datetime | None) -> bool:
        return _unfinished(result) and any(
            started and other and other > started and result.path in paths for other, paths in finished
        )

    kept = (each for report in reports for each in report.models if not superseded(each, report.started))
    return list({repr(result): result for result in kept}.values())


def _unfinished(result: ScanResult) -> bool:
    return result.reason is not None and result.reason.code == "interrupted"


def schema() -> dict[str, Any]:
    """The JSON Schema that docs/report.schema.json holds."""
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | msgspec.json.schema(Report)
