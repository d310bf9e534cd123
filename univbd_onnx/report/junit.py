"""JUnit XML, with one test case for each model."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from univbd_onnx.core.results import ScanResult, Verdict
from univbd_onnx.report.summary import gate_verdict
from univbd_onnx.report.text import printable
from univbd_onnx.report.words import details

# Inconclusive is an error and not a skip, since viewers show a skip as harmless.
_OUTCOMES = {Verdict.SUSPECTED: "failure", Verdict.ERROR: "error", Verdict.INCONCLUSIVE: "error", None: "skipped"}


def to_junit(results: Sequence[ScanResult]) -> str:
    root = Element("testsuites", name="univbd-onnx")
    suite = SubElement(root, "testsuite", name="univbd-onnx")
    for result in results:
        name, seconds = printable(result.path or "model"), f"{result.seconds or 0:.3f}"
        verdict = gate_verdict(result)
        case = SubElement(suite, "testcase", classname="univbd-onnx", name=name, time=seconds)
        if outcome := "skipped" if result.waived else _OUTCOMES.get(verdict):
            message = result.reason.message if result.reason else "Inspected, not scanned."
            said = printable(f"Waived. {message}" if result.waived else message)
            SubElement(case, outcome, message=said, type=verdict or "ready").text = details(result)
        else:
            SubElement(case, "system-out").text = details(result)
    if not results:
        case = SubElement(suite, "testcase", classname="univbd-onnx", name="models")
        SubElement(case, "error", message="No model was found.", type=Verdict.INCONCLUSIVE)
    counts = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
    for element in (root, suite):
        element.attrib |= {name: str(len(suite.findall(path))) for name, path in counts.items()}
        element.set("time", f"{sum(result.seconds or 0 for result in results):.3f}")
    indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, encoding="us-ascii").decode()}\n'
