"""The values that some arguments can take. `--help` lists them without importing torch."""

CLASSIFIER_METHODS = "analytic", "gim-lmn", "gim-lstm"
MEDIA = "text", "images", "sound"  # Each is also the name of its method, and of its extra.
GATES = "autoencoder", "analytic"
SAMPLINGS = ("uniform", "frequency", "distance", "reference")
