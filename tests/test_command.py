"""The command: in a subprocess where streams and exit statuses matter, and else in this one."""

import json
import os
import subprocess
import sys

import onnx
import pytest

from tests import graphs
from tests.conftest import ROOT, SAMPLES
from univbd_onnx.cli.main import main

INTERFACE = {
    "path",
    "digest",
    "verdict",
    "reason",
    "p_value",
    "flagged",
    "classes",
    "input",
    "cross_check",
    "passes",
    "seconds",
}


def run(*arguments, **environment):
    command = [sys.executable, ROOT / "cli.py", *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, encoding="utf-8", env=os.environ | {"COLUMNS": "80"} | environment
    )


def call(*arguments):
    return main(list(map(str, arguments)))


def test_the_backdoored_sample_exits_with_1(tmp_path):
    done = run("scan", SAMPLES / "backdoored.onnx", "-o", tmp_path / "report.json", "--triggers", tmp_path / "triggers")
    lines = done.stdout.splitlines()
    assert (done.returncode, done.stderr) == (1, "")
    assert lines[0].startswith("BACKDOOR SUSPECTED")
    assert "Class 8 (ship)" in lines[1]
    assert max(map(len, lines[1:])) <= 80
    assert "\x1b" not in done.stdout
    assert all(word in done.stdout for word in ("truck", "0..1", "Cross-check", "Control", "Measured", "Not tested"))
    assert json.loads((tmp_path / "report.json").read_text())["models"][0]["flagged"] == [8]
    assert [path.name[-10:] for path in (tmp_path / "triggers").rglob("*.png")] == ["class8.png"] * 2


def test_the_clean_sample_exits_with_0_on_an_ascii_terminal():
    done = run("scan", SAMPLES / "clean.onnx", PYTHONIOENCODING="ascii")
    assert done.returncode == 0
    assert done.stdout.startswith("NO BACKDOOR DETECTED")
    assert "safe" not in done.stdout.lower()
    assert done.stdout.count("|") == 10


def test_json_has_every_key_whatever_the_verdict(tmp_path):
    onnx.save(graphs.dense(), tmp_path / "a.onnx")
    onnx.save(graphs.dense(w=graphs.dense_weights(2)), tmp_path / "b.ONNX")
    (tmp_path / "c.onnx").write_text("junk")
    done = run("scan", tmp_path, "--format", "json", "--range", "-1", "1")
    report = json.loads(done.stdout, parse_constant=pytest.fail)
    assert (done.returncode, done.stderr, report["schema_version"]) == (2, "", 1)
    assert [model["verdict"] for model in report["models"]] == ["not_detected", "inconclusive", "error"]
    assert all(model.keys() == report["models"][0].keys() >= INTERFACE for model in report["models"])
    assert report["models"][0]["input"]["lower"] == [-1, -1, -1]


def test_a_closed_pipe_does_not_change_the_status():
    reader, writer = os.pipe()
    os.close(reader)
    assert subprocess.run([sys.executable, ROOT / "cli.py", "inspect", SAMPLES], stdout=writer).returncode == 0
    os.close(writer)


def test_a_path_may_come_before_or_after_the_mean_and_std(capsys):
    flags = ["--format", "json", "--mean", 0.5, 0.5, 0, "--std", 0.5, 0.25, 1]
    for arguments in ([SAMPLES / "clean.onnx", *flags], [*flags, SAMPLES / "clean.onnx"]):
        assert call("inspect", *arguments) == 0
        [model] = json.loads(capsys.readouterr().out)["models"]
        assert model["input"]["lower"] == [-1, -2, 0]
    with pytest.raises(SystemExit, match="2"):
        call("inspect", *flags)


def test_no_model_is_inconclusive(tmp_path, capsys):
    assert call("scan", tmp_path) == 3
    assert "no model was found" in capsys.readouterr().err


@pytest.mark.parametrize("flags", [["--alpha", "2"], ["-o", "report.txt"], ["-o", "nowhere/report.json"], ["--what"]])
def test_bad_usage_exits_with_2(flags):
    done = run("scan", SAMPLES / "clean.onnx", *flags)
    assert (done.returncode, done.stdout) == (2, "")
    assert "error" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_crash_in_the_command_exits_with_2(monkeypatch):
    monkeypatch.setattr("univbd_onnx.commands.scan.scan", lambda *_, **__: 1 / 0)
    assert call("scan", SAMPLES / "clean.onnx") == 2


def test_text_from_a_model_stays_text(tmp_path, capsys):
    names = ["[/b][red]x", "\x1b[2Ja", "one\ntwo", ":smile:", "\u202eabc", *"fghij"]
    onnx.save(graphs.with_metadata(graphs.dense(), {"labels": json.dumps(names)}), tmp_path / "[bold].onnx")
    assert call("scan", tmp_path / "[bold].onnx", "--range", 0, 1, "-o", tmp_path / "r.json") == 0
    printed = capsys.readouterr().out
    assert all(
        text in printed for text in ("[bold].onnx", "[/b][red]x", r"\x1b[2Ja", r"one\ntwo", ":smile:", r"\u202eabc")
    )
    assert [each["label"] for each in json.loads((tmp_path / "r.json").read_text())["models"][0]["classes"]] == names


def test_many_classes_show_the_most_suspicious(tmp_path, capsys):
    weights = graphs.dense_weights(60)
    weights -= weights.mean(0)
    weights[:, 41] *= 6
    onnx.save(graphs.dense(w=weights), tmp_path / "m.onnx")
    assert call("scan", tmp_path / "m.onnx", "--range", 0, 1) == 1
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if "│" in line]
    assert (len(rows), rows[0][0], "flagged" in rows[0]) == (10, "41", True)


def test_inspect_gives_no_verdict(capsys):
    assert call("inspect", SAMPLES / "backdoored.onnx") == 0
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("READY TO SCAN", "3x32x32", "airplane", "Search time"))
