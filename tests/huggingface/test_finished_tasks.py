"""A new process goes on from a saved model, with the protection of its tasks."""

from functools import partial

import peft
import pytest
from strategy_cases import same_bits
from transformer_cases import collate, make_model, make_texts
from transformers import AutoModelForCausalLM, TrainingArguments

from fastcl.huggingface import ContinualTrainer
from fastcl.strategies import EWC, GEM, SI, GeneratedReplay, LwF, Replay

METHODS = [
    Replay,
    partial(EWC, fisher="empirical"),
    SI,
    LwF,
    partial(GeneratedReplay, max_length=3),
]


def trained(strategy, task, folder, settings=(), **options):
    usual = {"learning_rate": 0.01, "num_train_epochs": 2, "use_cpu": True, "disable_tqdm": True}
    args = TrainingArguments(str(folder), report_to=[], **usual | dict(settings))
    texts = make_texts("llama", task)
    trainer = ContinualTrainer(
        strategy.model, args, collate, texts, texts, strategy=strategy, **options
    )
    trainer.train()
    return trainer


@pytest.mark.parametrize("source", ["first/checkpoint-4", "saved", "first"])
@pytest.mark.parametrize("method", METHODS)
def test_the_next_task_equals_that_of_one_process(method, source, tmp_path):
    trainer = trained(unbroken := method(make_model("llama")), 0, tmp_path / "first")
    trainer.save_model(tmp_path / "saved")
    trainer.save_model()
    trained(unbroken, 1, tmp_path / "unbroken")
    strategy = method(AutoModelForCausalLM.from_pretrained(tmp_path / source))
    trained(strategy, 1, tmp_path / "first")
    assert strategy.tasks_done == 2
    assert same_bits(strategy.model, unbroken.model)


def test_the_best_checkpoint_gets_the_task_that_ended_on_it(tmp_path):
    settings = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
    trained(Replay(make_model("llama")), 0, tmp_path, settings | {"greater_is_better": True})
    assert [path.parts[-3] for path in tmp_path.rglob("finished-task")] == ["checkpoint-2"]


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapters_folder_is_named(tmp_path):
    trained(Replay(make_model("llama", True)), 0, tmp_path).save_model(tmp_path / "saved")
    model = peft.PeftModel.from_pretrained(
        make_model("llama"), tmp_path / "saved", is_trainable=True
    )
    trained(strategy := Replay(model), 1, tmp_path, start_from=tmp_path / "saved")
    assert strategy.memory_counts == [16, 16]
    with pytest.raises(ValueError, match="the strategy has learned already"):
        trained(strategy, 1, tmp_path, start_from=tmp_path / "saved")
    with pytest.raises(ValueError, match="holds no finished task"):
        trained(Replay(model), 1, tmp_path, start_from=tmp_path)


def test_another_method_must_say_that_it_starts_afresh(tmp_path):
    trained(Replay(make_model("llama")), 0, tmp_path)
    gem = GEM(AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-4"))
    with pytest.raises(ValueError, match=r"state is from Replay.*start_from=False"):
        trained(gem, 1, tmp_path)
    trained(gem, 1, tmp_path, start_from=False, end_task=False)
    assert not gem.tasks_done
    assert not [*tmp_path.rglob("finished-task")]  # That checkpoint now holds other weights.
