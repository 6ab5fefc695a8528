"""All that serves what earlier releases stored: their features, migrations and pickled names.

A stored model keeps its features, which were fitted to its first samples, and its sums. It never
fits them again. `tests/stored` has the files of each release.
"""
