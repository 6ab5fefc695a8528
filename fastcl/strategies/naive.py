"""The lower bound."""

from fastcl.strategies.base import Strategy


class Naive(Strategy):
    """Plain training, with nothing against forgetting.

    Args:
        model: The network to train.
        forward, loss, seed, process_group, batch_dim, batch_format: As for `Strategy`.

    Example:
        >>> import torch
        >>> model, batch = torch.nn.Linear(4, 3), (torch.randn(8, 4), torch.arange(8) % 3)
        >>> strategy = Naive(model)
        >>> loss = strategy.step(batch, torch.optim.SGD(model.parameters(), lr=0.1))
        >>> strategy.end_task([batch])
        >>> strategy.tasks_done
        1
    """

    _needs_ranks = False
