"""Replays a GIM training step as one CUDA graph. With no GPU, it takes the steps one by one."""

from collections.abc import Callable

import torch

from fastcl.nn import GIM

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


def make_batch(classes: list[int]) -> list[torch.Tensor]:
    """A graph needs batches of one shape, with their lengths on the GPU."""
    y = torch.tensor(classes)[torch.randint(2, (32,))]
    x = 0.1 * torch.randn(32, 20, 4) + torch.eye(4)[y][:, None]
    return [part.to(device) for part in (x, torch.randint(5, 21, (32,)), y)]


def captured(step: Callable[[], None]) -> Callable[[], None]:
    """The first steps run as usual, since they set up the optimizer and check the kernels."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def learn(gim: GIM, classes: list[int]) -> None:
    """Each task has new parameters, and so a new graph."""
    gim.add_task(classes)
    learning = [p for p in gim.parameters() if p.requires_grad]
    optimizer = torch.optim.Adam(learning, lr=0.01, capturable=device == "cuda")
    x, lengths, y = make_batch(classes)

    def step() -> None:
        optimizer.zero_grad()
        gim(x, y, lengths=lengths).backward()
        optimizer.step()

    run = captured(step) if device == "cuda" else step
    loader = [make_batch(classes) for _ in range(100)]
    for batch in loader:
        for kept, new in zip((x, lengths, y), batch, strict=True):
            kept.copy_(new)  # A graph reads the tensors that it was captured with.
        run()
    gim.end_task(loader)


gim = GIM(input_size=4, hidden_size=16).to(device)
for classes in ([0, 1], [2, 3]):
    learn(gim, classes)
x, lengths, y = make_batch([0, 3])
print(f"Accuracy over both tasks: {(gim.predict(x, lengths) == y).float().mean():.2f}")
