"""What a scan costs, counted and not timed: kernels, traces, captures, batch sizes, memory and imports."""

import os
import subprocess
import sys
import weakref
from collections import Counter

import pytest
import torch

from tests import graphs
from tests.conftest import ROOT, SAMPLES
from univbd_onnx import scan
from univbd_onnx.audit.findings import audit
from univbd_onnx.batch.startup import keeping_freed_memory
from univbd_onnx.detect.largest import largest_margins
from univbd_onnx.detect.margin import Margin
from univbd_onnx.model import network
from univbd_onnx.model.rehearsal import Watcher
from univbd_onnx.search import ascent, executor
from univbd_onnx.search.ascent import Meter
from univbd_onnx.search.tracing import trace


class Kernels(Watcher):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func] += 1
        return func(*args, **(kwargs or {}))


def recorded(monkeypatch, owner, name):
    """The list that gains the arguments of each call."""
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or function(*arguments))
    return calls


def test_a_scan_gives_a_gpu_few_traces_captures_and_batch_sizes(monkeypatch):
    model = graphs.backdoored()
    expected = scan(model, range=(0, 1))
    monkeypatch.setattr(network, "FILLED_ON", {"cpu"})
    traces, captures = (recorded(monkeypatch, executor, name) for name in ("trace", "_capture"))
    sizes, vmap = set(), torch.vmap
    monkeypatch.setattr(torch, "vmap", lambda function: lambda runs: sizes.add(len(runs)) or vmap(function)(runs))
    result = scan(model, range=(0, 1))
    assert len(traces) == len(captures) == 2  # the margins, and all the signals together
    assert len(sizes) == 1
    assert (result.flagged, result.notes) == (expected.flagged, [])
    assert [each.margin for each in result.classes] == pytest.approx([each.margin for each in expected.classes], 0.01)


def test_a_heavy_model_on_a_cpu_spends_no_step_on_a_check(monkeypatch):
    classifier, checked, trusted = graphs.classifier(graphs.dense()), Meter(), Meter()
    expected = largest_margins(Margin(classifier, seed=0), checked)
    monkeypatch.setattr(ascent, "HEAVY_BYTES", 0)
    assert largest_margins(Margin(classifier, seed=0), trusted).tolist() == expected.tolist()
    assert checked.passes - trusted.passes == classifier.classes * Margin.width


def test_tracing_frees_what_a_step_has_finished_with():
    def step(x):
        doubled = 2 * x
        memory = weakref.ref(doubled.untyped_storage())
        x.add_(doubled)
        del doubled
        assert memory() is None

    x = torch.ones(3)
    trace(step, [x])(x)
    assert x.tolist() == [9, 9, 9]


@pytest.mark.parametrize("levels", [255.0, 2.0], ids=["fine", "coarse"])
def test_the_audit_runs_each_rounding_a_fixed_number_of_times(levels):
    counts = []
    for nodes in (4, 40):
        chain = "".join(f"r{n} = Round(h{n})\n h{n + 1} = Identity(r{n})\n" for n in range(nodes))
        classifier = graphs.classifier(graphs.dense(f"h0 = Mul(x, k)\n {chain} h = Div(h{nodes}, k)", k=levels))
        with Kernels() as kernels:
            assert len(audit(classifier).nodes) == (nodes if levels < 16 else 0)
        counts.append(kernels.counts[torch.ops.aten.round.default])
    assert 0 < counts[1] <= 10 * counts[0]


def test_a_worker_scans_without_torchvision_or_the_compiler_and_can_still_load_it():
    program = f"""
import sys
from univbd_onnx.batch.startup import skip_needless_imports
skip_needless_imports()
import torch, univbd_onnx
assert univbd_onnx.scan({str(SAMPLES / "backdoored.onnx")!r}).flagged == [8]
assert not sys.modules.keys() & {{"torchvision", "torch._dynamo.eval_frame", "scipy.stats"}}
x = torch.ones(1, requires_grad=True)
x.backward()
torch.optim.SGD([x], lr=0.5).step()
assert x.item() == 0.5 and not torch._dynamo.is_compiling()
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)


@pytest.mark.parametrize("own", [None, "glibc.malloc.trim_threshold=1"])
def test_the_users_allocator_settings_win_and_are_given_back(own, monkeypatch):
    monkeypatch.setattr(os, "environ", {"GLIBC_TUNABLES": own} if own else {})
    with keeping_freed_memory():
        settings = os.environ["GLIBC_TUNABLES"]
    assert "mmap_threshold" in settings and settings.endswith(own or "")
    assert os.environ.get("GLIBC_TUNABLES") == own
