"""The trainers under FSDP2, on two processes, against the plain loop in one."""

from pathlib import Path

import lightning
import pytest
import torch
import torch.distributed as dist
import transformer_cases
from accelerate import DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState
from lightning.pytorch.strategies import ModelParallelStrategy
from ranks import error_of, results_of, work
from sharded_cases import (
    METHODS,
    assert_same_weights,
    batch_of,
    make_model,
    make_samples,
    shard,
    share,
    weights_of,
)
from torch.distributed.fsdp import FSDPModule
from torch.utils.data import DataLoader, SequentialSampler
from transformers import AutoModelForCausalLM, TrainingArguments
from transformers.distributed import DistributedConfig

from fastcl.huggingface import ContinualTrainer
from fastcl.lightning import StrategyCallback
from fastcl.strategies import Naive

pytestmark = [pytest.mark.deep, pytest.mark.xdist_group("sharded trainers")]

RATE = 0.05
BY_LIGHTNING = "gem", "replay", "ewc exact", "lwf", "der++"
BY_TRAINER = [
    *(("at loading", name) for name in ("replay", "ewc")),
    *(("by accelerate", name) for name in ("der++", "si", "lwf", "generated")),
]


def by_plain_loop(kind, name, is_tied=True):
    model = make_model(kind, is_tied)
    strategy, optimizer = (
        METHODS[kind][name](model, seed=0),
        torch.optim.SGD(model.parameters(), RATE),
    )
    for samples in (make_samples(kind, task) for task in range(2)):
        for at in range(0, 12, 4):
            strategy.step(batch_of(samples[at : at + 4]), optimizer)
        strategy.end_task([batch_of([sample]) for sample in samples])
    return weights_of(model)


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = make_model("perceptron")

    def configure_model(self):
        if not isinstance(self.layers, FSDPModule):
            shard(self.layers, self.global_rank)

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), RATE)


def fit(strategy, task, rank, checkpoint=None, **options):
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=ModelParallelStrategy(2, 1, **options),
        max_epochs=1,
        accumulate_grad_batches=2,
        use_distributed_sampler=False,
        callbacks=[StrategyCallback(strategy)],
        **dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False),
        enable_model_summary=False,
    )
    trainer.fit_loop.max_epochs += checkpoint is not None
    loader = DataLoader(share(make_samples("perceptron", task), rank))
    trainer.fit(strategy.model, loader, ckpt_path=checkpoint)
    return trainer


def by_lightning(rank, name):
    """The second task, straight on and from a checkpoint."""
    straight, resumed = (METHODS["perceptron"][name](Classifier(), seed=0) for _ in range(2))
    fit(straight, 0, rank).save_checkpoint(f"{name}.ckpt")
    fit(straight, 1, rank)
    fit(resumed, 1, rank, f"{name}.ckpt")
    return [weights_of(strategy.model.layers) for strategy in (straight, resumed)]


def one_file(rank):
    return error_of(lambda: fit(Naive(Classifier()), 0, rank, save_distributed_checkpoint=False))


class InOrder(ContinualTrainer):
    def _get_train_sampler(self, *_):
        return SequentialSampler(self.train_dataset)

    def create_accelerator_and_postprocess(self):
        """Accelerate turns its FSDP plugin on only where it finds GPUs, so this does."""
        super().create_accelerator_and_postprocess()
        if self.args.run_name == "by accelerate":
            state, self.is_fsdp_enabled = self.accelerator.state, True
            state.distributed_type = DistributedType.FSDP
            state.fsdp_plugin = FullyShardedDataParallelPlugin(
                fsdp_version=2,
                auto_wrap_policy="transformer_based_wrap",
                state_dict_type="SHARDED_STATE_DICT",
            )


def train(strategy, how, task, folder, checkpoint=None):
    AcceleratorState._reset_state()
    arguments = TrainingArguments(
        folder,
        run_name=how,
        use_cpu=True,
        ddp_backend="gloo",
        optim="sgd",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        num_train_epochs=1,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        save_strategy="steps" if how == "by accelerate" else "no",
        save_steps=2,
        report_to=[],
        disable_tqdm=True,
    )
    texts = make_samples("llama", task)
    trainer = InOrder(
        strategy.model, arguments, transformer_cases.collate, texts, strategy=strategy
    )
    trainer.train(checkpoint)
    assert isinstance(strategy.model, FSDPModule)
    return weights_of(strategy.model)


def by_trainer(rank, how, name):
    def build():
        if how == "by accelerate":
            return METHODS["llama"][name](make_model("llama"), seed=0)
        if rank == 0:  # With tied weights, transformers 5.27 itself trains wrongly this way.
            make_model("llama", is_tied=False).save_pretrained("llama")
        dist.barrier()
        config = DistributedConfig(fsdp_size=2)
        model = AutoModelForCausalLM.from_pretrained("llama", distributed_config=config)
        return METHODS["llama"][name](model, seed=0)

    straight = build()
    train(straight, how, 0, name)
    results = [train(straight, how, 1, name)]
    if how == "by accelerate":
        dist.barrier()
        assert [path.name for path in Path(name).glob("checkpoint-2/fastcl*")] == ["fastcl-task1"]
        results.append(train(build(), how, 1, name, f"{name}/checkpoint-2"))
    return results


JOBS = [
    *((by_lightning, name) for name in BY_LIGHTNING),
    (one_file,),
    *((by_trainer, *case) for case in BY_TRAINER),
]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return results_of(__file__, 2, tmp_path_factory.mktemp("ranks"))


def assert_as_in_one_process(runs_by_rank, kind, name, is_tied=True):
    alone, plain = (by_plain_loop(kind, method, is_tied) for method in (name, "naive"))
    for runs in runs_by_rank:
        assert_same_weights(runs, alone)
    assert max((alone[key] - plain[key]).abs().max() for key in alone) > 1e-4


@pytest.mark.parametrize("name", BY_LIGHTNING)
def test_lightning_equals_one_process_also_when_resumed(results, name):
    assert_as_in_one_process(results(by_lightning, name), "perceptron", name)


def test_lightning_refuses_to_gather_a_checkpoint(results):
    assert all("save_distributed_checkpoint=True" in error for error in results(one_file))


@pytest.mark.parametrize(("how", "name"), BY_TRAINER)
def test_the_trainer_equals_one_process_also_when_resumed(results, how, name):
    assert_as_in_one_process(results(by_trainer, how, name), "llama", name, how != "at loading")


if __name__ == "__main__":
    work(lambda _: JOBS)
