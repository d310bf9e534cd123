"""The input domain, class names and picture folders."""

import json

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

from benchmarks import domains
from tests import graphs
from tests.conftest import SAMPLES
from univbd_onnx import inspect
from univbd_onnx.inputs.folder import Folder
from univbd_onnx.inputs.pictures import read_pictures
from univbd_onnx.inputs.synthetic import synthetic_pictures
from univbd_onnx.model.classifier import Domain

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
IMAGENET = (-MEAN / STD, (1 - MEAN) / STD)
PROCESSOR = {"image_mean": MEAN.tolist(), "image_std": STD.tolist(), "do_normalize": True}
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
    pictures = synthetic_pictures(120, (3, 32, 32), seed=5)
    pictures = (pictures + 0.5 * (graphs.noise(120, 3, 1, 1) - 0.5)).clamp(0, 1)
    for number, label in enumerate(graphs.load(SAMPLES / "clean.onnx")(pictures).argmax(1).tolist()):
        (tmp_path / str(label)).mkdir(exist_ok=True)
        Image.fromarray((255 * pictures[number]).round().byte().permute(1, 2, 0).numpy()).save(
            tmp_path / f"{label}/{number}.png"
        )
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
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    result = inspect(graphs.dense(takes="float[N,3,H,W] x"), images=tmp_path)
    assert (result.mode, result.input.shape) == ("model", [3, 8, 8])
    assert "need 32 pictures" in result.notes[0]
