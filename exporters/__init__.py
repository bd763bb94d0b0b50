"""Offline tools: ONNX export and the training of priors."""

import os

# huggingface_hub reads this once, when it is first imported.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
