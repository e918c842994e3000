"""Measures what the loaders of checkpoints do with our outputs."""
