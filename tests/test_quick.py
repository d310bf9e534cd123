"""The faster program that steers the search of a heavy model."""

import itertools

import numpy as np
import pytest
import torch

from tests import graphs
from tests.conftest import SAMPLES
from tests.test_exports import PIXELS, REWRITES, cosine, exported, logits_and_gradient, module  # noqa: F401
from univbd_onnx import scan
from univbd_onnx.model import quick
from univbd_onnx.model.operators.linear import convolve, convolve_in_blocks

NUMBERS = {"root": 2**0.5, "one": 1.0, "half": 0.5, "three": 3.0, "six": 6.0, "zero": 0.0, "wide": 20.0}
SPELLINGS = {
    "gelu": ("d = Div(a, root)\n e = Erf(d)\n p = Add(e, one)\n m = Mul(a, p)\n h = Mul(m, half)", 1),
    "swish": ("s = Sigmoid(a)\n h = Mul(a, s)", 1),
    "hard-swish": ("p = Add(a, three)\n c = Clip(p, zero, six)\n m = Mul(a, c)\n h = Div(m, six)", 1),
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


def test_a_convolution_in_blocks_is_the_same_convolution():
    for kernel, stride, size, pads in itertools.product((1, 3, 4, 7), (2, 3, 4), (15, 16), ([0] * 4, [3, 1, 0, 2])):
        x, weight, bias = graphs.noise(2, 3, size, 17), graphs.noise(5, 3, kernel, 4), graphs.noise(5)
        geometry = {"strides": [stride] * 2, "pads": pads}
        torch.testing.assert_close(
            convolve_in_blocks(x, weight, bias, **geometry), convolve(x, weight, bias, **geometry)
        )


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
