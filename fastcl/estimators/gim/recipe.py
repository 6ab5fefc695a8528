"""How a recurrent classifier is trained on a task. The defaults were chosen on validation data."""

import dataclasses
import math
from collections.abc import Callable


@dataclasses.dataclass(frozen=True)
class TrainingRecipe:
    """`fastcl run --help` explains each field."""

    steps: int = 0
    epochs: float = 0.0
    batch_size: int = 32
    batch_frames: int = 2**17
    optimizer: str = "adam"
    learning_rate: float = 2e-3
    schedule: str = "cosine"
    momentum: float = 0.0
    weight_decay: float = 0.0
    clip_norm: float = 1.0

    hidden_size: int = 64
    memory_start: str = "identity"
    stable_memory: bool = True
    orthogonality: float = 0.0

    gate: str = "autoencoder"
    gate_size: int = 0
    gate_features: int = 2000
    gate_learning_rate: float = 1e-2
    gate_weight_decay: float = 0.0

    def batch_size_for(self, length: float) -> int:
        """For sequences of this mean length."""
        return (
            max(1, min(self.batch_size, int(self.batch_frames / length)))
            if self.batch_frames
            else self.batch_size
        )

    def steps_for(
        self, samples: int, length: float, typical_task: Callable[[], tuple[float, float]]
    ) -> int:
        """For so many samples of a mean length. `typical_task` gives the usual two."""
        if self.steps:
            return self.steps
        if self.epochs:
            return math.ceil(self.epochs * -(-samples // self.batch_size_for(length)))
        # 30 epochs, or fewer for long sequences, to keep a run within minutes.
        count, usual = typical_task()
        return min(max(round(30 * min(count, 2e6 / 30 / usual) / self.batch_size), 300), 1500)
