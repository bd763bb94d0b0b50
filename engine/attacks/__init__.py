"""Attacks: each proposes candidate images and receives the model's outputs."""
