"""SARIF 2.1.0. Every model is an artifact, and every one that did not pass is also a result."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from univbd_onnx import __version__
from univbd_onnx.core.results import ScanResult, Verdict
from univbd_onnx.report.words import printable

_RULES = {
    Verdict.SUSPECTED: ("BackdoorSuspected", "error", "The model shows evidence of a backdoor."),
    Verdict.ERROR: ("NotScanned", "warning", "The model could not be scanned, so nothing is known about it."),
    Verdict.INCONCLUSIVE: ("Inconclusive", "warning", "The scan cannot support an answer about the model."),
}


def to_sarif(results: Sequence[ScanResult]) -> str:
    rules = [
        {"id": verdict, "name": name, "shortDescription": {"text": text}, "defaultConfiguration": {"level": level}}
        for verdict, (name, level, text) in _RULES.items()
    ]
    failures = [_located(result) for result in results if result.verdict == Verdict.ERROR]
    notifications = failures if results else [{"message": {"text": "No model was found."}}]
    run = {
        "tool": {"driver": {"name": "univbd-onnx", "version": __version__, "rules": rules}},
        "invocations": [
            {
                "executionSuccessful": not notifications,
                "toolExecutionNotifications": [each | {"level": "error"} for each in notifications],
            }
        ],
        "artifacts": list({json.dumps(each): each for each in map(_artifact, results)}.values()),
        "results": [_result(result) for result in results if result.verdict in _RULES],
    }
    schema = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
    return json.dumps({"$schema": schema, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _uri(result: ScanResult) -> dict[str, str]:
    """Code hosts want a path from the repository's root, which is where a scan is usually run."""
    name = result.path or "model"
    if name.startswith(("hf://", "models:/")):
        return {"uri": quote(name, "/:@")}
    path = Path(name).relative_to(Path.cwd()) if Path(name).is_relative_to(Path.cwd()) else Path(name)
    return {"uri": path.as_uri() if path.is_absolute() else quote(os.fsencode(path.as_posix()))}


def _artifact(result: ScanResult) -> dict[str, Any]:
    properties = {"verdict": result.verdict, "digest": result.digest, "p_value": result.p_value, "notes": result.notes}
    return {"location": _uri(result), "roles": ["analysisTarget"], "properties": properties}


def _located(result: ScanResult) -> dict[str, Any]:
    text = printable(f"{result.reason.message} {result.reason.hint}" if result.reason else "No reason was given.")
    # In a SARIF message, brackets make a link and braces a placeholder.
    text = re.sub(r"[{}]", r"\g<0>\g<0>", re.sub(r"[\\\[\]]", r"\\\g<0>", text))
    place: dict[str, Any] = {"physicalLocation": {"artifactLocation": _uri(result)}}
    if result.graph_findings:
        place["logicalLocations"] = [{"name": printable(node)} for node in dict.fromkeys(result.graph_findings)]
    return {"message": {"text": text}, "locations": [place]}


def _result(result: ScanResult) -> dict[str, Any]:
    assert result.verdict is not None
    found = {"ruleId": result.verdict, "level": _RULES[result.verdict][1]} | _located(result)
    found["properties"] = {
        "code": result.reason and result.reason.code,
        "p_value": result.p_value,
        "flagged": result.flagged,
    }
    if result.digest:
        found["partialFingerprints"] = {"modelDigest/v1": result.digest}
    if result.waiver and result.waived:
        why = printable(f"{result.waiver.reason} (until {result.waiver.expires})")
        found["suppressions"] = [{"kind": "external", "status": "accepted", "justification": why}]
    return found
