"""Hugging Face, MLflow, the GitHub Action and the recipes."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import onnx
import pytest
import yaml

from tests import graphs
from tests.conftest import ROOT, SAMPLES
from tests.test_command import call
from univbd_onnx.batch.sources import find
from univbd_onnx.files.digests import model_digest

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
    places = f"hf://{TEXT_MODEL}@main", "hf://no-name"
    assert call("scan", *places, "--config", tmp_path / "p.toml", "--format", "json") == 2
    assert [(model["path"], model["reason"]["code"]) for model in json.loads(capsys.readouterr().out)["models"]] == [
        (f"{places[0]}/onnx/model_quantized.onnx", "extra_inputs"),
        (places[1], "download_failed"),
    ]


def found(address):
    """Each source's name after the address, with its error or whether its file can be read whole."""
    with ExitStack() as stack:
        return {
            each.name.removeprefix(address): each.error.code if each.error else bool(model_digest(each.file))
            for each in find(address, lambda _: True, stack)
        }


def pretend_hub(monkeypatch, remote, local, asked=("model", None)):
    """The repository a/b is one folder, and the client's cache another."""
    names = [path.relative_to(remote).as_posix() for path in remote.rglob("*.*")]

    def repo_info(name, repo_type, revision):
        assert (name, repo_type, revision) == ("a/b", *asked)
        return SimpleNamespace(sha="commit", siblings=[SimpleNamespace(rfilename=name) for name in names])

    def snapshot_download(_, repo_type, revision, allow_patterns):
        assert revision == "commit"
        for name in huggingface_hub.utils.filter_repo_objects(names, allow_patterns=allow_patterns):
            (local / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(remote / name, local / name)
        return local

    monkeypatch.setattr(huggingface_hub, "repo_info", repo_info)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)


def save_external(folder):
    folder.mkdir(parents=True)
    onnx.save(graphs.dense(), folder / "m.onnx", save_as_external_data=True, location="m.data")


@pytest.mark.parametrize(
    ("address", "asked", "expected"),
    [
        ("a/b", ("model", None), {"/net.bin": True, "/onnx/m.onnx": True, "/other.pt": "other_format"}),
        ("models/a/b/onnx", ("model", None), {"/m.onnx": True}),
        ("a/b@refs/pr/1/onnx/m.onnx", ("model", "refs/pr/1"), {"": True}),
        ("spaces/a/b@v%2F1/net.bin", ("space", "v/1"), {"": True}),
        ("a/b/other.pt", ("model", None), {"": "other_format"}),
        ("a/b/onn", ("model", None), {"": "download_failed"}),
    ],
)
def test_the_forms_of_a_hugging_face_address(tmp_path, monkeypatch, address, asked, expected):
    remote, local = tmp_path / "remote", tmp_path / "local"
    save_external(remote / "onnx")
    place("clean", remote / "net.bin")
    for name in ("other.pt", "config.json"):
        (remote / name).write_text("{}")
    pretend_hub(monkeypatch, remote, local, asked)
    assert found(f"hf://{address}") == expected
    assert not (local / "other.pt").exists()
    if local.exists():  # what else the client's cache holds makes no difference
        shutil.copy(remote / "other.pt", local)
        assert found(f"hf://{address}") == expected
    assert (local / "config.json").exists() == ("download_failed" not in expected.values())


CLASSIFIER = {"config.json": '{"architectures": ["ViTForImageClassification"]}'}
SHARD = "model-00001-of-00001.safetensors"


@pytest.mark.parametrize(
    ("files", "path", "expected", "left"),
    [
        (CLASSIFIER | {"model.safetensors": "", "tf_model.h5": ""}, "", {"/model.safetensors": True}, {"tf_model.h5"}),
        (CLASSIFIER | {"pytorch_model.bin": ""}, "", {"/pytorch_model.bin": "other_format"}, {"pytorch_model.bin"}),
        (
            CLASSIFIER | {"model.safetensors.index.json": json.dumps({"weight_map": {"w": SHARD}}), SHARD: ""},
            "", {"/model.safetensors.index.json": True}, set(),
        ),
        (CLASSIFIER | {"model.safetensors": "", "onnx/m.onnx": ""}, "", {"/onnx/m.onnx": True}, {"model.safetensors"}),
        (CLASSIFIER | {"model.safetensors": "", "onnx/m.onnx": ""}, "/model.safetensors", {"": True}, {"onnx/m.onnx"}),
        (
            {"config.json": '{"architectures": ["GPT2LMHeadModel"]}', "model.safetensors": ""},
            "", {"/model.safetensors": "other_format"}, {"model.safetensors"},
        ),
        ({"saved_model.pb": "", "variables/variables.index": ""}, "/saved_model.pb", {"": True}, set()),
        ({"a.keras": "", "b.tflite": ""}, "", {"/a.keras": True, "/b.tflite": True}, set()),
    ],
)  # fmt: skip
def test_only_weights_that_will_be_scanned_are_downloaded(tmp_path, monkeypatch, files, path, expected, left):
    for name, text in files.items():
        (file := tmp_path / "remote" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    pretend_hub(monkeypatch, tmp_path / "remote", tmp_path / "local")
    assert found(f"hf://a/b{path}") == expected
    assert {name for name in files if not (tmp_path / "local" / name).exists()} == left


def test_the_forms_of_an_mlflow_address(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.chdir(tmp_path)
    import mlflow

    client = mlflow.MlflowClient()
    save_external(tmp_path / "saved/sub")
    run = client.create_run(client.create_experiment("e", (tmp_path / "store").as_uri())).info.run_id
    client.log_artifacts(run, "saved")
    client.create_registered_model("m")
    client.create_model_version("m", (tmp_path / "saved").as_uri())
    client.set_registered_model_alias("m", "best", "1")
    for top in (f"runs:/{run}", "models:/m/1", "models:/m@best"):
        assert found(top) == {"/sub/m.onnx": True}
        assert found(f"{top}/sub") == {"/m.onnx": True}
        assert found(f"{top}/sub/m.onnx") == {"": True}
        assert found(f"{top}/none.onnx") == {"": "download_failed"}


@pytest.mark.parametrize("programs", ["bin", "Scripts"])
def test_the_action_needs_neither_bash_4_nor_a_posix_venv(shell, tmp_path, programs):
    (command := tmp_path / f"univbd-onnx/venv/{programs}/univbd-onnx").parent.mkdir(parents=True)
    command.write_text('#!/bin/sh\nprintf "%s\\n" "$@" > given\nexit 3\n')
    command.chmod(0o755)
    steps = yaml.safe_load((ROOT / "action.yml").read_text())["runs"]["steps"]
    script = "enable -n mapfile readarray\n" + next(step["run"] for step in steps if step.get("id") == "scan")
    env = {"RUNNER_TEMP": str(tmp_path), "GITHUB_OUTPUT": "outputs", "PATHS": " a b \r\n\r\nc\\d*", "CONFIG": ""}
    assert shell("bash", "-eo", "pipefail", "-c", script, **env) == 3
    assert Path("given").read_bytes().endswith(b"\n--\na b\nc\\d*\n")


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
    shutil.copy(ROOT / ".github/workflows/ci.yml", workflows)
    action = yaml.safe_load((ROOT / "action.yml").read_text())
    called = {"workflow_call": {"inputs": {name: {"type": "string"} for name in action["inputs"]}}}
    job = {"runs-on": "ubuntu-latest", "steps": action["runs"]["steps"]}
    (workflows / "steps.yml").write_text(yaml.safe_dump({"on": called, "jobs": {"steps": job}}))
    done = subprocess.run(["actionlint"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")
