"""timm and transformers models, torch modules and pickles, and what all exports share."""

import json
import pickle
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from tests import graphs
from tests.exporter import Exporter
from tests.test_command import call
from univbd_onnx import inspect, scan
from univbd_onnx.batch.parcel import Parcel
from univbd_onnx.batch.task import Task
from univbd_onnx.core.errors import ScanError
from univbd_onnx.core.options import Options
from univbd_onnx.export.comparison import largest_error
from univbd_onnx.export.trial import try_model
from univbd_onnx.files.digests import digest_of

timm, transformers = pytest.importorskip("timm"), pytest.importorskip("transformers")
NAMES = ["cat", "dog", "fox", "owl", "none of these"]


@pytest.fixture(scope="module")
def exporter():
    with Exporter("tests.exporter") as running:
        yield running


@pytest.fixture
def exports(exporter, monkeypatch):
    """The exports that a test has asked for."""
    requests = []
    monkeypatch.setattr("univbd_onnx.export.process.run_child", lambda each: requests.append(exporter(each)))
    return requests


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    top = tmp_path_factory.mktemp("saved")
    torch.manual_seed(0)
    settings = {"layers": [1, 1, 1, 1], "channels": [8, 8, 8, 8], "stem_width": 8, "stem_type": "deep"}
    stated = {"input_size": (3, 64, 64), "mean": (0.5,) * 3, "std": (0.25,) * 3}
    model = timm.create_model("resnet18", num_classes=5, pretrained_cfg_overlay=stated, **settings)
    timm.models.save_for_hf(model, top / "timm", {"label_names": NAMES}, settings, safe_serialization=True)

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTConfig(**sizes, image_size=16, patch_size=8, id2label=dict(enumerate(NAMES)))
    config.initializer_range = 0.3
    transformers.ViTForImageClassification(config).half().save_pretrained(top / "vit", max_shard_size="6KB")
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(top / "vit")
    return top


def altered(folder, into, **changes):
    shutil.copytree(folder, into)
    (into / "config.json").write_text(json.dumps(json.loads((into / "config.json").read_text()) | changes))
    return into


class Payload:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return Path.touch, (self.marker,)


def test_a_folder_is_scanned_by_a_worker_with_its_own_preprocessing_and_labels(saved, tmp_path, monkeypatch):
    shutil.copytree(saved / "timm", tmp_path / "m")
    monkeypatch.chdir(tmp_path)
    Path("m/pytorch_model.bin").write_bytes(pickle.dumps(Payload(tmp_path / "marker")))
    for cached in (False, True):
        call("scan", "m", "--jobs", 1, "--cache-dir", "cache", "-o", "r.json")
        [result] = json.loads(Path("r.json").read_text())["models"]
        assert (result["path"], result["cached"], result["export"]["format"]) == ("m/model.safetensors", cached, "timm")
    assert result["digest"] == digest_of([Path("m/model.safetensors"), Path("m/config.json")])
    assert [each["label"] for each in result["classes"]] == NAMES
    assert (result["input"]["shape"], result["input"]["lower"]) == ([3, 64, 64], [-2] * 3)
    assert result["export"]["max_error"] < 1e-4
    assert "m/pytorch_model.bin" in result["notes"][-1]
    assert not Path("marker").exists()


def test_a_sharded_transformers_model_is_exported_once_and_travels_to_a_cluster(saved, exports, tmp_path):
    assert len(list((saved / "vit").glob("*.safetensors"))) > 1
    result = scan(saved / "vit")
    assert result.passes, result.reason
    assert (result.export.format, result.input.shape, result.input.lower) == ("transformers", [3, 16, 16], [-1] * 3)
    assert [each.label for each in result.classes] == NAMES
    task = Task(result.path, saved / "vit/model.safetensors.index.json", Options())
    sent = Parcel.of(task).unpacked(tmp_path, {}).perform()
    assert (sent.digest, sent.export, sent.classes) == (result.digest, result.export, result.classes)
    assert len(exports) == 1


def test_a_damaged_export_is_made_again_and_no_cache_is_needed(saved, exports, tmp_path, monkeypatch):
    monkeypatch.setenv("UNIVBD_ONNX_EXPORTS", str(tmp_path / "cache"))
    first = inspect(saved / "timm")
    [file] = tmp_path.glob("cache/*/model.onnx")
    onnx.save(graphs.dense(), file)
    assert (inspect(saved / "timm").classes, len(exports)) == (first.classes, 2)
    monkeypatch.setenv("UNIVBD_ONNX_EXPORTS", str(file / "cannot be made"))
    assert inspect(saved / "timm").classes == first.classes


def test_a_timm_model_that_transformers_saved(exports, tmp_path):
    settings = {"embed_dim": 8, "depth": 1, "num_heads": 1, "img_size": 32}
    config = transformers.TimmWrapperConfig(architecture="test_vit", model_args=settings, num_labels=5)
    transformers.TimmWrapperForImageClassification(config).save_pretrained(tmp_path)
    result = inspect(tmp_path, shape=(3, 32, 32), range=(0, 1))
    assert (result.export and result.export.format, len(result.classes)) == ("timm", 5), result.reason


def test_a_multi_label_model_keeps_its_sigmoid(saved, exports, tmp_path):
    assert (
        inspect(altered(saved / "vit", tmp_path / "m", problem_type="multi_label_classification")).output == "sigmoid"
    )


@pytest.mark.parametrize(
    ("model", "changes", "code", "words"),
    [
        ("vit", {"auto_map": {"AutoModelForImageClassification": "own.Model"}}, "model_has_code", "auto_map"),
        ("vit", {"quantization_config": {"quant_method": "fp8"}}, "model_has_code", "quantization_config"),
        ("vit", {"architectures": ["OwnForImageClassification"]}, "export_failed", "OwnForImageClassification"),
        ("vit", {"model_type": "deit"}, "export_failed", "cannot build"),
        ("vit", {"num_hidden_layers": 2}, "export_failed", "are missing"),
        ("vit", {"num_hidden_layers": 0}, "export_failed", "belong to no layer"),
        ("vit", {"problem_type": "regression"}, "not_a_classifier", "regressor"),
        ("timm", {"architecture": "local-dir:."}, "export_failed", "local-dir"),
        ("timm", {"model_args": {"checkpoint_path": "pytorch_model.bin"}}, "export_failed", "size mismatch"),
        ("timm", {"model_args": {"pretrained": True}}, "export_failed", "size mismatch"),
        ("timm", {"num_classes": 6}, "export_failed", "size mismatch"),
        ("timm", {"pretrained_cfg": {}}, "shape_needed", "size"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_configuration_cannot_run_code_or_leave_weights_out(
    saved, exports, tmp_path, monkeypatch, model, changes, code, words
):
    monkeypatch.chdir(altered(saved / model, tmp_path / "m", **changes))
    Path("own.py").write_text(f"open({str(tmp_path / 'marker')!r}, 'w')")
    Path("pytorch_model.bin").write_bytes(pickle.dumps(Payload(tmp_path / "marker")))
    result = inspect(".")
    assert (result.reason.code, bool(result.digest)) == (code, True)
    assert words in result.reason.message
    assert not (tmp_path / "marker").exists()


def test_kernels_and_other_weights_that_a_configuration_names_are_not_loaded(saved, exports, tmp_path):
    kernels = dict.fromkeys(("attn_implementation", "_attn_implementation", "_attn_implementation_internal"), "a/b")
    folder = altered(saved / "vit", tmp_path / "m", **kernels, transformers_weights="adapter_model.bin")
    (folder / "adapter_model.bin").write_bytes(pickle.dumps(Payload(tmp_path / "marker")))
    assert inspect(folder).cross_check.passed
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize(("shard", "code"), [("../a.safetensors", "external_data_outside"), ("a.bin", "bad_config")])
def test_shards_must_be_safetensors_in_the_models_folder(saved, tmp_path, shard, code):
    folder = altered(saved / "vit", tmp_path / "m")
    (folder / shard).touch()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": shard}}))
    assert inspect(folder).reason.code == code


@pytest.mark.parametrize("name", ["m.pt", "m.pkl", "pytorch_model.bin"])
def test_a_pickle_gets_a_snippet_and_is_never_opened(tmp_path, name):
    payload, path = Payload(tmp_path / "marker"), tmp_path / name
    path.write_bytes(pickle.dumps(payload)) if name == "m.pkl" else torch.save(payload, path)
    assert call("scan", tmp_path, "-o", tmp_path / "r.json") == 3
    [listed] = json.loads((tmp_path / "r.json").read_text())["models"]
    for hint in (listed["reason"]["hint"], scan(path).reason.hint):
        assert "torch.onnx.export(" in hint
        assert "modelscan" in hint
    assert not (tmp_path / "marker").exists()


def test_a_git_lfs_pointer_is_named(saved, tmp_path):
    (altered(saved / "timm", tmp_path / "m") / "model.safetensors").write_text("version https://git-lfs.github.com")
    assert "git lfs pull" in inspect(tmp_path / "m").reason.hint


@pytest.mark.parametrize(("module", "extra"), [("timm", "export"), ("tensorflow", "tensorflow")])
def test_a_missing_extra_is_named_and_can_be_waived(saved, tmp_path, monkeypatch, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.chdir(tmp_path)
    Path("m.keras").touch()
    path = saved / "timm" if module == "timm" else "m.keras"
    assert call("scan", path, "--cache-dir", "cache", "-o", "r.json") == 2
    [result] = json.loads(Path("r.json").read_text())["models"]
    assert f"pip install 'univbd-onnx[{extra}]'" in result["reason"]["hint"]
    assert not list(Path("cache").iterdir())
    Path("p.toml").write_text(f'[[waiver]]\ndigest = "{result["digest"]}"\nreason = "r"\nexpires = 2999-01-01')
    assert call("scan", path, "--config", "p.toml") == 0


@pytest.mark.parametrize("softmax", [False, True])
def test_an_export_that_differs_is_refused_even_behind_a_confident_softmax(tmp_path, softmax):
    weights, bias = 1e-4 * graphs.dense_weights(), 30 * np.eye(10, dtype="f")[0]
    ending = f"b = Add(z, bias)\n y = {'Softmax' if softmax else 'Identity'}(b)"
    onnx.save(graphs.dense(after=ending, w=weights, bias=bias), tmp_path / "m.onnx")

    def trial(shift):
        def run(pixels):
            logits = torch.tensor(pixels.reshape(1, -1) @ weights + bias + shift * np.eye(10)[1])
            return [(logits.softmax(1) if softmax else logits).numpy()]

        return try_model(run, (1, 3, 8, 8), np.float32)

    assert largest_error(tmp_path / "m.onnx", trial(0)) < 1e-5
    with pytest.raises(ScanError, match="differ by"):
        largest_error(tmp_path / "m.onnx", trial(1))


def backdoored_module():
    module = nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(192, 10, bias=False, dtype=torch.float64))
    module[2].weight.data[:] = torch.tensor(onnx.numpy_helper.to_array(graphs.backdoored().graph.initializer[0]).T)
    return module


def test_a_torch_module_is_scanned_and_left_as_it_was():
    module, settings = backdoored_module(), {"shape": (3, 8, 8), "range": (0, 1)}
    result = scan(module, **settings)
    assert (result.verdict, result.flagged, result.path, result.export.format) == ("suspected", [3], None, "torch")
    assert (module.training, module[2].weight.dtype) == (True, torch.float64)
    with torch.inference_mode(), torch.autocast("cpu"):
        assert replace(scan(module, **settings), seconds=0) == replace(result, seconds=0)
    module[2].weight.data[0, 0] += 1
    assert inspect(module, **settings).digest != result.digest
    with pytest.raises(ValueError, match="shape"):
        scan(module)


class Wrapped(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.inner, self.call = backdoored_module(), forward

    def forward(self, pixels):
        return self.call(self.inner(pixels), pixels)


def test_every_output_of_a_module_is_scanned():
    module = Wrapped(lambda logits, _: {"logits": logits, "aux_logits": -logits, "loss": None})
    result = inspect(module, shape=(3, 8, 8), range=(0, 1))
    assert {result.output_name, *(each.name for each in result.other_outputs)} == {"logits", "aux_logits"}


def test_a_python_branch_on_the_pixels_is_not_dropped():
    module = Wrapped(lambda logits, pixels: logits.flip(1) if pixels[0, 0, 0, 0] == 1 else logits)
    result = scan(module, shape=(3, 8, 8))
    assert (result.verdict, result.reason.code) == ("error", "export_failed")
