"""Replay on several processes, with a checkpoint after each task. Run it again to resume.

torchrun --standalone --nproc-per-node 2 examples/distributed.py FOLDER [TASKS]
"""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fastcl.metrics import evaluate
from fastcl.strategies import Replay

folder, task_count = Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 3
dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
y = torch.randint(6, (600,))
x = torch.eye(8)[y] + 0.1 * torch.randn(600, 8) + 1

model = DistributedDataParallel(nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 6)))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
strategy = Replay(model, memory_size=40)
parts = {"model": model, "optimizer": optimizer, "strategy": strategy}

# Each rank holds its own shard of the memory, so each has its own file. A task counts as saved
# only once every rank has written it.
done = [t for t in range(3) if len(list(folder.glob(f"task{t}-rank*.pt"))) == size]
if done:
    checkpoint = torch.load(folder / f"task{done[-1]}-rank{rank}.pt", weights_only=True)
    for name, part in parts.items():
        part.load_state_dict(checkpoint[name])

for task in range(strategy.tasks_done, task_count):
    rows = (y // 2 == task).nonzero()[rank::size, 0]
    shard = [(x[part], y[part]) for part in rows.tensor_split(5)]  # as many steps on every rank
    for batch in 20 * shard:
        strategy.step(batch, optimizer)
    strategy.end_task(shard)

    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f"draft{rank}"
    torch.save({name: part.state_dict() for name, part in parts.items()}, draft)
    draft.replace(folder / f"task{task}-rank{rank}.pt")

accuracy = evaluate(model, [(x[rank::size], y[rank::size])], process_group=dist.group.WORLD)
if rank == 0:
    print(f"accuracy {accuracy:.2f}")
dist.destroy_process_group()
time.sleep(0.5)  # Python may abort if it exits while gloo's threads still hold tensors.
