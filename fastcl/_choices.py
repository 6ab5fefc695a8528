"""The values that some arguments can take. `--help` lists them without importing torch."""

CLASSIFIER_METHODS = "analytic", "gim-lmn", "gim-lstm"
GATES = "autoencoder", "analytic"
SAMPLINGS = ("uniform", "frequency", "distance", "reference")
