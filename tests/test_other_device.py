"""The detector on a stand-in for a GPU, whose tensors may not meet the CPU's or be read by numpy."""

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests import graphs
from univbd_onnx.core.options import Options
from univbd_onnx.detect import detector, screening
from univbd_onnx.detect.largest import checked_logits
from univbd_onnx.model import quick
from univbd_onnx.model.classifier import Classifier
from univbd_onnx.model.rehearsal import Watcher
from univbd_onnx.search.ascent import Meter

DEVICE, aten = torch.device("meta"), torch.ops.aten
INDEXING = {aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default}


class Remote(torch.Tensor):
    """Says that it is on the device, and keeps its values on the CPU."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        made = cls._make_wrapper_subclass(cls, held.shape, held.stride(), dtype=held.dtype, device=DEVICE)
        made.held = held
        return made

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise AssertionError("the mode comes first")

    def tolist(self):
        return self.held.tolist()


class Kernels(Watcher):
    """CUDA's rules: only a single number, an index or a copy may come from the CPU."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        is_remote = any(isinstance(each, Remote) for each in tensors)
        assert all(isinstance(each, Remote) or each.is_cpu for each in tensors), f"{func} is given no values"
        if is_remote and func is not aten.copy_.default:
            bound = [args[0], *args[2:3]] if func in INDEXING else tensors
            assert all(isinstance(each, Remote) or not each.ndim for each in bound), f"{func} mixes devices"
        if kwargs.get("device"):
            is_remote, kwargs["device"] = kwargs["device"] == DEVICE, torch.device("cpu")
        inputs, settings = tree_map_only(Remote, lambda each: each.held, (args, kwargs))
        result = func(*inputs, **settings)
        if is_remote and torch.Tag.inplace_view in func.tags:
            with no_dispatch():
                func(*args, **kwargs)
        if func._schema.is_mutable:
            return args[0]
        return tree_map_only(torch.Tensor, Remote, result) if is_remote else result


class Literals(TorchFunctionMode):
    """torch makes a tensor from a list without any kernel."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (torch.tensor, torch.as_tensor) and (kwargs or {}).get("device") == DEVICE:
            return func(*args, **kwargs | {"device": "cpu"}).to(DEVICE)
        if func is torch.Tensor.__getitem__ and isinstance(args[1], list):
            return args[0][torch.tensor(args[1])]
        return func(*args, **(kwargs or {}))


def test_the_stand_in_refuses_what_a_gpu_would():
    with Literals(), Kernels():
        there = torch.tensor([1.0, 2.0], device=DEVICE)
        assert (there[torch.tensor([1])] * torch.tensor(2)).tolist() == [4]
        for fault in (lambda: there + torch.ones(2), lambda: torch.ones(3)[there.long()], there.numpy):
            with pytest.raises((AssertionError, TypeError, RuntimeError)):
                fault()


@pytest.mark.parametrize("case", ["model", "images", "screened"])
def test_the_detector_finds_the_same_on_another_device(case, monkeypatch):
    monkeypatch.setattr("univbd_onnx.model.classifier.HEAVY_BYTES", 0)
    monkeypatch.setattr(quick, "has_bfloat16", lambda _: False)
    classes = 30 if case == "screened" else 5
    monkeypatch.setattr(screening, "MOST_CLASSES", 29)
    weights = graphs.dense_weights(classes, 64)
    weights[:, 3] *= 2
    body = "o = Sub(x, half)\n c = Conv<strides=[2, 2], pads=[1, 1, 1, 1]>(o, k)\n h = Tanh(c)"
    on_cpu = graphs.classifier(graphs.dense(body, w=weights, k=graphs.noise(4, 3, 3, 3).numpy() - 0.5, half=0.5))
    pictures = None if case == "model" else graphs.noise(80, 3, 8, 8)
    options = Options(effort="thorough" if case == "images" else Options().effort)
    monkeypatch.setattr("univbd_onnx.detect.alpha.weighted", lambda tests: {n: 1e-9 * p for n, p in tests.items()})
    expected = detector.examine(on_cpu, pictures, options, Meter(), checked_logits, True)
    with Literals(), Kernels():
        classifier, meter = Classifier(on_cpu.network.to(DEVICE), on_cpu.domain), Meter()
        found = detector.examine(classifier, pictures, options, meter, checked_logits, True)
    assert classifier.steering is not classifier and not meter.fallbacks
    assert found.evidence and bool(found.pairs_tested) == bool(expected.pairs_tested)
    np.testing.assert_allclose(found.margins, expected.margins, rtol=0.05)
