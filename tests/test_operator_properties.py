"""Operators with seeded random attributes, in old and new opsets, against onnxruntime."""

import random

import numpy as np
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

from tests import graphs
from univbd_onnx.core.errors import ScanError
from univbd_onnx.model.program import INPUT, specialise
from univbd_onnx.search.tracing import trace

SHAPE = (1, 4, 9, 10)
ROUNDS = 25


def floats(rng, *shape):
    return np.random.default_rng(rng.getrandbits(32)).standard_normal(shape).astype(np.float32)


def pair(rng, low, high):
    return [rng.randint(low, high) for _ in range(2)]


def geometry(rng, kernel, dilated):
    settings = {"strides": pair(rng, 1, 3)}
    if rng.random() < 0.3:
        settings["strides"] = [min(stride, size) for stride, size in zip(settings["strides"], kernel, strict=True)]
        return settings | {"auto_pad": rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])}
    settings["pads"] = [rng.randrange(size) for size in kernel * 2]
    return settings | ({"dilations": pair(rng, 1, 2)} if dilated else {})


def conv(rng):
    kernel, group = pair(rng, 1, 4), rng.choice([1, 2, 4])
    inputs = [floats(rng, 8, 4 // group, *kernel), floats(rng, 8)][: rng.randint(1, 2)]
    return "Conv", rng.choice([7, 11, 22]), inputs, geometry(rng, kernel, True) | {"group": group}


def conv_transpose(rng):
    kernel, group = pair(rng, 2, 4), rng.choice([1, 2])
    settings = geometry(rng, kernel, True) | {"group": group}
    if "pads" in settings:
        settings["output_padding"] = [rng.randrange(stride) for stride in settings["strides"]]
    return "ConvTranspose", rng.choice([11, 22]), [floats(rng, 4, 3, *kernel), floats(rng, 3 * group)], settings


def pool(rng):
    op, kernel, opset = rng.choice(["MaxPool", "AveragePool", "LpPool"]), pair(rng, 2, 4), rng.choice([8, 19, 22])
    settings = geometry(rng, kernel, opset > 8) | {"kernel_shape": kernel}
    if opset > 8 and "pads" in settings:
        settings["ceil_mode"] = rng.randint(0, 1)
    if op == "AveragePool":
        settings["count_include_pad"] = rng.randint(0, 1)
    return op, opset, [], settings


def resize(rng):
    settings = {
        "mode": rng.choice(["nearest", "linear", "cubic"]),
        "coordinate_transformation_mode": rng.choice(
            ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
        ),
        "nearest_mode": rng.choice(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
    }
    if settings["mode"] != "nearest":
        settings["antialias"] = rng.randint(0, 1)
    if settings["mode"] == "cubic":
        settings |= {"exclude_outside": rng.randint(0, 1), "cubic_coeff_a": rng.choice([-0.5, -0.75])}
    if rng.random() < 0.5:
        return "Resize", 19, [None, None, np.array([1, 4, *pair(rng, 2, 20)])], settings
    return "Resize", 19, [None, np.float32([1, 1, *rng.choices([0.5, 0.7, 0.75, 1.5, 2], k=2)])], settings


def old_resize(rng):
    op, opset = rng.choice([("Upsample", 7), ("Upsample", 9), ("Resize", 10)])
    scales = [1.0, 1.0, *rng.choices([1.5, 2.0, 3.0] + [0.5, 0.6] * (op == "Resize"), k=2)]
    settings = {"mode": rng.choice(["nearest", "linear"])}
    return (op, opset, [], settings | {"scales": scales}) if opset == 7 else (op, opset, [np.float32(scales)], settings)


def pad(rng):
    mode = rng.choice(["constant", "reflect", "edge", "wrap"])
    least = -2 if mode == "constant" else 0
    pads = [0, 0, *pair(rng, least, 3), 0, 0, *pair(rng, least, 3)]
    if mode != "wrap" and rng.random() < 0.5:
        return "Pad", 9, [], {"pads": pads, "mode": mode, "value": 1.5}
    return "Pad", 19, [np.array(pads), np.float32(1.5)], {"mode": mode}


def slices(rng):
    axes, steps = rng.sample([1, -2, 3], 2), rng.choices([1, 2, -1, -3], k=2)
    starts = [rng.choice([0, 1, -20] if step > 0 else [-1, 3, 20]) for step in steps]
    ends = [rng.choice([3, -1, 2**62] if step > 0 else [0, -(2**62)]) for step in steps]
    if steps == [1, 1] or rng.random() < 0.2:
        return "Slice", 9, [], {"starts": [0, -3], "ends": [3, 100], "axes": [axis % 4 for axis in axes]}
    return "Slice", 13, [np.array(each) for each in (starts, ends, axes, steps)], {}


def reduction(rng):
    op = "Reduce" + rng.choice(["Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp"])
    axes, settings = rng.sample([1, -2, -1], rng.randint(1, 3)), {"keepdims": rng.randint(0, 1)}
    return (op, 11, [], settings | {"axes": axes}) if rng.random() < 0.5 else (op, 18, [np.array(axes)], settings)


def normalisation(rng):
    scale, bias, axis = floats(rng, 4), floats(rng, 4), rng.choice([1, 2, -1])
    return rng.choice(
        [
            ("BatchNormalization", rng.choice([7, 9, 15]), [scale, bias, bias, scale**2], {"epsilon": 1e-3}),
            ("InstanceNormalization", rng.choice([7, 22]), [scale, bias], {}),
            ("GroupNormalization", 21, [scale, bias], {"num_groups": rng.choice([1, 2, 4])}),
            ("LayerNormalization", 17, [floats(rng, *SHAPE[axis:])], {"axis": axis}),
            ("RMSNormalization", 23, [floats(rng, *SHAPE[axis:])], {"axis": axis}),
            ("LRN", rng.choice([7, 13]), [], {"size": rng.choice([3, 5]), "alpha": 0.5}),
            ("LpNormalization", 13, [], {"axis": axis, "p": rng.randint(1, 2)}),
            (rng.choice(["Softmax", "LogSoftmax"]), rng.choice([11, 13]), [], {"axis": axis}),
        ]
    )


def activation(rng):
    plain = ["Relu", "Elu", "Selu", "LeakyRelu", "HardSigmoid", "Sigmoid", "Softplus", "Softsign", "Tanh"]
    return rng.choice(
        [
            (rng.choice(plain), rng.choice([7, 13, 22]), [], {}),
            ("PRelu", rng.choice([7, 16]), [floats(rng, *rng.choice([(1,), (10,), (4, 1, 1), (9, 10)]))], {}),
            ("Clip", 7, [], {"min": -0.5, "max": 0.7}),
            ("Clip", 13, rng.choice([[np.float32(0)], [None, np.float32(0.5)]]), {}),
        ]
    )


def grid_sample(rng):
    settings = {"mode": rng.choice(["linear", "nearest", "cubic"]), "align_corners": rng.randint(0, 1)}
    settings["padding_mode"] = rng.choice(["zeros", "border", "reflection"])
    return "GridSample", 20, [floats(rng, 1, 5, 6, 2).clip(-0.95, 0.95)], settings


def one_node(op, opset, inputs, settings):
    names = ["" if value is None else f"c{number}" for number, value in enumerate(inputs)]
    graph = helper.make_graph(
        [helper.make_node(op, ["x", *names], ["y"], **settings)],
        "test",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, SHAPE)],
        [helper.make_empty_tensor_value_info("y")],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in zip(names, inputs, strict=True) if name],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


KINDS = [conv, conv_transpose, pool, resize, old_resize, pad, slices, reduction, normalisation, activation, grid_sample]


@pytest.mark.parametrize("seed", range(ROUNDS))
@pytest.mark.parametrize("draw", KINDS, ids=lambda draw: draw.__name__)
def test_values_and_traced_gradient(draw, seed):
    rng = random.Random(seed)
    case = draw(rng)
    proto, x, direction = one_node(*case), floats(rng, *SHAPE), floats(rng, *SHAPE)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options, providers=["CPUExecutionProvider"])
    program = specialise(proto, {}, SHAPE)
    run = torch.vmap(lambda one: program.run({INPUT: one})[program.outputs[0]])

    def expected(step):
        return session.run(None, {"x": x + np.float32(step) * direction})[0].astype(np.float64)

    np.testing.assert_allclose(run(torch.tensor(x)[None])[0], expected(0), rtol=1e-3, atol=1e-4, err_msg=str(case))

    # Outputs with a kink inside the finite difference get no weight.
    ahead, behind = (expected(1e-3) - expected(0)) / 1e-3, (expected(0) - expected(-1e-3)) / 1e-3
    weights = floats(rng, *ahead.shape) * np.isclose(ahead, behind, rtol=0.02, atol=0.01)

    def step(batch, gradient):
        batch = batch.detach().requires_grad_()
        gradient.copy_(torch.autograd.grad((run(batch) * torch.tensor(weights)).sum(), batch)[0])

    gradient = torch.zeros(2, *SHAPE)
    trace(step, [graphs.noise(2, *SHAPE), gradient])(torch.tensor(np.stack([direction, x])), gradient)
    terms = weights * (ahead + behind) / 2
    assert float((gradient[1].numpy() * direction).sum()) == pytest.approx(
        terms.sum(), abs=0.02 * np.linalg.norm(terms) + 0.01
    )


@pytest.mark.parametrize("op", ["Relu", "Flatten", "MaxPool"])
def test_an_unknown_attribute_is_refused_and_not_dropped(op):
    settings = {"kernel_shape": [2, 2]} if op == "MaxPool" else {}
    with pytest.raises(ScanError, match="twist"):
        specialise(one_node(op, 17, [], settings | {"twist": 1}), {}, SHAPE)
