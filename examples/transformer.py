"""A Hugging Face language model learns one text file after another, under `ContinualTrainer`.

python examples/transformer.py FILE... [--method M] [--lora] [--pretrained distilbert/distilgpt2]
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, TrainingArguments

from fastcl.huggingface import ContinualTrainer
from fastcl.strategies import EWC, GEM, EmbeddingRegularization, GeneratedReplay, Naive, Replay

METHODS = {
    "naive": Naive,
    "generated": GeneratedReplay,
    "replay": partial(Replay, sample_size=4),
    "gem": partial(GEM, sample_size=4),
    "ewc": partial(EWC, strength="auto", fisher="sampled"),
    "embedding": partial(EmbeddingRegularization, sample_size=4),
}
parser = argparse.ArgumentParser()
parser.add_argument("files", nargs="+", type=Path)
parser.add_argument("--method", choices=METHODS, default="replay")
parser.add_argument("--lora", action="store_true", help="train adapters alone")
parser.add_argument("--pretrained", help="by default, a tiny random model on bytes")
options = parser.parse_args()

torch.manual_seed(0)
if options.pretrained:
    model = AutoModelForCausalLM.from_pretrained(options.pretrained)
    encode = AutoTokenizer.from_pretrained(options.pretrained).encode
else:
    config = GPT2Config(
        vocab_size=256, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model, encode = AutoModelForCausalLM.from_config(config), lambda text: list(text.encode())
if options.lora:
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))


def windows_of(path: Path) -> list[dict[str, torch.Tensor]]:
    """Up to 112 windows of 48 tokens, in random order. The first 16 are held out."""
    windows = torch.tensor(encode(" ".join(path.read_text().split()))).unfold(0, 48, 48)
    return [
        {"input_ids": ids, "labels": ids} for ids in windows[torch.randperm(len(windows))[:112]]
    ]


@torch.no_grad()
def held_out_loss(task: list[dict[str, torch.Tensor]]) -> float:
    ids = torch.stack([window["input_ids"] for window in task[:16]]).to(model.device)
    return float(model.eval()(input_ids=ids, labels=ids).loss)


tasks = [windows_of(path) for path in options.files]
strategy = METHODS[options.method](model)
for path, task in zip(options.files, tasks, strict=True):
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            learning_rate=2e-3 if options.lora else 2e-4,
            per_device_train_batch_size=4,
            num_train_epochs=1,
            save_strategy="no",
        )
        ContinualTrainer(model, arguments, train_dataset=task[16:], strategy=strategy).train()
    print(f"after {path.name}:", *(f"{held_out_loss(each):.3f}" for each in tasks), flush=True)
