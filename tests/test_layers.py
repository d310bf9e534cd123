"""Finding a network's inner layers, and what the clean pictures say of them."""

import numpy as np
import pytest
import torch

from tests import graphs
from univbd_onnx.detect.baseline import Baseline, active_classes
from univbd_onnx.model.layers import find_layers, logits_from, read

KERNELS = {
    "first": graphs.dense_weights(3, values=5)[:, :, None, None],
    "second": graphs.dense_weights(5, values=7)[:, :, None, None],
    "head": graphs.dense_weights(6, values=7),
}
MAPS = "a = Conv(x, first)\n b = Relu(a)\n c = Conv(b, second)\n d = Relu(c)\n"


def test_a_linear_head_gives_its_weights():
    head = graphs.dense_weights(6, values=10)
    classifier = graphs.classifier(graphs.dense(after="r = Relu(z)\n y = Gemm(r, head)", head=head))
    baseline = Baseline(classifier, graphs.noise(40, 3, 8, 8), seed=0)
    logits, *_, features = baseline.read(graphs.noise(3, 3, 8, 8))
    np.testing.assert_allclose(features[:, 0].numpy() @ head, logits, atol=1e-4)
    np.testing.assert_allclose(baseline.head, baseline.centred(torch.tensor(head)).T, atol=1e-6)


@pytest.mark.parametrize("batch", ["N", "2"])
@pytest.mark.parametrize(
    "pooling",
    [
        "p = GlobalAveragePool(d)\n f = Flatten(p)",
        "t = Transpose<perm=[0,2,3,1]>(d)\n f = ReduceMean<axes=[1,2], keepdims=0>(t)",
    ],
    ids=["channels first", "channels last"],
)
def test_the_maps_have_their_channels_and_lead_to_the_logits(batch, pooling):
    body, pixels = f"{MAPS} {pooling}\n y = MatMul(f, head)", graphs.noise(3, 3, 8, 8)
    classifier = graphs.classifier(graphs.model(body, takes=f"float[{batch},3,8,8] x", **KERNELS))
    layers = find_layers(classifier, [0.5, 1])
    logits, *maps = read(classifier, pixels, layers)
    assert [tuple(each.shape) for each in maps] == [(3, 64, 5), (3, 64, 7), (3, 1, 7)]
    np.testing.assert_allclose(maps[1].mean(1), maps[2][:, 0], atol=1e-5)
    for layer, activations in zip(layers, maps, strict=True):
        np.testing.assert_allclose(logits_from(classifier, layer, activations), logits, atol=1e-5)


def test_a_value_inside_a_residual_block_is_no_layer():
    body = MAPS + "e = Conv(d, inner)\n g = Relu(e)\n s = Add(d, g)\n p = GlobalAveragePool(s)\n y = Flatten(p)"
    inner = graphs.dense_weights(7, values=7)[:, :, None, None]
    classifier = graphs.classifier(graphs.model(body, inner=inner, **KERNELS))
    made_by = classifier.network.program.producers()
    assert {made_by[layer.value].node.output[0] for layer in find_layers(classifier, [0.3, 1])} <= {"b", "d", "s"}


def test_spare_and_masked_classes_are_not_active():
    logits = torch.randn(50, 5, generator=torch.Generator().manual_seed(0)) * torch.tensor([3, 2, 3, 0.01, 3])
    assert active_classes(logits - torch.tensor([0, 0, 4, 0, 1e4])).tolist() == [True, True, True, False, False]
    assert active_classes(logits[:, 2:4]).all()  # a single logit, beside the zero that stands for the other class
