"""The diagonal of the Fisher information, from true per-sample gradients."""
