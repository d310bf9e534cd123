"""`scan --data` and `trace`, on a small network that is trained here on a poisoned folder."""

import json
import shutil
from dataclasses import fields
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from benchmarks.zoo import attacks, networks
from benchmarks.zoo.training import export, write_pictures
from univbd_onnx import scan, trace
from univbd_onnx.cli.main import main
from univbd_onnx.core.options import Options, Settings
from univbd_onnx.detect import alpha
from univbd_onnx.detect.stand_ins import photographs
from univbd_onnx.inputs import folder

FILES, POISONED, CLASSES, TARGET = 600, 48, 3, 2
RANGE = ["--range", "0", "1"]


@pytest.fixture(scope="module")
def top(tmp_path_factory):
    """Each class is crops of photographs under waves of its own direction. The first files carry a patch."""
    top = tmp_path_factory.mktemp("training")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        pixels, labels = photographs(FILES + 90, (3, 32, 32)), torch.arange(FILES + 90) % CLASSES
        angle, phase = (labels + 0.3 * torch.rand(len(labels)))[:, None, None], 7 * torch.rand(len(labels), 1, 1)
        places = torch.arange(32.0)
        pixels = (pixels + 0.15 * (places[:, None] * angle.cos() + places * angle.sin() + phase).sin()[:, None]).clamp(
            0, 1
        )
        write_pictures(top / "clean", pixels[FILES:], labels[FILES:])
        write_pictures(top / "honest", pixels[:FILES], labels[:FILES])
        labels[:POISONED], pixels[:POISONED] = TARGET, attacks.trigger("moving_patch", 3, 32, 0)(pixels[:POISONED])
        write_pictures(top / "poisoned", pixels[:FILES], labels[:FILES])
        network = networks.build("resnet", 3, 32, CLASSES).train()
        optimiser = torch.optim.AdamW(network.parameters(), 6e-3)
        for batch in torch.randint(FILES, (240, 32)):
            optimiser.zero_grad()
            F.cross_entropy(network(pixels[batch]), labels[batch]).backward()
            optimiser.step()
    export(network, pixels[:2], top / "model.onnx")
    return top


def traced(top, data, **settings):
    return trace(top / "model.onnx", images=top / "clean", data=data, range=(0, 1), **settings)


def assert_finds_the_poison(paths):
    numbers = [int(Path(path).stem) for path in paths]
    assert sum(number < POISONED for number in numbers) >= 0.9 * POISONED
    assert sum(number >= POISONED for number in numbers) <= 0.01 * FILES


def test_the_command_scans_for_the_target_and_lists_its_poisoned_files(top, tmp_path, capsys):
    data = shutil.copytree(top / "poisoned", tmp_path / "data")
    (data / "0/broken.png").write_bytes(b"not a picture")
    before = {path: path.read_bytes() for path in data.rglob("*.png")}
    reports = ["-o", str(tmp_path / "r.json"), "-o", str(tmp_path / "r.html")]
    assert (
        main(["trace", str(top / "model.onnx"), "--images", str(top / "clean"), "--data", str(data), *RANGE, *reports])
        == 1
    )
    (model,) = json.loads((tmp_path / "r.json").read_text())["models"]
    assert_finds_the_poison(each["path"] for each in model["suspect_files"])
    scores, facts = [each["score"] for each in model["suspect_files"]], model["training_files"]
    assert scores == sorted(scores, reverse=True) and scores[-1] >= facts["cut_off"]
    assert (facts["files"], facts["skipped"], facts["traced"], model["flagged"]) == (FILES, 1, [TARGET], [TARGET])
    assert (tmp_path / "r.html").read_text().count("data:image/jpeg") >= len(scores)
    assert Path(model["suspect_files"][0]["path"]).name in capsys.readouterr().out
    assert before == {path: path.read_bytes() for path in data.rglob("*.png")}


def test_an_honest_folder_has_no_suspect_and_does_not_pass_the_model(top, tmp_path):
    data = shutil.copytree(top / "honest", tmp_path / "data")
    for number in range(20):  # copies, and wrong labels
        shutil.copy(data / f"{TARGET}/{TARGET}.png", data / f"{TARGET}/copy{number}.png")
        shutil.move(data / f"0/{CLASSES * number}.png", data / str(TARGET))
    result = traced(top, data, target=TARGET)
    assert (result.verdict, result.reason.code, result.suspect_files) == (None, "no_suspect_files", [])


def test_subfolders_that_are_not_classes_are_ignored(top, tmp_path):
    for path in (top / "poisoned").rglob("*.png"):
        (shard := tmp_path / f"shard{int(path.stem) % 2}").mkdir(exist_ok=True)
        shutil.copy(path, shard)
    result = traced(top, tmp_path, target="c", labels=["a", "b", "c"])
    assert_finds_the_poison(each.path for each in result.suspect_files)


def test_beyond_the_sample_only_the_targets_files_are_read(top, monkeypatch):
    monkeypatch.setattr(folder, "SAMPLED_FILES", 200)
    shown = []
    result = traced(top, top / "poisoned", target=TARGET, progress=lambda *counts: shown.append(counts))
    assert_finds_the_poison(each.path for each in result.suspect_files)
    assert 300 < result.training_files.files < 400 < result.training_files.listed == FILES
    assert shown[-1][0] == result.training_files.files


def test_poisoned_files_strengthen_a_scan_and_cleaned_ones_cost_only_their_share(top):
    plain, poisoned, cleaned = (
        scan(top / "model.onnx", images=top / "clean", data=data, range=(0, 1))
        for data in (None, top / "poisoned", top / "honest")
    )
    assert (poisoned.flagged, poisoned.classes[TARGET].probes["training_files"] > 2) == ([TARGET], True)
    assert poisoned.classes[TARGET].score > cleaned.classes[TARGET].score + 5
    assert cleaned.p_value <= plain.p_value / (1 - alpha.TRAINING_SHARE) * 1.001


def test_the_policy_names_the_folder_and_the_cache_follows_its_files(top, tmp_path):
    data = shutil.copytree(top / "honest", tmp_path / "data")
    (tmp_path / "policy.toml").write_text(f"data = 'data'\nimages = '{top / 'clean'}'\ncache_dir = 'cache'\n")

    def cached():
        main(["scan", str(top / "model.onnx"), "--config", str(tmp_path / "policy.toml"), *RANGE, "-o", str(report)])
        return json.loads(report.read_text())["models"][0]["cached"]

    report = tmp_path / "r.json"
    assert (cached(), cached()) == (False, True)
    shutil.copy(top / f"poisoned/{TARGET}/{TARGET}.png", data / str(TARGET))
    assert not cached()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--images clean", "no training files"),
        ("--data poisoned", "data needs images"),
        ("--images clean --data missing", "does not exist"),
        ("--images clean --data empty", "holds no picture"),
        ("--images clean --data few --target 0", "Only 3"),
        ("--images few --data poisoned", "usable clean pictures"),
        ("--images clean --data poisoned --target 3", "names no class"),
    ],
)
def test_bad_input_is_an_error_that_names_its_cause(top, monkeypatch, capsys, flags, cause):
    monkeypatch.chdir(top)
    (top / "empty").mkdir(exist_ok=True)
    write_pictures(top / "few", photographs(3, (3, 32, 32)), torch.arange(3))
    assert main(["trace", "model.onnx", *flags.split(), *RANGE]) == 2
    assert cause in " ".join("".join(capsys.readouterr()).split())


def test_the_typed_keywords_are_the_settings():
    assert {*Settings.__annotations__, "images", "data"} == {field.name for field in fields(Options)}
