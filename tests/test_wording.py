"""What the reports say, for results that are built by hand."""

import base64
import html
import io
import json
import re
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from xml.etree import ElementTree

import pytest
from PIL import Image

from tests.conftest import ROOT
from tests.test_command import call
from univbd_onnx.batch.run import UNFINISHED
from univbd_onnx.commands import verdicts
from univbd_onnx.core.options import Options
from univbd_onnx.core.results import (
    ClassResult,
    Control,
    Evidence,
    Example,
    Export,
    InputDomain,
    PicturesUsed,
    Reason,
    Repair,
    ScanResult,
    SuspectFile,
    TrainingFiles,
    Verdict,
)
from univbd_onnx.report import document
from univbd_onnx.report.saving import render

INPUT = InputDomain([3, 8, 8], "NCHW", False, "float32", [0] * 3, [1] * 3, False, "0..1", "flags", "given by flags")
NAMES = ["ant", "bee", "a name that is much too long for its column"]


def encoded(colour, form="JPEG"):
    Image.new("RGB", (8, 8), colour).save(buffer := io.BytesIO(), form)
    return base64.b64encode(buffer.getvalue()).decode()


def scanned(*p_values, probes=None, **fields):
    classes = [ClassResult(n, NAMES[n], -7e16, 1e-20, p, probes, score=-10.5) for n, p in enumerate(p_values)]
    known = {"flagged": [n for n, p in enumerate(p_values) if p <= 0.05], "mode": "images", "digest": "sha256:12345678"}
    result = ScanResult.begun("m.onnx", Options(), classes=classes, p_value=min(p_values), input=INPUT)
    result = replace(result, **known | fields)
    verdict, reason = verdicts.decide(result, "")
    return replace(result, verdict=verdict, reason=reason)


def triggered(control):
    examples = [Example(encoded("blue"), encoded("red"), 0, 1)]
    evidence = Evidence(
        1, "patch", 1, 40, encoded("red", "PNG"), examples, encoded("lime"), 3, "patch", "a small patch"
    )
    return scanned(0.9, 0.001, evidence=replace(evidence, control=control))


PASSED = scanned(0.9, 0.5)
FILES = TrainingFiles("train/", 5000, 2, 5002, [1], 3.0, [encoded("red"), encoded("blue")])
TRACED = ScanResult.begun(
    "m.onnx",
    Options(),
    verdict=Verdict.SUSPECTED,
    reason=Reason("suspect_files", "Some files look poisoned.", "Look at them."),
    training_files=FILES,
    suspect_files=[SuspectFile(f"bee/<b>{n}.png", 40.0 - n) for n in range(30)],
)
NOTHING_TRACED = replace(TRACED, verdict=None, reason=Reason("no_suspect_files", "None.", "-"), suspect_files=[])
REPAIR = Repair("old.onnx", "sha256:0", 0.001, [1], 50, True, 0.94, 0.92, 0.05, True)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")


@pytest.fixture
def printed(capsys):
    def report(results, *flags, status=None):
        Path("r.json").write_text(document.to_json(results))
        ending = call("report", "r.json", *flags)
        assert status in (None, ending)
        return capsys.readouterr().out

    return report


@pytest.fixture
def everywhere(printed):
    """Asserts that the terminal, the page and JUnit all say these things, and gives the terminal's text."""

    def check(result, *phrases):
        texts = [" ".join(html.unescape(printed([result], "--format", f)).split()) for f in ("text", "html", "junit")]
        assert [phrase for text in texts for phrase in phrases if phrase not in text] == []
        return texts[0]

    return check


@pytest.mark.parametrize(
    "result",
    [scanned(0.05, 0.0500001, 1), scanned(0, 0.049, 0.9), scanned(1e-9, 0.01, 0.9, method="univbd", flagged=[0])],
    ids=["at the line", "two", "published"],
)
def test_a_bar_passes_the_line_exactly_if_its_class_is_flagged(printed, result):
    expected = [index in result.flagged for index in range(3)]
    rows = [line for line in printed([result]).splitlines() if "│" in line]
    assert ["│█" in row for row in rows] == ["flagged" in row for row in rows] == expected
    assert all(len(row) <= 80 and "-7e+16" in row and "-10.5" in row for row in rows)
    widths = re.findall(r'<rect [^>]*width="([\d.]+)%"', render([result], "html"))
    assert [float(width) > 50 for width in widths] == expected


def test_a_trigger_is_claimed_only_if_it_beats_its_control(everywhere):
    assert "Evidence" in everywhere(triggered(Control(0, 0.1, 40, True)), "100% of 40 clean", "10% to class 0 (ant)")
    assert "Evidence" not in everywhere(triggered(Control(0, 0.95, 40, False)), "95%", "does not confirm a backdoor")
    assert "Evidence" not in everywhere(triggered(None), "does not confirm a backdoor")


def test_the_pictures_before_and_after_are_shown(printed):
    result = triggered(None)
    page = printed([result], "--format", "html", "--triggers", "t")
    assert all(text in page for text in ("Before: class 0 (ant)", "After: class 1 (bee)", result.evidence.magnified))
    assert Path("t/m-12345678-class1.png").read_bytes() == base64.b64decode(result.evidence.png)
    sheet = Image.open("t/examples/m-12345678-class1.png")
    strongest = [max(range(3), key=sheet.getpixel(place).__getitem__) for place in ((99, 99), (99, 399), (399, 99))]
    assert strongest == [2, 0, 1]


def test_an_old_reports_signals_are_put_in_plain_words(printed):
    [old, *_] = document.from_json((ROOT / "tests/data/report-0.1.0.json").read_text())
    assert "this class can win without its usual features" in printed([old])
    assert not re.search("outside.class|weight.skew", printed([old]) + render([old], "html"))


def test_many_models_take_a_line_each_unless_they_need_attention(printed):
    results = [replace(PASSED, path=f"passed{n}.onnx") for n in range(18)]
    results += [replace(scanned(0.07, 0.9), path="near.onnx"), replace(scanned(0.9, 0.001), path="bad.onnx")]
    text = printed(results, status=1)
    assert [text.count(name) for name in ("passed7.onnx", "near.onnx", "bad.onnx", "docs/triage.md")] == [1, 2, 2, 1]
    assert len(text.splitlines()) < 45
    assert printed(results, "--verbose").count("passed7.onnx") == 2
    assert [line.split() for line in printed(results, "--quiet", status=1).splitlines()] == [
        ["near", "miss", "0.070", "class", "0", "(ant)", "near.onnx"],
        ["suspected", "0.001", "class", "1", "(bee)", "bad.onnx"],
    ]
    assert printed([PASSED], "--quiet", status=0) == ""


def test_a_near_miss_is_marked_and_passes(printed, everywhere):
    assert [scanned(p, 1).near_miss for p in (0.05, 0.06, 0.1, 0.11)] == [False, True, True, False]
    result = scanned(0.9, 0.07)
    assert "(NEAR MISS)" in everywhere(result, "class 1 (bee) was nearly flagged")
    assert json.loads(printed([result], "--format", "json", status=0))["models"][0]["near_miss"] is True
    assert json.loads(render([result], "sarif"))["runs"][0]["results"] == []


def test_the_date_the_pictures_and_an_export_are_stated(everywhere):
    when, export = datetime(2026, 3, 4, 5, 6, tzinfo=UTC), Export("timm", "torch 2.11", 2e-6)
    result = replace(PASSED, scanned_at=when, pictures=PicturesUsed("clean/", 97), export=export)
    everywhere(result, "2026-03-04 05:06 UTC", "97 from clean/", "export of this timm model was scanned", "torch 2.11")
    assert json.loads(render([result], "sarif"))["runs"][0]["artifacts"][0]["properties"]["export"]["format"] == "timm"


def test_a_flag_from_the_training_files_says_so(everywhere):
    files = TrainingFiles("train/", 5000, 2)
    result = scanned(0.9, 0.001, probes={"patch": 0.5, "training_files": 6.0}, training_files=files)
    text = everywhere(result, "unlike any clean picture", "univbd-onnx trace", "5,000 files from train/; 2 unreadable")
    assert not re.search("force|responds|repair", text)
    result = scanned(0.9, 0.001, probes={"patch": 6.0, "training_files": 0.5})
    everywhere(result, "a small patch forces this class", "univbd-onnx trace", "univbd-onnx repair", "docs/triage.md")


def test_a_trace_lists_its_files_and_shows_the_first(everywhere):
    text = everywhere(TRACED, "bee/<b>0.png (score 40.0)", "bee/<b>9.png", "a score above 3.0")
    assert (text.startswith("SUSPECT TRAINING FILES FOUND"), "and 20 more" in text) == (True, True)
    page = render([TRACED], "html")
    assert re.findall(r'base64,(.*?)"><figcaption>bee/&lt;b&gt;(\d)', page) == list(
        zip(FILES.thumbnails, "01", strict=True)
    )
    assert (page.count("<li>"), "<b>" in page) == (28, False)
    assert "bee/<b>0.png" in json.loads(render([TRACED], "sarif"))["runs"][0]["results"][0]["message"]["text"]


def test_a_trace_never_passes_a_gate(printed):
    assert printed([NOTHING_TRACED], status=3).startswith("NO SUSPECT TRAINING FILE FOUND")
    assert "traced only" in printed([PASSED, NOTHING_TRACED], status=3)
    assert ElementTree.fromstring(render([NOTHING_TRACED], "junit")).get("errors") == "1"
    assert json.loads(render([NOTHING_TRACED], "sarif"))["runs"][0]["results"][0]["ruleId"] == "inconclusive"
    runs = (2020, ScanResult.failed("m.onnx", Options(), UNFINISHED)), (2021, NOTHING_TRACED)
    reports = [document.read(document.to_json([result], datetime(year, 1, 1, tzinfo=UTC))) for year, result in runs]
    assert len(document.merged(reports)) == 2


def test_a_repair_states_its_cost_and_the_worth_of_its_rescan(everywhere):
    text = everywhere(replace(PASSED, repair=REPAIR), "94.0% right before and 92.0% after", "weak evidence", "old.onnx")
    assert text.startswith("REPAIRED COPY: NO BACKDOOR DETECTED")
    refused = replace(
        ScanResult.begun("old.onnx", Options(), verdict=Verdict.ERROR, reason=Reason("repair_too_costly", "No.", "-")),
        repair=replace(REPAIR, saved=False, labelled=False, original_p_value=None),
    )
    text = everywhere(refused, "no copy was saved", "in agreement with the original")
    assert (text.startswith("REPAIR NOT SAVED"), "weak evidence" in text) == (True, False)
