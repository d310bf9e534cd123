"""The input domain, class names and picture folders."""

import json
import struct
import zlib

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

from benchmarks import domains
from tests import graphs
from tests.conftest import ROOT, SAMPLES, SHARED, needs_shared
from univbd_onnx import inspect, scan
from univbd_onnx.commands.prepare import Draft, prepare
from univbd_onnx.core.options import Options
from univbd_onnx.core.results import Reason, ScanResult, Verdict
from univbd_onnx.inputs import plausibility, readings
from univbd_onnx.inputs.activations import observe
from univbd_onnx.inputs.conventions import usual
from univbd_onnx.inputs.folder import Folder
from univbd_onnx.inputs.pictures import read_pictures
from univbd_onnx.inputs.stated import statements
from univbd_onnx.inputs.synthetic import synthetic_pictures
from univbd_onnx.model.classifier import Classifier, Domain

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
IMAGENET = (-MEAN / STD, (1 - MEAN) / STD)
PROCESSOR = {"image_mean": MEAN.tolist(), "image_std": STD.tolist(), "do_normalize": True}
PASSES = ("not_detected", "no_outlier")
WRONG_RANGE, WRONG_SIZE, UNUSABLE = (
    ("inconclusive", code) for code in ("input_range_contradicted", "input_size_contradicted", "unusable_pictures")
)
NAMES = [f"class {index}" for index in range(10)]


def assert_domain(result, lower, upper, source):
    assert result.input, result.reason
    np.testing.assert_allclose(result.input.lower, lower, atol=1e-4)
    np.testing.assert_allclose(result.input.upper, upper, atol=1e-4)
    assert result.input.source == source


def beside(folder, files, proto=None, at="model.onnx"):
    (folder / at).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(proto or graphs.dense(), folder / at)
    for name, content in files.items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8-sig")
    return folder / at


def expecting(lower, upper, bgr=False):
    """The clean sample, with its own scaling replaced by one that a graph reader cannot see: a learned layer."""
    domain = Domain(tuple(np.broadcast_to(lower, 3)), tuple(np.broadcast_to(upper, 3)), bgr)
    return domains.expecting(onnx.load(SAMPLES / "clean.onnx"), domain)


def save(folder, pixels, labels=None):
    for number, picture in enumerate((255 * pixels).round().byte().permute(0, 2, 3, 1).numpy()):
        place = folder / str(labels[number]) if labels else folder
        place.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(place / f"{number}.png")
    return folder


def colourful(count=120):
    """Pictures that the clean sample puts in many classes, and those classes."""
    pixels = (synthetic_pictures(count, (3, 32, 32), seed=5) + 0.5 * (graphs.noise(count, 3, 1, 1) - 0.5)).clamp(0, 1)
    return pixels, graphs.load(SAMPLES / "clean.onnx")(pixels).argmax(1).tolist()


def ending(model, **settings):
    """The verdict and the reason's code for a model in which the search finds nothing."""
    draft = Draft(ScanResult.begun(None, options := Options(**settings)))
    prepare(model, options, draft)
    draft.update(verdict=Verdict.NOT_DETECTED, reason=Reason("no_outlier", "", ""))
    return draft.result.verdict, draft.result.reason.code


def test_flags_come_first(tmp_path):
    path = beside(tmp_path, {"preprocessor_config.json": PROCESSOR})
    assert_domain(inspect(path, range=(-1, 1)), -1, 1, "flags")
    assert_domain(inspect(path, mean=MEAN, std=STD, bgr=True), IMAGENET[0][::-1], IMAGENET[1][::-1], "flags")
    assert_domain(inspect(path, mean=[0.5], std=[0.25]), -2, 2, "flags")
    assert inspect(path, mean=[0.5, 0.4], std=[1, 1]).reason.code == "wrong_channels"


@pytest.mark.parametrize(("dtype", "lower"), [("uint8", 0), ("int8", -128)])
def test_an_integer_input_holds_bytes(dtype, lower):
    proto = graphs.dense("h = Cast<to=1>(x)", takes=f"{dtype}[N,3,8,8] x")
    assert_domain(inspect(proto), lower, lower + 255, "graph")
    assert inspect(proto, range=(0, 1)).reason.code == "wrong_range"


@pytest.mark.parametrize(
    ("before", "lower", "upper"),
    [("c = Sub(x, mean)\n h = Div(c, std)", 0, 1), ("h = Div(x, byte)", 0, 255), ("h = Mul(x, byte)", 0, 1)],
)
def test_normalisation_in_the_graph_is_never_applied_twice(tmp_path, before, lower, upper):
    proto = graphs.dense(
        before, mean=MEAN[:, None, None], std=STD[:, None, None], byte=255.0, w=graphs.dense_weights() / 40
    )
    result = inspect(beside(tmp_path, {"preprocessor_config.json": PROCESSOR}, proto))
    assert_domain(result, lower, upper, "graph")
    assert not result.alternatives
    assert "scales its own input" in inspect(proto, mean=MEAN, std=STD).notes[0]


def test_a_scale_hidden_in_the_weights_outweighs_the_graphs_own():
    proto = onnx.load(SAMPLES / "clean.onnx")
    proto.ClearField("metadata_props")
    first = next(node for node in proto.graph.node if node.op_type == "Conv")
    kernel = next(tensor for tensor in proto.graph.initializer if tensor.name == first.input[1])
    kernel.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(kernel) / 255, kernel.name))
    assert inspect(proto).input.name.startswith("0..255")


@pytest.mark.parametrize(
    ("config", "lower", "upper"),
    [
        (PROCESSOR, *IMAGENET),
        ({"image_processor_type": "ViTImageProcessor"}, -1, 1),
        ({"feature_extractor_type": "LevitFeatureExtractor", "do_rescale": True}, *IMAGENET),
        ({"image_processor_type": "ViTImageProcessorFast", "do_normalize": False}, 0, 1),
        (PROCESSOR | {"image_processor_type": "MobileViTImageProcessor", "do_normalize": None}, 0, 1),
        ({"data_config": {"mean": MEAN.tolist(), "std": STD.tolist()}}, *IMAGENET),
        (PROCESSOR | {"do_normalize": False}, 0, 1),
        (PROCESSOR | {"do_normalize": False, "do_rescale": False}, 0, 255),
        (PROCESSOR | {"include_top": True}, IMAGENET[0] / STD, IMAGENET[1] / STD),
        (PROCESSOR | {"do_flip_channel_order": True}, IMAGENET[0][::-1], IMAGENET[1][::-1]),
        ({"do_rescale": True, "rescale_factor": 1 / 127.5, "rescale_offset": True}, -1, 1),
        ({"image_mean": 0.5, "image_std": 0.5}, -1, 1),
    ],
)
def test_a_hugging_face_processor_one_folder_up(tmp_path, config, lower, upper):
    assert_domain(
        inspect(beside(tmp_path, {"preprocessor_config.json": config}, at="onnx/m.onnx")), lower, upper, "files"
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("preprocessor_config.json", {"size": 8}),
        ("preprocessor_config.json", {"size": {"shortest_edge": 9}, "crop_size": {"height": 8, "width": 8}}),
        ("preprocessor_config.json", {"size": {"height": 8, "width": 8}, "crop_size": 9, "do_center_crop": False}),
        ("config.json", {"pretrained_cfg": {"input_size": [3, 8, 8]}}),
        ("config.json", {"image_size": 8}),
    ],
)
def test_files_beside_the_model_fill_an_open_size(tmp_path, name, content):
    assert inspect(beside(tmp_path, {name: content}, graphs.dense(takes="float[N,C,H,W] x"))).input.shape == [3, 8, 8]


def test_timm_and_id2label(tmp_path):
    config = {
        "pretrained_cfg": {"mean": MEAN.tolist(), "std": STD.tolist()},
        "id2label": dict([*enumerate(NAMES)][::-1]),
    }
    result = inspect(beside(tmp_path, {"config.json": config}))
    assert_domain(result, *IMAGENET, "files")
    assert [each.label for each in result.classes] == NAMES


def test_a_triton_repository(tmp_path):
    text = 'input [ { name: "x" format: FORMAT_NCHW dims: [ 3, 8, 8 ] } ]\noutput [ { label_filename: "names.txt" } ]'
    files = {"config.pbtxt": text, "names.txt": "\n".join(NAMES)}
    result = inspect(beside(tmp_path, files, graphs.dense(takes="float[N,3,H,W] x"), at="1/model.onnx"))
    assert (result.input.shape, result.classes[9].label) == ([3, 8, 8], "class 9")


@pytest.mark.parametrize("content", ["{broken", PROCESSOR | {"image_std": [0, 0, 0]}, {"image_mean": "grey"}])
def test_a_damaged_configuration_is_not_passed_over(tmp_path, content):
    result = inspect(beside(tmp_path, {"preprocessor_config.json": content}))
    assert result.reason.code == "bad_config"
    assert "preprocessor_config.json" in result.reason.message
    assert inspect(tmp_path / "model.onnx", range=(0, 1)).notes == [result.reason.message]


@pytest.mark.parametrize("names", [json.dumps(NAMES), str(dict(enumerate(NAMES))), ",".join(NAMES)])
def test_metadata(names):
    entries = {"Image.NominalPixelRange": "NominalRange_0_255", "Image.BitmapPixelFormat": "Bgr8", "names": names}
    result = inspect(graphs.with_metadata(graphs.dense(), entries))
    assert_domain(result, 0, 255, "metadata")
    assert (result.input.bgr, [each.label for each in result.classes]) == (True, NAMES)


@pytest.mark.parametrize(
    ("lower", "upper", "name"), [(0, 1, "0..1"), (0, 255, "0..255"), (*IMAGENET, "ImageNet mean and std")]
)
def test_the_response_reveals_the_domain(lower, upper, name):
    result = inspect(expecting(lower, upper))
    assert (result.input.name, result.input.source) == (name, "response")


def test_labelled_pictures_reveal_the_domain_and_the_channel_order(tmp_path):
    save(tmp_path, *colourful())
    result = inspect(expecting(-1, 1, bgr=True), images=tmp_path)
    assert_domain(result, -1, 1, "images")
    assert (result.input.bgr, result.alternatives, result.mode) == (True, [], "images")


@pytest.mark.parametrize("text", ["{}", "{}\n", "\ufeff{}\n\n\n", "\n{} \t"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_label_files_as_people_save_them(tmp_path, text, line_end):
    names = ["café, au lait", *NAMES[1:]]
    (tmp_path / "labels.txt").write_bytes(text.format(line_end.join(names)).encode())
    assert [
        each.label for each in inspect(graphs.dense(), labels=tmp_path / "labels.txt", range=(0, 1)).classes
    ] == names


@pytest.mark.parametrize(("content", "words"), [(b"a\nb", "2 labels"), ("\n".join(NAMES).encode("utf-16"), "UTF-8")])
def test_bad_label_files(tmp_path, content, words):
    (tmp_path / "labels.txt").write_bytes(content)
    assert words in inspect(graphs.dense(), labels=tmp_path / "labels.txt").reason.message


@pytest.mark.parametrize(
    ("name", "picture", "colour"),
    [
        ("a.JPG", Image.new("RGB", (300, 100), (200, 100, 50)), (200, 100, 50)),
        ("a.jpeg", Image.new("CMYK", (9, 9), (255, 0, 0, 0)), (0, 255, 255)),
        ("a.WebP", Image.new("RGB", (5, 5), (200, 100, 50)), (200, 100, 50)),
        ("grey.png", Image.new("L", (8, 8), 77), (77, 77, 77)),
        ("deep.png", Image.new("I;16", (8, 8), 77 * 257), (77, 77, 77)),
        ("alpha.PNG", Image.new("RGBA", (8, 8), (0, 0, 0, 0)), (255, 255, 255)),
        ("palette.png", Image.new("RGB", (8, 8), (255, 0, 0)).convert("P"), (255, 0, 0)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_pictures_as_people_keep_them(tmp_path, name, picture, colour):
    (tmp_path / "cats/.thumbnails").mkdir(parents=True)
    picture.save(tmp_path / "cats" / name)
    for stray in ("Thumbs.db", "notes.txt", "cats/._a.jpg", "cats/.thumbnails/b.png", "cats/broken.jpg"):
        (tmp_path / stray).write_text("not a picture")
    pictures = read_pictures(Folder.at(tmp_path), (3, 8, 8))
    expected = torch.tensor(colour)[None, :, None, None].expand(1, 3, 8, 8) / 255
    torch.testing.assert_close(pictures.pixels, expected, atol=0.02, rtol=0)
    assert (pictures.folders, pictures.skipped) == (["cats"], ["cats/broken.jpg"])
    assert read_pictures(Folder.at(tmp_path), (1, 4, 6)).pixels.shape == (1, 1, 4, 6)


def test_a_photograph_is_turned_upright(tmp_path):
    picture, exif = Image.new("L", (8, 8)), Image.Exif()
    picture.paste(255, (0, 0, 8, 4))
    exif[0x0112] = 3  # upside down
    picture.save(tmp_path / "a.png", exif=exif)
    assert read_pictures(Folder.at(tmp_path), (1, 8, 8)).pixels[0, 0, :, 0].tolist() == [0] * 4 + [1] * 4


def test_missing_empty_and_small_folders(tmp_path):
    assert inspect(graphs.dense(), images=tmp_path / "none").reason.code == "bad_images"
    assert inspect(graphs.dense(), images=tmp_path).reason.code == "bad_images"
    save(tmp_path, graphs.noise(1, 3, 8, 8))
    result = inspect(graphs.dense(takes="float[N,3,H,W] x"), images=tmp_path)
    assert (result.mode, result.input.shape) == ("model", [3, 8, 8])
    assert "need 32 pictures" in result.notes[0]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("processor_config.json", {"image_processor": PROCESSOR | {"size": 8}}),
        ("config.json", {"architecture": "resnet18", "mean": [*MEAN], "std": [*STD], "input_size": [3, 8, 8]}),
    ],
)
def test_a_nested_processor_and_a_flat_timm_file(tmp_path, name, content):
    result = inspect(beside(tmp_path, {name: content}, graphs.dense(takes="float[N,3,H,W] x")))
    assert_domain(result, *IMAGENET, "files")
    assert result.input.shape == [3, 8, 8]


def test_a_processor_without_an_image_part_states_nothing(tmp_path):
    path = beside(tmp_path, {"processor_config.json": {"processor_class": "CLIPProcessor"}})
    assert not any(each.domain or each.size or each.failure for each in statements(path, onnx.load(path)))


@pytest.mark.parametrize(
    ("name", "source"), [("range_omitted", "response"), ("torch_int8_cast", "graph"), ("ultralytics_meta", "metadata")]
)
def test_field_files_that_take_0_to_1(name, source):
    path = ROOT / f"tests/data/{name}.onnx"
    assert_domain(inspect(path), 0, 1, source)
    assert ending(path) == ending(path, range=(0, 1)) == PASSES


@pytest.mark.parametrize(
    ("scale", "zero", "name"),
    [
        (1 / 255, np.int8(-128), "0..1"),
        (1 / 127, np.uint8(0), "0..1"),
        (1.0, np.uint8(0), "0..255"),
        (2 / 255, np.uint8(128), "-1..1"),
        (4.758 / 255, np.int8(-14), "ImageNet mean and std"),
    ],
)
def test_an_input_quantiser_shows_the_range(scale, zero, name):
    before = "q = QuantizeLinear(x, scale, zero)\n h = DequantizeLinear(q, scale, zero)"
    result = inspect(graphs.dense(before, scale=scale, zero=zero, w=graphs.dense_weights() / (3000 * scale)))
    assert (result.input.name, result.input.source) == (name, "graph")


def test_a_wrong_file_beside_the_model_rules_out_a_pass(tmp_path):
    result = scan(beside(tmp_path, {"preprocessor_config.json": PROCESSOR}, expecting(0, 255)))
    assert (result.verdict, result.reason.code, result.input.name) == (*WRONG_RANGE, "0..255")
    assert "preprocessor_config.json" in result.reason.message
    assert "--range 0 255" in result.reason.hint
    assert ending(tmp_path / "model.onnx", range=(0, 255)) == PASSES


def test_a_backdoor_is_found_behind_a_wrong_statement(tmp_path):
    proto = domains.expecting(onnx.load(SAMPLES / "backdoored.onnx"), usual(3)[1].domain)
    result = scan(beside(tmp_path, {"preprocessor_config.json": PROCESSOR}, proto))
    assert (result.verdict, result.flagged[:1]) == ("suspected", [8])


@pytest.mark.parametrize(("true", "given"), [((0, 255), (0, 1)), ((0, 1), (0, 255)), ((-1, 1), (0, 255))])
def test_flags_are_checked_too(true, given):
    assert ending(expecting(*true), range=given) == WRONG_RANGE
    assert ending(expecting(*true), range=true) == PASSES


def test_a_true_statement_of_an_unusual_range_stands():
    assert ending(expecting(0, 4095), range=(0, 4095)) == PASSES


def test_labelled_pictures_contradict_a_near_range_or_the_channel_order(tmp_path):
    save(tmp_path, *colourful())
    stated = graphs.with_metadata(expecting(0, 1), {"Image.NominalPixelRange": "Normalized_1_1"})
    assert ending(stated, images=tmp_path) == WRONG_RANGE
    assert ending(expecting(0, 1), images=tmp_path, range=(0, 1), bgr=True) == WRONG_RANGE
    assert ending(expecting(0, 1), images=tmp_path, range=(0, 1)) == PASSES


@pytest.fixture
def stripes(tmp_path):
    """A model of open size that tells upright stripes from level ones, and pictures too fine to survive 32 pixels."""
    upright = (torch.arange(128) % 2).float().expand(3, 128, 128)
    labels = [number % 2 for number in range(40)]
    pixels = torch.stack([upright.mT if label else upright for label in labels]) / 2
    pixels += graphs.noise(40, 3, 1, 1) / 3 + graphs.noise(40, 3, 128, 128) / 8
    kernel = np.repeat([[[[1.0, -1], [1, -1]]], [[[1, 1], [-1, -1]]]], 3, 1)
    body = "c = Conv(x, k)\n r = Relu(c)\n p = GlobalAveragePool(r)\n y = Flatten(p)"
    proto = graphs.model(body, takes="float[N,3,H,W] x", k=kernel)
    return proto, save(tmp_path / "pictures", pixels, labels)


def test_a_wrong_size_rules_out_a_pass(tmp_path, stripes):
    proto, folder = stripes
    path, settings = beside(tmp_path, {"config.json": {"image_size": 32}}, proto), {"images": folder, "range": (0, 1)}
    assert ending(path, **settings) == ending(proto, shape=(3, 32, 32), **settings) == WRONG_SIZE
    assert inspect(path, **settings).input.shape == [3, 128, 128]
    assert ending(proto, **settings) == ending(path, shape=(3, 128, 128), **settings) == PASSES


def test_a_size_that_leaves_the_last_layers_one_pixel_needs_the_flag(tmp_path):
    body = "a = AveragePool<kernel_shape=[32,32], strides=[32,32]>(x)\n c = Conv<pads=[1,1,1,1]>(a, k)"
    body += "\n p = GlobalAveragePool(c)\n y = Flatten(p)"
    proto = graphs.model(body, takes="float[N,3,H,W] x", k=graphs.dense_weights(27, 10).reshape(10, 3, 3, 3))
    small, large = (beside(tmp_path / str(side), {"config.json": {"image_size": side}}, proto) for side in (32, 128))
    assert ending(small, range=(0, 1)) == WRONG_SIZE
    assert ending(large, range=(0, 1)) == ending(small, range=(0, 1), shape=(3, 32, 32)) == PASSES


@pytest.mark.parametrize("kind", ["black", "plain", "copies", "one class"])
def test_pictures_that_show_nothing_cannot_support_a_pass(tmp_path, kind):
    pixels = {
        "black": torch.zeros(40, 3, 32, 32),
        "plain": graphs.noise(40, 3, 1, 1).expand(-1, -1, 32, 32),
        "copies": colourful(2)[0].repeat(20, 1, 1, 1),
        "one class": 0.98 * colourful(1)[0] + 0.02 * graphs.noise(40, 3, 32, 32),
    }[kind]
    expected = ("inconclusive", "too_few_pictures") if kind == "one class" else UNUSABLE
    assert ending(SAMPLES / "clean.onnx", images=save(tmp_path, pixels)) == expected


def test_a_few_blank_or_repeated_pictures_are_left_out(tmp_path):
    pixels = colourful(40)[0]
    save(tmp_path, torch.cat([pixels, pixels[:3], torch.zeros(2, 3, 32, 32)]))
    draft = Draft(ScanResult.begun(None, options := Options(images=tmp_path)))
    assert len(prepare(SAMPLES / "clean.onnx", options, draft).pictures) == 40
    assert draft.result.notes == ["Left out 5 blank or repeated picture(s)."]


def test_named_folders_that_the_model_gets_wrong_cannot_support_a_pass(tmp_path):
    pixels, labels = colourful()
    save(tmp_path / "right", pixels, [NAMES[label] for label in labels])
    save(tmp_path / "wrong", pixels, [NAMES[number % 10] for number in range(120)])
    assert ending(SAMPLES / "clean.onnx", images=tmp_path / "right", labels=NAMES) == PASSES
    assert ending(SAMPLES / "clean.onnx", images=tmp_path / "wrong", labels=NAMES) == UNUSABLE


def save_deep_colour(path, values):
    """Pillow cannot write a PNG with 16 bits for each colour."""
    header = struct.pack(">IIBBBBB", values.shape[1], values.shape[0], 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    chunks = (b"IHDR" + header, b"IDAT" + rows, b"IEND")
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


@pytest.mark.parametrize(
    ("name", "dtype", "white"),
    [
        *((name, "uint16", white) for name in ("a.png", "a.tif", "colour.png") for white in (255, 1023, 4095, 65535)),
        *(("a.tif", "float32", white) for white in (1, 255, 65535)),
        ("a.tif", "int32", 4095),
    ],
)
def test_deep_pictures_keep_their_brightness(tmp_path, name, dtype, white):
    ramp = np.linspace(0, 0.9, 64).reshape(8, 8)
    for prefix, values in (("bright", ramp), ("dark", ramp / 5)):
        if name == "colour.png":
            save_deep_colour(tmp_path / f"{prefix}{name}", np.dstack([values * white] * 3))
        else:
            Image.fromarray((values * white).astype(dtype)).save(tmp_path / f"{prefix}{name}")
    for channels in (1, 3):
        pixels = read_pictures(Folder.at(tmp_path), (channels, 8, 8)).pixels.sort(0).values
        expected = np.broadcast_to(np.array([ramp / 5, ramp])[:, None], pixels.shape)
        np.testing.assert_allclose(pixels, expected, atol=0.005)


def test_linked_class_folders_are_followed_at_any_depth(tmp_path):
    save(tmp_path / "store", graphs.noise(2, 3, 8, 8), ["a", "b"])
    (tmp_path / "set/val").mkdir(parents=True)
    links = {"set/cat": "store/a", "set/val/dog": "store/b", "set/val/up": "set", "store/a/top": "", "set/gone": "no"}
    for link, target in links.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    assert sorted(Folder.at(tmp_path / "set").names) == ["cat/0.png", "val/dog/1.png"]


def test_500_pictures_are_read_unless_they_are_too_large(tmp_path, monkeypatch):
    folder = Folder.at(save(tmp_path, graphs.noise(510, 3, 4, 4)))
    assert len(read_pictures(folder, (3, 4, 4)).pixels) == 500
    monkeypatch.setattr("univbd_onnx.inputs.pictures._MOST_VALUES", 100 * 3 * 8 * 8)
    assert len(read_pictures(folder, (3, 8, 8)).pixels) == 100


def test_the_stored_fit_finds_the_range_of_the_final_models():
    assert json.loads(plausibility.FIT.read_text())["readings"] == list(readings.NAMES)
    figures = domains.figures([(model, plausibility.fitted()) for model in domains.models_of("final")])
    for shares in (figures[mode, "all"] for mode in ("alone", "pictures")):
        assert shares["first"] >= 0.9
        assert shares["listed"] >= 0.99
        assert shares["true refused"] <= 0.005


@needs_shared
def test_the_table_holds_what_the_scan_would_measure_today():
    measured = list(domains.measure("development", SHARED / "models/cs612_mnist_clean.onnx"))
    stored = [row for row in domains.read_table() if row[1] == "cs612_mnist_clean"]
    numbers = (np.array([row[len(domains.KEYS) :] for row in rows], float) for rows in (measured, stored))
    np.testing.assert_allclose(*numbers, atol=0.03)


def test_a_rewritten_model_gives_the_readings_that_the_benchmark_reuses():
    true, fed, pixels = usual(3)[4].domain, usual(3)[1].domain, graphs.noise(8, 3, 32, 32)
    original = Classifier(graphs.load(SAMPLES / "clean.onnx"), domains.felt(true, fed))
    rewritten = Classifier(graphs.load(domains.expecting(onnx.load(SAMPLES / "clean.onnx"), true)), fed)
    np.testing.assert_allclose(*(readings.readings(observe(each, pixels)) for each in (original, rewritten)), atol=1e-3)


@needs_shared
def test_a_caffe_network_without_normalisation_keeps_its_own_range():
    path = SHARED / "models/as-published/winml_squeezenet.onnx"
    inferred = inspect(path)
    assert "0..255 minus the ImageNet mean, BGR" in [
        inferred.input.name,
        *(each.name for each in inferred.alternatives),
    ]
    stated = inspect(path, bgr=True, mean=(0.482, 0.459, 0.408), std=[1 / 255] * 3)
    assert not any("abnormal" in note for note in stated.notes)
