import copy
import itertools
import os
import subprocess
import sys
import time
from pathlib import Path

import lightning
import pytest
import torch
from helpers import assert_same_weights, run_python
from lightning.pytorch.plugins import MixedPrecision
from strategy_cases import ONLINE, STRATEGIES, learn, make_model, make_task
from torch.utils.data import DataLoader, TensorDataset

from fastcl.lightning import StrategyCallback
from fastcl.strategies import Naive, Replay

# Lightning advises on workers and devices, and trails torch's deprecations.
pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class Classifier(lightning.LightningModule):
    def __init__(self, fused=False):
        super().__init__()
        self.layers, self.fused = make_model(), fused

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, fused=self.fused)


def fit(model, callback, task, batch_size=16, checkpoint=None, epochs=1, **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=epochs, callbacks=[callback], **quiet, **options
    )
    data = TensorDataset(*map(torch.cat, zip(*task, strict=True)))
    trainer.fit(model, DataLoader(data, batch_size), ckpt_path=checkpoint)
    return trainer


def scaling():
    return [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256.0))]


@pytest.mark.parametrize(
    "name", ["gem", "agem", "replay", "ewc exact", "si", "lwf", "embedding distance", *ONLINE]
)
@pytest.mark.parametrize("is_scaled", [False, True])
def test_accumulating_trainer_equals_the_plain_loop(name, is_scaled):
    model, tasks = Classifier(), [make_task(0, 32), make_task(1, 32), make_task(0, 32)]
    expected, plain = (
        learn(make(copy.deepcopy(model)), tasks) for make in (STRATEGIES[name], Naive)
    )
    callback = StrategyCallback(STRATEGIES[name](model))
    for task in tasks:
        fit(
            model,
            callback,
            task,
            4,
            accumulate_grad_batches=4,
            plugins=scaling() if is_scaled else None,
        )
    assert callback.strategy.tasks_done == 3
    assert_same_weights(model, expected, 0.01 if is_scaled else 1e-4)
    with pytest.raises(AssertionError):
        assert_same_weights(model, plain)


def resumed_run(folder, name, devices=1):
    """Saves in the middle of the second task, and finishes in a new model and strategy."""
    torch.manual_seed(0)
    model, tasks = Classifier(), [make_task(0, 32), make_task(1, 32)]
    options = {"batch_size": 16 // devices, "devices": devices}
    if devices > 1:  # Without a sampler of Lightning's, which shuffles.
        options |= {"strategy": "ddp", "use_distributed_sampler": False}
        tasks = [
            [[part[int(os.environ["RANK"]) :: 2] for part in b] for b in task] for task in tasks
        ]
    strategy = STRATEGIES[name](model)
    fit(model, StrategyCallback(strategy), tasks[0], **options)
    fit(model, StrategyCallback(strategy, end_task=False), tasks[1], **options).save_checkpoint(
        folder / "a.ckpt"
    )

    model = Classifier()
    callback = StrategyCallback(STRATEGIES[name](model))
    fit(model, callback, tasks[1], checkpoint=folder / "a.ckpt", epochs=2, **options)
    return model


def unbroken_run(name):
    torch.manual_seed(0)
    model, first, second = Classifier(), make_task(0, 32), make_task(1, 32)
    return learn(STRATEGIES[name](model), [first, 2 * second])


def test_resumes_from_a_checkpoint(tmp_path):
    assert_same_weights(resumed_run(tmp_path, "si"), unbroken_run("si"))


@pytest.mark.deep
def test_two_processes_resume_and_equal_one(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    variables = {"PYTHONPATH": str(Path(__file__).parent), "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, *torchrun, "--nproc-per-node=2", __file__, tmp_path]
    subprocess.run(command, env=os.environ | variables, check=True, timeout=300)
    model = Classifier()
    model.load_state_dict(torch.load(tmp_path / "1.pt", weights_only=True))
    assert_same_weights(model, unbroken_run("replay"))


def remembered(model, loader, **options):
    """The inputs in a memory of the whole task."""
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    replay = Replay(model, chunk_size=256, **getattr(model, "format", {}))
    callbacks = [StrategyCallback(replay)]
    lightning.Trainer(accelerator="cpu", callbacks=callbacks, **quiet, **options).fit(model, loader)
    return replay.draw(256).batches()[0]


def constant_loader(count=8):
    return DataLoader(TensorDataset(torch.full((count, 6), 8.0), torch.arange(count) % 4), 4)


def test_the_memory_holds_what_the_hooks_made_of_each_batch():
    model = Classifier()
    model.on_before_batch_transfer = lambda batch, _: (batch[0] - 2, batch[1])
    model.on_after_batch_transfer = lambda batch, _: (batch[0] / 3, batch[1])
    x, _ = remembered(model, constant_loader(), max_epochs=2)
    assert x.tolist() == 8 * [6 * [2]]


@pytest.mark.parametrize("limit", [{"limit_train_batches": 3, "max_epochs": 2}, {"max_steps": 3}])
@pytest.mark.parametrize("is_endless", [False, True])
def test_end_task_reads_no_more_than_an_epoch_of_training_did(limit, is_endless):
    def endless():
        yield from itertools.islice(itertools.cycle(constant_loader()), 1000)
        pytest.fail("it would never stop reading")

    loader = endless() if is_endless else constant_loader(40)
    assert len(remembered(Classifier(), loader, **limit)[0]) == 12


def test_several_loaders_are_combined_as_in_training():
    model = Classifier()
    model.training_step = lambda batch, *_: Classifier.training_step(model, batch["a"])
    model.format = {
        "forward": lambda model, batch: model(batch["a"][0]),
        "loss": lambda output, batch: torch.nn.functional.cross_entropy(output, batch["a"][1]),
    }
    batch = remembered(model, {"a": constant_loader(12), "b": constant_loader(4)}, max_epochs=1)
    assert [len(batch[key][0]) for key in "ab"] == [12, 12]


@pytest.mark.parametrize("way", ["ckpt_path", "start_from"])
@pytest.mark.parametrize("name", ["ewc exact", "gem", "lwf"])
def test_the_next_task_goes_on_from_the_last_checkpoint(name, way, tmp_path):
    torch.manual_seed(0)
    model, tasks = Classifier(), [make_task(0, 32), make_task(1, 32)]
    expected = learn(STRATEGIES[name](copy.deepcopy(model)), tasks)
    callbacks = [StrategyCallback(STRATEGIES[name](model))]
    trainer = lightning.Trainer(
        max_epochs=1, default_root_dir=tmp_path, callbacks=callbacks, logger=False
    )
    trainer.fit(model, DataLoader(TensorDataset(*map(torch.cat, zip(*tasks[0], strict=True))), 16))
    path = trainer.checkpoint_callback.best_model_path

    if way == "ckpt_path":
        callback = StrategyCallback(STRATEGIES[name](model := Classifier()))
        fit(model, callback, tasks[1], checkpoint=path, epochs=2)
    else:
        model = Classifier.load_from_checkpoint(path)
        fit(model, callback := StrategyCallback(STRATEGIES[name](model), start_from=path), tasks[1])
    assert callback.strategy.tasks_done == 2
    assert_same_weights(model, expected)


def test_lbfgs_steps_as_in_the_plain_loop():
    model, (first, second) = Classifier(), (make_task(0, 32), make_task(1, 32))
    plain, ours = (STRATEGIES["gem"](own) for own in (copy.deepcopy(model), model))
    for strategy in (plain, ours):
        strategy.end_task(first)
    optimizer = torch.optim.LBFGS(plain.model.parameters(), 0.1, max_iter=3)
    for batch in second:
        plain.step(batch, optimizer)
    model.configure_optimizers = lambda: torch.optim.LBFGS(model.parameters(), 0.1, max_iter=3)
    fit(model, StrategyCallback(ours), second)
    assert_same_weights(model, plain.model)


def test_loops_that_it_cannot_serve_are_refused():
    model = Classifier(fused=True)
    with pytest.raises(ValueError, match="two_step, call the strategy's hooks"):
        fit(model, StrategyCallback(STRATEGIES["embedding two-step"](model)), make_task(0))
    with pytest.raises(ValueError, match="use fused=False"):
        fit(model, StrategyCallback(Naive(model)), make_task(0), plugins=scaling())


def test_only_the_callback_needs_lightning():
    code = "import sys; sys.modules['lightning'] = None; import fastcl; print('fine');"
    result = run_python(code + "import fastcl.lightning")
    assert result.stdout == "fine\n"
    assert "pip install lightning" in result.stderr


if __name__ == "__main__":
    result = resumed_run(Path(sys.argv[1]), "replay", devices=2)
    torch.save(result.state_dict(), f"{sys.argv[1]}/{os.environ['RANK']}.pt")
    time.sleep(0.5)  # Python may abort if it exits while gloo's threads still hold tensors.
