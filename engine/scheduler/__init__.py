"""Batching, query counting and the verification of successes."""
