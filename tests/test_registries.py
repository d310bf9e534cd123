"""Hugging Face, MLflow, the GitHub Action and the recipes."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
import yaml

from tests.conftest import ROOT, SAMPLES
from tests.test_command import call

TEXT_MODEL = "Xenova/all-MiniLM-L6-v2"


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """Runs a command in a folder with the recipes' policy file, with the command on the path."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/univbd-onnx").write_text(f'#!/bin/sh\nexec "{sys.executable}" "{ROOT}/cli.py" "$@"\n')
    (tmp_path / "bin/univbd-onnx").chmod(0o755)
    shutil.copy(ROOT / "recipes/policy.toml", tmp_path)
    monkeypatch.setenv(
        "PATH", os.pathsep.join([f"{tmp_path}/bin", str(Path(sys.executable).parent), os.environ["PATH"]])
    )
    monkeypatch.chdir(tmp_path)
    return lambda *command, **env: subprocess.run(command, env=os.environ | env, capture_output=True).returncode


def place(sample, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(SAMPLES / f"{sample}.onnx", path)


def test_a_real_download_from_hugging_face(tmp_path, capsys):
    try:
        huggingface_hub.model_info(TEXT_MODEL)
    except Exception:
        pytest.skip("needs a download")
    (tmp_path / "p.toml").write_text(
        'exclude = ["onnx/model.onnx", "onnx/model_[!q]*", "onnx/model_q4*", "onnx/*int8*"]'
    )
    places = f"hf://{TEXT_MODEL}@main", "hf://timm/resnet18.a1_in1k", "hf://no-name"
    assert call("scan", *places, "--config", tmp_path / "p.toml", "--format", "json") == 2
    assert [(model["path"], model["reason"]["code"]) for model in json.loads(capsys.readouterr().out)["models"]] == [
        (f"{places[0]}/onnx/model_quantized.onnx", "extra_inputs"),
        (f"{places[1]}/model.safetensors", "other_format"),
        (places[2], "download_failed"),
    ]


def test_a_missing_extra_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert call("scan", "hf://a/b") == 2
    assert "univbd-onnx[hf]" in capsys.readouterr().out


def test_only_the_clean_version_is_promoted_in_a_real_mlflow_registry(shell, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow

    client = mlflow.MlflowClient()
    client.create_registered_model("signs")
    for sample in ("clean", "backdoored"):
        place(sample, f"{sample}/model.onnx")
        Path(sample, "MLmodel").write_text("flavors:\n  onnx:\n    data: model.onnx\n")
        client.create_model_version("signs", (tmp_path / sample).as_uri())
    assert [shell(ROOT / "recipes/mlflow-promote.sh", "signs", version) for version in "123"] == [0, 1, 2]
    assert int(client.get_model_version_by_alias("signs", "champion").version) == 1
    assert shell("univbd-onnx", "scan", "models:/signs@champion", "--config", "policy.toml", "-o", "r.json") == 0
    [model] = json.loads(Path("r.json").read_text())["models"]
    assert (model["path"], model["cached"]) == ("models:/signs@champion/model.onnx", True)


def test_the_recipes_for_triton_and_gitlab_and_the_action(shell, tmp_path):
    place("clean", "models/signs/1/model.onnx")
    assert shell(ROOT / "recipes/triton-publish.sh", "models", "live") == 0
    place("backdoored", "models/signs/2/model.onnx")
    assert shell(ROOT / "recipes/triton-publish.sh", "models", "live") == 1
    assert [path.name for path in Path("live/signs").iterdir()] == ["1"]

    job = yaml.safe_load((ROOT / "recipes/gitlab-ci.yml").read_text())["scan-models"]
    assert shell("sh", "-c", *job["script"]) == 1
    assert all(Path(name).exists() for name in (*job["cache"]["paths"], job["artifacts"]["reports"]["junit"]))

    steps = yaml.safe_load((ROOT / "action.yml").read_text())["runs"]["steps"]
    shutil.copytree("bin", "univbd-onnx/venv/bin")
    shutil.copytree(".univbd-cache", "univbd-onnx/cache")
    env = {
        "RUNNER_TEMP": str(tmp_path),
        "GITHUB_OUTPUT": "outputs",
        "PATHS": "live\n models \n",
        "CONFIG": "policy.toml",
    }
    assert shell("bash", "-eo", "pipefail", "-c", next(s["run"] for s in steps if s.get("id") == "scan"), **env) == 1
    assert Path("outputs").read_text() == "status=1\n"
    assert len(json.loads(Path("univbd-onnx/reports/report.sarif").read_text())["runs"][0]["artifacts"]) == 3


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_actionlint_accepts_the_action_and_its_workflow(tmp_path):
    """It checks a workflow's use of an action, but not the action's own steps. So those become a workflow too."""
    workflows = tmp_path / ".github/workflows"
    workflows.mkdir(parents=True)
    (tmp_path / ".git").mkdir()
    shutil.copy(ROOT / "action.yml", tmp_path)
    shutil.copy(ROOT / "recipes/github.yml", workflows)
    action = yaml.safe_load((ROOT / "action.yml").read_text())
    called = {"workflow_call": {"inputs": {name: {"type": "string"} for name in action["inputs"]}}}
    job = {"runs-on": "ubuntu-latest", "steps": action["runs"]["steps"]}
    (workflows / "steps.yml").write_text(yaml.safe_dump({"on": called, "jobs": {"steps": job}}))
    done = subprocess.run(["actionlint"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")
