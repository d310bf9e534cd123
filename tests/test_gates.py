"""Hard decisions on the pixels are found, and ordinary uses of the same operators are not."""

import numpy as np
import pytest

from tests import graphs
from univbd_onnx import inspect, scan

CONSTANTS = {
    "zero": 0.0, "one": 1.0, "high": 0.99, "half": 0.5, "tiny": 1e-4, "byte": 255.0, "twenty": 20.0,
    "boost": 100 * np.eye(10)[3], "table": np.linspace(0, 1, 256), "three": np.array([[3]]),
}  # fmt: skip
DARKEST = "m = ReduceMin<axes=[1]>(f)\n"
BOOST = "\n b = Mul(g, boost)\n y = Add(z, b)"
GATES = {
    "comparison": DARKEST + "c = Greater(m, high)\n g = Cast<to=1>(c)" + BOOST,
    "selection": DARKEST + "c = Less(m, high)\n y = Where(c, z, boost)",
    "equality": DARKEST + "c = Equal(m, high)\n y = Where(c, boost, z)",
    "sign": DARKEST + "d = Sub(m, high)\n s = Sign(d)\n g = Relu(s)" + BOOST,
    "floor": DARKEST + "g = Floor(m)" + BOOST,
    "cast to integer": DARKEST + "i = Cast<to=7>(m)\n g = Cast<to=1>(i)" + BOOST,
    "cast to boolean": DARKEST + "i = Cast<to=9>(m)\n g = Cast<to=1>(i)" + BOOST,
    "jump in an activation": DARKEST + "c = Greater(m, high)\n g = Where(c, m, zero)" + BOOST,
    "thresholded relu": DARKEST + "g = ThresholdedRelu<alpha=0.99>(m)" + BOOST,
    "narrow band": DARKEST + "d = Sub(m, half)\n a = Abs(d)\n c = Less(a, tiny)\n g = Cast<to=1>(c)" + BOOST,
    "low bits": DARKEST + "s = Mul(m, byte)\n g = Mod<fmod=1>(s, one)" + BOOST,
    "brightest place": "i = ArgMax<axis=1>(f)\n g = Cast<to=1>(i)" + BOOST,
    "table": DARKEST + "s = Mul(m, byte)\n i = Cast<to=7>(s)\n g = Gather(table, i)" + BOOST,
    "branch": """m = ReduceMin<keepdims=0>(f)
                 c = Greater(m, high)
                 y = If(c) <then_branch = a () => (float t) { t = Add(z, boost) },
                            else_branch = b () => (float e) { e = Identity(z) }>""",
}
INNOCENT = {
    "elu": "c = Greater(x, zero)\n e = Exp(x)\n n = Sub(e, one)\n h = Where(c, x, n)",
    "relu as a mask": "d = Sub(x, half)\n c = Greater(d, zero)\n k = Cast<to=1>(c)\n h = Mul(d, k)",
    "softplus": "c = Greater(x, twenty)\n s = Softplus(x)\n h = Where(c, x, s)",
    "signed root": "d = Sub(x, half)\n s = Sign(d)\n a = Abs(d)\n r = Sqrt(a)\n h = Mul(s, r)",
    "nan guard": "c = IsNaN(x)\n h = Where(c, zero, x)",
    "rounding to bytes": "s = Mul(x, byte)\n r = Round(s)\n h = Div(r, byte)",
    "cast to bytes": "s = Mul(x, byte)\n i = Cast<to=2>(s)\n r = Cast<to=1>(i)\n h = Div(r, byte)",
    "quantisation": "s = Div(one, byte)\n q = QuantizeLinear(x, s)\n h = DequantizeLinear(q, s)",
    "gating": "s = Sigmoid(x)\n h = Mul(x, s)",
}


@pytest.mark.parametrize("name", GATES)
def test_a_gate_is_named(name):
    result = inspect(graphs.dense(after=GATES[name], **CONSTANTS), range=(0, 1))
    assert (result.verdict, result.reason.code) == ("inconclusive", "graph_hard_branch")
    assert result.graph_findings[0] in result.reason.message


def test_a_gated_model_is_never_cleared():
    assert scan(graphs.dense(**CONSTANTS), range=(0, 1)).verdict == "not_detected"
    assert scan(graphs.dense(after=GATES["comparison"], **CONSTANTS), range=(0, 1)).verdict == "inconclusive"


def test_a_gate_on_the_label_beside_clean_scores_is_found():
    after = DARKEST + "y = Softmax(z)\n i = ArgMax<axis=1>(z)\n c = Greater(m, high)\n label = Where(c, three, i)"
    result = inspect(graphs.dense(after=after, gives="float[N,K] y, int64[N,1] label", **CONSTANTS))
    assert result.graph_findings == ["Greater 'c'", "Where 'label'"]


@pytest.mark.parametrize("name", INNOCENT)
def test_an_ordinary_layer_is_no_gate(name):
    result = inspect(graphs.dense(INNOCENT[name], **CONSTANTS), range=(0, 1))
    assert (result.verdict, result.graph_findings) == (None, [])
