"""Errors, array types, atomic writes and value parsing."""
