"""Reruns the tables of docs/results.md. `python -m bench.results --help` says how."""
