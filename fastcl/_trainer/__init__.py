"""The parts of `ContinualTrainer`."""
