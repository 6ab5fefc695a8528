"""GEM under PyTorch Lightning: one `fit` per task."""

import lightning
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from fastcl.lightning import StrategyCallback
from fastcl.metrics import evaluate
from fastcl.strategies import GEM


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 4))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


torch.manual_seed(0)
y = torch.arange(400) // 100
x = torch.eye(8)[y] + 0.1 * torch.randn(400, 8) + 1

model = Classifier()
callback = StrategyCallback(GEM(model, memory_size=50))
for half in (y < 2, y >= 2):
    trainer = lightning.Trainer(max_epochs=10, callbacks=[callback], barebones=True)
    trainer.fit(model, DataLoader(TensorDataset(x[half], y[half]), 10, shuffle=True))

print(f"accuracy {evaluate(model, [(x, y)]):.2f}")
