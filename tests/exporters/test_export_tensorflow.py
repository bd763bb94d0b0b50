"""Integration tests of Keras, SavedModel and TFLite export. They require TensorFlow."""

import numpy as np
import pytest
from export_helpers import PIXELS, read_exported_setup, run_model

from fissure.engine.core.errors import InputError
from fissure.engine.model_setup import Setup
from fissure.exporters.export import export

pytestmark = pytest.mark.heavy

BYTE_SETUP = Setup(preprocess="byte")
IMAGES = PIXELS.transpose(0, 2, 3, 1) * 255


@pytest.fixture(scope="module")
def tf():
    return pytest.importorskip("tensorflow")


@pytest.fixture
def keras(tf):
    tf.keras.utils.set_random_seed(0)
    return tf.keras


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "model.onnx"


def build_classifier(keras, activation="gelu"):
    """Return a Keras classifier, and the same model without its softmax."""
    images = keras.Input((6, 8, 3))
    features = keras.layers.Conv2D(4, 3, activation=activation)(keras.layers.Rescaling(1 / 255)(images))
    features = keras.layers.Dropout(0.5)(keras.layers.BatchNormalization()(features))
    logits = keras.layers.Dense(5)(keras.layers.Flatten()(features))
    return keras.Model(images, keras.layers.Softmax()(logits)), keras.Model(images, logits)


def convert_to_tflite(tf, model, path, **settings):
    model.export(path.with_suffix(""), verbose=False, input_signature=[tf.TensorSpec((1, 6, 8, 3))])
    converter = tf.lite.TFLiteConverter.from_saved_model(str(path.with_suffix("")))
    for name, value in settings.items():
        setattr(converter, name, value)
    path.write_bytes(converter.convert())
    return path


@pytest.mark.parametrize("source_format", ["model.keras", "model.h5", "saved", "model.tflite", "memory"])
def test_each_source_format_exports_pre_softmax_logits(
    tf, keras, tmp_path, output_path, capfd, source_format
):
    model, logit_model = build_classifier(keras, "relu" if source_format == "model.tflite" else "gelu")
    source = tmp_path / source_format
    if source_format == "saved":
        model.export(source, verbose=False)
    elif source_format == "model.tflite":
        convert_to_tflite(tf, model, source)
    elif source_format == "memory":
        source = model
    else:
        model.save(source)
    capfd.readouterr()

    export(source, output_path, BYTE_SETUP)

    assert source_format == "memory" or capfd.readouterr() == ("", "")
    np.testing.assert_allclose(run_model(output_path, PIXELS), logit_model(IMAGES), atol=1e-5)
    assert read_exported_setup(output_path)["output_kind"] == "logits"
    assert str(tmp_path).encode() not in output_path.read_bytes()


@pytest.mark.parametrize("dtype_name", ["int8", "uint8"])
def test_quantised_tflite_export_keeps_quantised_outputs(tf, keras, tmp_path, output_path, dtype_name):
    model, _ = build_classifier(keras, "relu")
    path = convert_to_tflite(
        tf,
        model,
        tmp_path / "model.tflite",
        optimizations=[tf.lite.Optimize.DEFAULT],
        representative_dataset=lambda: ([image[None]] for image in IMAGES),
        inference_input_type=getattr(tf, dtype_name),
        inference_output_type=getattr(tf, dtype_name),
    )
    with pytest.raises(InputError, match="quantised input represents values from 0 to 255"):
        export(path, output_path, Setup(preprocess="unit"))

    export(path, output_path, BYTE_SETUP)

    scores = run_model(output_path, PIXELS, "scores")
    assert read_exported_setup(output_path)["output_kind"] == "probabilities"
    np.testing.assert_allclose(scores, model(IMAGES), atol=0.02)
    np.testing.assert_array_equal(scores * 256, np.round(scores * 256))


def test_greyscale_sequential_with_single_sigmoid_exports_two_logits(keras, output_path):
    dense = keras.layers.Dense(1, activation="sigmoid")
    export(
        keras.Sequential([keras.Input((6, 8)), keras.layers.Flatten(), dense]),
        output_path,
        Setup(preprocess="unit"),
    )
    kernel, bias = dense.get_weights()
    expected = [0, 1] * (PIXELS[:, 0].reshape(7, -1) @ kernel + bias)
    np.testing.assert_allclose(run_model(output_path, PIXELS[:, :1]), expected, atol=1e-5)


def test_subclassed_model_must_be_called_before_export(keras, output_path):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(4)

        def call(self, images):
            return self.dense(keras.ops.mean(images, axis=(1, 2)))

    model = Net()
    with pytest.raises(InputError, match="Call it on a batch"):
        export(model, output_path, BYTE_SETUP)
    expected = model(IMAGES)
    export(model, output_path, BYTE_SETUP)
    np.testing.assert_allclose(run_model(output_path, PIXELS), expected, atol=1e-3)


def test_dynamic_size_and_multiple_outputs_require_flags(keras, output_path):
    images = keras.Input((None, None, 3))
    pooled = keras.layers.GlobalAveragePooling2D(name="features")(images)
    model = keras.Model(images, [pooled, keras.layers.Dense(4, name="classes")(pooled)])
    with pytest.raises(InputError, match="--output: features, classes"):
        export(model, output_path, BYTE_SETUP)
    with pytest.raises(InputError, match="--size"):
        export(model, output_path, Setup(preprocess="byte", output="classes"))
    export(model, output_path, Setup(preprocess="byte", output="classes", size=(6, 8)))
    np.testing.assert_allclose(run_model(output_path, PIXELS), model(IMAGES)[1], rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("name", ["code.keras", "code.h5"])
def test_keras_file_with_lambda_layer_is_rejected(keras, tmp_path, output_path, name):
    keras.Sequential([keras.Input((4,)), keras.layers.Lambda(lambda x: x * 2)]).save(tmp_path / name)
    with pytest.raises(InputError, match=r"Keras cannot load.*Lambda"):
        export(tmp_path / name, output_path, BYTE_SETUP)
