"""Adapter for a remote model served with the Open Inference Protocol v2 over HTTP."""
