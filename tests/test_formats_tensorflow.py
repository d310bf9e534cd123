"""Keras, SavedModel and TFLite files that the real libraries wrote."""

import json
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.exporter import Exporter
from tests.test_command import call
from univbd_onnx import inspect
from univbd_onnx.files.digests import digest_of

pytestmark = pytest.mark.skipif(not find_spec("tf2onnx"), reason="needs the tensorflow extra")


@pytest.fixture(scope="module")
def top(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tensorflow")
    with Exporter("tests.tensorflow_files", folder) as exporter:
        yield SimpleNamespace(folder=folder, exporter=exporter)


@pytest.fixture
def case(top, monkeypatch):
    monkeypatch.setattr("univbd_onnx.export.process.run_child", top.exporter)
    return lambda name, **settings: inspect(top.folder / "cases" / name, **settings)


def test_a_backdoor_is_found_in_each_format(top, monkeypatch):
    (top.folder / "models/keras.py").write_text(f"open({str(top.folder / 'marker')!r}, 'w')")
    monkeypatch.chdir(top.folder / "models")
    assert inspect("a.keras").export  # through the real child process; the run below finds this export in the cache
    monkeypatch.setattr("univbd_onnx.export.process.run_child", top.exporter)
    monkeypatch.setattr("univbd_onnx.batch.run.in_workers", lambda tasks, *_: enumerate(t.perform() for t in tasks))
    assert call("scan", ".", "-o", top.folder / "r.json") == 1
    models = json.loads((top.folder / "r.json").read_text())["models"]
    assert [
        (each["path"], each["export"]["format"], each["flagged"], each["input"]["upper"][0]) for each in models
    ] == [
        ("a.keras", "keras", [3], 255),
        ("b/saved_model.pb", "savedmodel", [3], 255),
        ("c.tflite", "tflite", [3], 255),
    ]
    files = [[Path("a.keras")], [Path("b/saved_model.pb"), *sorted(Path("b/variables").iterdir())], [Path("c.tflite")]]
    assert [each["digest"] for each in models] == list(map(digest_of, files))
    assert "Only the signature serving_default was scanned, and not: serve." in models[1]["notes"]
    assert models[2]["classes"][3]["label"] == "d"
    assert not (top.folder / "marker").exists()


@pytest.mark.parametrize(("name", "error"), [("fine_tuned.keras", 1e-5), ("fine_tuned", 1e-5), ("int8.tflite", 0.1)])
def test_the_layers_of_a_fine_tuned_model_are_exported(case, name, error):
    result = case(name, shape=(3, 16, 16))
    assert (result.reason, len(result.classes), result.output) == (None, 5, "softmax")
    assert result.export.max_error < error


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("lambda.keras", "Lambda"), ("custom_layer.keras", "Marking"), ("custom_activation.keras", "lambda"),
        ("any_function.keras", "mkdir"), ("flex.tflite", "FlexWriteFile"), ("on_load", "resource"),
        *((name, name) for name in ("WriteFile", "ReadFile", "PrintV2", "SaveV2", "EagerPyFunc")),
    ],
)  # fmt: skip
def test_code_in_a_model_is_named_and_never_run(top, case, name, cause):
    result = case(name)
    assert (result.verdict, result.reason.code) == ("inconclusive", "model_has_code")
    assert cause in result.reason.message
    assert "modelscan" in result.reason.hint
    assert result.digest
    assert not list(top.folder.glob("marker*"))


def test_the_payloads_run_under_an_ordinary_load(top):
    assert json.loads((top.folder / "live.json").read_text()) == {
        "lambda.keras": True,
        "WriteFile": True,
        "on_load": True,
    }


def test_an_hdf5_file_with_the_new_suffix_is_named(case):
    assert "HDF5" in case("old.keras").reason.message


@pytest.mark.parametrize("name", ["cut.keras", "cut.tflite"])
def test_a_damaged_file_is_an_error(case, name):
    assert case(name).reason.code == "export_failed"
