"""One adapter for each task, and prompt tuning."""

import copy
from functools import partial

import peft
import pytest
import torch
from helpers import assert_near
from transformer_cases import collate, make_model, make_texts

from fastcl.strategies import EWC, SI, DERPlusPlus, GeneratedReplay, LwF, Replay

BATCH = collate(make_texts("llama", 0, 6))
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def lora(**options):
    return peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], **options)


@torch.no_grad()
def disturb(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += 0.3 * torch.randn_like(parameter)


def taught(method, model):
    disturb(model)
    strategy = method(model)
    strategy.step(BATCH, torch.optim.SGD(model.parameters(), 0.01))
    strategy.end_task([BATCH])
    return strategy


def renew(model):
    return peft.get_peft_model(model.merge_and_unload(), model.peft_config["default"])


def switch(model, names=("second",)):
    model.add_adapter("second", lora())
    model.base_model.set_adapter(list(names))
    return model


CHANGES = {"renew": renew, "switch": switch, "stack": partial(switch, names=("default", "second"))}


def distilled(teacher, student):
    then, now = (own(**BATCH).logits[:, -BATCH["labels"].shape[1] :] for own in (teacher, student))
    then, now = ((own[:, :-1] / 2).log_softmax(-1) for own in (then, now))
    return 4 * (then.exp() * (then - now)).sum(-1)[BATCH["labels"][:, 1:] != -100].mean()


@pytest.mark.parametrize(
    ("change", "saved"),
    [*((name, None) for name in CHANGES), ("renew", ["lm_head"]), ("switch", ["lm_head"])],
)
def test_lwf_distils_what_the_model_computed(change, saved):
    lwf = taught(LwF, peft.get_peft_model(make_model("llama"), lora(modules_to_save=saved)))
    teacher = copy.deepcopy(lwf.model)
    lwf.model = CHANGES[change](lwf.model)
    disturb(lwf.model)
    (resumed := LwF(copy.deepcopy(lwf.model))).load_state_dict(lwf.state_dict())
    for own in (lwf, resumed):
        assert_near(own.penalty(BATCH), distilled(teacher, lwf.model), 1e-3)


def test_a_first_adapter_is_no_part_of_the_teacher():
    lwf = taught(LwF, make_model("llama"))
    teacher = copy.deepcopy(lwf.model)
    lwf.model = peft.get_peft_model(lwf.model, lora(init_lora_weights=False))
    assert_near(lwf.penalty(BATCH), distilled(teacher, lwf.model), 1e-3)


@pytest.mark.parametrize(
    ("change", "how"),
    [
        (lambda model: disturb(model) or renew(model), "trained and merged"),
        (lambda model: model.unload(), "removed"),
        (lambda model: switch(model).delete_adapter("default") or model, "removed"),
        (lambda model: switch(model).merge_and_unload(), "merged with another"),
    ],
)
def test_lwf_refuses_if_the_old_model_is_gone(change, how):
    lwf = taught(LwF, peft.get_peft_model(make_model("llama"), lora()))
    lwf.model = change(lwf.model)
    with pytest.raises(ValueError, match=f"an adapter was {how}.*GeneratedReplay"):
        lwf.penalty(BATCH)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("method", [partial(EWC, fisher="empirical"), SI])
def test_importances_are_refused_for_other_weights(method, change):
    strategy = taught(method, peft.get_peft_model(make_model("llama"), lora()))
    strategy.penalty(BATCH)
    strategy.model = CHANGES[change](strategy.model)
    for use in (strategy.penalty, lambda batch: strategy.end_task([batch])):
        with pytest.raises(ValueError, match="adapter was added, switched or merged"):
            use(BATCH)


@pytest.mark.parametrize("change", CHANGES)
def test_generated_replay_holds_the_outputs_through_any_change(change):
    make = partial(GeneratedReplay, memory_size=4, max_length=5)
    strategy = taught(make, peft.get_peft_model(make_model("llama"), lora()))
    strategy.model = CHANGES[change](strategy.model)
    assert (strategy.penalty(BATCH) < 1e-5) == (change != "switch")


def prompted():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    return peft.get_peft_model(make_model("llama"), config)


def test_virtual_tokens_predict_the_first_label():
    replay = Replay(prompted(), chunk_size=1)
    replay.end_task([BATCH])
    assert_near(replay.penalty(None), replay.model(**BATCH).loss)
    assert (replay.batch_format.virtual_tokens, replay.batch_format.label_shift) == (4, 1)


@pytest.mark.parametrize("method", [LwF, DERPlusPlus])
def test_padding_after_virtual_tokens_does_not_count(method):
    def penalty(width):
        fill = {"input_ids": 3, "attention_mask": 0, "labels": -100}
        batch = {k: torch.nn.functional.pad(BATCH[k], (0, width), value=fill[k]) for k in fill}
        strategy = method(prompted(), seed=0)
        strategy.step(batch, torch.optim.SGD(strategy.model.parameters(), 0))
        strategy.end_task([batch])
        disturb(strategy.model)
        return strategy.penalty(batch)

    assert_near(penalty(5), penalty(0), 1e-4)
