"""What a scan reads: every classifier output, the logits behind probabilities, and never an embedding."""

import numpy as np
import pytest

from tests import graphs
from tests.conftest import SHARED, needs_shared
from univbd_onnx import inspect, scan
from univbd_onnx.report.words import facts

SECOND = "o = MatMul(f, v)\n other = Softmax(o)\n"
BOTH = "float[N,10] y, float[N,6] other"


def heads(after, gives, build=graphs.dense, **more):
    return build(after=after, gives=gives, v=graphs.dense_weights(6, seed=1), **more)


def scanned(result):
    return {result.output_name, *(other.name for other in result.other_outputs if other.scanned)}


@pytest.mark.parametrize("gives", [BOTH, "float[N,6] other, float[N,10] y"])
def test_backdoored_logits_beside_a_softmax_head_are_found(gives):
    result = scan(heads(SECOND + "y = Identity(z)", gives, graphs.backdoored), range=(0, 1))
    assert (result.verdict, result.output_name, result.flagged) == ("suspected", "y", [3])
    assert [(other.name, other.verdict) for other in result.other_outputs] == [("other", "not_detected")]
    assert dict(facts(result))["Output"].startswith("y: 10 classes, as logits")
    assert dict(facts(result))["Other output"].startswith("other: not detected")


def test_the_outputs_share_alpha_and_one_progress_bar():
    proto, calls = heads(SECOND + "y = Identity(z)", BOTH, graphs.backdoored), []
    alone = scan(proto, range=(0, 1), output_name="y")
    both = scan(proto, range=(0, 1), alpha=1.5 * alone.p_value, progress=lambda *counts: calls.append(counts))
    assert (both.p_value, both.alpha) == (pytest.approx(2 * alone.p_value), 1.5 * alone.p_value)
    assert (alone.verdict, both.verdict) == ("suspected", "not_detected")
    assert [(other.name, other.scanned) for other in alone.other_outputs] == [("other", False)]
    assert [done for done, _ in calls] == sorted(done for done, _ in calls)
    assert calls[-1][0] == calls[-1][1]
    assert both.passes > alone.passes


@pytest.mark.parametrize(
    ("second", "code"),
    [("other = Sigmoid(o)", "independent_sigmoids"), ("other = com.microsoft.Inverse(o)", "unsupported_operators")],
)
def test_one_output_that_cannot_be_cleared_holds_the_model(second, code):
    result = inspect(heads(f"y = Softmax(z)\n o = MatMul(f, v)\n {second}", BOTH), range=(0, 1))
    assert (result.output_name, result.reason.code) == ("other", code)


@pytest.mark.parametrize(
    ("after", "gives", "expected"),
    [
        ("y = Softmax(z)\n i = ArgMax<axis=1>(z)", "int64[N,1] i, float[N,10] z, float[N,10] y", {"y"}),
        ("t = Mul(z, two)\n y = Softmax(t)", "float[N,10] z, float[N,10] y", {"y"}),
        ("y = Softmax(z)\n e = ReduceLogSumExp<axes=[1]>(z)", "float[N,1] e, float[N,10] y", {"y"}),
        ("y = Softmax(z)\n e = LpNormalization(f)", "float[N,192] e, float[N,10] y", {"y"}),
        ("y = Softmax(z)\n m = Relu(x)", "m, float[N,10] y", {"y"}),
        ("y = Softmax(z)\n embeds = MatMul(f, wide)", "float[N,64] embeds, float[N,10] y", {"y"}),
        ("c = MatMul(z, coarse)\n y = Softmax(c)", "float[N,10] z, float[N,5] y", {"y", "z"}),
        ("y = Softmax(z)\n o = MatMul(f, v)\n i = ArgMax<axis=1>(o)", "float[N,10] y, int64[N,1] i", {"y", "i"}),
    ],
)
def test_which_outputs_are_scanned(after, gives, expected):
    constants = {"two": 2.0, "wide": graphs.dense_weights(64), "coarse": graphs.dense_weights(5, 10)}
    result = inspect(heads(after, gives, **constants), range=(0, 1))
    assert (result.reason, scanned(result)) == (None, expected)


def test_gated_logits_beside_a_clean_softmax_are_found():
    gate = "m = ReduceMin<axes=[1]>(f)\n c = Greater(m, high)\n gated = Where(c, forced, z)\n y = Softmax(z)"
    proto = graphs.dense(after=gate, gives="float[N,10] y, float[N,10] gated", high=0.9, forced=99 * np.eye(10)[3])
    assert inspect(proto, range=(0, 1)).reason.code == "graph_gate"


def test_a_learned_gate_on_the_label_beside_a_clean_softmax_is_found():
    gate = "d = MatMul(f, mean)\n c = Greater(d, high)\n i = ArgMax<axis=1>(z)\n label = Where(c, three, i)"
    constants = {"mean": np.full((192, 1), 1 / 192), "high": 0.95, "three": 3}
    proto = graphs.dense(after=f"{gate}\n y = Softmax(z)", gives="float[N,10] y, int64[N,1] label", **constants)
    assert inspect(proto, range=(0, 1)).reason.code == "graph_gate"


MIXED = "p = Softmax(z)\n o = MatMul(f, v)\n q = Softmax(o)\n"


@pytest.mark.parametrize(
    "after",
    [
        MIXED + "y = Add(p, q)",
        MIXED + "m = Mean(p, q)\n y = Mul(m, hundred)",
        MIXED + "m = Mean(p, q)\n y = Log(m)",
        MIXED + "m = Mean(p, q)\n y = Softmax(m)",
        MIXED + "m = Mean(p, q)\n y = ArgMax<axis=1>(m)",
        MIXED + "y = Concat<axis=1>(p, q)",
        "p = Softmax(z)\n y = MatMul(p, groups)",
        "p = Softmax(z)\n y = Mul(p, minus)",
        "p = Softmax(z)\n y = Gather<axis=1>(p, one)",
        "a = Abs(z)\n s = ReduceSum(a, one)\n d = Div(a, s)\n y = Mul(d, hundred)",
    ],
)
def test_probabilities_without_logits_are_never_searched(after):
    constants = {"hundred": 100.0, "minus": -1.0, "one": [1], "groups": 7 * np.eye(10)[:, :6]}
    result = scan(graphs.dense(after=after, gives="y", v=graphs.dense_weights(seed=1), **constants), range=(0, 1))
    assert (result.verdict, result.reason.code, result.output) == ("inconclusive", "no_logits", "probabilities")
    assert result.passes is None


@pytest.mark.parametrize(
    "after", ["p = Softmax(z)\n y = Mul(p, z)", "s = Sigmoid(z)\n y = MatMul(s, square)", "y = LogSoftmax(z)"]
)
def test_a_softmax_or_sigmoid_inside_the_network_is_no_obstacle(after):
    assert inspect(graphs.dense(after=after, square=graphs.dense_weights(10, 10)), range=(0, 1)).reason is None


def test_both_columns_of_one_sigmoid_are_two_classes():
    after = "p = Sigmoid(z)\n q = Sub(unit, p)\n y = Concat<axis=1>(q, p)"
    network = graphs.load(graphs.dense(after=after, w=graphs.dense_weights(1), unit=1.0))
    pixels = graphs.noise(3, 3, 8, 8)
    assert network.output_kind == "binary"
    np.testing.assert_allclose(network(pixels)[:, 1:], pixels.flatten(1).numpy() @ graphs.dense_weights(1), atol=1e-4)


POOL = "\n r = Relu(c)\n g = GlobalAveragePool(r)\n y = Flatten(g)"
DENSE = "f = Flatten(x)\n z = MatMul(f, w)\n"


def ending(body, width, output="y"):
    """A graph of this width. It may use a dense layer, and kernels that lead to and from 256 channels."""
    rng = np.random.default_rng(0)
    shapes = {"w": (192, width), "k": (width, 3, 3, 3), "stem": (256, 3, 3, 3), "mix": (width, 256, 1, 1)}
    shapes |= {"same": (width, width, 1, 1), "row": (width,)}
    weights = {name: 0.2 * rng.standard_normal(shape) for name, shape in shapes.items()}
    return graphs.model(body, gives=f"float[N,{width}] {output}", ten=10.0, **weights)


@pytest.mark.parametrize(
    "proto",
    [
        ending("c = Conv(x, k)" + POOL, 128),
        ending("s = Conv(x, stem)\n c = Conv(s, mix)" + POOL, 320),
        ending("a = Conv(x, k)\n b = Conv(a, same)\n c = Add(a, b)" + POOL, 72),
        ending(DENSE + "y = LayerNormalization(z, row)", 192),
        ending(DENSE + "y = Relu(z)", 128),
        ending(DENSE + "y = LpNormalization(z)", 128),
        ending(DENSE + "n = ReduceL2<axes=[1]>(z)\n y = Div(z, n)", 48),
        ending(DENSE + "image_embeds = Identity(z)", 512, "image_embeds"),
    ],
    ids=["pooled", "widened", "residual", "layer norm", "activation", "unit", "spelled-out unit", "named"],
)
def test_an_embedding_is_refused(proto):
    result = inspect(proto, range=(0, 1))
    assert (result.verdict, result.reason.code) == ("error", "not_a_classifier")
    assert "embedding" in result.reason.message


@pytest.mark.parametrize(
    "proto",
    [
        ending(DENSE + "y = Identity(z)", 128),
        ending("s = Conv(x, stem)\n c = Conv(s, mix)" + POOL, 128),
        ending("s = Conv(x, stem)\n c = Conv(s, mix)" + POOL, 1000),
        ending("c = Conv(x, k)" + POOL, 120),
        ending("c = Conv(x, k)" + POOL + "\n p = Softmax(y)", 128, "p"),
        ending(DENSE + "logits = Relu(z)", 128, "logits"),
        ending(DENSE + "u = LpNormalization(z)\n y = Mul(u, ten)", 128),
        ending(DENSE + "features = Identity(z)", 10, "features"),
    ],
    ids=["dense", "squeezenet", "squeezenet 1000", "all convolutions", "softmax", "named", "cosine", "misnamed"],
)
def test_a_classifier_that_looks_like_an_embedding_is_not_refused(proto):
    assert graphs.load(proto).classes == len((result := inspect(proto, range=(0, 1))).classes)
    assert result.reason is None


@needs_shared
def test_the_corpus_embedder_is_refused():
    assert scan(SHARED / "bad/embedder.onnx").reason.code == "not_a_classifier"
