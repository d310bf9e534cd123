"""The faster program that steers the search of a heavy model."""

import itertools
from functools import partial

import numpy as np
import pytest
import torch

from tests import graphs
from tests.conftest import SAMPLES
from tests.test_exports import PIXELS, REWRITES, cosine, exported, logits_and_gradient, module  # noqa: F401
from univbd_onnx import scan
from univbd_onnx.model import quick
from univbd_onnx.model.convolution import fixed_convolution
from univbd_onnx.model.operators.linear import convolve

NUMBERS = {"root": 2**0.5, "one": 1.0, "half": 0.5, "three": 3.0, "six": 6.0, "zero": 0.0, "wide": 20.0}
NUMBERS["bias"] = np.linspace(-1, 1, 8)
SPELLINGS = {
    "gelu": ("d = Div(a, root)\n e = Erf(d)\n p = Add(e, one)\n m = Mul(a, p)\n h = Mul(m, half)", 1),
    "swish": ("s = Sigmoid(a)\n h = Mul(a, s)", 1),
    "hard-swish": ("p = Add(a, three)\n c = Clip(p, zero, six)\n m = Mul(a, c)\n h = Div(m, six)", 1),
    "swish after a bias": ("b = Add(a, bias)\n s = Sigmoid(b)\n h = Mul(b, s)", 2),
    "swish of one term": ("b = Add(a, bias)\n s = Sigmoid(b)\n h = Mul(a, s)", 3),
    "nearly swish": ("b = Mul(a, root)\n s = Sigmoid(b)\n h = Mul(a, s)", 3),
}


@pytest.fixture(autouse=True)
def all_are_heavy(monkeypatch):
    monkeypatch.setattr("univbd_onnx.model.classifier.HEAVY_BYTES", 0)


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelled_out_activation_becomes_one_step(name, monkeypatch):
    monkeypatch.setattr(quick, "has_bfloat16", lambda _: False)
    text, steps = SPELLINGS[name]
    exact = graphs.classifier(graphs.dense(f"o = Sub(x, half)\n a = Mul(o, wide)\n {text}", **NUMBERS))
    assert len(exact.steering.network.program.steps) == 4 + steps
    torch.testing.assert_close(
        exact.steering(graphs.noise(2, 3, 8, 8)), exact(graphs.noise(2, 3, 8, 8)), atol=1e-3, rtol=1e-4
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("channels", "group"), [(3, 1), (6, 1), (6, 2), (6, 6)])
def test_a_fixed_convolution_has_the_same_values_and_gradient(channels, group, dtype):
    """Small whole numbers are exact in either type."""
    strides, paddings = ([1, 1], [2, 2], [3, 3], [2, 1]), ([0] * 4, [1] * 4, [3, 1, 0, 2])
    for kernel, stride, pads, width, dilation in itertools.product((1, 3, 4), strides, paddings, (4, 15), (1, 2)):
        shapes = (2, 2, channels, 16, width), (6, channels // group, kernel, 2), (6,)
        x, weight, bias = ((2 * graphs.noise(*shape) - 1).round() for shape in shapes)
        geometry, found = {"strides": stride, "pads": pads, "dilations": [dilation, 1], "group": group}, []
        plain = partial(convolve, weight=weight, bias=bias, **geometry)
        fixed = fixed_convolution(x.shape[3:], weight, bias, **geometry)
        for function, given in ((plain, x.requires_grad_()), (fixed, x.to(dtype))):
            y = torch.vmap(function)(given).float()
            found.append((y, *torch.autograd.grad(y, x, graphs.noise(*y.shape).round())))
        torch.testing.assert_close(*found, atol=1e-4, rtol=0)
        with torch.no_grad():
            torch.testing.assert_close(torch.vmap(fixed)(x.to(dtype)).float(), found[0][0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("node", ["Concat<axis=1>(c, c)", "Pad(c, pads)"])
def test_feature_maps_keep_their_channels_last_in_memory(node, monkeypatch):
    """Otherwise every later kernel transposes them, or takes a slow path."""
    monkeypatch.setattr(quick, "has_bfloat16", lambda _: False)
    numbers = {"k": graphs.noise(3, 3, 1, 1).numpy(), "pads": [0, 0, 1, 0, 0, 0, 3, 6]}
    numbers["w"] = graphs.dense_weights(values=384 if "Concat" in node else 3 * 12 * 14)
    exact = graphs.classifier(graphs.dense(f"c = Conv(x, k)\n h = {node}", **numbers))
    value, pixels = exact.network.program.steps[1].outputs, graphs.noise(2, 3, 8, 8)
    assert exact.steering.network.read(pixels, value)[0].stride(2) == 1
    torch.testing.assert_close(exact.steering(pixels), exact.reference(pixels), atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("reduced", [False, True])
@pytest.mark.parametrize("name", REWRITES)
def test_every_kind_of_export_keeps_its_logits_and_gradient(exported, tmp_path, monkeypatch, name, reduced):  # noqa: F811
    monkeypatch.setattr(quick, "has_bfloat16", lambda _: reduced)
    REWRITES[name][0](exported, tmp_path / "new.onnx")
    exact = graphs.classifier(tmp_path / "new.onnx")
    (logits, gradient), expected = (logits_and_gradient(each, PIXELS) for each in (exact.steering, exact))
    assert exact.steering is not exact
    assert cosine(gradient, expected[1]) > 0.85
    torch.testing.assert_close(logits, expected[0], atol=0.05, rtol=0)


def test_reduced_precision_that_spoils_the_gradient_is_not_used(monkeypatch):
    monkeypatch.setattr(quick, "has_bfloat16", lambda _: True)
    body = "c = Conv(x, unit)\n up = Add(c, big)\n down = Sub(up, big)\n h = Mul(down, down)"
    exact = graphs.classifier(graphs.dense(body, unit=np.eye(3)[:, :, None, None], big=1000.0))
    torch.testing.assert_close(exact.steering(graphs.noise(2, 3, 8, 8)), exact(graphs.noise(2, 3, 8, 8)))


def test_the_samples_keep_their_verdicts_in_reduced_precision(monkeypatch):
    monkeypatch.setattr(quick, "has_bfloat16", lambda _: True)
    assert [scan(SAMPLES / f"{name}.onnx").flagged for name in ("clean", "backdoored")] == [[], [8]]
