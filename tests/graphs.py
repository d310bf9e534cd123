"""Small ONNX graphs for tests."""

import numpy as np
import onnx.parser
import torch
from onnx import helper, numpy_helper

from univbd_onnx.files import reading
from univbd_onnx.model import network
from univbd_onnx.model.classifier import Classifier, Domain


def model(body, *, takes="float[N,3,8,8] x", gives="float[N,K] y", opset=17, functions="", **weights):
    """A model from ONNX's text syntax, with the keyword arguments as initializers."""
    imports = f'"": {opset}, "com.microsoft": 1, "ai.onnx.ml": 1, "local": 1'
    text = f"<ir_version: 10, opset_import: [{imports}]> test ({takes}) => ({gives}) {{ {body} }} {functions}"
    proto = onnx.parser.parse_model(text)
    for name, value in weights.items():
        array = np.asarray(value)
        proto.graph.initializer.append(
            numpy_helper.from_array(array.astype("f") if array.dtype == "d" else array, name)
        )
    return proto


def dense_weights(classes=10, values=192, seed=0):
    return np.random.default_rng(seed).standard_normal((values, classes)).astype(np.float32)


def dense(before="h = Identity(x)", after="y = Identity(z)", **more):
    """A linear classifier from `h` to `z`, with some nodes before and after it."""
    return model(f"{before}\n f = Flatten(h)\n z = MatMul(f, w)\n {after}", **({"w": dense_weights()} | more))


def backdoored(target=3, **more):
    """A linear classifier in which one class can be driven far higher than the rest."""
    weights = dense_weights()
    weights -= weights.mean(0)
    weights[:, target] *= 6
    return dense(w=weights, **more)


def load(proto, **settings):
    return network.load(reading.read(proto), **settings)


def classifier(proto):
    loaded = load(proto)
    channels = loaded.layout.shape[0]
    return Classifier(loaded, Domain((0.0,) * channels, (1.0,) * channels))


def with_metadata(proto, entries):
    helper.set_model_props(proto, entries)
    return proto


def noise(*shape, seed=0):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))
