"""Classifiers that go on learning: their training recipe, and their files."""
