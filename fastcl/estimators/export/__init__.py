"""Writes a classifier for other runtimes. Each writer reads one `Description`, and nothing else."""
