"""EWC on a sharded model, with a checkpoint after each task.

Run it again to resume, on any number of processes:

torchrun --standalone --nproc-per-node 2 examples/sharded.py FOLDER [TASKS]
"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from fastcl.metrics import evaluate
from fastcl.strategies import EWC

folder, task_count = Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 3
device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
dist.init_process_group("nccl" if device == "cuda" else "gloo")
rank, size = dist.get_rank(), dist.get_world_size()
mesh = init_device_mesh(device, (size,))

# Each task has the same four classes, and shows them in inputs of its own.
torch.manual_seed(0)
y = torch.randint(4, (240,))
inputs = [torch.eye(12)[y + 4 * task] + 0.1 * torch.randn(240, 12) for task in range(3)]

model = nn.Sequential(nn.Linear(12, 32), nn.Tanh(), nn.Linear(32, 4)).to(device)
for unit in (model[0], model[2], model):
    fully_shard(unit, mesh=mesh)
strategy = EWC(model, strength="auto", fisher="sampled", max_samples=40)

if saved := sorted(folder.glob("task*/strategy/.metadata")):  # That file is written last.
    dcp.load(weights := get_model_state_dict(model), checkpoint_id=saved[-1].parents[1])
    set_model_state_dict(model, weights)
    strategy.load_checkpoint(saved[-1].parent)

for task in range(strategy.tasks_done, task_count):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    rows = torch.arange(240)[rank::size].tensor_split(4)  # as many steps on every rank
    batches = [(inputs[task][part].to(device), y[part].to(device)) for part in rows]
    for batch in 10 * batches:
        strategy.step(batch, optimizer)
    strategy.end_task(batches)

    dcp.save(get_model_state_dict(model), checkpoint_id=folder / f"task{task}")
    strategy.save_checkpoint(folder / f"task{task}/strategy")

accuracy = evaluate(model, [(x, y) for x in inputs])  # Every rank must take part.
if rank == 0:
    print(f"accuracy {accuracy:.2f}")
dist.destroy_process_group()
time.sleep(0.5)  # Python may abort if it exits while gloo's threads still hold tensors.
