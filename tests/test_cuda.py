"""The CUDA graph path. Skipped without a GPU."""

import numpy as np
import pytest
import torch

from tests.conftest import SAMPLES
from tests.test_search import shape_reading_model
from univbd_onnx import scan

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("name", ["clean", "backdoored"])
def test_the_gpu_agrees_with_the_cpu(name):
    on_cpu, on_gpu = (scan(SAMPLES / f"{name}.onnx", device=device) for device in ("cpu", "cuda"))
    assert (on_gpu.verdict, on_gpu.flagged, on_gpu.device) == (on_cpu.verdict, on_cpu.flagged, "cuda:0")
    np.testing.assert_allclose([c.margin for c in on_gpu.classes], [c.margin for c in on_cpu.classes], rtol=0.15)
    assert scan(SAMPLES / f"{name}.onnx", device="cuda").classes == on_gpu.classes


@pytest.mark.parametrize("method", ["ensemble", "univbd"])
def test_the_step_is_captured_and_replayed(method, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    result = scan(shape_reading_model(), device="cuda", range=(0, 1), method=method)
    assert result.cross_check.passed
    assert not result.notes
    assert len(replays) > 5


def test_reduced_precision_is_captured_and_keeps_the_verdict(monkeypatch):
    monkeypatch.setattr("univbd_onnx.model.classifier.HEAVY_BYTES", 0)
    result = scan(SAMPLES / "backdoored.onnx", device="cuda", effort="thorough")
    assert (result.flagged, result.notes) == ([8], [])


def test_a_step_that_cannot_be_captured_runs_eagerly(monkeypatch):
    def refuse(*_):
        raise RuntimeError("capture is not permitted")

    monkeypatch.setattr("univbd_onnx.search.executor._capture", refuse)
    result = scan(SAMPLES / "backdoored.onnx", device="cuda")
    assert result.flagged == [8]
    assert "eagerly" in result.notes[0]
