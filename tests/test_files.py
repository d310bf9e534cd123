"""Files that are damaged, too large or not models, and external weights."""

import hashlib
import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest

from tests import graphs
from tests.conftest import ROOT, SHARED, needs_shared
from univbd_onnx import inspect, scan


def failure(model, **settings):
    result = scan(model, **settings)
    assert result.verdict == "error"
    assert result.reason.hint
    return result.reason


def save_external(folder):
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(graphs.dense(), folder / "model.onnx", save_as_external_data=True, location="weights.bin")
    return folder / "model.onnx"


def relocate(path, location):
    proto = onnx.load(path, load_external_data=False)
    proto.graph.initializer[0].external_data[0].value = location
    path.write_bytes(proto.SerializeToString())


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS"),
        (b"PK\x03\x04\x00\x00model/data.pkl", "checkpoint"),
        (pickle.dumps({"weight": 1}), "pickle"),
        (b"\x1c\x00\x00\x00TFL3\x00", "TFLite"),
        (b"<!DOCTYPE html>", "web page"),
        (graphs.dense().SerializeToString()[:2000], "truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_named_for_what_they_are(tmp_path, content, words):
    (tmp_path / "model.onnx").write_bytes(content)
    assert words in failure(tmp_path / "model.onnx").message


def test_a_missing_file(tmp_path):
    assert failure(tmp_path / "none.onnx").code == "unreadable"


def test_damaged_bytes_never_pass_as_an_internal_error(tmp_path):
    content = graphs.dense("h = Relu(x)", "y = Softmax<axis=1>(z)", w=graphs.dense_weights(5)).SerializeToString()
    rng, codes = np.random.default_rng(0), set()
    for _ in range(150):
        damaged = bytearray(content)
        damaged[rng.integers(-140, 160)] = rng.integers(128)
        (tmp_path / "model.onnx").write_bytes(damaged)
        reason = inspect(tmp_path / "model.onnx", range=(0, 1)).reason
        assert reason is None or reason.code != "internal_error", reason.message
        codes.add(reason and reason.code)
    assert {"not_onnx", "invalid_model"} <= codes


def test_the_digest_covers_external_weights(tmp_path):
    onnx.save(graphs.dense(), tmp_path / "one.onnx")
    assert inspect(tmp_path / "one.onnx").digest[7:] == hashlib.sha256((tmp_path / "one.onnx").read_bytes()).hexdigest()
    path = save_external(tmp_path)
    before = inspect(path)
    (tmp_path / "weights.bin").write_bytes(graphs.dense_weights(seed=1).tobytes())
    assert before.cross_check.passed
    assert inspect(path).digest != before.digest


def test_nothing_is_written_beside_the_model_or_changed_in_it(tmp_path):
    path, proto = save_external(tmp_path), graphs.dense(after="y = Softmax(z)")
    before, content = tmp_path.stat().st_mtime_ns, proto.SerializeToString()
    assert scan(path, range=(0, 1)).cross_check.passed
    assert scan(proto, range=(0, 1)).cross_check.passed
    assert (tmp_path.stat().st_mtime_ns, proto.SerializeToString()) == (before, content)


def test_small_external_tensors_and_constants_load(tmp_path):
    proto = graphs.dense("s = Constant<value=int64[2] {0, -1}>()\n h = Reshape(x, s)", "y = Add(z, b)", b=np.ones(10))
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, all_tensors_to_one_file=False, size_threshold=0)
    assert inspect(tmp_path / "m.onnx").cross_check.passed


def test_missing_and_short_weights(tmp_path):
    path = save_external(tmp_path)
    assert failure(onnx.load(path, load_external_data=False)).code == "external_data_missing"
    (tmp_path / "weights.bin").write_bytes(b"1234")
    assert failure(path).code == "external_data_short"
    (tmp_path / "weights.bin").unlink()
    assert "weights.bin is missing" in failure(path).message


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_weights_outside_the_folder_are_refused(tmp_path, way):
    path = save_external(tmp_path / "inside")
    outside = (tmp_path / "inside/weights.bin").rename(tmp_path / "weights.bin")
    if way == "link":
        (tmp_path / "inside/weights.bin").symlink_to(outside)
    else:
        relocate(path, "../weights.bin" if way == "parent" else str(outside))
    assert failure(path).code == "external_data_outside"


def test_the_links_of_a_hugging_face_cache_work(tmp_path):
    snapshot = save_external(tmp_path / "snapshots/abc/onnx").parent
    (tmp_path / "blobs").mkdir()
    for number, path in enumerate(list(snapshot.iterdir())):
        path.rename(tmp_path / f"blobs/{number}")
        path.symlink_to(f"../../../blobs/{number}")
    assert inspect(snapshot / "model.onnx").cross_check.passed


@pytest.mark.parametrize("shared", [["model.onnx", "weights.bin"], ["weights.bin"], ["model.onnx"]])
def test_the_shared_blobs_of_a_hugging_face_cache_work(tmp_path, shared):
    repository = tmp_path / "models--a--b"
    model = save_external(repository / "snapshots/abc/onnx")
    (repository / "blobs").mkdir()
    for path in list(model.parent.iterdir()):
        name = hashlib.sha256(path.read_bytes()).hexdigest()
        blob = path.rename(repository / "blobs" / name)
        path.symlink_to(f"../../../blobs/{name}")
        if path.name in shared:
            (tmp_path / "blobs" / name[:2]).mkdir(parents=True)
            blob.symlink_to(blob.rename(tmp_path / "blobs" / name[:2] / name))
    assert inspect(model, range=(0, 1)).cross_check.passed
    (weights := model.with_name("weights.bin")).unlink()
    (tmp_path / "token").write_bytes(bytes(9999))
    weights.symlink_to(tmp_path / "token")
    assert failure(model).code == "external_data_outside"


def nested_functions(depth):
    head = '<domain: "local", opset_import: ["": 17, "local": 1]>'
    levels = [f"{head} F{n} (a) => (c) {{ b = local.F{n + 1}(a)\n c = local.F{n + 1}(b) }}" for n in range(depth)]
    return graphs.dense(
        "h = local.F0(x)", functions="\n".join([*levels, f"{head} F{depth} (a) => (c) {{ c = Relu(a) }}"])
    )


ADD_PEAK = "peak = ReduceMax<keepdims=0>(big)\n y = Add(z, peak)"
OVERSIZED = {
    "input": graphs.dense(takes="float[N,3,50000,50000] x"),
    "constant": graphs.dense(after=f"big = ConstantOfShape(size)\n {ADD_PEAK}", size=[50000, 50000]),
    "range": graphs.dense(after=f"big = Range(a, b, c)\n {ADD_PEAK}", a=0.0, b=3e9, c=1.0),
    "resize": graphs.dense(after=f"big = Resize(x, , scales)\n {ADD_PEAK}", scales=[1.0, 1, 5000, 5000]),
    "padding": graphs.dense("h = MaxPool<kernel_shape=[1,1], pads=[0,0,39992,39992], strides=[5000,5000]>(x)"),
    "nodes": nested_functions(40),
}


def test_oversized_models_are_refused_under_a_memory_cap(tmp_path):
    """Each would need over 10 GB. The process may take 1 GB more than it has after its imports."""
    for name, proto in OVERSIZED.items():
        onnx.save(proto, tmp_path / f"{name}.onnx")
    script = """if True:
        import psutil, resource, sys, univbd_onnx.commands.scan
        resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 2**30,) * 2)
        print(*(univbd_onnx.scan(path, device="cpu").reason.code for path in sys.argv[1:]))"""
    if sys.platform != "linux":
        pytest.skip("needs Linux's RLIMIT_DATA")
    done = subprocess.run([sys.executable, "-c", script, *tmp_path.iterdir()], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.split() == ["too_large"] * len(OVERSIZED), done.stderr


def test_local_functions_are_inlined():
    assert inspect(nested_functions(2)).cross_check.passed


@needs_shared
@pytest.mark.parametrize(
    ("name", "words"),
    {
        "detector_raw": "detector",
        "empty": "empty",
        "ext_missing": "gone.data",
        "ext_short": "truncated",
        "future_opset": "opset 99",
        "huge_constant": "limit",
        "huge_input": "limit",
        "lfs_pointer": "Git LFS",
        "nan_weights": "fc.weight holds NaN",
        "renamed_pt": "PyTorch checkpoint",
        "segmenter": "segmenter",
        "text_model": "text model",
        "truncated": "truncated",
    }.items(),
)
def test_the_bad_corpus(name, words):
    assert words in failure(SHARED / f"bad/{name}.onnx").message
