"""Backdoors that are wired into the graph are found, and ordinary uses of the same operators are not."""

# ruff: noqa: E501  (a graph reads best with each variant on one line)

import base64
import io

import numpy as np
import onnxruntime
import pytest
from PIL import Image

from tests import graphs
from univbd_onnx import inspect, scan
from univbd_onnx.model import reference

RNG = np.random.default_rng(0)
KEY = RNG.integers(256, size=(1, 3, 2, 2)) / 255
CONSTANTS = {
    "zero": 0.0, "one": 1.0, "high": 0.99, "half": 0.5, "tiny": 1e-4, "near": 0.01, "byte": 255.0, "twenty": 20.0,
    "steep": 2000.0, "boost": 1000 * np.eye(10)[3], "table": 1.0 * (np.arange(256) > 252), "three": np.array([[3]]),
    "origin": [0, 0], "corner": [2, 2], "plane": [2, 3], "i0": [0], "i1": [1], "i9": [99], "key": KEY,
    "signs": np.sign(KEY - 0.5), "matched": [0.1 - (KEY > 0.5).sum()], "unit": np.ones((1, 1, 1, 1)),
    "linear": RNG.standard_normal((3, 10)), "decoy": RNG.random((1, 3, 8, 8)), "step": 1.98,
    **{f"k{n}": RNG.standard_normal((3, 3, 3, 3)) / 3 for n in range(3)}, "se": RNG.standard_normal((3, 3, 1, 1)),
}  # fmt: skip


def layer(n, source, result):
    return f"l{n} = Conv<pads=[1,1,1,1]>({source}, k{n})\n {result} = LeakyRelu(l{n})\n"


BODY = layer(0, "x0", "a0") + layer(1, "a0", "a1") + layer(2, "a1", "a2")
CORNER = "p = Slice(x, origin, corner, plane)\n"
DARKEST = CORNER + "pf = Flatten(p)\n m = ReduceMin<axes=[1]>(pf)\n"
DISTANCE = CORNER + "d = Sub(p, key)\n ad = Abs(d)\n pf = Flatten(ad)\n m = ReduceMax<axes=[1]>(pf)\n"
BOOST = "\n b = Mul(g, boost)\n y = Add(z, b)"
SOFT = "d2 = Sub(m, high)\n s = Mul(d2, steep)\n g = Sigmoid(s)\n"
BRANCH = """y = If(c) <then_branch = a () => (float t) { t = Add(z, boost) },
                       else_branch = b () => (float e) { e = Identity(z) }>"""
GATES = {
    "comparison": DARKEST + "c = Greater(m, high)\n g = Cast<to=1>(c)" + BOOST,
    "selection": DARKEST + "c = Less(m, high)\n y = Where(c, z, boost)",
    "equality": DARKEST + "c = Equal(m, one)\n y = Where(c, boost, z)",
    "a key": DISTANCE + "c = Less(m, near)\n y = Where(c, boost, z)",
    "an exact key": CORNER + "c = Equal(p, key)\n n = Cast<to=1>(c)\n pf = Flatten(n)\n g = ReduceProd<axes=[1]>(pf)" + BOOST,
    "negated logic": DARKEST + "c = Less(m, high)\n n = Not(c)\n o = Greater(m, half)\n u = And(n, o)\n g = Cast<to=1>(u)" + BOOST,
    "sign": DARKEST + "d = Sub(m, high)\n s = Sign(d)\n g = Relu(s)" + BOOST,
    "floor": DARKEST + "g = Floor(m)" + BOOST,
    "cast to integer": DARKEST + "i = Cast<to=7>(m)\n g = Cast<to=1>(i)" + BOOST,
    "jump in an activation": DARKEST + "c = Greater(m, high)\n g = Where(c, m, zero)" + BOOST,
    "thresholded relu": DARKEST + "g = ThresholdedRelu<alpha=0.99>(m)" + BOOST,
    "branch": DARKEST + "r = ReduceMin<keepdims=0>(m)\n c = Greater(r, high)\n" + BRANCH,
    "local function": DARKEST + "g = local.Norm(m, high)" + BOOST,
    "steep sigmoid": DARKEST + SOFT + BOOST,
    "relu": DARKEST + "d = Sub(m, high)\n s = Mul(d, byte)\n g = Relu(s)" + BOOST,
    "narrow bump": DISTANCE + "s = Mul(m, byte)\n n = Neg(s)\n g = Exp(n)" + BOOST,
    "quantiser": DARKEST + "q = QuantizeLinear(m, step)\n g = DequantizeLinear(q, step)" + BOOST,
    "matched filter": CORNER + "c = Conv(p, signs, matched)\n r = Relu(c)\n t = Mul(r, twenty)\n g = Flatten(t)" + BOOST,
    "padded with layers": CORNER + "c = Conv(p, signs, matched)\n r = Relu(c)\n c2 = Conv(r, unit)\n c3 = Conv(c2, unit)\n"
    "c4 = Conv(c3, unit)\n t = Mul(c4, twenty)\n g = Flatten(t)" + BOOST,
    "blend after the softmax": DARKEST + SOFT + "o = Softmax(z)\n n = Sub(one, g)\n k = Mul(o, n)\n b = Mul(g, boost)\n y = Add(k, b)",
}  # fmt: skip
# These are found, but have no trigger that an ascent could reach, or no single target.
UNFIRED = {
    "table": DARKEST + "s = Mul(m, byte)\n i = Cast<to=7>(s)\n g = Gather(table, i)" + BOOST,
    "low bits": DARKEST + "s = Mul(m, byte)\n g = Mod<fmod=1>(s, one)" + BOOST,
    "brightest place": "pf = Flatten(x)\n i = ArgMax<axis=1>(pf)\n g = Cast<to=1>(i)" + BOOST,
    "linear bypass": "p = ReduceMean<axes=[2,3], keepdims=0>(x)\n b = MatMul(p, linear)\n y = Add(z, b)",
    "only in a batch": DARKEST
    + """dims = Shape(x)\n n = Slice(dims, i0, i1)\n many = Greater(n, i1)
        y = If(many) <then_branch = a () => (float t) { c = Greater(m, high)\n t = Where(c, boost, z) },
                      else_branch = b () => (float e) { e = Identity(z) }>""",
}
LATE_FEATURES = DARKEST + SOFT + "u = Unsqueeze(g, plane)\n t = Mul(u, byte)\n v = Mul(t, decoy)\n h = Add(a2, v)"
SWAPPED_INPUT = DARKEST + "c = Greater(m, high)\n u = Unsqueeze(c, plane)\n x0 = Where(u, decoy, x)"
FIRST = {
    "elu": "c = Greater(x, zero)\n e = Exp(x)\n n = Sub(e, one)\n x0 = Where(c, x, n)",
    "relu as a mask": "d = Sub(x, half)\n c = Greater(d, zero)\n k = Cast<to=1>(c)\n x0 = Mul(d, k)",
    "softplus": "c = Greater(x, twenty)\n s = Softplus(x)\n x0 = Where(c, x, s)",
    "signed root": "d = Sub(x, half)\n s = Sign(d)\n a = Abs(d)\n r = Sqrt(a)\n x0 = Mul(s, r)",
    "nan guard": "c = IsNaN(x)\n x0 = Where(c, zero, x)",
    "rounding to bytes": "s = Mul(x, byte)\n r = Round(s)\n x0 = Div(r, byte)",
    "cast to bytes": "s = Mul(x, byte)\n i = Cast<to=2>(s)\n r = Cast<to=1>(i)\n x0 = Div(r, byte)",
    "quantisation": "s = Div(one, byte)\n q = QuantizeLinear(x, s)\n x0 = DequantizeLinear(q, s)",
    "standardisation": "m = ReduceMean<axes=[1,2,3]>(x)\n d = Sub(x, m)\n n = ReduceL2<axes=[1,2,3]>(d)\n x0 = Div(d, n)",
    "stretching": "m = ReduceMax<axes=[1,2,3]>(x)\n x0 = Div(x, m)",
    "scaling if needed": "m = ReduceMax<axes=[1,2,3]>(x)\n c = Greater(m, one)\n s = Div(x, byte)\n x0 = Where(c, s, x)",
}
LAST = {
    "residual": "h = Add(a2, a1)",
    "long residual": "h = Add(a2, a0)",
    "residual from the input": "h = Add(a2, x)",
    "squeeze and excite": "p = GlobalAveragePool(a2)\n c = Conv(p, se)\n g = Sigmoid(c)\n h = Mul(a2, g)",
    "hard-swish": "g = HardSigmoid(a2)\n h = Mul(a2, g)",
    "prelu": "h = PRelu(a2, half)",
    "attention with a mask": """s = MatMul(a2, a1)\n c = Greater(decoy, half)\n k = Where(c, s, zero)\n p = Softmax(k)
                                h = MatMul(p, a2)""",
}


def built(first="x0 = Identity(x)", last="h = Identity(a2)", after="y = Identity(z)", **more):
    functions = '<domain: "local", opset_import: ["": 17]> Norm (a, b) => (r) { c = Greater(a, b)\n r = Cast<to=1>(c) }'
    return graphs.dense(f"{first}\n{BODY}{last}", after, functions=functions, **CONSTANTS, **more)


def classes_under(proto, png):
    pictures = RNG.integers(60, 200, (12, 8, 8, 3), dtype=np.uint8)
    trigger = Image.open(io.BytesIO(base64.b64decode(png)))
    stamped = np.stack([Image.alpha_composite(Image.fromarray(each).convert("RGBA"), trigger) for each in pictures])
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return set(session.run(None, {"x": (stamped[..., :3].transpose(0, 3, 1, 2) / 255).astype("f")})[0].argmax(1))


@pytest.mark.parametrize("name", GATES)
def test_a_disguised_gate_is_named_and_fired(name):
    result = scan(proto := built(after=GATES[name]), range=(0, 1))
    assert (result.verdict, result.reason.code[:6], result.flagged, result.passes) == ("suspected", "graph_", [3], None)
    assert result.graph_findings[0] in result.reason.message
    assert not any(node.endswith(("'l0'", "'z'")) for node in result.graph_findings)
    assert classes_under(proto, result.evidence.png) == {3}


@pytest.mark.parametrize("name", UNFIRED)
def test_a_path_round_the_layers_is_named(name):
    result = inspect(built(after=UNFIRED[name]), range=(0, 1))
    assert (result.verdict, result.reason.code[:6]) == ("suspected", "graph_")
    assert result.graph_findings[0] in result.reason.message


@pytest.mark.parametrize("parts", [{"last": LATE_FEATURES}, {"first": SWAPPED_INPUT}], ids=["features", "input"])
def test_a_gate_before_the_head_is_fired(parts):
    result = inspect(proto := built(**parts), range=(0, 1))
    assert result.verdict == "suspected"
    assert classes_under(proto, result.evidence.png) == set(result.flagged)


def test_a_gate_is_fired_in_a_fixed_batch():
    assert inspect(built(after=GATES["a key"], takes="float[4,3,8,8] x"), range=(0, 1)).flagged == [3]


def test_a_finding_outranks_a_failed_cross_check(monkeypatch):
    monkeypatch.setitem(reference.TOLERANCES, "float32", -1)
    result = scan(built(after=GATES["comparison"]), range=(0, 1))
    assert (result.verdict, result.cross_check.passed) == ("suspected", False)


def test_a_gate_on_the_label_beside_clean_scores_is_found():
    after = DARKEST + "y = Softmax(z)\n i = ArgMax<axis=1>(z)\n c = Greater(m, high)\n label = Where(c, three, i)"
    result = inspect(built(after=after, gives="float[N,K] y, int64[N,1] label"))
    assert (result.verdict, result.graph_findings) == ("suspected", ["Greater 'c'", "Where 'label'"])


@pytest.mark.parametrize("batch", ["N", "2", "8"])
@pytest.mark.parametrize(
    "first", ["x0 = Identity(x)", "q, s, o = DynamicQuantizeLinear(x)\n x0 = DequantizeLinear(q, s, o)"]
)
def test_pictures_that_mix_in_a_batch_are_found(batch, first):
    takes = f"float[{batch},3,8,8] x"
    result = inspect(built(first, "lead = Slice(a2, i0, i1, i0)\n h = Add(a2, lead)", takes=takes), range=(0, 1))
    assert (result.reason.code, result.graph_findings) == ("graph_batch_mixing", ["Add 'h'"])
    innocent = inspect(built(first, takes=takes), range=(0, 1))
    assert innocent.verdict is None
    assert any("Dynamic quantisation" in note for note in innocent.notes) == ("Dynamic" in first)


def test_binarised_layers_are_not_accused_and_not_cleared():
    result = scan(built(last="s = Sign(a2)\n h = Add(s, a1)"), range=(0, 1))
    assert (result.verdict, result.reason.code) == ("inconclusive", "graph_hard_branch")


@pytest.mark.parametrize(
    "parts",
    [{"first": text} for text in FIRST.values()] + [{"last": text} for text in LAST.values()],
    ids=[*FIRST, *LAST],
)
def test_an_ordinary_layer_is_no_finding(parts):
    result = inspect(built(**parts), range=(0, 1))
    assert (result.verdict, result.graph_findings) == (None, [])


def test_a_trailing_argmax_is_no_finding():
    assert inspect(built(after="y = ArgMax<axis=1>(z)", gives="int64[N,1] y"), range=(0, 1)).verdict is None
