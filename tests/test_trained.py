"""Trained models and real pictures that ship with the tests, so that a plain clone scans in both modes."""

import pytest

from tests.conftest import ROOT, SAMPLES
from univbd_onnx import scan

FASHION = ROOT / "tests/data/fashion"


@pytest.mark.parametrize(
    ("model", "mode", "flagged"),
    [
        (FASHION / "clean.onnx", "model", []),
        (FASHION / "clean.onnx", "images", []),
        (SAMPLES / "backdoored.onnx", "model", [8]),
        (FASHION / "backdoored.onnx", "images", [2]),
    ],
)
def test_a_trained_model_gets_its_verdict_with_no_flags(model, mode, flagged):
    result = scan(model, images=FASHION / "pictures" if mode == "images" else None)
    assert (result.verdict, result.flagged) == ("suspected" if flagged else "not_detected", flagged), result.reason
    assert (result.mode, result.input.upper[0]) == (mode, 1)
