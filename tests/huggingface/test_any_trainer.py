"""Subclasses of `Trainer`, their losses and their precisions."""

import copy
from functools import partial

import peft
import pytest
import torch
import transformers
from helpers import assert_near
from strategy_cases import same_bits
from torch.nn.functional import cross_entropy
from transformer_cases import collate, make_model, make_texts
from transformers import Trainer, TrainingArguments
from transformers.integrations.flash_attention import get_target_dtype
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from fastcl.huggingface import ContinualTrainer
from fastcl.strategies import EWC, GEM, SI, GeneratedReplay, LwF, Naive, OnlineReplay, Replay

GENERATED = partial(GeneratedReplay, memory_size=4, max_length=4)
METHODS = [Naive, Replay, GEM, LwF, partial(EWC, fisher="sampled"), OnlineReplay, GENERATED]


def trained(kind, model, texts, folder, strategy=None, settings=(), **options):
    usual = {"per_device_train_batch_size": 4, "num_train_epochs": 1, "learning_rate": 0.01}
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    args = TrainingArguments(
        str(folder), remove_unused_columns=False, **usual | quiet | dict(settings)
    )
    if strategy is not None:
        kind = (
            ContinualTrainer if kind is Trainer else type("Continual", (ContinualTrainer, kind), {})
        )
        options["strategy"] = strategy
    trainer = kind(model, args, train_dataset=texts, **{"data_collator": collate} | options)
    trainer.train()
    return trainer


class OnPolicy(Trainer):
    """As TRL's `GRPOTrainer` does, it gets plain rows, and makes its tensors itself."""

    def _prepare_inputs(self, rows):
        self.model.prepared.append(len(rows))
        return super()._prepare_inputs(collate(rows))


class Focal(Trainer):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.metrics = {"losses": []}

    def compute_loss(self, model, inputs, **_):
        labels = inputs.pop("labels")
        self.metrics["losses"].append(1)
        return focal(model(**inputs).logits, labels)


def focal(logits, labels):
    losses = cross_entropy(logits, labels, reduction="none")
    return ((1 - (-losses).exp()) ** 2 * losses).mean()


@pytest.mark.parametrize(
    "settings", [{}, {"gradient_accumulation_steps": 2}, {"bf16": True}], ids=str
)
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (Trainer, "llama"),
        (Trainer, "tagger"),
        (Trainer, "classifier"),
        (Focal, "classifier"),
        (OnPolicy, "causal"),
    ],
)
def test_naive_is_the_plain_trainer(kind, name, settings, tmp_path):
    def result(make):
        model, passes = make_model(name), []
        model.prepared, options = [], {"data_collator": list} if kind is OnPolicy else {}
        model.register_forward_pre_hook(lambda *_: passes.append(1))
        strategy = make(model)
        for task in range(2):
            trained(kind, model, make_texts(name, task), tmp_path, strategy, settings, **options)
        return model.state_dict(), len(passes), model.prepared

    assert same_bits(result(Naive), result(lambda _: None))


@pytest.mark.parametrize("method", [Replay, LwF, SI, OnlineReplay, GENERATED])
def test_batches_that_a_subclass_makes_are_made_once(method, tmp_path):
    def result(kind, **options):
        model = make_model("causal")
        model.prepared, strategy = [], method(model, seed=0)
        for task in range(2):
            settings = {"gradient_accumulation_steps": 1}
            trained(
                kind, model, make_texts("causal", task), tmp_path, strategy, settings, **options
            )
        return model

    model = result(OnPolicy, data_collator=list)
    assert model.prepared == 8 * [4]
    assert same_bits(model, result(Trainer))


def summed(outputs, labels, num_items_in_batch):
    return (outputs.logits[:, 0] - labels).square().sum() / num_items_in_batch


OWN_LOSSES = {
    "smoothing": (
        Trainer,
        {"settings": {"label_smoothing_factor": 0.3}},
        partial(cross_entropy, label_smoothing=0.3),
    ),
    "function": (
        Trainer,
        {"compute_loss_func": summed},
        lambda logits, labels: (logits[:, 0] - labels).square().mean(),
    ),
    "subclass": (Focal, {}, focal),
}


@pytest.mark.parametrize("method", [Replay, OnlineReplay])
@pytest.mark.parametrize("name", OWN_LOSSES)
def test_a_memory_is_replayed_under_the_trainers_loss(name, method, tmp_path):
    (kind, options, loss), texts = OWN_LOSSES[name], make_texts("classifier", 0)
    strategy = method(model := make_model("classifier"))
    trainer = trained(kind, model, texts, tmp_path, strategy, **options)
    batch = collate(texts)
    assert_near(strategy.penalty(batch), loss(model(**batch).logits, batch["labels"]), 1e-4)
    if kind is Focal:
        assert len(trainer.metrics["losses"]) == 4


def test_a_loss_that_starts_as_the_models_own_is_still_noticed(tmp_path):
    class WarmingUp(Trainer):
        def compute_loss(self, model, inputs, **_):
            return (1 + self.state.global_step) * model(**inputs).loss

    replay, texts = Replay(model := make_model("classifier")), make_texts("classifier", 0)
    trained(WarmingUp, model, texts, tmp_path, replay)
    assert_near(replay.penalty(None), 5 * model(**collate(texts)).loss, 1e-4)


@pytest.mark.parametrize("name", OWN_LOSSES)
def test_the_empirical_fisher_is_that_of_the_trainers_loss(name, tmp_path):
    (kind, options, loss), texts = OWN_LOSSES[name], make_texts("classifier", 0, 8)
    ewc = EWC(model := make_model("classifier"), fisher="empirical")
    trained(kind, model, texts, tmp_path, ewc, **options)
    told = EWC(model, fisher="empirical", loss=lambda logits, batch: loss(logits, batch["labels"]))
    told.end_task([collate(texts)])
    assert_near(ewc.importance["classifier.weight"], told.importance["classifier.weight"], 1e-3)


def in_halves(module, query, *arguments, **keywords):
    """It takes the types that FlashAttention takes, after the cast that transformers makes."""
    assert (get_target_dtype(query, module) or query.dtype) != torch.float32
    return sdpa_attention_forward(module, query, *arguments, **keywords)


@pytest.mark.parametrize("method", METHODS)
def test_float32_weights_with_an_attention_that_needs_autocast(method, tmp_path):
    transformers.AttentionInterface.register("in_halves", in_halves)
    model = make_model("llama")
    model.config._attn_implementation = "in_halves"
    strategy = method(model)
    for task in range(2):
        settings = {"bf16": True, "gradient_accumulation_steps": 2}
        trained(Trainer, model, make_texts("llama", task), tmp_path, strategy, settings)
    assert strategy.tasks_done == 2
    assert strategy.batch_format.sample_dims != "none"


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("method", METHODS)
def test_an_adapter_on_four_bits_leaves_them_as_they_were(method, tmp_path):
    config = make_model("llama").config
    config.update({"hidden_size": 64, "intermediate_size": 64, "head_dim": 32})
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=bits, device_map={"": "cpu"}
    )
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
    layers = [layer for layer in model.modules() if hasattr(layer, "support_avx512bf16_for_cpu")]
    for layer in layers:
        layer.support_avx512bf16_for_cpu = True  # Such a layer repacks itself in eval mode.
    before, strategy = copy.deepcopy([layer.weight.data for layer in layers]), method(model)
    for task in range(2):
        trained(Trainer, model, make_texts("llama", task, 8), tmp_path / "run", strategy)
    assert layers
    assert same_bits([layer.weight.data for layer in layers], before)
    assert all(value.any() for name, value in model.named_parameters() if "lora_B" in name)
