"""Validation of the model, preprocessing and labels before any attack."""
