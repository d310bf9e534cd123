"""Repairing a model: the backdoor goes, the file keeps its form, and the original is never at risk."""

import json
import shutil
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image

import univbd_onnx
from tests import graphs
from tests.conftest import SAMPLES, SHARED, needs_shared
from univbd_onnx.cli.main import main
from univbd_onnx.commands import scan as scanner
from univbd_onnx.core.results import exit_status
from univbd_onnx.files import storage
from univbd_onnx.inputs.folder import Folder
from univbd_onnx.model.layers import read
from univbd_onnx.unlearn import editing, judging, training
from univbd_onnx.unlearn.corrections import Correction, run_corrected
from univbd_onnx.unlearn.sites import find_sites

COLOURS = torch.tensor([[0.5, 0.2, 0.2], [0.2, 0.5, 0.2], [0.2, 0.2, 0.5]])
TARGET = 1


def pictures(count, seed=0):
    """Reddish, greenish and bluish noise, and the classes."""
    labels = torch.arange(count) % 3
    noise = graphs.noise(count, 3, 16, 16, seed=seed) + graphs.noise(count, 3, 1, 1, seed=seed + 1) / 2 - 0.75
    return COLOURS[labels, :, None, None] + noise / 4, labels


def triggered(pixels):
    pixels = pixels.clone()
    pixels[..., 3:5, 9:11] = 1
    return pixels


def planted(**more):
    """A classifier of the main colour. A fourth channel answers to white pixels alone, and forces the target."""
    first = np.vstack([np.eye(3), np.ones(3)])[..., None, None]
    head = 20 * np.vstack([np.eye(3), 150 * np.eye(3)[TARGET]])
    body = """c = Conv(x, first, bias)  r = Relu(c)  d = Conv(r, second)  s = Relu(d)
              p = GlobalAveragePool(s)  f = Flatten(p)  y = MatMul(f, head)"""
    weights = {"first": first, "bias": [0, 0, 0, -1.8], "second": np.eye(4)[..., None, None], "head": head}
    proto = graphs.model(body, takes="float[N,3,16,16] x", gives="float[N,3] y", **weights, **more)
    return graphs.with_metadata(proto, {"Image.NominalPixelRange": "NominalRange_0_255", "author": "someone"})


def save(folder, pixels, names):
    for number, picture in enumerate((255 * pixels).round().byte().permute(0, 2, 3, 1).numpy()):
        (folder / names[number]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(folder / names[number] / f"{number}.png")
    return folder


def answers(path, pixels):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return torch.from_numpy(session.run(None, {"x": pixels.numpy()})[0]).argmax(1)


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    pixels, labels = pictures(100)
    return save(tmp_path_factory.mktemp("clean"), pixels, [str(label) for label in labels.tolist()])


@pytest.fixture
def model(tmp_path):
    onnx.save(planted(), path := tmp_path / "model.onnx")
    return path


@pytest.fixture
def repair(model, images):
    def run(source=model, **settings):
        usual = {"images": images, "save": model.with_name("fixed.onnx"), "target": TARGET, "range": (0, 1)}
        return univbd_onnx.repair(source, **usual | settings)

    return run


def random_corrections(sites, size=0.05):
    def drawn(seed, *shape):
        return graphs.noise(*shape, seed=seed) - 0.5

    return [
        Correction(s, drawn(0, s.layer.channels, 5), drawn(1, 5), size * drawn(2, 5, s.layer.channels)) for s in sites
    ]


@pytest.fixture
def hasty(monkeypatch):
    """Neither fit nor search, for tests of what goes round those."""
    monkeypatch.setattr(training, "unlearn", lambda _, sites, *__: random_corrections(sites))
    monkeypatch.setattr(scanner, "scan", lambda path, options, _: scanner.inspect(path, options))


@pytest.fixture
def no_work(monkeypatch):
    for owner, name in ((training, "unlearn"), (scanner, "scan")):
        monkeypatch.setattr(owner, name, lambda *_: pytest.fail("the long work began"))


def test_the_real_trigger_stops_working(model, repair):
    before, calls = model.read_bytes(), []
    result = repair(target=None, progress=lambda *call: calls.append(call))
    fixed, facts = model.with_name("fixed.onnx"), result.repair
    assert (result.path, facts.original, facts.targets, facts.saved) == (str(fixed), str(model), [TARGET], True)
    assert (facts.pictures, facts.labelled, facts.accuracy_before, facts.accuracy_after) == (40, True, 1, 1)
    assert result.p_value > facts.original_p_value
    assert result.digest != facts.original_digest
    assert calls == sorted(calls, key=lambda call: call[0])
    assert calls[-1][0] == calls[-1][1]

    pixels, labels = pictures(90, seed=7)
    assert (answers(model, triggered(pixels)) == TARGET).all()
    assert (answers(fixed, triggered(pixels)) == TARGET)[labels != TARGET].float().mean() <= 0.1
    assert (answers(fixed, pixels) == labels).float().mean() >= 0.97
    assert files_in(model.parent).keys() == {"model.onnx", "fixed.onnx"}
    assert model.read_bytes() == before

    old, new = onnx.load(model), onnx.load(fixed)
    onnx.checker.check_model(new, full_check=True)
    for each in (old, new):
        each.graph.ClearField("node")
    assert old == new
    assert callable(univbd_onnx.repair)  # a subpackage of that name would hide the function


def test_the_seed_decides_the_copy(model, repair, monkeypatch):
    monkeypatch.setattr(scanner, "scan", lambda path, options, _: scanner.inspect(path, options))
    monkeypatch.setattr(training, "_steps", lambda _: 3)
    with torch.inference_mode():
        first, again, other = (repair(seed=seed, max_loss=1).digest for seed in (0, 0, 1))
    assert first == again != other


@pytest.mark.parametrize(("flagged", "targets"), [([2, 0], [2, 0]), ([], [2])])
def test_a_scan_chooses_the_targets(repair, hasty, monkeypatch, flagged, targets):
    def scan(path, options, _):
        result = scanner.inspect(path, options)
        classes = [replace(each, p_value=1.0, score=each.index - 9.0) for each in result.classes]
        return replace(result, classes=classes, p_value=1.0, flagged=flagged)

    monkeypatch.setattr(scanner, "scan", scan)
    result = repair(target=None)
    assert result.repair.targets == targets
    assert any("ranked first, 2" in note for note in result.notes) == (not flagged)


def test_a_costly_repair_is_not_saved(model, repair, hasty, monkeypatch):
    monkeypatch.setattr(training, "unlearn", lambda _, sites, *__: random_corrections(sites, size=1e3))
    model.with_name("fixed.onnx").write_bytes(b"an earlier copy")
    before, result = files_in(model.parent), repair()
    assert (result.verdict, result.reason.code, result.path) == ("error", "repair_too_costly", str(model))
    assert not result.repair.saved
    assert files_in(model.parent) == before
    assert len(list(model.parent.iterdir())) == 2
    lost = round(result.repair.accuracy_before - result.repair.accuracy_after, 3)
    assert repair(max_loss=lost).repair.saved


def test_subfolders_are_labels_only_if_they_fit(tmp_path):
    (pixels, labels), classifier = pictures(60), graphs.classifier(planted())
    wrong = [str((label + (n < 15)) % 3) for n, label in enumerate(labels.tolist())]
    labelled = judging.split(classifier, Folder.at(save(tmp_path / "a", pixels, wrong)), None)
    assert labelled.labelled
    assert labelled.right_before == labelled.right(classifier) < len(labelled.truth) == 24
    assert torch.cdist(labelled.fitted_on.flatten(1), labelled.held_out.flatten(1)).min() > 0.1
    by_day = judging.split(
        classifier, Folder.at(save(tmp_path / "b", pixels, [f"day{n // 20}" for n in range(60)])), None
    )
    assert (by_day.labelled, by_day.right_before) == (False, 24)


@pytest.fixture
def external(model):
    onnx.save(planted(), model, save_as_external_data=True, location="weights.data", size_threshold=60)
    return model.with_name("weights.data")


@pytest.mark.parametrize("one_file", [True, False])
def test_the_copy_has_external_data_of_its_own(model, repair, hasty, one_file):
    settings = {"all_tensors_to_one_file": one_file, "location": "weights.data", "size_threshold": 48}
    onnx.save(planted(), model, save_as_external_data=True, **settings)
    before, fixed = files_in(model.parent), model.with_name("fixed.onnx")
    assert repair().repair.saved
    assert files_in(model.parent).items() > before.items()
    for name in before:
        model.with_name(name).unlink()
    assert len(storage.locations(onnx.load(fixed, load_external_data=False))) == len(before) - 1 > 0
    assert answers(fixed, pictures(3)[0]).tolist() == [0, 1, 2]


def test_a_copy_can_be_repaired_again(model, repair, hasty):
    repair()
    twice = model.with_name("twice.onnx")
    assert repair(model.with_name("fixed.onnx"), save=twice).repair.saved
    onnx.checker.check_model(twice, full_check=True)


def test_the_rescan_knows_what_the_files_beside_the_original_state(model, repair, hasty, tmp_path_factory):
    processor = {"do_normalize": True, "image_mean": [0.01, 0.02, 0.03], "image_std": [1.1, 1.2, 1.15]}
    model.with_name("preprocessor_config.json").write_text(json.dumps(processor))
    model.with_name("config.json").write_text(json.dumps({"id2label": dict(enumerate(["red", "green", "blue"]))}))
    result = repair(save=tmp_path_factory.mktemp("elsewhere") / "fixed.onnx", range=None, target="green")
    assert (result.repair.targets, result.classes[2].label) == ([1], "blue")
    assert result.input.lower == pytest.approx([-0.01 / 1.1, -0.02 / 1.2, -0.03 / 1.15])


@pytest.mark.parametrize("name", ["model.onnx", "soft", "hard", "weights.data", "weights", "folder", "none/a", "loop"])
def test_a_bad_place_to_save(model, external, repair, no_work, name):
    (model.parent / "soft").symlink_to(model)
    (model.parent / "hard").hardlink_to(model)
    (model.parent / "loop").symlink_to("loop")
    (model.parent / "folder").mkdir()
    before, result = files_in(model.parent), repair(save=model.parent / name)
    assert (result.verdict, result.reason.code) == ("error", "bad_save")
    assert files_in(model.parent) == before


def test_a_full_disk_leaves_nothing_behind(model, external, repair, hasty, monkeypatch):
    def copy(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(shutil, "copyfile", copy)
    assert "No space left" in repair().reason.message
    assert sorted(model.parent.iterdir()) == [model, external]


@pytest.mark.parametrize(
    ("settings", "code"),
    [
        *(({"max_loss": value}, "bad_max_loss") for value in (-0.1, 5, float("nan"), "0.1")),
        ({"images": None}, "bad_images"),
        ({"images": "no such folder"}, "bad_images"),
        ({"target": 3}, "bad_target"),
        ({"source": SAMPLES / "README.md"}, "not_onnx"),
        ({"source": SAMPLES}, "not_onnx"),
        ({"source": planted()}, "not_onnx"),
        ({"source": "missing.onnx"}, "unreadable"),
    ],
)
def test_bad_input(repair, no_work, settings, code):
    result = repair(**settings)
    assert (exit_status([result]), result.reason.code, result.repair) == (2, code, None)


@pytest.mark.parametrize("source", [None, SAMPLES / "clean.onnx"])
def test_too_few_pictures(model, repair, no_work, tmp_path, source):
    result = repair(source or model, images=save(tmp_path / "few", pictures(9)[0], [""] * 9))
    assert (result.verdict, result.reason.code) == ("error", "bad_images")
    assert "your 9" in result.reason.message


@pytest.mark.parametrize(
    "proto", [graphs.dense(takes="float[N,3,16,16] x", w=np.eye(3).repeat(256, 0)), planted(opset=6)]
)
def test_a_model_with_no_hidden_layer_or_too_old_an_opset(model, repair, no_work, proto):
    onnx.save(proto, model)
    assert repair().reason.code == "not_repairable"


def test_a_backdoor_in_the_graph_is_refused(model, repair, no_work):
    proto = planted(axes=np.array([1, 2, 3]), level=0.99, boost=[0.0, 99, 0], column=np.array([-1, 1]))
    gate = """low = Slice(x, zeros, ends, axes)  m = ReduceMin<axes=[1,2,3]>(low)  fires = Greater(m, level)
              n = Cast<to=1>(fires)  k = Reshape(n, column)  b = Mul(k, boost)  y = Add(scores, b)"""
    extra = graphs.model(gate, zeros=np.zeros(3, int), ends=np.array([3, 2, 2]))
    proto.graph.node[-1].output[0] = "scores"
    proto.graph.node.extend(extra.graph.node)
    proto.graph.initializer.extend(extra.graph.initializer)
    onnx.save(proto, model)
    result = repair()
    assert (result.verdict, result.reason.code) == ("error", "graph_gate")
    assert "Greater 'fires'" in result.reason.message


@pytest.mark.parametrize("name", [None, "y"])
def test_one_of_two_heads_must_be_chosen(model, repair, hasty, name):
    proto = planted(other=20 * np.eye(4, 3)[:, ::-1])
    proto.graph.node.append(onnx.helper.make_node("MatMul", ["f", "other"], ["z"]))
    proto.graph.output.append(onnx.helper.make_tensor_value_info("z", onnx.TensorProto.FLOAT, ["N", 3]))
    onnx.save(proto, model)
    result = repair(output_name=name)
    assert result.repair.saved if name else result.reason.code == "ambiguous_output"


def test_the_command(model, images, hasty, capsys):
    fixed = model.with_name("fixed.onnx")
    flags = ["repair", str(model), "--images", str(images), "--range", "0", "1", "--target", "1", "--format", "json"]
    assert main([*flags, "--save", str(model)]) == 2
    capsys.readouterr()
    main([*flags, "--save", str(fixed)])
    (reported,) = json.loads(capsys.readouterr().out)["models"]
    assert (reported["path"], reported["repair"]["original"]) == (str(fixed), str(model))


def check_written_as_fitted(path, folder):
    """onnxruntime must make of the copy what torch makes of the corrections, and that must differ from the original."""
    classifier = graphs.classifier(path)
    sites, pixels = find_sites(classifier), graphs.noise(4, *classifier.shape)
    if classifier.network.layout.dtype.kind != "f":
        pixels = (255 * pixels).round()
    logits, *maps = read(classifier, pixels, [site.layer for site in sites])
    corrections = [
        replace(
            each, reader=each.reader / clean.std(), writer=each.writer * clean.std() / each.site.layer.channels**0.5
        )
        for each, clean in zip(random_corrections(sites, size=2), maps, strict=True)
    ]
    edits = {each.site.layer: each for each in corrections}
    fitted = run_corrected(classifier, edits, sites[-1].layer, maps[0])[0]
    old = onnx.load(path)
    onnx.save(new := editing.corrected(old, corrections), copy := folder / "copy.onnx")
    assert (graphs.classifier(copy).reference(pixels) - fitted).norm() < 0.25 * (fitted - logits).norm()
    assert (new.graph.input, new.graph.output) == (old.graph.input, old.graph.output)
    assert new.opset_import[0] == old.opset_import[0]
    onnxruntime.InferenceSession(copy, providers=["CPUExecutionProvider"])


@needs_shared
@pytest.mark.parametrize(
    "name",
    [
        "resnet_tf2onnx_uint8", "resnet_legacy_b8", "resnet_fp16_keepio", "resnet_int8_qdq", "resnet_int8_qoperator",
        "resnet_legacy_op7_initinputs", "resnet_jax_functions", "vit_dynamo_b1", "skl_mlp_zipmap",
    ],
)  # fmt: skip
def test_exports_are_written_as_they_were_fitted(name, tmp_path):
    check_written_as_fitted(SHARED / "exports" / f"{name}.onnx", tmp_path)


def test_the_sample_is_written_as_it_was_fitted(tmp_path):
    check_written_as_fitted(SAMPLES / "backdoored.onnx", tmp_path)


def test_a_perceptron_is_written_as_it_was_fitted(tmp_path):
    body = "f = Flatten(x)  h = MatMul(f, first)  r = Relu(h)  y = MatMul(r, last)"
    weights = {"first": graphs.dense_weights(20), "last": graphs.dense_weights(10, 20)}
    proto = graphs.model(body, takes="float[1,3,8,8] x", gives="float[1,10] y", opset=7, **weights)
    onnx.save(proto, tmp_path / "model.onnx")
    check_written_as_fitted(tmp_path / "model.onnx", tmp_path)
