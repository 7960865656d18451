"""Optimizers that need to know of the ranks, or of each other."""
