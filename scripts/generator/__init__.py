"""Writes checkpoints with random weights, with nothing but the standard library."""
