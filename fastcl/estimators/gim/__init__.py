"""Gated Incremental Memories as a classifier: its model, its recipe and its training."""
