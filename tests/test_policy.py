"""Finding models, the policy file and the cache. Each run here scans at most one model, in this process."""

import json
import os

import onnx
import pytest
from PIL import Image

from tests import graphs
from tests.conftest import ROOT
from tests.test_command import call
from univbd_onnx.batch import policy
from univbd_onnx.batch.cache import Cache, tool_digest
from univbd_onnx.batch.task import Task
from univbd_onnx.cli.arguments import parse
from univbd_onnx.core.errors import ScanError
from univbd_onnx.core.options import SETTINGS, Options
from univbd_onnx.files.digests import digest_of, model_digest


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def write(path, content="junk"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content.SerializeToString())
    return path


def scanned(*arguments):
    status = call("scan", *arguments, "--range", 0, 1, "-o", "out.json")
    with open("out.json") as file:  # noqa: PTH123
        return status, json.load(file)["models"]


def test_layouts_links_and_other_formats(here, monkeypatch):
    monkeypatch.setattr(
        "univbd_onnx.batch.run.in_workers", lambda tasks, *_: enumerate(task.perform() for task in tasks)
    )
    for name in (
        "triton/a/1/model.onnx/model.onnx", "triton/b/1/model.plan", "hub/onnx/model.onnx", "hub/model.safetensors",
        "mlflow/model.onnx", "mlflow/MLmodel", "mlflow/weights.bin", "mlflow/._model.onnx", ".git/old.onnx",
    ):  # fmt: skip
        write(here / "all" / name)
    write(here / "elsewhere/linked.onnx")
    (here / "all/link").symlink_to(here / "elsewhere")
    (here / "all/loop").symlink_to(here / "all")
    (here / "all/gone.onnx").symlink_to(here / "nowhere")
    (here / "empty").mkdir()
    _, models = scanned("all", "all/mlflow/model.onnx", "empty")
    assert [(model["path"], model["reason"]["code"]) for model in models] == [
        ("all/gone.onnx", "unreadable"),
        ("all/hub/onnx/model.onnx", "not_onnx"),
        ("all/link/linked.onnx", "not_onnx"),
        ("all/mlflow/model.onnx", "not_onnx"),
        ("all/triton/a/1/model.onnx/model.onnx", "not_onnx"),
        ("all/triton/b/1/model.plan", "other_format"),
        ("empty", "no_model"),
    ]
    assert "all/hub/model.safetensors" in models[1]["notes"][0]


def test_a_model_in_another_format_does_not_pass_unless_it_is_excluded(here):
    write(here / "m/good.onnx", graphs.dense())
    write(here / "m/other.pt")
    assert call("scan", "m/other.pt") == 2
    assert scanned("m", "--config", write(here / "p.toml", 'exclude = ["*.onnx"]'))[0] == 3
    assert scanned("m", "--config", write(here / "p.toml", 'exclude = ["*.pt"]'))[0] == 0


@pytest.mark.parametrize(("expires", "status"), [("2999-01-01", 0), ('"2999-01-01"', 0), ("2020-01-01", 1)])
def test_a_waiver_changes_the_status_and_never_the_verdict(here, expires, status):
    model = write(here / "m/model.onnx", graphs.backdoored())
    file = write(
        here / "m/policy.toml", f'[[waiver]]\ndigest = "{model_digest(model)}"\nreason = "ours"\nexpires = {expires}'
    )
    found, [result] = scanned("m", "--config", file)
    assert (found, result["verdict"], result["waiver"]["expired"]) == (status, "suspected", bool(status))
    assert scanned("m")[0] == 1  # a policy beside the model is not read
    write(model, graphs.backdoored(target=4))
    assert scanned("m", "--config", file)[0] == 1


def test_flags_outrank_overrides_which_outrank_settings(here):
    text = '\ufeffalpha = 0.01\r\nrange = [0, 255]\r\nimages = "clean"\r\n[[override]]\r\nmatch = "signs/**/*.onnx"\r\n'
    read = policy.read_policy(write(here / "conf/p.toml", text + "mean = [0.5]\r\nstd = [0.5]\r\nalpha = 0.1"))
    assert read.options("designs/a.onnx", {}) == Options(alpha=0.01, range=[0, 255], images=here / "conf/clean")
    chosen = read.options("/repo/signs/a.onnx", {"alpha": 0.2})
    assert (chosen.alpha, chosen.range, chosen.mean) == (0.2, None, [0.5])
    assert policy.read_policy(ROOT / "recipes/policy.toml").jobs == 2


@pytest.mark.parametrize(
    ("text", "word"),
    [
        ("alhpa = 0.1", "alhpa"), ("alpha = 2", "alpha"), ('alpha = "low"', "alpha"),
        ("jobs = 0", "jobs"), ("[", "line"),
        ('[[override]]\nmatch = "*"\ntimeout = 3', "timeout"), ('[[override]]\nmatch = "x"\nmean = [0.5]', "std"),
        (f'[[waiver]]\ndigest = "sha256:{"0" * 64}"\nreason = "r"', "expires"),
        (f'[[waiver]]\ndigest = "sha256:{"0" * 64}"\nreason = " "\nexpires = 2999-01-01', "reason"),
        ('[[waiver]]\ndigest = "abc"\nreason = "r"\nexpires = 2999-01-01', "digest"),
    ],
)  # fmt: skip
def test_a_bad_policy_is_an_error_that_names_the_cause(here, capsys, text, word):
    assert call("scan", "x.onnx", "--config", write(here / "p.toml", text + "\n")) == 2
    assert word in capsys.readouterr().err


def test_the_key_follows_all_that_decides_a_result_and_nothing_else(here, monkeypatch):
    model = here / "repo/1/model.onnx"
    model.parent.mkdir(parents=True)
    onnx.save(graphs.dense(), model, save_as_external_data=True, location="weights")
    (here / "clean").mkdir()
    write(here / "labels.txt")
    settings, keys = {"images": here / "clean", "labels": here / "labels.txt"}, []
    for change in (
        lambda: write(here / "repo/1/weights"),
        lambda: write(here / "repo/config.pbtxt", 'label_filename: "names.txt"'),
        lambda: write(here / "repo/names.txt"),
        lambda: write(here / "repo/1/preprocessor_config.json", "{}"),
        lambda: write(here / "labels.txt", "other"),
        lambda: Image.new("L", (8, 8), 1).save(here / "clean/a.png"),
        lambda: Image.new("L", (8, 8), 2).save(here / "clean/a.png"),
        lambda: settings.update(alpha=0.01),
        lambda: monkeypatch.setattr("univbd_onnx.batch.cache.tool_digest", lambda: "next"),
        lambda: None,
    ):
        keys.append(Cache(here / "cache").key(Task("m", model, Options(**settings))))
        change()
    assert len(set(keys)) == len(keys)
    os.rename(here / "repo", here / "moved")  # noqa: PTH104
    assert Cache(here / "cache").key(Task("other", here / "moved/1/model.onnx", Options(**settings))) == keys[-1]


def test_a_new_onnxruntime_is_a_new_key(here, monkeypatch):
    before = tool_digest.__wrapped__()
    write(here / "onnxruntime-99.dist-info/METADATA", "Name: onnxruntime\nVersion: 99\n")
    monkeypatch.syspath_prepend(here)
    assert tool_digest.__wrapped__() != before


def test_a_refusal_by_the_runtime_is_not_kept(here):
    cache, task = Cache(here / "cache"), Task("m", write(here / "m.onnx"), Options())
    for code, kept in (("runtime_refused", False), ("not_onnx", True)):
        cache.put(cache.key(task), task.failed(ScanError(code, "", "")))
        assert bool(cache.get(cache.key(task))) == kept


def test_another_format_is_waived_by_the_digest_of_its_file(here):
    file = write(here / "m/a.pt", "map_location")
    waiver = f'[[waiver]]\ndigest = "{digest_of([file])}"\nreason = "r"\nexpires = 2999-01-01'
    assert scanned("m", "--config", write(here / "p.toml", waiver))[0] == 0


def test_every_setting_means_the_same_as_a_flag_and_in_a_policy(here):
    values = {"bgr": True, "shape": [3, 8, 8], "mean": [0.5], "std": [0.25], "layout": "NHWC", "seed": 3, "alpha": 0.1}
    values |= {"output_name": "y", "effort": "thorough", "device": "cpu", "method": "ensemble"}
    text = "".join(f"{name} = {json.dumps(value)}\n" for name, value in values.items())
    flags = "--bgr --shape 3 8 8 --mean .5 --std .25 --layout NHWC --seed 3 --alpha .1 --output-name y"
    args = parse(f"scan m {flags} --effort thorough --device cpu --method ensemble".split())
    assert {name: value for name in SETTINGS if (value := getattr(args, name)) is not None} == values
    read = policy.read_policy(write(here / "p.toml", text + 'labels = ["a", "b"]'))
    assert read.options("m", {}) == Options(**values, labels=["a", "b"])


def test_a_kept_result_is_the_same_and_a_damaged_one_is_a_miss(here):
    onnx.save(graphs.backdoored(), "m.onnx", save_as_external_data=True, location="weights")
    [first], (status, [second]) = scanned("m.onnx", "--cache-dir", "c")[1], scanned("m.onnx", "--cache-dir", "c")
    assert (status, second) == (1, first | {"cached": True})
    [entry] = (here / "c").iterdir()
    for damage in (
        lambda text: text.replace('"suspected"', '"not_detected"'),
        lambda text: text[:99],
        lambda _: "\xff",
    ):
        entry.write_text(damage(entry.read_text()))
        status, [again] = scanned("m.onnx", "--cache-dir", "c")
        assert (status, again["cached"]) == (1, False)
