"""A verdict depends on what the network computes, not on how it was saved."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnxruntime import quantization

from benchmarks.zoo.training import write_pictures
from tests import graphs
from tests.conftest import SAMPLES
from univbd_onnx import scan
from univbd_onnx.detect.stand_ins import stand_ins
from univbd_onnx.search.ascent import Meter


class Editor:
    """A sample, which ends in a hidden Gemm, a Relu and a last Gemm."""

    def __init__(self, name, seed):
        self.proto, self.rng = onnx.load(SAMPLES / f"{name}.onnx"), np.random.default_rng(seed)
        self.tensors = {tensor.name: tensor for tensor in self.proto.graph.initializer}
        self.hidden, self.last = [node for node in self.proto.graph.node if node.op_type == "Gemm"]
        self.convolutions = [node for node in self.proto.graph.node if node.op_type == "Conv"]
        self.proto.graph.output[0].type.tensor_type.shape.dim[1].dim_param = "classes"

    def change(self, name, function):
        values = function(numpy_helper.to_array(self.tensors[name])).astype("f")
        self.tensors[name].CopyFrom(numpy_helper.from_array(values, name))

    def rearrange(self, before, after, order, scale):
        """Permute and rescale one layer's outputs, and undo that in the next."""
        for name in before.input[1:]:
            self.change(name, lambda each: (each[order].T * scale).T)
        self.change(after.input[1], lambda each: each[:, order] / scale.reshape(-1, *[1] * (each.ndim - 2)))

    def add_classes(self, rows, biases):
        self.change(self.last.input[1], lambda each: np.r_[each, rows * each.std()])
        self.change(self.last.input[2], lambda each: np.r_[each, biases])


def rescaled(editor, folder):
    for before, after in ((editor.hidden, editor.last), editor.convolutions[-2:]):
        width = editor.tensors[before.input[1]].dims[0]
        editor.rearrange(before, after, editor.rng.permutation(width), np.exp(editor.rng.uniform(-3, 3, width)))
    return editor.proto


def split(editor, folder):
    weights = numpy_helper.to_array(editor.tensors[editor.last.input[1]])
    mixing = np.linalg.qr(editor.rng.standard_normal((16, 10)))[0]
    editor.change(editor.last.input[1], lambda _: mixing.T)
    editor.proto.graph.initializer.append(numpy_helper.from_array((mixing @ weights).T.astype("f"), "first_half"))
    editor.proto.graph.node.append(helper.make_node("MatMul", [editor.last.input[0], "first_half"], ["halfway"]))
    editor.last.input[0] = "halfway"
    return editor.proto


def masked(editor, folder):
    editor.add_classes(editor.rng.standard_normal((1, 96)), [-(10.0 ** editor.rng.uniform(3, 9))])
    return editor.proto


def spare(editor, folder):
    editor.add_classes(0.02 * editor.rng.standard_normal((14, 96)), np.full(14, -3))
    return editor.proto


def quantised(editor, folder):
    class Pictures(quantization.CalibrationDataReader):
        batches = iter([{"pixels": stand_ins(graphs.classifier(editor.proto), Meter()).numpy()}])

        def get_next(self):
            return next(self.batches, None)

    quantization.quantize_static(editor.proto, folder / "int8.onnx", Pictures())
    return folder / "int8.onnx"


@pytest.fixture(scope="module", params=[("backdoored", False), ("backdoored", True), ("clean", False)], ids=str)
def original(request, tmp_path_factory):
    name, images = request.param[0], None
    if request.param[1]:
        classifier = graphs.classifier(onnx.load(SAMPLES / f"{name}.onnx"))
        pictures, images = stand_ins(classifier, Meter()), tmp_path_factory.mktemp("pictures")
        write_pictures(images, pictures, classifier(pictures).argmax(1))
    return name, images, scan(SAMPLES / f"{name}.onnx", images=images)


@pytest.mark.parametrize("rewrite", [rescaled, split, masked, spare, quantised])
def test_a_rewrite_that_keeps_the_predictions_keeps_the_verdict(original, rewrite, tmp_path):
    name, images, before = original
    after = scan(rewrite(Editor(name, seed=int(images is None)), tmp_path), range=(0, 1), images=images)
    assert (after.verdict, after.flagged) == (("suspected", [8]) if name == "backdoored" else ("not_detected", []))
    if rewrite is not quantised:
        z_scores = [[each.probes["patch"] for each in result.classes[:10]] for result in (before, after)]
        np.testing.assert_allclose(*z_scores, atol=1)
