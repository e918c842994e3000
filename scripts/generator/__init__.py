"""Writes checkpoints with random weights, with the standard library and shardpress itself."""
