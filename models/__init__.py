"""Torch network definitions and the shipped artefacts."""
