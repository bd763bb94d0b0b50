"""Parsers for the ONNX metadata and config files written by other tools."""
