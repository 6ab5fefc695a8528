"""A step of `GeneratedReplay` at its defaults, on a model with GPT-2's width and vocabulary."""

import pytest
import torch

from fastcl.strategies import GeneratedReplay, Naive

WORK, RIVAL = "Generated-replay step", "plain AdamW step"
CASES = {"cpu": [({"weights": own, "B": 4, "T": 32}, {RIVAL: 0.4}) for own in ("all", "LoRA")]}


def stepper(make, weights, B, T):
    transformers, peft = map(pytest.importorskip, ("transformers", "peft"))
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=2))
    if weights == "LoRA":
        config = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
        model = peft.get_peft_model(model, config)
    strategy, tokens = make(model), torch.randint(50_000, (B, T))
    learning = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(learning, 1e-6, fused=True)
    return lambda: strategy.step({"input_ids": tokens, "labels": tokens}, optimizer)


def generated(model):
    strategy = GeneratedReplay(model, memory_size=8, progress=False)
    strategy.sample()  # Otherwise the first step would.
    return strategy


def test_step(race, shape):
    ours = stepper(generated, *shape.values())
    race(ours, {RIVAL: stepper(Naive, *shape.values())}, backend="auto")
