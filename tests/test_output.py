"""A run that fails leaves no pass behind, and a destination that fails loses no result."""

import html
import json
import re
import subprocess
import sys
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import onnx
import pytest

from tests import graphs
from tests.conftest import ROOT, SAMPLES
from tests.test_command import call
from univbd_onnx.batch.run import UNFINISHED
from univbd_onnx.core.options import Options
from univbd_onnx.core.results import ClassResult, Reason, ScanResult, Verdict
from univbd_onnx.report import document
from univbd_onnx.report.saving import FORMATS, render

PASS = ScanResult.begun("m.onnx", Options(), verdict=Verdict.NOT_DETECTED, reason=Reason("no_outlier", "None.", "-"))
INTERRUPTED = ScanResult.failed("m.onnx", Options(), UNFINISHED)
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's /dev/full and ulimit")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(name, result, year=None):
    Path(name).write_text(document.to_json([result], year and datetime(year, 1, 1, tzinfo=UTC)))
    return name


def status(*arguments):
    try:
        return call(*arguments)
    except SystemExit as ending:
        return ending.code


def shell(script):
    return subprocess.run(["bash", "-c", script, "-", sys.executable, ROOT / "cli.py"], capture_output=True, text=True)


@pytest.mark.parametrize(
    "mistake",
    [["--config", "none.toml"], ["--alpha", 2], ["--alpha", "x"], ["--what"], ["-o"], ["-o", "no/r.json"], ["-o", "r"]],
)
def test_an_early_failure_replaces_an_older_pass(mistake):
    files = [Path(f"r{suffix}") for suffix in FORMATS]
    for path in files:
        path.write_text(render([PASS], FORMATS[path.suffix]))
    assert status("scan", "m.onnx", *mistake, *(f"-o{path}" for path in files)) == 2
    assert not any("m.onnx" in path.read_text() for path in files)
    assert call("report", "r.json") == 2
    assert 'errors="1"' in Path("r.xml").read_text()


def test_a_failed_merge_replaces_its_output_and_spares_its_input():
    assert call("report", saved("a.json", PASS), "none.json", "-o", "a.json", "-o", saved("b.json", PASS)) == 2
    assert (call("report", "a.json", "-o", "./a.json"), call("report", "b.json")) == (0, 2)
    assert (status("scan", "--help", "-o", "a.json"), call("report", "a.json")) == (0, 0)


@pytest.mark.parametrize(
    ("passed", "interrupted", "expected"), [(2020, 2021, 2), (2021, 2020, 0), (None, 2020, 2), (2021, None, 2)]
)
def test_only_a_later_run_makes_up_for_an_interrupted_one(passed, interrupted, expected):
    files = saved("a.json", PASS, passed), saved("b.json", INTERRUPTED, interrupted)
    assert call("report", *files) == call("report", *reversed(files)) == expected


def test_merging_does_not_make_an_old_pass_new():
    assert call("report", saved("a.json", PASS, 2020), "-o", "again.json") == 0
    assert Path("again.json").read_text() == Path("a.json").read_text()
    assert call("report", "a.json", "a.json", "-o", "again.json") == 0
    assert call("report", "again.json", saved("b.json", INTERRUPTED, 2021)) == 2


@pytest.mark.parametrize("broken", [["--triggers", "m.onnx/t"], ["-o", "folder.json"]])
def test_a_broken_destination_loses_no_result(capsys, broken):
    Path("folder.json").mkdir()
    for model, verdict, expected in ((graphs.backdoored(), "suspected", 1), (graphs.dense(), "not_detected", 2)):
        onnx.save(model, "m.onnx")
        assert call("scan", "m.onnx", "--range", 0, 1, *broken, "-o", "r.json", "--format", "json") == expected
        printed = capsys.readouterr()
        assert printed.out == Path("r.json").read_text()
        assert json.loads(printed.out)["models"][0]["verdict"] == verdict
        assert printed.err.count(f"cannot write to {broken[1]}") == 1


@linux_only
@pytest.mark.parametrize(("ending", "expected"), [(">/dev/full", 2), ("&>/dev/full --format json", 2), (">&- 2>&-", 0)])
def test_a_full_or_closed_stream_loses_no_result(ending, expected):
    saved("a.json", PASS), saved("b.json", replace(PASS, path="n.onnx"))
    assert shell(f'"$@" report a.json b.json -o r.json {ending}').returncode == expected
    assert [each.verdict for each in document.from_json(Path("r.json").read_text())] == ["not_detected"] * 2


@linux_only
def test_an_abort_in_the_only_scan_is_an_error():
    Path("torch.py").write_text("import os; os.abort()")
    assert shell(f'ulimit -c 0; PYTHONPATH=. "$@" scan "{SAMPLES}/clean.onnx" -o r.json').returncode == 2
    assert document.from_json(Path("r.json").read_text())[0].reason.code == "crashed"


@pytest.mark.parametrize("kind", ["text", *FORMATS.values()])
def test_no_line_is_a_command_to_a_ci_runner(capsys, monkeypatch, kind):
    words = "::error::a ##[error]b ###[group]c ##vso[task.complete]d " * 3
    classes = [ClassResult(0, "::error::a", 1.0, 0.5, 0.5)]
    result = replace(PASS, path=words, reason=Reason("c", words, words), notes=[words], classes=classes, p_value=0.5)
    for columns in range(20, 90, 7):
        monkeypatch.setenv("COLUMNS", str(columns))
        assert call("report", saved("r.json", result), "--format", kind) == 0
        printed = capsys.readouterr().out
        assert not re.search(r"^\s*::|##\w*\[", printed, re.MULTILINE)
    if kind == "json":
        assert document.from_json(printed) == [result]
    elif kind in ("junit", "html"):
        assert words in html.unescape(printed)
