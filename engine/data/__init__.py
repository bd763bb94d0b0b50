"""Lazily loaded image datasets and their labels."""
