"""Reads texts, photos and sounds.

`choice` says which of them a new model's files hold. `photos` and `sounds` each open one file, as
`text_cells` and `text_tables` do together. `reading` makes a command's samples of them.
"""
