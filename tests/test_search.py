"""The ascent loop, on networks whose answer is known on paper."""

from functools import partial

import numpy as np
import pytest
import torch
from scipy.optimize import linprog
from torch._subclasses.fake_tensor import FakeTensorMode

from benchmarks.baseline import published_search
from tests import graphs
from univbd_onnx import scan
from univbd_onnx.detect.baseline import Baseline, Task
from univbd_onnx.detect.changes import Budget, ChangeSearch
from univbd_onnx.detect.largest import largest_margins
from univbd_onnx.detect.margin import Margin
from univbd_onnx.detect.pairs import all_to_all, one_source
from univbd_onnx.detect.published import Published
from univbd_onnx.detect.screening import Screen
from univbd_onnx.detect.signals import SIGNALS
from univbd_onnx.detect.signals.signal import Fitted
from univbd_onnx.detect.stand_ins import Nudge
from univbd_onnx.model.classifier import Classifier, Domain
from univbd_onnx.search import ascent, executor
from univbd_onnx.search.ascent import Meter
from univbd_onnx.search.tracing import trace

SHAPE_READING = """
    s = Shape(x)
    n = Slice(s, zero, one)
    wanted = Concat<axis=0>(n, rest)
    padded = Pad(x, pads)
    c = Conv(padded, kernel)
    big = Resize<mode="linear">(c, , scales)
    q = QuantizeLinear(big, step)
    d = DequantizeLinear(q, step)
    cut = Slice(d, zero, eight, two)
    pooled = AveragePool<kernel_shape=[1, 2], strides=[1, 2]>(cut)
    h = Reshape(pooled, wanted)
"""


def shape_reading_model():
    kernel = np.random.default_rng(0).standard_normal((3, 3, 3, 3))
    constants = {"zero": [0], "one": [1], "two": [2], "eight": [8], "rest": [-1], "pads": [0, 0, 1, 1] * 2}
    return graphs.dense(SHAPE_READING, kernel=kernel, scales=[1.0, 1, 2, 2], step=0.02, **constants)


def search(probe, meter=None):
    return largest_margins(probe, meter or Meter())


def test_classes_with_pixels_of_their_own_reach_the_sum_of_their_weights():
    """Class k is k + 1 times the sum of its own 32 pixels: set those to 1 and all others to 0."""
    weights = np.kron(np.diag(np.arange(1.0, 7)), np.ones((32, 1)))
    found = search(Margin(graphs.classifier(graphs.dense(w=weights)), seed=0))
    np.testing.assert_allclose(found, 32 * np.arange(1, 7), rtol=0.01)


def test_a_peak_inside_the_range_is_found():
    """Logit k is height k minus the distance from picture k. On that picture, each other class has its own
    height minus the distance between the two pictures, and no picture does better (triangle inequality)."""
    centres, heights = 0.2 + 0.6 * graphs.noise(5, 192).numpy(), np.float32([1, 2, 3, 2, 1])
    body = """f = Flatten(x)
              u = Unsqueeze(f, one)
              d = Sub(u, centres)
              r = ReduceL2<axes=[2], keepdims=0>(d)
              y = Sub(heights, r)"""
    found = search(Margin(graphs.classifier(graphs.model(body, centres=centres, heights=heights, one=[1])), seed=0))
    rivals = heights - np.linalg.norm(centres[:, None] - centres, axis=2) - 1e9 * np.eye(5)
    np.testing.assert_allclose(found, heights - rivals.max(1), rtol=0.02)


def test_a_linear_classifier_comes_close_to_its_linear_programme():
    weights = graphs.dense_weights()
    found = search(Margin(graphs.classifier(graphs.dense()), seed=0))
    for target, margin in enumerate(found):
        gaps = np.delete(weights - weights[:, [target]], target, axis=1).T
        bounds = [(0, 1)] * 192 + [(None, None)]
        best = -linprog([0] * 192 + [-1], np.c_[gaps, np.ones(9)], np.zeros(9), bounds=bounds).fun
        assert 0.9 * best < margin <= best + 1e-3


@pytest.mark.parametrize("scale", [0.1, 30], ids=["runs to the end", "stops early"])
def test_the_published_probe_is_the_published_loop(scale):
    weights = scale * np.kron(np.diag(np.arange(1.0, 7)), np.ones((32, 1)))
    classifier = graphs.classifier(graphs.dense(w=weights))
    probe, meter = Published(classifier, seed=0), Meter()
    starts = torch.stack([probe.start(target)["x"] for target in range(6)])
    expected, _ = published_search(lambda pixels: pixels.flatten(1) @ torch.tensor(weights).float(), starts)
    np.testing.assert_allclose(search(probe, meter), expected, rtol=1e-4)
    assert (meter.passes < 6 * 8000) == (scale == 30)
    assert meter.done == 6 * 8000


def test_the_batch_size_does_not_change_the_answer(monkeypatch):
    classifier = graphs.classifier(graphs.dense())
    together = search(Margin(classifier, seed=0))
    monkeypatch.setattr(ascent, "batch_size", lambda _: 12)  # four classes, so the last batch is filled up
    np.testing.assert_allclose(search(Margin(classifier, seed=0)), together, rtol=0.01)


def test_the_batch_is_halved_for_as_long_as_memory_runs_out(monkeypatch):
    classifier, step, sizes = graphs.classifier(graphs.dense()), ascent.step, []
    expected = search(Margin(classifier, seed=0))

    def cramped(probe, state):
        sizes.append(len(state["x"]))
        if sizes[-1] > limit:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return step(probe, state)

    monkeypatch.setattr(ascent, "step", cramped)
    limit = 3
    np.testing.assert_allclose(search(Margin(classifier, seed=0)), expected, rtol=0.01)
    assert sizes[:3] == [10, 5, 2]
    limit = 0
    assert scan(graphs.dense(), range=(0, 1)).reason.code == "out_of_memory"


def probes(classifier):
    pictures = graphs.noise(40, *classifier.shape)
    baseline, fitted = Baseline(classifier, pictures, 0), [s for s in SIGNALS.values() if isinstance(s, Fitted)]
    searches = [
        kind(baseline, fitted, lambda target: Task(target, torch.arange(30), torch.arange(30, 40)), Budget(4, 3))
        for kind in (ChangeSearch, all_to_all._Away, one_source._Contrast)
    ]
    nudge = Nudge(classifier, pictures, torch.arange(2), grid=4, rate=0.1)
    return [Margin(classifier, 0), Published(classifier, 0), Screen(classifier, 0), nudge, *searches]


@pytest.mark.parametrize("number", range(7))
def test_the_traced_step_reads_no_tensor_on_the_host(number):
    """Fake tensors have no values, so any attempt to read one raises."""
    probe = probes(graphs.classifier(shape_reading_model()))[number]
    runner = executor.Executor(partial(ascent.step, probe), ascent.first_state(probe, [0, 1]))
    runner.advance()
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        runner.traced(*map(mode.from_tensor, runner.state.values()))
        with pytest.raises(Exception, match="_local_scalar_dense"):
            mode.from_tensor(torch.ones(())).item()
    kernels = [str(node.target) for node in runner.traced.graph.nodes if node.op == "call_function"]
    assert any("convolution_backward" in kernel for kernel in kernels)
    assert not [kernel for kernel in kernels if "lift_fresh" in kernel or "_local_scalar" in kernel]


def test_a_step_makes_no_tensor_on_another_device():
    """The meta device stands in for a GPU: torch refuses to mix its tensors with the CPU's."""
    on_cpu = graphs.classifier(shape_reading_model())
    probe = Margin(Classifier(on_cpu.network.to(torch.device("meta")), Domain((-1,) * 3, (1,) * 3, bgr=True)), seed=0)
    assert {tensor.device.type for tensor in ascent.step(probe, ascent.first_state(probe, [0, 1])).values()} == {"meta"}


def test_a_replay_that_differs_falls_back_to_eager_steps():
    """A value that Python changes between steps is baked into the trace."""
    rates = iter([1.0, 10.0, 100.0])
    runner = executor.Executor(lambda state: {"x": state["x"] + next(rates)}, {"x": torch.zeros(1)})
    for _ in range(3):
        runner.advance()
    assert runner.state["x"].item() == 111
    assert "differed" in runner.fallback


def test_folding_constants_keeps_a_buffer_that_is_written_in_place():
    x = torch.ones(3)
    traced = trace(lambda x: x.copy_(torch.zeros(4)[1:].add_(x) * 2), [x])
    traced(x)
    traced(x)
    assert x.tolist() == [8, 8, 8]
