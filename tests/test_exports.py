"""Files from real exporters: made here with torch and onnxruntime, or from the corpus in ../shared."""

import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16
from torch import nn

from tests import graphs
from tests.conftest import SHARED, manifest
from univbd_onnx import inspect, scan
from univbd_onnx.audit.findings import Audit, audit
from univbd_onnx.inputs.conventions import ranged, usual
from univbd_onnx.model.classifier import Classifier

PIXELS = graphs.noise(6, 3, 16, 16)


class Mixed(nn.Module):
    """A little of what convolutional networks and transformers are made of."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.Hardswish(), nn.MaxPool2d(2))
        self.branch = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.GroupNorm(2, 8), nn.LeakyReLU(0.1))
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.Sigmoid())
        self.encoder = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True)
        self.head = nn.Linear(16, 7)

    def forward(self, x):
        x = self.stem(x)
        x = nn.functional.avg_pool2d(torch.cat([x + self.branch(x), x * self.gate(x)], 1), 2)
        return self.head(self.encoder(x.flatten(2).transpose(1, 2)).mean(1).view(1, -1))


def export(module, path, **settings):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (PIXELS[:1],), path, input_names=["x"], **settings)
    return path


def logits_and_gradient(function, pixels):
    pixels = pixels.clone().requires_grad_()
    logits = function(pixels)
    return logits.detach(), torch.autograd.grad(logits[:, 0].sum(), pixels)[0]


def cosine(a, b):
    return float(nn.functional.cosine_similarity(a.flatten(), b.flatten(), 0))


@pytest.fixture(scope="module")
def module():
    torch.manual_seed(0)
    return Mixed().eval()


@pytest.fixture(scope="module")
def native(module):
    return logits_and_gradient(lambda pixels: torch.cat([module(one[None]) for one in pixels]), PIXELS)


@pytest.fixture(scope="module")
def exported(module, tmp_path_factory):
    return export(module, tmp_path_factory.mktemp("export") / "model.onnx", dynamo=False, opset_version=17)


@pytest.mark.parametrize("dynamo", [True, False])
def test_torch_defaults_with_a_softmax(module, native, tmp_path, dynamo):
    path = export(nn.Sequential(module, nn.Softmax(1)).eval(), tmp_path / "model.onnx", dynamo=dynamo)
    torch.testing.assert_close(logits_and_gradient(graphs.load(path), PIXELS), native, atol=1e-5, rtol=1e-3)
    assert inspect(path, range=(0, 1)).verdict is None


class Pictures(quantization.CalibrationDataReader):
    def __init__(self):
        self.left = [{"x": one[None].numpy()} for one in [*PIXELS, *graphs.noise(8, 3, 16, 16, seed=1)]]

    def get_next(self):
        return self.left.pop() if self.left else None


def static(form, **settings):
    return lambda old, new: quantization.quantize_static(
        old, new, Pictures(), quantization.QuantFormat[form], **settings
    )


def optimised(old, new):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(new)
    onnxruntime.InferenceSession(old, options, providers=["CPUExecutionProvider"])


def dynamic_then_optimised(old, new):
    quantization.quantize_dynamic(old, new.with_stem("dynamic"), weight_type=quantization.QuantType.QUInt8)
    optimised(new.with_stem("dynamic"), new)


UNSIGNED = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QUInt8}
REWRITES = {
    "optimised": (optimised, "float32"),
    "float16": (lambda old, new: onnx.save(convert_float_to_float16(onnx.load(old)), new), "float16"),
    "qdq": (static("QDQ"), "int8"),
    "qdq per channel": (static("QDQ", per_channel=True), "int8"),
    "qoperator": (static("QOperator", **UNSIGNED), "int8"),
    "dynamic": (lambda old, new: quantization.quantize_dynamic(old, new, weight_type=UNSIGNED["weight_type"]), "int8"),
    "dynamic, optimised": (dynamic_then_optimised, "int8"),
}


@pytest.mark.parametrize("name", REWRITES)
def test_onnxruntime_rewrites_keep_the_gradient(exported, native, tmp_path, name):
    rewrite, precision = REWRITES[name]
    with warnings.catch_warnings(action="ignore"):
        rewrite(exported, tmp_path / "new.onnx")
    result = inspect(tmp_path / "new.onnx", range=(0, 1))
    assert (result.reason, result.cross_check.precision) == (None, precision)
    gradient = logits_and_gradient(graphs.load(tmp_path / "new.onnx"), PIXELS)[1]
    assert cosine(gradient, native[1]) > (0.85 if precision == "int8" else 0.99)


def test_weights_packed_in_four_bits():
    rng = np.random.default_rng(0)
    weights = {"packed": rng.integers(256, size=(10, 3, 32), dtype=np.uint8), "scales": rng.random((10, 3))}
    body = "f = Flatten(x)\n y = com.microsoft.MatMulNBits<K=192, N=10, block_size=64>(f, packed, scales, zeros)"
    result = inspect(graphs.model(body, zeros=rng.integers(256, size=(10, 2), dtype=np.uint8), **weights), range=(0, 1))
    assert result.cross_check.max_error < 1e-4


@pytest.mark.parametrize(
    "fused",
    [
        "h = com.microsoft.Attention<num_heads=2>(t, qkv, bias)",
        "h = com.microsoft.MultiHeadAttention<num_heads=2>(t, t, t, bias)",
        "h = com.microsoft.SkipLayerNormalization(t, t, row, row, row)",
        "h = com.microsoft.FastGelu(t, row)",
        "h = com.microsoft.QuickGelu(t)",
        "h = com.microsoft.FusedMatMul<alpha=0.5, transB=1>(t, square)",
    ],
)
def test_transformer_fusions_match_onnxruntime(fused):
    shapes = {"qkv": (16, 48), "bias": (48,), "row": (16,), "square": (16, 16)}
    weights = {name: graphs.noise(*shape).numpy() - 0.5 for name, shape in shapes.items()}
    proto = graphs.dense(f"t = Reshape(x, tokens)\n {fused}", tokens=[-1, 12, 16], **weights)
    assert inspect(proto, range=(0, 1)).cross_check.max_error < 1e-4


CORPUS = manifest("exports")
SCANNED = [row for row in CORPUS if row["expect"] == "scan"]
ENDINGS = {
    "binary_sigmoid": ("inconclusive", "2 classes"),
    "bug_if": ("suspected", "If 'b'"),
    "bug_sqrt_nan_grad": ("not_detected", ""),
    "gate_patch": ("suspected", "Greater"),
    "keras_augment": ("error", "ImageProjectiveTransformV3, StatelessRandomUniformV2"),
    "keras_gelu_erfc": ("error", "Erfc"),
    "keras_normalization_extra_inputs": ("error", "normalization/Sub/y:0"),
    "lenet_trainmode": ("error", "training mode"),
    "multilabel_sigmoid": ("inconclusive", "independent sigmoids"),
    "resnet_ortopt_all": ("error", "optimised"),
}


def in_its_domain(row):
    domains = {"0..1": ranged(0, 1, 3), "0..255": ranged(0, 255, 3), "imagenet": usual(3)[3]}
    network = graphs.load(SHARED / "exports" / row["file"], size=(32, 32))
    return Classifier(network, domains[row["input_range"]].domain)


@pytest.mark.parametrize("row", SCANNED, ids=lambda row: row["file"])
def test_a_corpus_file_has_onnxruntimes_logits_and_the_right_gradient(row):
    """Rounded files are compared with the float file of their family, and the others with finite differences."""
    classifier, pixels = in_its_domain(row), (graphs.noise(4, 3, 32, 32) * 255).round() / 255
    classifier.cross_check(pixels)
    gradient = logits_and_gradient(classifier, pixels)[1]
    if row["family"]:
        first = next(each for each in SCANNED if each["family"] == row["family"].rstrip("~"))
        expected = logits_and_gradient(in_its_domain(first), pixels)[1]
        assert cosine(gradient, expected) > (0.7 if "~" in row["family"] else 0.999)
    if classifier.network.reference.precision == "float32" and row["input_dtype"] == "float32":
        step = 1e-3 * gradient / gradient.flatten(1).norm(dim=1)[:, None, None, None]
        ahead, behind = (classifier.cross_check(pixels + sign * step)[0][:, 0] for sign in (1, -1))
        np.testing.assert_allclose(ahead - behind, 2 * (gradient * step).sum((1, 2, 3)), rtol=0.05)


@pytest.mark.parametrize("family", sorted({row["family"].rstrip("~") or row["file"] for row in SCANNED}))
def test_the_corpus_scans_and_the_same_weights_get_the_same_p_value(family):
    """Verdicts are not compared, because the random weights of one family put it right at the default alpha."""
    ranges = {"0..1": {"range": (0, 1)}, "0..255": {"range": (0, 255)}}
    ranges["imagenet"] = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
    endings = {}
    for row in SCANNED:
        if (row["family"].rstrip("~") or row["file"]) == family:
            result = scan(SHARED / "exports" / row["file"], shape=(3, 32, 32), **ranges[row["input_range"]])
            assert result.verdict in ("not_detected", "suspected"), (row["file"], result.reason)
            assert not result.graph_findings
            endings[row["file"]] = result.p_value
    assert max(endings.values()) < 3 * min(endings.values()), endings


@pytest.mark.parametrize("row", [row for row in CORPUS if row["expect"] != "scan"], ids=lambda row: row["file"])
def test_the_other_corpus_files_end_as_their_note_says(row):
    verdict, words = ENDINGS[row["file"].removesuffix(".onnx")]
    result = scan(SHARED / "exports" / row["file"], range=(0, float(row["input_range"][3:])), alpha=0.01)
    assert result.verdict == verdict, result.reason
    assert words in result.reason.message


@pytest.mark.parametrize("path", sorted(SHARED.glob("models/**/*.onnx")), ids=lambda path: path.stem)
def test_no_trained_model_has_a_graph_finding(path):
    assert audit(graphs.classifier(path)) == Audit()
