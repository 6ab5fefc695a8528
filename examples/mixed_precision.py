"""GEM in float16, with a scaler, accumulation and clipping. The memory stays on the CPU."""

import torch
from torch import nn

from fastcl.metrics import evaluate
from fastcl.strategies import GEM

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
y = torch.arange(256) // 64
x = torch.eye(8)[y] + 0.1 * torch.randn(256, 8) + 1
tasks = [list(zip(x[half].split(32), y[half].split(32), strict=True)) for half in (y < 2, y >= 2)]

model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 4)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
scaler = torch.amp.GradScaler(device)
strategy = GEM(model, memory_size=32)

for micro_batches in tasks:
    for _ in range(150):
        optimizer.zero_grad()
        for inputs, labels in micro_batches:
            batch = inputs.to(device), labels.to(device)
            with torch.autocast(device, torch.float16):
                loss = nn.functional.cross_entropy(model(batch[0]), batch[1])
                loss = loss + strategy.penalty(batch)
            scaler.scale(loss / len(micro_batches)).backward()
        scaler.unscale_(optimizer)
        strategy.before_step()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        strategy.after_step()
    strategy.end_task(micro_batches)

print(f"accuracy {evaluate(model, [(x, y)]):.2f}")
