"""The ONNX model that Triton and MLServer serve. This directory must support their older Python version."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime as ort


class Graph:
    def __init__(self, path, top_k):
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        self.session, self.top_k = ort.InferenceSession(path, options), top_k
        (self.input,), (output,) = self.session.get_inputs(), self.session.get_outputs()
        self.class_count = output.shape[1]
        self.output_dtype = np.float16 if output.type == "tensor(float16)" else np.float32

    def __call__(self, images):
        """Return the logits, or the `top_k` class names with their probabilities."""
        (logits,) = self.session.run(None, {self.input.name: images})
        if not self.top_k:
            return {"logits": logits}
        exponentials = np.exp(logits - logits.max(1, keepdims=True))
        top_indices = np.argsort(-logits, 1, kind="stable")[:, : self.top_k]
        scores = np.take_along_axis(exponentials / exponentials.sum(1, keepdims=True), top_indices, 1)
        return {
            "labels": np.char.add("kind ", top_indices.astype(str)).astype(bytes).astype(object),
            "scores": scores,
        }
