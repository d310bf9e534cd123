"""Every node test case of the onnx package that uses only supported operators."""

import re
import warnings

import numpy as np
import pytest
import torch
from onnx import ModelProto, TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases

from tests.conftest import ROOT
from univbd_onnx.files.storage import all_nodes
from univbd_onnx.model.graph import opset_of
from univbd_onnx.model.operators import SUPPORTED, full_name
from univbd_onnx.model.program import INPUT, specialise
from univbd_onnx.model.reference import Reference

NEWEST_OPSET = 28
PLAIN_TYPES = {"float16", "float32", "float64", "int8", "uint8", "int16", "int32", "int64", "bool"}
# What no image classifier does, and docs/models.md lists as unsupported.
OUT_OF_SCOPE = re.compile(
    "_expanded|training|with_past|_nonpad|padded_kv|qk_matmul|maxpool_with_argmax|ext_cache|window_gqa_rank4|col2im_5d|m(ax|in)_empty_set"
)
# In some onnx releases these cases expect other values than onnxruntime gives, and onnxruntime is our reference.
DISPUTED = {
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    "test_resize_downsample_scales_linear_align_corners",
    "test_resize_downsample_scales_cubic_align_corners",
}


def arrays(values):
    return [numpy_helper.to_array(value) if isinstance(value, TensorProto) else value for value in values]


def in_scope(case):
    values = [value for side in case.data_sets[0] for value in arrays(side)]
    return (
        7 <= opset_of(case.model) <= NEWEST_OPSET
        and {full_name(node) for node in all_nodes(case.model.graph.node)} <= SUPPORTED
        and all(isinstance(value, np.ndarray | np.generic) and value.dtype.name in PLAIN_TYPES for value in values)
        and not OUT_OF_SCOPE.search(case.name)
    )


with warnings.catch_warnings(action="ignore"):
    CASES = [case for case in collect_testcases() if in_scope(case)]


def test_the_docs_list_exactly_the_supported_operators():
    table = (ROOT / "docs/models.md").read_text().split("## Operators")[1].split("\n## ")[0]
    rows = [line.split("|")[2] for line in table.splitlines() if line.startswith("| ")][1:]
    assert {name.strip() for row in rows for name in row.split(",")} == {name.split(".")[-1] for name in SUPPORTED}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_node_case(case):
    """The first input stands for the pixels if it is a float tensor, and is then mapped over a batch of two."""
    inputs, outputs = map(arrays, case.data_sets[0])
    proto = ModelProto()
    proto.CopyFrom(case.model)
    graph, first = proto.graph, proto.graph.node[0].op_type
    live = bool(inputs) and inputs[0].dtype.kind == "f" and first not in ("Range", "OneHot")
    for value, array in list(zip(graph.input, inputs, strict=True))[live:]:
        graph.initializer.append(numpy_helper.from_array(np.asarray(array), value.name))
    del graph.input[live:]
    if not live:
        graph.input.add(name="unused")
    if first == "LayerNormalization":  # its other outputs are for training
        del graph.output[1:]
    if case.name in DISPUTED:
        outputs = Reference(proto, {})(inputs[0][None])
    x = torch.tensor(inputs[0]).float() if live else torch.zeros(1)
    program = specialise(proto, {}, x.shape)

    def run(one):
        values = program.constants | program.run({INPUT: one})
        return [values[number] for number in program.outputs]

    for actual, expected in zip(torch.vmap(run)(torch.stack([x, x])), outputs, strict=False):
        assert actual.shape[1:] == expected.shape
        tolerance = 3e-3 if "float16" in {np.asarray(a).dtype.name for a in (*inputs, expected)} else 1e-4
        np.testing.assert_allclose(actual[1].double(), np.float64(expected), rtol=max(tolerance, 1e-3), atol=tolerance)
