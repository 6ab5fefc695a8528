"""TRL's `SFTTrainer` under `ContinualTrainer`."""

from functools import partial

import datasets
import peft
import pytest
import torch
import trl
from helpers import assert_same_weights
from transformer_cases import make_model, make_tokenizer

from fastcl.huggingface import ContinualTrainer
from fastcl.strategies import EWC, GEM, DERPlusPlus, GeneratedReplay, LwF, Naive, Replay

GENERATED = partial(GeneratedReplay, memory_size=8, max_length=6)


class Continual(ContinualTrainer, trl.SFTTrainer):
    pass


def texts_of(task):
    letters = "abcde" if task else "edcba"  # The same words in the other order conflict.
    texts = [" ".join((2 * letters)[i % 5 :][: 2 + i % 4]) for i in range(16)]
    return datasets.Dataset.from_dict({"text": texts})


def train(kind, model, task, folder, packing, bf16=False, **options):
    args = trl.SFTConfig(
        str(folder),
        use_cpu=True,
        bf16=bf16,
        packing=packing,
        max_length=12,
        optim="sgd",
        learning_rate=0.3,
        num_train_epochs=1,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        save_strategy="no",
        disable_tqdm=True,
    )
    torch.manual_seed(0)
    trainer = kind(
        model, args, train_dataset=texts_of(task), processing_class=make_tokenizer(), **options
    )
    trainer.train()
    return trainer


@pytest.mark.parametrize("packing", [False, True])
def test_with_no_penalty_it_is_the_plain_trainer(packing, tmp_path):
    plain = train(trl.SFTTrainer, make_model("llama"), 0, tmp_path, packing).model
    strategy = Naive(make_model("llama"))
    train(Continual, strategy.model, 0, tmp_path, packing, strategy=strategy)
    assert_same_weights(strategy.model, plain, 1e-6)


@pytest.mark.parametrize(
    "method",
    [
        GENERATED,
        Replay,
        partial(GEM, memory_size=8),
        DERPlusPlus,
        LwF,
        partial(EWC, fisher="empirical"),
    ],
)
def test_a_strategy_acts_with_packing_and_a_peft_config(method, tmp_path):
    models = []
    for make in (Naive, method):
        strategy = make(make_model("llama"), seed=0)
        for task, config in enumerate([peft.LoraConfig(r=2, task_type="CAUSAL_LM"), None]):
            options = {"strategy": strategy, "peft_config": config}
            trainer = train(Continual, strategy.model, task, tmp_path, True, **options)
        assert strategy.model is trainer.model
        models.append(torch.nn.utils.parameters_to_vector(strategy.model.parameters()))
    assert 1e-5 < (models[0] - models[1]).abs().max() < 1


def test_a_memory_holds_the_texts_of_packed_rows(tmp_path):
    replay = Replay(make_model("llama"), sample_size=99)
    trainer = train(Continual, replay.model, 0, tmp_path, True, strategy=replay)
    assert replay.memory_counts == [16]
    batches = list(trainer.get_train_dataloader())
    counts = [(batch["labels"][:, 1:] != -100).sum() for batch in batches]
    losses = [replay.model(**batch, use_cache=False).loss for batch in batches]
    expected = sum(map(torch.mul, losses, counts)) / sum(counts)
    torch.testing.assert_close(replay.penalty(None), expected)


@pytest.mark.parametrize("method", [Naive, Replay, GEM, LwF, GENERATED])
def test_task_after_task_in_its_default_precision(method, tmp_path):
    strategy = method(make_model("llama"))
    for task in range(3):
        train(Continual, strategy.model, task % 2, tmp_path, False, bf16=True, strategy=strategy)
    assert strategy.tasks_done == 3
    assert strategy.batch_format.sample_dims != "none"
