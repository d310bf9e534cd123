"""Every model in a folder is accounted for, whatever its name. Nothing here is scanned."""

import gzip
import io
import lzma
import os
import pickle
import tarfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from tests import graphs
from tests.conftest import SAMPLES, SHARED, needs_shared
from univbd_onnx.batch.policy import Policy
from univbd_onnx.batch.sources import find
from univbd_onnx.files.content import is_onnx

MODEL = graphs.dense().SerializeToString()
SCANNED, OTHER = "scanned", "other_format"
ONNX_BACKEND = 'backend: "onnxruntime"\n'


def tar():
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        archive.add(SAMPLES / "backdoored.onnx", "model.onnx")
    return buffer.getvalue()


@pytest.fixture
def listed(tmp_path, monkeypatch):
    """Writes files, or links for Path values, and gives what is found among them."""
    monkeypatch.chdir(tmp_path)

    def listed(files, exclude=(), place="."):
        for name, content in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, Path):
                Path(name).symlink_to(content)
            else:
                Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        found = find(place, Policy(exclude=list(exclude)).wants, ExitStack())
        return {source.name: source.error.code if source.error else SCANNED for source in found}

    return listed


@pytest.mark.parametrize("name", ["net", "net.bin", "net.pb", "net.pt", "net.onnx.bak", "net.txt", "net.zip", "._net"])
def test_onnx_is_told_by_its_content(listed, name):
    assert listed({"net.onnx": MODEL, name: MODEL}) == {"net.onnx": SCANNED, name: SCANNED}


def test_a_cut_or_padded_model_is_still_onnx(listed):
    unknown_field = b"\xa2\x06\x03abc"
    assert listed({"cut": MODEL[:1000], "padded": unknown_field + MODEL}) == {"cut": SCANNED, "padded": SCANNED}


@needs_shared
def test_every_real_export_is_told_by_its_content():
    assert [path for path in SHARED.glob("*/*.onnx") if path.parent.name != "bad" and not is_onnx(path)] == []


def test_files_that_are_no_models_are_left_alone(listed):
    rng = np.random.default_rng(0)
    files = {f"weights{n}": rng.standard_normal(256, np.float32).tobytes() for n in range(300)}
    files |= {
        "zeros": bytes(9999),
        "empty": b"",
        "LICENSE": "text",
        "a.html": "<p>",
        "model.py": "",
        "a.xlsx": "PK\3\4",
    }
    os.mkfifo("pipe")
    assert listed(files | {"1/notes.md": "text", "._model.onnx": "\0\5\26\7"}) == {}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("model.zip", "PK\3\4"), ("release.tar.gz", "x"), ("model.mar", "x"), ("model.gz", gzip.compress(MODEL)),
        ("model", gzip.compress(MODEL)), ("blob", lzma.compress(MODEL)), ("blob", tar()), ("blob", "PK\3\4"),
        ("blob", pickle.dumps({"a": 1})), ("blob", "\0\0\0\0ORTM"), ("model.bin", "version https://git-lfs.github.com"),
        ("MLmodel", "flavors:\n  python_function:\n    model_code_path: run.py\n"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) and value.isprintable() else "",
)  # fmt: skip
def test_archives_and_other_formats_are_listed_beside_a_namesake(listed, name, content):
    assert listed({"model.onnx": MODEL, name: content}) == {"model.onnx": SCANNED, name: OTHER}


@pytest.mark.parametrize(
    ("configuration", "files", "expected"),
    [
        (ONNX_BACKEND + 'default_model_filename: "a.dat"', {"a.dat": "cut"}, {"m/1/a.dat": SCANNED}),
        ("default_model_filename: 'a' \"\\x62#\" # 'c", {"ab#": "cut"}, {"m/1/ab#": SCANNED}),
        ('default_model_filename: "d"', {"d/model.onnx": MODEL}, {"m/1/d/model.onnx": SCANNED}),
        ('default_model_filename: "gone"', {}, {"m/1/gone": SCANNED}),
        ('default_model_filename: ".git/a"', {".git/a": MODEL}, {"m/1/.git/a": SCANNED}),
        ('default_model_filename: "model.engine"', {"model.engine": "x"}, {"m/1/model.engine": OTHER}),
        ('cc_model_filenames [{key: "7.5" value: "a"}, {key: "8.0", value: "b"}]', {"b": "x"}, {"m/1/b": SCANNED}),
        ('backend: "python"', {"model.py": ""}, {"m/1/model.py": OTHER}),
        ('backend: "python" default_model_filename: "model.onnx"', {}, {"m/1": OTHER}),
        (ONNX_BACKEND + 'runtime: "model.py"', {}, {"m/1": OTHER}),
        (ONNX_BACKEND, {"libtriton_onnxruntime.so": ""}, {"m/1/libtriton_onnxruntime.so": OTHER}),
        ('backend: "ours"', {}, {"m/1": OTHER}),
        ('platform: "tensorrt_plan"', {"model.plan": "x"}, {"m/1/model.plan": OTHER}),
        ('platform: "pytorch_libtorch"', {"model.pt": "x"}, {"m/1/model.pt": OTHER}),
        ("max_batch_size: 8", {"model.plan": "x"}, {"m/1/model.plan": OTHER}),
        (None, {"model.plan": "x"}, {"m/1/model.plan": OTHER}),
        (None, {"model.py": ""}, {"m/1/model.py": OTHER}),
        (ONNX_BACKEND, {"../configs/h100.pbtxt": 'backend: "tensorrt"', "model.plan": ""}, {"m/1/model.plan": OTHER}),
        ("\ufeff" + 'backend: "python"\r\n', {"model.py": ""}, {"m/1/model.py": OTHER}),
        ('backend: "python"'.encode("utf-16"), {}, {"m/1": "bad_config"}),
        ('input [ { name: "x', {}, {"m/1": "bad_config"}),
        (ONNX_BACKEND + '# backend: "python"\nparameters { backend: "python" }', {"model.plan": "x"}, {}),
        ('platform: "onnxruntime_onnx"', {"model.pt": "x"}, {}),
        ('backend: "openvino" default_model_filename: "model.onnx"', {}, {}),
        ('platform: "ensemble"', {}, {}),
    ],
)
def test_what_triton_would_serve_is_listed(listed, configuration, files, expected):
    files = {"m/1/model.onnx": MODEL} | {f"m/1/{name}": content for name, content in files.items()}
    files |= {"m/config.pbtxt": configuration} if configuration else {}
    assert listed(files) == listed({}, place="m/1") == {"m/1/model.onnx": SCANNED} | expected


def test_a_served_model_can_be_excluded(listed):
    files = {"pre/config.pbtxt": 'backend: "ours"', "pre/1/code": "x", "m/1/model.onnx": MODEL}
    assert listed(files, ["pre/*"]) == {"m/1/model.onnx": SCANNED}


TIMM = {"config.json": '{"architecture": "resnet18", "num_classes": 2}', "model.safetensors": "x"}
SHARDED = {
    "config.json": '{"architectures": ["ViTForImageClassification"]}',
    "model.safetensors.index.json": '{"weight_map": {"w": "model-1-of-1.safetensors"}}',
    "model-1-of-1.safetensors": "x",
}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (TIMM | {"pytorch_model.bin": "x", "tf_model.h5": "x"}, {"model.safetensors": SCANNED}),
        (TIMM | {"model.pt": "x"}, {"model.safetensors": SCANNED, "model.pt": OTHER}),
        (TIMM | {"adapter_model.safetensors": "x"}, {"model.safetensors": SCANNED, "adapter_model.safetensors": OTHER}),
        (TIMM | {"model.onnx": MODEL}, {"model.onnx": SCANNED}),
        (TIMM | {"config.json": "{"}, {"model.safetensors": OTHER}),
        (SHARDED, {"model.safetensors.index.json": SCANNED}),
        (
            SHARDED | {"model-2-of-1.safetensors": "x"},
            {"model.safetensors.index.json": SCANNED, "model-2-of-1.safetensors": OTHER},
        ),
        (
            {"m/saved_model.pb": "x", "m/fingerprint.pb": "x", "m/variables/variables.index": "x"},
            {"m/saved_model.pb": SCANNED},
        ),
        ({"a.keras": "x", "a.tflite": "x", "a.h5": "x"}, {"a.keras": SCANNED, "a.tflite": SCANNED, "a.h5": OTHER}),
        ({"a.lite": "\0\0\0\0TFL3"}, {"a.lite": SCANNED}),
    ],
)
def test_models_that_can_be_exported_are_scanned_and_hide_no_other(listed, files, expected):
    assert listed(files) == expected


def test_a_broken_link_is_an_error(listed):
    found = listed({"m/1/model.onnx": MODEL, "m/2": Path("gone"), "m/3": Path("3")})
    assert found == {"m/1/model.onnx": SCANNED, "m/2": "unreadable", "m/3": "unreadable"}


@pytest.mark.parametrize("store", ["archive", "m/0old", "zoo"])
def test_a_link_into_an_excluded_folder_is_followed(listed, tmp_path, store):
    files = {f"{store}/v2/model.onnx": MODEL, "m/2": tmp_path / store / "v2"}
    assert listed(files, [f"{store}/*"]) == {"m/2/model.onnx": SCANNED}
    assert len(listed({})) == 1


def test_one_folder_under_two_configurations_is_listed_twice(listed):
    files = {"a/1/model.onnx": MODEL, "a/config.pbtxt": "", "b/1": Path("../a/1"), "b/config.pbtxt": ""}
    assert listed(files) == {"a/1/model.onnx": SCANNED, "b/1/model.onnx": SCANNED}
