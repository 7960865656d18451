"""Shards that behave as whole tensors when code uses them outside their unit."""
