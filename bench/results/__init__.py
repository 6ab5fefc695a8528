"""Reruns the tables of docs/background/results.md. `python -m bench.results --help` says how."""
