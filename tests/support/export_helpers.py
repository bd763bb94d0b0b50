"""Helpers that read an exported file with plain onnxruntime, without the engine."""

import json

import numpy as np
import onnx
import onnxruntime

# Batch size 7 differs from the batch sizes used to trace and check an export.
PIXELS = np.random.default_rng(7).random((7, 3, 6, 8), np.float32)


def open_session(model):
    return onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])


def run_model(path, pixels, output="logits"):
    onnx.checker.check_model(path, full_check=True)
    session = open_session(path)
    assert [port.name for port in session.get_outputs()] == [output]
    assert all(isinstance(port.shape[0], str) for port in (*session.get_inputs(), *session.get_outputs()))
    return session.run(None, {"pixels": np.ascontiguousarray(pixels)})[0]


def read_exported_setup(path):
    return json.loads(open_session(path).get_modelmeta().custom_metadata_map["fissure"])
