"""Tracing, editing and numerical checks of ONNX graphs."""
