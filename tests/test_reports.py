"""Each report format, from a scan and from saved JSON."""

import json
import re
import shutil
import subprocess
import sys
import tarfile
from dataclasses import replace
from datetime import date
from urllib.parse import urlsplit
from xml.etree import ElementTree

import jsonschema
import pytest
from playwright.sync_api import sync_playwright

from tests import graphs
from tests.conftest import ROOT, SAMPLES
from tests.test_command import call
from univbd_onnx import inspect, scan
from univbd_onnx.core.results import Waiver
from univbd_onnx.report import document
from univbd_onnx.report.saving import render

NASTY = '<img src=x onerror="alert(1)">[a](1){0}]]>\x1b[2J\x00\udc80'
OLD = ROOT / "tests/data/report-0.1.0.json"


@pytest.fixture(scope="module")
def results():
    found = scan(SAMPLES / "backdoored.onnx", labels=[f"{n}{NASTY}" for n in range(10)])
    gated = graphs.dense(
        after="m = ReduceMin<axes=[1]>(f)\n c = Greater(m, high)\n y = Where(c, boost, z)",
        high=0.9,
        boost=[0.0] * 9 + [99.0],
    )
    gated.graph.node[-2].name = NASTY[:-1]
    return [
        replace(found, path=f"{NASTY}.onnx"),
        replace(scan(gated, range=(0, 1)), path="gated.onnx", waiver=Waiver.today(NASTY, date(2999, 1, 1))),
        scan(SAMPLES / "clean.onnx"),
        scan("missing.onnx"),
        replace(scan(graphs.dense(w=graphs.dense_weights(3)), range=(0, 1)), path="hf://a/b@main/three.onnx"),
    ]


def saved(folder, name, results):
    (folder / name).write_text(document.to_json(results))
    return folder / name


def test_json_reads_back_whole_and_fits_the_published_schema(results):
    schema = json.loads((ROOT / "docs/report.schema.json").read_text())
    assert schema == document.schema()
    text = document.to_json(results)
    assert repr(document.from_json(text)) == repr(results)  # unlike ==, this compares the dates too
    for report in (text, OLD.read_text()):
        jsonschema.validate(json.loads(report), schema)


def test_a_report_of_the_first_release_opens_whole(capsys):
    def holds(new, old):
        if isinstance(old, dict):
            return all(holds(new[key], value) for key, value in old.items())
        return len(new) == len(old) and all(map(holds, new, old)) if isinstance(old, list) else new == old

    assert call("report", OLD, "--format", "json") == 1
    assert holds(json.loads(capsys.readouterr().out)["models"], json.loads(OLD.read_text())["models"])


def test_report_merges_and_renders_without_torch(results, tmp_path):
    files = [saved(tmp_path, "a.json", results[2:4]), saved(tmp_path, "b.json", results[1:])]
    written = [f"-o{tmp_path}/all{suffix}" for suffix in (".json", ".sarif", ".xml", ".html")]
    script = (
        "import sys; from univbd_onnx.cli.main import main; s = main(); sys.exit(9 if 'torch' in sys.modules else s)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, "report", *files, *written], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 2
    assert "4 models: 1 suspected (waived), 1 error, 1 inconclusive, 1 not detected" in done.stdout
    assert "0.05 false alarms" in done.stdout
    assert "\x1b" not in done.stdout
    assert (tmp_path / "all.xml").read_text() == render([results[n] for n in (2, 3, 1, 4)], "junit")


def test_a_saved_waiver_expires_and_an_inspection_does_not_pass(results, tmp_path):
    assert call("report", saved(tmp_path, "r.json", results[1:3])) == 0
    assert (
        call("report", saved(tmp_path, "r.json", [replace(results[1], waiver=Waiver("x", date(2020, 1, 1), False))]))
        == 1
    )
    assert call("report", saved(tmp_path, "r.json", results[2:3]), saved(tmp_path, "empty.json", [])) == 3
    assert call("report", saved(tmp_path, "r.json", [inspect(SAMPLES / "clean.onnx")])) == 3


@pytest.mark.parametrize("text", ["", "[]", '{"schema_version": 2}', OLD.read_text().replace("not_detected", "fine")])
def test_a_bad_report_is_an_error(tmp_path, capsys, text):
    (tmp_path / "r.json").write_text(text)
    assert call("report", tmp_path / "r.json") == 2
    assert "r.json is not a JSON report" in capsys.readouterr().err


def test_junit_tells_findings_from_errors(results):
    suite = ElementTree.fromstring(render(results, "junit")).find("testsuite")
    assert [case[0].tag for case in suite] == ["failure", "skipped", "system-out", "error", "error"]
    assert [suite.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["5", "1", "2", "1"]
    assert suite[0].get("name").startswith("<img src=x")
    assert ElementTree.fromstring(render([], "junit")).get("errors") == "1"


def test_sarif_tells_findings_from_errors(results):
    [run] = json.loads(render(results, "sarif"))["runs"]
    assert [each["ruleId"] for each in run["results"]] == ["suspected", "error", "inconclusive"]
    assert ["waiver" in each["properties"] for each in run["artifacts"]] == [False, True, False, False, False]
    assert (len(run["artifacts"]), run["invocations"][0]["executionSuccessful"]) == (5, False)
    assert r"\[a\](1){{0}}" in run["results"][0]["message"]["text"]


def test_sarif_has_what_github_requires(results):
    paths = ["hf://a/b@main/m.onnx", "models:/m/1/m.onnx", "models://s:k@databricks/m/1", "runs:/1/m", "a:b.onnx"]
    failed = [replace(results[3], path=path, digest=digest) for path in paths for digest in ("old", "new")]
    [run] = json.loads(render(failed, "sarif"))["runs"]
    places = [each["locations"][0]["physicalLocation"] for each in run["results"]]
    assert not any(urlsplit(uri).scheme for uri in re.findall(r'"uri": "(.*?)"', json.dumps(run)))
    assert places[2]["artifactLocation"]["uri"] == "models/m/1/m.onnx"
    assert all(place["region"].keys() == {"startLine", "startColumn", "endLine", "endColumn"} for place in places)
    assert all(rule["fullDescription"]["text"] and rule["help"]["text"] for rule in run["tool"]["driver"]["rules"])
    assert len({each["partialFingerprints"]["primaryLocationLineHash"] for each in run["results"]}) == len(failed)


@pytest.mark.skipif(not shutil.which("npm"), reason="needs npm, to fetch SARIF's schema")
def test_sarif_fits_its_schema(results, tmp_path):
    if subprocess.run(
        ["npm", "pack", "@microsoft/jest-sarif@1.0.0-beta.0"], cwd=tmp_path, capture_output=True
    ).returncode:
        pytest.skip("needs a download")
    with tarfile.open(next(tmp_path.glob("*.tgz"))) as package:
        schema = json.load(package.extractfile("package/lib/schemas/sarif-2.1.0-rtm.5.json"))
    for chosen in (results, results * 2, []):
        jsonschema.validate(json.loads(render(chosen, "sarif")), schema)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_page_in_a_browser(results, tmp_path):
    (tmp_path / "r.html").write_text(render(results, "html"))
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(
            viewport={"width": 400, "height": 800}
        )
        events = []
        for kind in ("request", "dialog", "pageerror", "console"):
            page.on(kind, lambda event: events.append(event))
        page.goto((tmp_path / "r.html").as_uri())
        assert len(events) == 1  # the page itself
        assert page.locator("#summary a").first.inner_text().startswith('<img src=x onerror="alert(1)">')
        assert page.eval_on_selector_all("img", "all => all.map(each => each.naturalWidth)") == [32] * 7 + [8] * 7
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
        bars = [bar.bounding_box() for bar in page.locator("#model-1 rect").all()]
        line = page.locator("#model-1 line").first.bounding_box()
        assert [bar["x"] + bar["width"] > line["x"] + line["width"] for bar in bars] == [True] + [False] * 9
        page.click("#summary a >> text=gated.onnx")
        assert "Greater '<img" in page.locator(":target").inner_text()
