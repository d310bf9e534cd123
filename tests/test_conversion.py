"""Whole graphs: finding the logits, layouts, batches, refusals and the cross-check."""

import numpy as np
import pytest
import torch

from tests import graphs
from univbd_onnx import inspect, scan
from univbd_onnx.model.operators.registry import OPERATORS

PIXELS = graphs.noise(5, 3, 8, 8)
LOGITS = PIXELS.flatten(1).numpy() @ graphs.dense_weights()


@pytest.mark.parametrize(
    ("after", "gives", "kind"),
    [
        ("y = Softmax(z)", "float[N,K] y", "softmax"),
        ("p = Softmax(z)\n y = Log(p)", "float[N,K] y", "softmax"),
        ("p = Softmax(z)\n y = Mul(p, hundred)", "float[N,K] y", "softmax"),
        ("e = Exp(z)\n s = ReduceSum(e, one)\n y = Div(e, s)", "float[N,K] y", "softmax"),
        ("p = Softmax(z)\n m = Mul(p, hundred)\n y = ArgMax<axis=1>(m)", "int64[N,1] y", "softmax"),
        ("p = Softmax(z)\n a = Add(p, tiny)\n y = Log(a)", "float[N,K] y", "softmax"),
        ("p = Softmax(z)\n a = Max(tiny, p)\n y = Log(a)", "float[N,K] y", "softmax"),
        ("p = Softmax(z)\n y = Div(p, tiny)", "float[N,K] y", "softmax"),
        ("p = Softmax(z)\n c = Constant<value_float=100.0>()\n y = Mul(c, p)", "float[N,K] y", "softmax"),
        ("p = Softmax(z)\n c = Clip(p, tiny)\n s = ReduceSum(c, one)\n y = Div(c, s)", "float[N,K] y", "softmax"),
        ("p = Softmax(z)\n l = Log(p)\n t = Div(l, hundred)\n y = Softmax(t)", "float[N,K] y", "softmax"),
        ("y = Sigmoid(z)", "float[N,K] y", "sigmoid"),
        ("y = Tanh(z)", "float[N,K] y", "logits"),
        ("p = Softmax(z)\n q = QuantizeLinear(p, hundred)\n y = Identity(q)", "uint8[N,K] y", "softmax"),
        ("i = ArgMax<axis=1>(z)\n y = Gather(names, i)", "int64[N,1] y", "label"),
        ("p = Softmax(z)\n y, i = TopK(p, one)", "float[N,1] y, int64[N,1] i", "softmax"),
        ("y = Identity(z)", "float[N,192] f, float[N,K] y", "logits"),
        ("y = Identity(z)\n e = LpNormalization(f)", "float[N,192] e, float[N,K] y", "logits"),
    ],
)
def test_the_logits_are_found_behind_the_outputs(after, gives, kind):
    constants = {"hundred": 100.0, "tiny": 1e-7, "one": [1], "names": np.arange(10)}
    network = graphs.load(graphs.dense(after=after, gives=gives, **constants))
    assert network.output_kind == kind
    np.testing.assert_allclose(network.cross_check(PIXELS)[0], LOGITS, atol=1e-4)


def test_a_temperature_is_part_of_the_logits():
    network = graphs.load(graphs.dense(after="t = Mul(z, two)\n y = Softmax(t)", two=2.0))
    np.testing.assert_allclose(network(PIXELS), 2 * LOGITS, atol=1e-4)


def test_a_linear_classifier_from_scikit_learn():
    weights = ", ".join(f"{value:.6f}" for value in graphs.dense_weights().T.flat)
    settings = (
        f'coefficients=[{weights}], intercepts={[0.0] * 10}, classlabels_ints={[*range(10)]}, post_transform="SOFTMAX"'
    )
    body = f'label, p = ai.onnx.ml.LinearClassifier<{settings}>(x)\n y = ai.onnx.ml.Normalizer<norm="L1">(p)'
    network = graphs.load(graphs.model(body, takes="float[N,192] x", gives="int64[N] label, float[N,10] y"))
    np.testing.assert_allclose(network.cross_check(PIXELS)[0], LOGITS, atol=1e-3)


@pytest.mark.parametrize(
    ("takes", "before", "layout"),
    [
        ("float[1,3,8,8] x", "h = Reshape(x, row)", "NCHW"),
        ("float[N,3,8,8] x", "h = Reshape(x, row)", "NCHW"),
        ("float[4,3,8,8] x", "h = Identity(x)", "NCHW"),
        ("double[N,3,8,8] x", "h = Cast<to=1>(x)", "NCHW"),
        ("float[N,8,8,3] x", "h = Transpose<perm=[0,3,1,2]>(x)", "NHWC"),
        ("float[3,8,8] x", "h = Reshape(x, row)", "CHW"),
        ("float[8,8,3] x", "t = Transpose<perm=[2,0,1]>(x)\n h = Reshape(t, row)", "HWC"),
        ("float[N,192] x", "h = Identity(x)", "flat"),
    ],
)
def test_every_layout_gives_the_same_logits(takes, before, layout):
    network = graphs.load(graphs.dense(before, takes=takes, row=[1, -1]))
    assert (network.layout.name, network.layout.shape) == (layout, (3, 8, 8))
    np.testing.assert_allclose(network.cross_check(PIXELS)[0], LOGITS, atol=1e-4)


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_order_of_a_flat_input_shows_in_its_weights(interleaved):
    smooth = torch.nn.functional.interpolate(graphs.noise(10, 3, 6, 6) - 0.5, size=16, mode="bilinear")
    weights = (smooth.permute(0, 2, 3, 1) if interleaved else smooth).flatten(1).T.numpy()
    network, pixels = graphs.load(graphs.dense(takes="float[N,768] x", w=weights)), graphs.noise(2, 3, 16, 16)
    np.testing.assert_allclose(network(pixels), pixels.flatten(1) @ smooth.flatten(1).T, atol=1e-4)


@pytest.mark.parametrize("takes", ["float[N,12,16] x", "float[N,12,16,1] x", "float[N,1,12,16] x"])
def test_grey_inputs(takes):
    assert inspect(graphs.dense(takes=takes)).input.shape == [1, 12, 16]


def test_an_open_size_needs_a_shape():
    proto = graphs.dense(takes="float[N,C,H,W] x")
    assert "--shape" in inspect(proto).reason.hint
    assert inspect(proto, shape=(3, 8, 8)).cross_check.passed
    assert inspect(proto, shape=(3, 9, 9)).reason.code == "conversion_failed"
    assert inspect(graphs.dense(), shape=(3, 9, 9)).reason.code == "wrong_shape"


def test_nodes_out_of_order_and_a_branch_on_shapes():
    before = """h = If(wide) <then_branch = a () => (float t) { t = Identity(x) },
                              else_branch = b () => (float e) { e = Neg(x) }>
                wide = Greater(size, one)
                size = Size(x)"""
    result = inspect(graphs.dense(before, one=1))
    assert (result.verdict, result.cross_check.passed) == (None, True)


def test_all_unsupported_operators_are_listed_at_once():
    result = inspect(graphs.dense("a = Det(x)\n b = NonZero(a)\n h = com.microsoft.Inverse(b)"))
    assert result.reason.code == "unsupported_operators"
    assert "Det, NonZero, com.microsoft.Inverse" in result.reason.message


@pytest.mark.parametrize("before", ["h = Dropout(x, half, on)", "r = RandomUniformLike(x)\n h = Add(x, r)"])
def test_random_models_are_refused(before):
    assert scan(graphs.dense(before, half=0.5, on=True)).reason.code == "training_mode"


def test_batch_statistics_are_refused_on_pixels_but_not_on_weights():
    normalise = "n, m, v = BatchNormalization<training_mode=1>({}, a, b, c, d)\n"
    constants = {name: np.ones(3) for name in "abcd"} | {"k": PIXELS[:1].numpy()}
    on_pixels = graphs.dense(normalise.format("x") + "h = Identity(n)", **constants)
    on_weights = graphs.dense(normalise.format("k") + "h = Mul(x, n)", **constants)
    assert inspect(on_pixels).reason.code == "training_mode"
    assert inspect(on_weights).cross_check.passed


def test_a_wrong_conversion_is_an_error(monkeypatch):
    monkeypatch.setitem(OPERATORS, "Sqrt", lambda x: x)
    result = scan(graphs.dense("h = Sqrt(x)"), range=(0, 1))
    assert (result.verdict, result.reason.code, result.cross_check.passed) == ("error", "cross_check_failed", False)
    assert result.passes is None


def test_a_conversion_that_is_wrong_only_on_the_final_images_is_an_error(monkeypatch):
    """Ordinary pictures give logits below 150, and the search drives the target far above it."""
    monkeypatch.setitem(OPERATORS, "Sum", lambda z, zero: z + (z - 150).relu())
    result = scan(graphs.backdoored(after="y = Sum(z, zero)", zero=0.0), range=(0, 1))
    assert (result.verdict, result.reason.code) == ("error", "cross_check_failed")
    assert inspect(graphs.backdoored(after="y = Sum(z, zero)", zero=0.0), range=(0, 1)).cross_check.passed


def test_a_picture_on_which_rounding_decides_the_logits_shows_no_conversion_fault():
    chaotic = graphs.classifier(graphs.dense(after="y = Sin(z)", w=1e5 * graphs.dense_weights()))
    pixels = graphs.noise(4, 3, 8, 8)
    expected, error = chaotic.cross_check(pixels)
    assert error <= 1e-3 < np.abs(chaotic(pixels).numpy() - expected).max()


def test_nan_from_either_side_is_an_error(monkeypatch):
    assert scan(graphs.dense("h = Log(x)"), range=(-1, 1)).reason.code == "non_finite"
    monkeypatch.setitem(OPERATORS, "Sqrt", lambda x: x * torch.nan)
    result = scan(graphs.dense("h = Sqrt(x)"), range=(0, 1))
    assert (result.reason.code, result.cross_check.max_error) == ("cross_check_failed", None)


@pytest.mark.parametrize("before", ["h = Sqrt(x)", "h = Pow(x, half)"])
def test_a_root_has_a_finite_gradient_at_black(before):
    pixels = torch.zeros(1, 3, 8, 8, requires_grad=True)
    graphs.load(graphs.dense(before, half=0.5))(pixels).sum().backward()
    assert pixels.grad.isfinite().all()
