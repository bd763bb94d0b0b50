"""Integration tests of JAX export. FISSURE_JAX_PYTHON names an interpreter that has jax2onnx."""

import os
from pathlib import Path

import numpy as np
import pytest
from export_helpers import PIXELS, run_model

from fissure.engine.core.errors import InputError
from fissure.engine.model_setup import Setup
from fissure.exporters.export import export

pytestmark = pytest.mark.heavy

FACTORIES = """
import jax
import numpy as np
from flax import nnx

def build_linear():
    matrix = np.linspace(-1, 1, 48 * 4, dtype=np.float32).reshape(48, 4)
    return lambda images: jax.nn.softmax(images.reshape(images.shape[0], -1) @ matrix)

class Flax(nnx.Module):
    def __init__(self):
        self.conv = nnx.Conv(3, 2, (1, 1), rngs=nnx.Rngs(0))
        self.conv.kernel[...] = np.float32([[[[1, 0], [-1, 0], [0, 2]]]])

    def __call__(self, images):
        return nnx.relu(self.conv(images)).mean(axis=(1, 2))
"""
SETUP = Setup(preprocess="symmetric", size=(6, 8), layout="nhwc")
RED, GREEN, BLUE = (PIXELS * 2 - 1).transpose(1, 0, 2, 3)


@pytest.fixture
def export_jax(tmp_path):
    if "FISSURE_JAX_PYTHON" not in os.environ:
        pytest.skip("FISSURE_JAX_PYTHON is not set")
    (tmp_path / "nets.py").write_text(FACTORIES)

    python = Path(os.environ["FISSURE_JAX_PYTHON"])

    def export_factory(name, setup):
        export(f"{tmp_path / 'nets.py'}:{name}", tmp_path / "model.onnx", setup, python=python)
        assert b"nets.py" not in (tmp_path / "model.onnx").read_bytes()
        return tmp_path / "model.onnx"

    return export_factory


def test_greyscale_function_is_exported_without_softmax(export_jax):
    expected = RED.reshape(7, -1) @ np.linspace(-1, 1, 48 * 4).reshape(48, 4)
    np.testing.assert_allclose(
        run_model(export_jax("build_linear", SETUP), PIXELS[:, :1]), expected, atol=1e-4
    )


def test_exported_flax_module_matches_expected_logits(export_jax):
    expected = np.stack([RED - GREEN, 2 * BLUE], axis=1).clip(0).mean(axis=(2, 3))
    np.testing.assert_allclose(run_model(export_jax("Flax", SETUP), PIXELS), expected, atol=1e-5)


def test_missing_layout_raises_input_error(export_jax):
    with pytest.raises(InputError, match="--layout"):
        export_jax("build_linear", Setup(preprocess="unit", size=(6, 8)))
