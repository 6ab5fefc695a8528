"""Reads tables that have a row for each frame, from files and from live streams.

A table passes through these steps, each of which has a module of its name:

1. `layout` finds the delimiter and the header, and `cells` splits the text into columns.
2. `columns` says which of them are ids, labels, `clocks` and channels. That gives a `table`.
3. `pace` measures the time from row to row.
4. `rows` finds where each recording ends, and fills in short gaps.
5. `resampling` brings the rows to the model's rate, and `windows` cuts them into samples.

`files` and `together` take files through these steps. `live` and `following` take a stream through
the same ones, a few rows at a time.
"""
