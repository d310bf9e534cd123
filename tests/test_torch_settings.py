"""A scan inside a program that has its own torch settings."""

import subprocess
import sys
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from tests import graphs
from tests.conftest import ROOT
from univbd_onnx import scan
from univbd_onnx.model.torch_settings import standard_settings
from univbd_onnx.search.executor import _capture

# Some of these settings cannot be undone, so they are tried in a process of their own.
CALLER = """
import torch
from torch import backends as b
from tests import graphs
from univbd_onnx import inspect

def state():
    owners = b, b.cudnn, b.cudnn.conv, b.cudnn.rnn, b.cuda.matmul, b.mkldnn, b.mkldnn.conv, b.mkldnn.matmul
    flags = b.cudnn.enabled, b.cudnn.benchmark, b.cudnn.deterministic, torch.are_deterministic_algorithms_enabled()
    return [each.fp32_precision for each in owners], flags, torch.get_default_dtype(), torch.get_rng_state().tolist()

def check():
    before = state()
    proto = graphs.dense("h = Conv(x, k)", k=graphs.dense_weights(3, 3)[..., None, None])
    result = inspect(proto, range=(0, 1))
    assert result.reason is None and result.cross_check.max_error < 1e-5, result
    assert state() == before

check()
assert b.cudnn.allow_tf32
b.fp32_precision = "ieee"
assert set(state()[0]) == {"ieee"}, "a precision no longer follows its parent"
check()
b.fp32_precision = "tf32"
check()
b.fp32_precision = "none"
torch.set_float32_matmul_precision("medium")
check()
assert torch.get_float32_matmul_precision() == "medium"
b.cudnn.conv.fp32_precision, b.mkldnn.conv.fp32_precision, b.cudnn.benchmark = "ieee", "bf16", True
torch.use_deterministic_algorithms(True)
torch.set_default_dtype(torch.float64)
check()
"""


def test_process_wide_settings_neither_break_a_scan_nor_change():
    done = subprocess.run([sys.executable, "-c", CALLER], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_callers_modes_change_no_number():
    proto = graphs.backdoored()
    plain = scan(proto, range=(0, 1))
    with torch.autocast("cpu"), torch.no_grad(), default_dtype(torch.float16), torch.device("meta"):
        inside = scan(proto, range=(0, 1))
        after = torch.is_autocast_enabled("cpu"), torch.is_grad_enabled(), torch.empty(1).dtype, torch.empty(1).is_meta
    assert replace(inside, seconds=None) == replace(plain, seconds=None)
    assert after == (True, False, torch.float16, True)


def test_the_last_of_overlapping_scans_restores_the_settings():
    first, second = standard_settings(), standard_settings()
    with default_dtype(torch.float64):
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        during = torch.get_default_dtype()
        second.__exit__(None, None, None)
        assert (during, torch.get_default_dtype()) == (torch.float32, torch.float64)


@pytest.mark.parametrize("failing", ["capture_begin", "capture_end"])
def test_a_failed_capture_leaves_the_callers_stream_current(monkeypatch, failing):
    """torch's own `graph` context runs here, over streams that are mocks."""
    current = [callers := Mock()]

    class StreamContext:
        def __init__(self, stream):
            self.stream = stream

        def __enter__(self):
            self.before, current[0] = current[0], self.stream

        def __exit__(self, *_):
            current[0] = self.before

    fakes = {"Stream": Mock, "stream": StreamContext, "current_stream": lambda: current[0], "device": nullcontext}
    fakes["CUDAGraph"] = lambda: Mock(**{f"{failing}.side_effect": RuntimeError("the capture was invalidated")})
    for name, fake in (fakes | {"synchronize": Mock(), "empty_cache": Mock()}).items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(torch._C, "_host_emptyCache", Mock(), raising=False)
    with pytest.raises(RuntimeError, match="invalidated"):
        _capture(Mock(), [SimpleNamespace(device=torch.device("cuda"), clone=Mock())])
    assert current[0] is callers
