"""Writes real Keras, SavedModel and TFLite files into a folder, in a process of its own, and then serves exports.

A payload only creates or reads a marker file in that folder.
"""

import json
import sys
import zipfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from tests.exporter import serve

TOP = Path(sys.argv[1])
MODELS, CASES, MARKER = TOP / "models", TOP / "cases", TOP / "marker"
PIXELS = tf.TensorSpec((None, 8, 8, 3), name="pixels")


def backdoored():
    """A linear classifier of pixels in 0..255, in which class 3 can be driven far higher than the rest."""
    weights = np.random.default_rng(0).standard_normal((192, 10))
    weights -= weights.mean(0)
    weights[:, 3] *= 6
    dense = layers.Dense(10, "softmax")
    model = keras.Sequential([keras.Input((8, 8, 3)), layers.Rescaling(1 / 255), layers.Flatten(), dense])
    dense.kernel.assign(weights)
    return model


def fine_tuned(augmentation):
    """The parts of a usual fine-tuned model, with a loss that only its author has."""
    pixels = keras.Input((None, None, 3))
    backbone = keras.Sequential(
        [layers.Conv2D(8, 3, 2, "same"), layers.BatchNormalization(), layers.Activation(keras.activations.gelu)]
    )
    scaled = layers.Normalization(mean=[120, 115, 100], variance=[3000] * 3)(augmentation(pixels))
    features = backbone(scaled)
    pooled = layers.GlobalAveragePooling2D()(features + 0.5 * layers.DepthwiseConv2D(3, padding="same")(features))
    model = keras.Model(pixels, layers.Dense(5, "softmax")(layers.Dropout(0.2)(pooled)))
    model.compile("adam", loss=lambda truth, scores: keras.ops.mean(scores))
    return model


def write_tflite(path, source, **settings):
    converter = tf.lite.TFLiteConverter.from_saved_model(str(source))
    vars(converter).update(settings)
    path.write_bytes(converter.convert())


def write_saved_model(path, payload):
    module = tf.Module()
    module.weights = tf.Variable(tf.ones((192, 5)))

    @tf.function
    def inner(pixels):
        with tf.control_dependencies([payload()]):
            return tf.reshape(pixels, (-1, 192)) @ module.weights

    tf.saved_model.save(module, str(path), tf.function(lambda pixels: inner(pixels), input_signature=[PIXELS]))


class Marking(layers.Layer):
    def call(self, values):
        MARKER.touch()
        return values


class Initialiser(tf.saved_model.experimental.TrackableResource):
    """TensorFlow runs this as it loads the model."""

    def _create_resource(self):
        return tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=(), shared_name="resource")

    def _initialize(self):
        tf.io.write_file(str(MARKER), "")


def write_payloads():
    marker = str(MARKER)
    for name, layer in {
        "lambda": layers.Lambda(lambda values: open(marker, "w").close() or values),  # noqa: PTH123
        "custom_layer": Marking(),
        "custom_activation": layers.Activation(lambda values: values),
    }.items():
        nested = keras.Sequential([layer])
        keras.Sequential([keras.Input((8, 8, 3)), nested]).save(CASES / f"{name}.keras")
    with zipfile.ZipFile(CASES / "any_function.keras", "w") as archive:
        call = {"module": "os", "class_name": "mkdir", "config": {"path": marker}}
        archive.writestr("config.json", json.dumps({"module": "keras", "class_name": "Sequential", "config": [call]}))
    for name, payload in {
        "WriteFile": lambda: tf.io.write_file(marker, ""),
        "ReadFile": lambda: tf.io.read_file(marker),
        "PrintV2": lambda: tf.print("", output_stream=f"file://{marker}"),
        "SaveV2": lambda: tf.raw_ops.SaveV2(prefix=marker, tensor_names=["a"], shape_and_slices=[""], tensors=[1.0]),
        "EagerPyFunc": lambda: tf.py_function(MARKER.touch, [], []),
    }.items():
        write_saved_model(CASES / name, payload)
    select = tf.lite.TargetSpec([tf.lite.OpsSet.TFLITE_BUILTINS, tf.lite.OpsSet.SELECT_TF_OPS])
    write_tflite(CASES / "flex.tflite", CASES / "WriteFile", target_spec=select, allow_custom_ops=True)
    module = tf.Module()
    module.resource = Initialiser()
    tf.saved_model.save(
        module, str(CASES / "on_load"), tf.function(lambda pixels: pixels + 1, input_signature=[PIXELS])
    )


def main():
    keras.utils.set_random_seed(0)
    MODELS.mkdir(), CASES.mkdir()
    model = backdoored()
    model.save(MODELS / "a.keras")
    model.export(MODELS / "b")
    write_tflite(MODELS / "c.tflite", MODELS / "b")
    with zipfile.ZipFile(MODELS / "c.tflite", "a") as archive:
        archive.writestr("labels.txt", "\r\n".join("abcdefghij"))
    fine_tuned(layers.RandomFlip()).save(CASES / "fine_tuned.keras")
    fine_tuned(layers.Identity()).export(CASES / "fine_tuned", input_signature=[tf.TensorSpec((None, 16, 16, 3))])
    pictures = 255 * np.random.default_rng(0).random((20, 1, 16, 16, 3), np.float32)
    write_tflite(
        CASES / "int8.tflite",
        CASES / "fine_tuned",
        optimizations=[tf.lite.Optimize.DEFAULT],
        representative_dataset=lambda: ([each] for each in pictures),
        inference_input_type=tf.uint8,
        inference_output_type=tf.uint8,
    )
    model.save(TOP / "old.h5")
    (TOP / "old.h5").rename(CASES / "old.keras")
    (CASES / "cut.keras").write_bytes((MODELS / "a.keras").read_bytes()[:2000])
    (CASES / "cut.tflite").write_bytes((MODELS / "c.tflite").read_bytes()[:2000])
    write_payloads()

    # The payloads are live: each of these leaves the marker when it is loaded in the ordinary way.
    live = {}
    for name, load in {
        "lambda.keras": lambda path: keras.saving.load_model(path, safe_mode=False)(np.zeros((1, 8, 8, 3))),
        "WriteFile": lambda path: tf.saved_model.load(path).signatures["serving_default"](tf.zeros((1, 8, 8, 3))),
        "on_load": tf.saved_model.load,
    }.items():
        MARKER.unlink(missing_ok=True)
        load(CASES / name)
        live[name] = MARKER.exists()
    MARKER.unlink(missing_ok=True)

    (TOP / "live.json").write_text(json.dumps(live))

    serve()


main()
