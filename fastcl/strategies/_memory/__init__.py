"""Samples that are kept of past tasks or of a stream, and the draws from them."""
