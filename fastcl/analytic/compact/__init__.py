"""A classifier on a few of the columns, which is small enough to learn on a microcontroller.

`choice` picks the columns from the sums, `features` and `filters` compute those alone, and `model`
answers from them. `fastcl/estimators/export/c/arithmetic.c` does the same in C.
"""
