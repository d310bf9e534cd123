"""Old and unusual files that onnxruntime runs."""

import numpy as np
import onnx
import onnxruntime
import pytest

from tests import graphs
from tests.conftest import SHARED, needs_shared
from univbd_onnx import inspect

PIXELS = graphs.noise(3, 3, 8, 8)


def as_served(proto):
    """The file's own outputs in a default session."""
    session = onnxruntime.InferenceSession(proto.SerializeToString(), providers=["CPUExecutionProvider"])
    return np.concatenate([session.run(None, {"x": one[None].numpy()})[0] for one in PIXELS])


@pytest.mark.parametrize(
    ("node", "values"),
    [
        ("ImageScaler<scale=2.0, bias=[1.0, -2.0, 3.0]>(x)", 192),
        ("Affine<alpha=2.0, beta=-1.0>(x)", 192),
        ("Scale<scale=3.0>(x)", 192),
        ("ScaledTanh<alpha=2.0, beta=0.5>(x)", 192),
        ("ParametricSoftplus<alpha=2.0, beta=-3.0>(x)", 192),
        ("Crop<border=[1, 2, 3, 0]>(x)", 72),
        ("Crop<border=[1, 2, 0, 0], scale=[3, 5]>(x)", 45),
        ("DynamicSlice(x, start, end, axis)", 96),
        ("MeanVarianceNormalization(x)", 192),
        ("MeanVarianceNormalization<across_channels=1>(x)", 192),
        ("MeanVarianceNormalization<normalize_variance=0>(x)", 192),
    ],
)
def test_experimental_operators_match_onnxruntime(node, values):
    proto = graphs.dense(f"h = {node}", opset=8, w=graphs.dense_weights(10, values), start=[1], end=[5], axis=[3])
    np.testing.assert_allclose(graphs.load(proto)(PIXELS), as_served(proto), atol=1e-3)


def test_batch_normalisation_by_channel_that_claims_not_to_be():
    weights = {name: graphs.noise(3, seed=seed).numpy() + 0.5 for seed, name in enumerate("abmv")}
    before = "c = Conv(x, k)\n h = BatchNormalization<spatial=0>(c, a, b, m, v)"
    proto = graphs.dense(before, opset=8, k=graphs.noise(3, 3, 1, 1).numpy(), **weights)
    np.testing.assert_allclose(graphs.load(proto).cross_check(PIXELS)[0], as_served(proto), atol=1e-3)


@pytest.mark.parametrize(
    ("settings", "precision"),
    [('mode="linear"', "int8"), ('mode="linear", antialias=1', "int8"), ('mode="nearest"', "float32")],
)
@pytest.mark.parametrize("last", [False, True])
def test_a_picture_may_be_resized_as_bytes(settings, precision, last):
    before = f'r = Resize<{settings}>(x, "", "", size)\n c = Cast<to=1>(r)\n h = Div(c, white)'
    takes, size = ("uint8[1,11,13,3] x", [1, 8, 8, 3]) if last else ("uint8[1,3,11,13] x", [1, 3, 8, 8])
    result = inspect(graphs.dense(before, takes=takes, opset=18, size=size, white=255.0))
    assert (result.reason, result.cross_check.precision) == (None, precision)
    assert result.cross_check.max_error < 0.01


def test_an_old_opset_is_upgraded():
    weights = {"w": graphs.dense_weights(), "b": np.arange(10.0)}
    body = "f = Flatten(x)\n z = Gemm<broadcast=1>(f, w, b)\n y = Softmax(z)"
    proto = graphs.model(body, takes="float[1,3,8,8] x", gives="float[1,10] y", opset=6, **weights)
    expected = PIXELS.flatten(1).numpy() @ weights["w"] + weights["b"]
    np.testing.assert_allclose(graphs.load(proto).cross_check(PIXELS)[0], expected, atol=1e-4)


@needs_shared
def test_an_old_file_that_cannot_be_upgraded_must_be_exported_again():
    reason = inspect(SHARED / "field/opset6_gemm4d.onnx").reason
    assert (reason.code, reason.hint[:15]) == ("unsupported_opset", "Export it again")


@needs_shared
@pytest.mark.parametrize("name", ["image_scaler", "resize_uint8_antialias0", "bn_spatial0"])
def test_files_from_the_field_are_ready_to_scan(name):
    result = inspect(onnx.load(SHARED / f"field/{name}.onnx"))
    assert (result.reason, result.cross_check.passed) == (None, True)
    assert name != "image_scaler" or result.input.upper == [255] * 3
