"""The helper that reads tables and applies chat templates, by itself or for shardpress."""
