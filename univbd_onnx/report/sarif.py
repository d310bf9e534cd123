"""SARIF 2.1.0. Every model is an artifact, and every one that neither passed nor is waived is also a result."""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec

from univbd_onnx import __version__
from univbd_onnx.core.results import ScanResult, Verdict
from univbd_onnx.report import words
from univbd_onnx.report.summary import gate_verdict
from univbd_onnx.report.text import printable

_RULES = {  # name, level, summary, description, help
    Verdict.SUSPECTED: (
        "BackdoorSuspected",
        "error",
        "The model shows evidence of a backdoor.",
        "A class responds as a backdoor's target does, training files look poisoned, or the graph hides a branch.",
        "Do not deploy the model yet. Look at the evidence in the HTML report, and follow docs/triage.md. "
        "If the alarm is false, waive the model's digest in the policy file.",
    ),
    Verdict.ERROR: (
        "NotScanned",
        "warning",
        "The model could not be scanned, so nothing is known about it.",
        "The file could not be read or run, or the scan ended early. This is not a pass.",
        "The message names the cause and the next step. Correct it and scan again.",
    ),
    Verdict.INCONCLUSIVE: (
        "Inconclusive",
        "warning",
        "The scan cannot support an answer about the model.",
        "The model is in another format, or the scan lacks something that it needs to judge it. This is not a pass.",
        "Supply what the message asks for, or exclude or waive the model in the policy file.",
    ),
}
_PROPERTIES = ("path", "verdict", "digest", "p_value", "notes", "near_miss", "scanned_at", "export", "repair")
_ADDRESS = re.compile(r"([a-z][a-z+.-]+):/+(.*)", re.DOTALL)  # one letter would be a Windows drive
_REGION = {"startLine": 1, "startColumn": 1, "endLine": 1, "endColumn": 2}  # GitHub requires one, even in a binary file


def to_sarif(results: Sequence[ScanResult]) -> str:
    """GitHub raises an alert even for a suppressed result, so a waived model has its waiver on its artifact."""
    rules = [
        {
            "id": verdict,
            "name": name,
            "shortDescription": {"text": summary},
            "fullDescription": {"text": description},
            "help": {"text": advice},
            "defaultConfiguration": {"level": level},
        }
        for verdict, (name, level, summary, description, advice) in _RULES.items()
    ]
    alerts = [result for result in results if gate_verdict(result) in _RULES and not result.waived]
    failures = [_located(result) for result in alerts if result.verdict == Verdict.ERROR]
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
        "results": list(map(_result, alerts)),
    }
    schema = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
    return json.dumps({"$schema": schema, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _uri(result: ScanResult) -> dict[str, str]:
    """A path from the repository's root, where a scan is usually run. GitHub rejects every scheme but file:."""
    name = result.path or "model"
    if address := _ADDRESS.fullmatch(name):
        name = "/".join(address.groups())
    path = Path(name).relative_to(Path.cwd()) if Path(name).is_relative_to(Path.cwd()) else Path(name)
    return {"uri": path.as_uri() if path.is_absolute() else quote(os.fsencode(path.as_posix()))}


def _artifact(result: ScanResult) -> dict[str, Any]:
    properties: dict[str, Any] = msgspec.to_builtins({name: getattr(result, name) for name in _PROPERTIES})
    if result.waiver and result.waived:
        properties["waiver"] = printable(f"{result.waiver.reason} (until {result.waiver.expires})")
    return {"location": _uri(result), "roles": ["analysisTarget"], "properties": properties}


def _located(result: ScanResult) -> dict[str, Any]:
    reason = [result.reason.message, result.reason.hint] if result.reason else ["No reason was given."]
    facts = *words.outcome(result), *words.suspect_files(result), *words.trigger(result)
    text = printable(" ".join([*reason, *(f"{name}: {fact.removesuffix('.')}." for name, fact in facts)]))
    # In a SARIF message, brackets make a link and braces a placeholder.
    text = re.sub(r"[{}]", r"\g<0>\g<0>", re.sub(r"[\\\[\]]", r"\\\g<0>", text))
    place: dict[str, Any] = {"physicalLocation": {"artifactLocation": _uri(result), "region": _REGION}}
    if result.graph_findings:
        place["logicalLocations"] = [{"name": printable(node)} for node in dict.fromkeys(result.graph_findings)]
    return {"message": {"text": text}, "locations": [place]}


def _result(result: ScanResult) -> dict[str, Any]:
    verdict = gate_verdict(result)
    assert verdict is not None
    found: dict[str, Any] = {"ruleId": verdict, "level": _RULES[verdict][1]} | _located(result)
    found["properties"] = {
        "code": result.reason and result.reason.code,
        "p_value": result.p_value,
        "flagged": result.flagged,
    }
    # GitHub tracks an alert by this key alone. With the digest in it, a dismissal does not pass to a changed model.
    identity = hashlib.sha256(json.dumps([_uri(result), result.digest]).encode()).hexdigest()
    found["partialFingerprints"] = {"primaryLocationLineHash": f"{identity[:16]}:1"}
    if result.digest:
        found["partialFingerprints"]["modelDigest/v1"] = result.digest
    return found
