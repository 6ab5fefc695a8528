import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import GradientState
from helpers import run_python
from huggingface_hub.utils import filter_repo_objects
from strategy_cases import ONLINE, STRATEGIES
from torch.utils.data import IterableDataset, SequentialSampler
from transformer_cases import collate, in_batches, make_model, make_texts
from transformers import TrainerCallback, TrainingArguments

from fastcl.huggingface import ContinualTrainer
from fastcl.strategies import EWC, GEM, GeneratedReplay, Naive, Replay

NAMES = [name for name in STRATEGIES if "two-step" not in name]
PROTECTING = [name for name in NAMES if name != "naive"]
EXACT_FISHER = "ewc exact", "online ewc"  # One backward pass per token and word is slow.
RATE, CLIP = 0.2, 0.5


class InOrder(ContinualTrainer):
    def _get_train_sampler(self, *_):
        return SequentialSampler(self.train_dataset)


def make_trainer(strategy, texts, folder, kind=InOrder, **settings):
    usual = {
        "optim": "sgd",
        "learning_rate": RATE,
        "lr_scheduler_type": "constant",
        "max_grad_norm": CLIP,
        "num_train_epochs": 1,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 4,
        "save_strategy": "no",
    }
    arguments = TrainingArguments(
        str(folder), use_cpu=True, report_to=[], disable_tqdm=True, **usual | settings
    )
    return kind(
        model=strategy.model,
        args=arguments,
        train_dataset=texts,
        data_collator=collate,
        strategy=strategy,
    )


def by_trainer(strategy, tasks, folder, **settings):
    for texts in tasks:
        make_trainer(strategy, texts, folder, **settings).train()
    return strategy.model


def by_plain_loop(strategy, tasks, loader_size=2):
    model = strategy.model.train()
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for texts in tasks:
        for batch in in_batches(texts, 8):
            optimizer.zero_grad()
            (model(**batch).loss + strategy.penalty(batch)).backward()
            strategy.before_step()
            torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
            optimizer.step()
            strategy.after_step()
        strategy.end_task(in_batches(texts, loader_size))
    return model


def distance(first, second):
    pairs = zip(first.parameters(), second.parameters(), strict=True)
    return max(float((ours - theirs).detach().abs().max()) for ours, theirs in pairs)


def build(name, kind, has_lora=False):
    return STRATEGIES[name](make_model(kind, has_lora), seed=0)


def tasks_of(kind):
    return [make_texts(kind, task, 24) for task in range(2)]


@pytest.mark.parametrize(
    ("kind", "has_lora"),
    [("causal", False), pytest.param("classifier", True, marks=pytest.mark.deep)],
)
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.deep if name in EXACT_FISHER else ())
        for name in PROTECTING
    ],
)
def test_four_micro_batches_equal_one_batch_in_a_plain_loop(name, kind, has_lora, tmp_path):
    """`Naive` accumulates as `Trainer` does, and test_any_trainer.py holds it to that."""
    tasks = tasks_of(kind)
    model = by_trainer(build(name, kind, has_lora), tasks, tmp_path)
    assert distance(model, by_plain_loop(build(name, kind, has_lora), tasks)) < 1e-5
    assert distance(model, by_plain_loop(build("naive", kind, has_lora), tasks)) > 1e-4


@pytest.mark.parametrize("kind", ["classifier", "tagger", "causal", "translator"])
def test_the_loss_is_the_mean_over_all_micro_batches(kind, tmp_path):
    """Clipping would hide its scale."""
    texts, model = make_texts(kind, 0, 8), make_model(kind)
    model(**collate(texts)).loss.backward()
    torch.optim.SGD(model.parameters(), RATE).step()
    assert distance(by_trainer(build("si", kind), [texts], tmp_path, max_grad_norm=0), model) < 1e-5


def test_a_subclass_may_ask_for_the_outputs_of_a_micro_batch_with_no_label(tmp_path):
    class Asking(InOrder):
        def compute_loss(self, model, inputs, **options):
            return super().compute_loss(model, inputs, return_outputs=True, **options)[0]

    texts, strategy = make_texts("causal", 0, 8), build("si", "causal")
    for text in texts[:2]:
        text["labels"] = torch.full_like(text["labels"], -100)
    expected = strategy.model(**collate(texts)).loss.item()
    output = make_trainer(strategy, texts, tmp_path, Asking).train()
    assert output.training_loss == pytest.approx(expected)
    assert distance(strategy.model, by_plain_loop(build("naive", "causal"), [texts])) < 1e-5


class Stop(TrainerCallback):
    def on_save(self, args, state, control, **_):
        if state.global_step == 4:
            raise KeyboardInterrupt


@pytest.mark.parametrize(
    "name",
    [pytest.param(own, marks=() if own in ("der++", "si") else pytest.mark.deep) for own in NAMES],
)
def test_a_resumed_run_equals_an_unbroken_one(name, tmp_path):
    """With shuffling, Adam and a stop in the middle of the second epoch."""
    first, second = tasks_of("classifier")
    settings = {"optim": "adamw_torch", "learning_rate": 0.01, "num_train_epochs": 2}

    def on_second(strategy, **more):
        return make_trainer(strategy, second, tmp_path, ContinualTrainer, **settings, **more)

    unbroken, broken, resumed = (build(name, "classifier", True) for _ in range(3))
    for strategy in (unbroken, broken):
        by_trainer(strategy, [first], tmp_path)
    on_second(unbroken).train()
    trainer = on_second(broken, save_strategy="steps", save_steps=2, save_total_limit=1)
    trainer.add_callback(Stop())
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    on_second(resumed).train(resume_from_checkpoint=True)

    assert resumed.tasks_done == 2
    assert distance(resumed.model, unbroken.model) == 0
    models = (by_trainer(own, [first], tmp_path) for own in (resumed, unbroken))
    assert distance(*models) == 0


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("name", ["gem", "replay", "ewc empirical", "lwf", "embedding distance"])
def test_gradient_checkpointing_changes_nothing(name, is_reentrant, tmp_path):
    tasks, strategy = tasks_of("causal"), build(name, "causal", True)
    strategy.model.activation_checkpointing_enable({"use_reentrant": is_reentrant})
    model = by_trainer(strategy, tasks, tmp_path)
    assert distance(model, by_plain_loop(build(name, "causal", True), tasks)) < 1e-5


@pytest.mark.parametrize("name", ["gem", "replay", "ewc empirical", "lwf", "si"])
def test_bfloat16(name, tmp_path):
    tasks, strategy = tasks_of("classifier"), build(name, "classifier")
    dtypes, seen = {"penalty": set(), "before_step": set(), "end_task": set()}, []
    strategy.model.classifier.register_forward_hook(
        lambda _, __, output: seen.append(output.dtype) if torch.is_grad_enabled() else None
    )

    def watched(name, hook, *arguments):
        seen.clear()
        result = hook(*arguments)
        dtypes[name].update(seen)
        return result

    for hook in dtypes:
        setattr(strategy, hook, partial(watched, hook, getattr(strategy, hook)))
    model = by_trainer(strategy, tasks, tmp_path, bf16=True)
    assert 0 < distance(model, by_plain_loop(build(name, "classifier"), tasks)) < 0.02
    assert dtypes["penalty"] == ({torch.bfloat16} if name in ("replay", "lwf") else set())
    assert dtypes["before_step"] == ({torch.bfloat16} if name == "gem" else set())
    assert dtypes["end_task"] == ({torch.bfloat16} if name == "ewc empirical" else set())


@pytest.mark.parametrize("name", ["gem", "si", "ewc empirical"])
def test_a_gradient_scaler_changes_nothing(name, tmp_path):
    """Accelerate makes one only for a GPU, so it is given one."""
    tasks, strategy = tasks_of("classifier"), build(name, "classifier")
    for texts in tasks:
        trainer = make_trainer(strategy, texts, tmp_path)
        accelerator = trainer.accelerator
        accelerator.scaler = scaler = torch.amp.GradScaler("cpu")
        accelerator.unscale_gradients = lambda s=scaler, t=trainer: s.unscale_(
            t.optimizer.optimizer
        )
        trainer.train()
    assert distance(strategy.model, by_plain_loop(build(name, "classifier"), tasks)) < 1e-5


def test_logs_the_penalty_apart_from_the_loss(tmp_path):
    first, second = tasks_of("classifier")
    strategy = EWC(make_model("classifier"), 100)
    by_trainer(strategy, [first], tmp_path)
    strategy.model.classifier.bias.data += 0.1
    penalty, loss = strategy.penalty(None).item(), strategy.model(**collate(second[:8])).loss.item()
    trainer = make_trainer(strategy, second, tmp_path, logging_steps=1)
    trainer.train()
    log = trainer.state.log_history[0]
    assert [log["penalty"], log["loss"]] == pytest.approx([penalty, loss], abs=1e-4)
    assert penalty > 0.01


def test_one_trainer_takes_task_after_task(tmp_path):
    tasks, strategy = tasks_of("classifier"), build("replay", "classifier")
    trainer = make_trainer(strategy, None, tmp_path)
    for trainer.train_dataset in tasks:
        trainer.train()
    assert distance(strategy.model, by_plain_loop(build("replay", "classifier"), tasks)) < 1e-5


def test_an_endless_stream_ends_where_training_did(tmp_path):
    class Endless(IterableDataset):
        def __iter__(self):
            while True:
                yield from make_texts("classifier", 0)

    strategy = Replay(make_model("classifier"), 100)
    make_trainer(strategy, Endless(), tmp_path, ContinualTrainer, max_steps=3).train()
    assert strategy.memory_counts == [24]


def test_refuses_a_checkpoint_of_an_earlier_task_or_of_another_trainer(tmp_path):
    first, second = tasks_of("classifier")
    strategy = GEM(make_model("classifier"))
    by_trainer(strategy, [first], tmp_path, save_strategy="epoch")
    with pytest.raises(ValueError, match="is from task 0, and the strategy is at task 1"):
        make_trainer(strategy, second, tmp_path).train(resume_from_checkpoint=True)
    next(tmp_path.rglob("fastcl-rank0.pt")).unlink()
    with pytest.raises(ValueError, match=r"has no fastcl-rank0\.pt"):
        make_trainer(strategy, second, tmp_path).train(resume_from_checkpoint=True)


def test_one_folder_serves_every_task(tmp_path):
    """The first task's checkpoints have higher steps than the second's."""
    first, second = tasks_of("classifier")
    saving = {"save_strategy": "steps", "save_steps": 2, "num_train_epochs": 2}
    unbroken, broken, resumed = (build("replay", "classifier") for _ in range(3))
    by_trainer(unbroken, [first, second], tmp_path / "apart", **saving)
    by_trainer(broken, [first], tmp_path, **saving)
    trainer = make_trainer(broken, second, tmp_path, **saving)
    trainer.add_callback(Stop())
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    make_trainer(resumed, second, tmp_path, **saving).train(resume_from_checkpoint=True)
    assert (resumed.tasks_done, distance(resumed.model, unbroken.model)) == (2, 0)

    by_trainer(resumed, [first], tmp_path)
    with pytest.raises(ValueError, match="wrote no checkpoint, and those there are from before"):
        make_trainer(resumed, first, tmp_path).train(resume_from_checkpoint=True)


@pytest.mark.parametrize("hub_strategy", ["checkpoint", "all_checkpoints", "every_save"])
def test_the_hub_gets_no_state_of_a_strategy(hub_strategy, tmp_path, monkeypatch):
    uploaded = set()

    def upload_folder(folder_path, ignore_patterns=None, **_):
        names = [str(own.relative_to(folder_path)) for own in Path(folder_path).rglob("*.*")]
        uploaded.update(filter_repo_objects(names, ignore_patterns=ignore_patterns))
        return mock.Mock()

    monkeypatch.setattr(
        "transformers.trainer.hf_api", lambda: mock.Mock(upload_folder=upload_folder)
    )
    first, second = tasks_of("classifier")
    saving = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}
    strategy, resumed = build("replay", "classifier"), build("replay", "classifier")
    by_trainer(strategy, [first], tmp_path, **saving)
    pushing = saving | {"push_to_hub": True, "hub_strategy": hub_strategy}
    by_trainer(strategy, [second], tmp_path, **pushing)
    assert ("optimizer.pt" in uploaded) == (hub_strategy != "every_save")
    assert not [name for name in uploaded if "fastcl" in name]
    assert len(list(tmp_path.rglob("fastcl-rank0.pt"))) == 1
    make_trainer(resumed, second, tmp_path, **pushing).train(resume_from_checkpoint=True)
    assert resumed.memory_counts == [24, 24]


def test_says_once_that_a_first_task_protects_nothing(tmp_path, caplog):
    texts, gem = make_texts("causal", 0, 8), build("gem", "causal")
    for _ in range(2):
        make_trainer(gem, texts, tmp_path, partial(InOrder, end_task=False)).train()
    protected = build("lwf", "causal")
    protected.end_task(in_batches(texts, 4))
    generated = GeneratedReplay(make_model("causal"), memory_size=4)
    for strategy in (protected, generated, build("naive", "causal")):
        by_trainer(strategy, [texts], tmp_path)
    (message,) = (own.message for own in caplog.records if own.name == "fastcl.huggingface")
    assert message.startswith("GEM has seen no earlier task")
    assert "GeneratedReplay" in message


def test_a_model_may_return_a_tuple(tmp_path):
    tasks, strategy = tasks_of("classifier"), build("replay", "classifier")
    strategy.model.config.return_dict = False
    model = by_trainer(strategy, tasks, tmp_path)
    assert distance(model, by_plain_loop(build("replay", "classifier"), tasks)) < 1e-5


def test_the_penalty_comes_after_the_optimizer_is_told_to_train(tmp_path):
    calls, strategy = [], build("naive", "causal")
    strategy.penalty = lambda _: calls.append("penalty") or torch.zeros(())
    optimizer = torch.optim.SGD(strategy.model.parameters(), RATE)
    optimizer.train = lambda: calls.append("train")
    kind = partial(InOrder, optimizers=(optimizer, None))
    make_trainer(strategy, make_texts("causal", 0, 2), tmp_path, kind).train()
    assert calls[:2] == ["train", "penalty"]


@pytest.mark.parametrize("name", ["gem", "si", "der++"])
def test_step_accumulates_under_accelerate(name):
    """The texts have one length, so that each micro-batch has as many labels."""
    GradientState._reset_state()  # `Trainer` leaves its loader there, until that is collected.
    tokens, expected = torch.randint(17, (32, 5)), build(name, "llama")
    strategy, accelerator = (
        build(name, "llama"),
        Accelerator(cpu=True, gradient_accumulation_steps=4),
    )
    plain = torch.optim.SGD(expected.model.parameters(), RATE)
    optimizer = accelerator.prepare(torch.optim.SGD(strategy.model.parameters(), RATE))
    for task in tokens.split(16):
        for batch in task.split(8):
            expected.step({"input_ids": batch, "labels": batch}, plain)
            for part in batch.split(2):
                with accelerator.accumulate(strategy.model):
                    strategy.step({"input_ids": part, "labels": part}, optimizer)
        for own in (strategy, expected):
            own.end_task([{"input_ids": task, "labels": task}])
    assert distance(strategy.model, expected.model) < 1e-5


def test_a_stored_checkpoint_opens(tmp_path):
    trainer = make_trainer(Replay(make_model("classifier")), [], tmp_path)
    trainer._resume(Path(__file__).parents[1] / "stored/trainer-1")
    expected = trainer.model(**collate(make_texts("classifier", 0, 4))).loss.item()
    assert trainer.strategy.penalty(None).item() == pytest.approx(expected)


def test_names_what_it_cannot_serve(tmp_path):
    with pytest.raises(ValueError, match="does not support two_step"):
        make_trainer(build("embedding two-step", "classifier"), [], tmp_path)
    trainer = make_trainer(build("gem", "classifier"), [], tmp_path)
    trainer.strategy = Naive(make_model("classifier"))
    with pytest.raises(ValueError, match="of another model"):
        trainer.train()


def test_only_this_module_needs_transformers():
    code = "import sys; sys.modules['transformers'] = None; import fastcl.huggingface"
    assert "fastcl.huggingface needs transformers" in run_python(code).stderr


def run_on_this_rank(folder):
    """Each memory holds its whole task, so only the draws of EWC's labels depend on the ranks.

    `Naive` is left out, since it accumulates as `Trainer` does.
    """
    distances, rank = {}, int(os.environ["RANK"])
    for name in (name for name in NAMES if name not in ("ewc sampled", "naive")):
        size = 1 if name in ONLINE else 2  # A reservoir takes the ranks' samples in turn.
        settings = {
            "per_device_train_batch_size": size,
            "gradient_accumulation_steps": 4 // size,
            "ddp_backend": "gloo",
        }
        first, second = tasks = tasks_of("causal")
        strategy, resumed = build(name, "causal", True), build(name, "causal", True)
        by_trainer(strategy, [first], folder, **settings)
        saving = {"save_strategy": "steps", "save_steps": 2}
        by_trainer(strategy, [second], folder / name, **saving, **settings)
        trainer = make_trainer(resumed, second, folder / name, **settings)
        trainer.train(resume_from_checkpoint=str(folder / name / "checkpoint-2"))
        (single := build(name, "causal", True)).process_group = "alone"
        alone = by_plain_loop(single, tasks)
        distances[name] = [distance(own.model, alone) for own in (strategy, resumed)]
    (folder / f"rank{rank}.json").write_text(json.dumps(distances))


@pytest.mark.deep
def test_two_processes_equal_one_also_when_resumed(tmp_path):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    variables = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(Path(__file__).parents[1])}
    command = [sys.executable, *launcher, "--local-addr=127.0.0.1", __file__, tmp_path]
    result = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stderr
    for rank in range(2):
        distances = json.loads((tmp_path / f"rank{rank}.json").read_text())
        assert len(distances) == len(NAMES) - 2
        assert {name: own for name, own in distances.items() if max(own) > 1e-5} == {}


if __name__ == "__main__":
    run_on_this_rank(Path(sys.argv[1]))
