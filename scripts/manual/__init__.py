"""The tools behind the manual: its generated reference, its examples and its site."""
