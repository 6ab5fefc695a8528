"""Methods as a researcher would write them: outside the package, with no underscore name."""

import torch

from fastcl.strategies import EpisodicStrategy, Strategy


class Buffered(Strategy):
    """Replays one batch of a home-made buffer."""

    def __init__(self, model, **options):
        super().__init__(model, **options)
        self.buffer = []

    def remember_task(self, loader):
        self.buffer += list(loader)

    def penalty(self, batch):
        if not self.buffer:
            return super().penalty(batch)
        old = self.buffer[torch.randint(len(self.buffer), (), generator=self.generator)]
        with self.extra_pass():
            return self.compute_loss(self.run_model(old), old)

    def get_extra_state(self):
        return {"buffer": self.buffer}

    def set_extra_state(self, state):
        self.buffer = state["buffer"]


class Balanced(EpisodicStrategy):
    """Replays equally many samples of each past task."""

    is_shardable = True

    def __init__(self, model, memory_size=32, weight=1.0, **options):
        super().__init__(model, memory_size, **options)
        self.weight = weight

    def penalty(self, batch):
        losses = (self.draw(8, task).mean_loss() for task in range(self.tasks_done))
        return self.weight * sum(losses, super().penalty(batch))
