"""MiniLM learns Banking77's intents in three tasks under `ContinualTrainer`, with and without LoRA.

Each intent gives 16 texts for training and 10 others for validation. Each method's strength is
chosen by the mean of its two validation accuracies: with no task id, and with the task known.
"""

import tempfile
from functools import partial

import pandas as pd
import peft
import torch
import transformers
from torch import nn
from torch.nn.functional import cross_entropy
from transformers import AutoModel, AutoTokenizer, TrainingArguments
from transformers.modeling_outputs import SequenceClassifierOutput

from bench.results.tables import Cell, Trial, best_on_validation, megabytes, spread
from fastcl.experiments.methods.learner import bytes_in
from fastcl.huggingface import ContinualTrainer
from fastcl.strategies import EWC, GEM, EmbeddingRegularization, Naive, Replay

MODEL, TASKS, INTENTS = "sentence-transformers/all-MiniLM-L6-v2", 3, 77
FULL_RATE, LORA_RATE, HEAD_RATE = 1e-4, 1e-3, 1e-2  # usual values, not tuned
TRAINING = {
    "per_device_train_batch_size": 16,
    "num_train_epochs": 2,
    "train_sampling_strategy": "group_by_length",
    "use_cpu": True,
    "save_strategy": "no",
    "disable_tqdm": True,
}
MEMORY = {"memory_size": 104, "sample_size": 16}
# Each method, and the strengths among which validation chooses.
METHODS = {
    "Plain training": (Naive, [None]),
    "Replay": (partial(Replay, **MEMORY), [None]),
    "GEM": (partial(GEM, **MEMORY), [None]),
    "EWC": (partial(EWC, fisher="sampled"), [10, 100, 1000, 10_000]),
    'EWC, strength `"auto"`': (partial(EWC, fisher="sampled", strength="auto"), [None]),
    "Embedding regularization": (partial(EmbeddingRegularization, **MEMORY), [1, 10]),
}


def task_of(labels):
    return labels * TASKS // INTENTS


class Banking:
    def __init__(self, folder):
        train, test = (pd.read_csv(folder / f"banking77-{own}.csv") for own in ("train", "test"))
        intents = train.category.drop_duplicates().sort_values().sample(frac=1, random_state=0)
        self._labels = {intent: label for label, intent in enumerate(intents)}
        self._tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.collate = transformers.DataCollatorWithPadding(self._tokenizer)
        train = train.sample(frac=1, random_state=0)
        place = train.groupby("category").cumcount()
        self.train, self.test = self._encoded(train[place < 16]), self._encoded(test)
        self.validation = self._encoded(train[place.between(16, 25)])

    def of_task(self, task):
        return [text for text in self.train if task_of(text["labels"]) == task]

    def _encoded(self, table):
        return [
            {**self._tokenizer(text, truncation=True, max_length=32), "labels": self._labels[name]}
            for text, name in zip(table.text, table.category, strict=True)
        ]

    @torch.no_grad()
    def accuracies(self, model, texts):
        """With no task id, and with it."""
        texts = sorted(texts, key=lambda text: len(text["input_ids"]))
        batches = [self.collate(texts[start : start + 64]) for start in range(0, len(texts), 64)]
        logits = torch.cat([model.eval()(**batch).logits for batch in batches])
        labels = torch.cat([batch["labels"] for batch in batches])
        told = logits.masked_fill(task_of(torch.arange(INTENTS)) != task_of(labels)[:, None], -1e9)
        return [float((own.argmax(1) == labels).double().mean()) for own in (logits, told)]


class Classifier(nn.Module):
    """A linear head on the mean token, which is what this encoder was trained to give."""

    def __init__(self, has_lora):
        super().__init__()
        encoder = AutoModel.from_pretrained(MODEL, add_pooling_layer=False)
        self.encoder = peft.get_peft_model(encoder, peft.LoraConfig()) if has_lora else encoder
        self.head = nn.Linear(encoder.config.hidden_size, INTENTS)

    def forward(self, input_ids, attention_mask, token_type_ids, labels):
        tokens = self.encoder(input_ids, attention_mask, token_type_ids).last_hidden_state
        mask = attention_mask[..., None]
        logits = self.head((tokens * mask).sum(1) / mask.sum(1))
        return SequenceClassifierOutput(cross_entropy(logits, labels), logits)


def learn(strategy, data, rate, seed):
    for task in range(TASKS):
        with tempfile.TemporaryDirectory() as folder:
            rates = {strategy.model.encoder: rate, strategy.model.head: HEAD_RATE}
            groups = [{"params": part.parameters(), "lr": own} for part, own in rates.items()]
            trainer = ContinualTrainer(
                model=strategy.model,
                args=TrainingArguments(folder, seed=seed, **TRAINING),
                optimizers=(torch.optim.Adam(groups, fused=True), None),
                train_dataset=data.of_task(task),
                data_collator=data.collate,
                strategy=strategy,
            )
            trainer.remove_callback(transformers.PrinterCallback)
            trainer.train()


def measure(make, has_lora, folder, seed, _):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    data = Banking(folder)
    torch.manual_seed(seed)
    strategy = make(Classifier(has_lora), seed=seed)
    learn(strategy, data, LORA_RATE if has_lora else FULL_RATE, seed)
    figures = {
        "validation": data.accuracies(strategy.model, data.validation),
        "test": data.accuracies(strategy.model, data.test),
        "megabytes": bytes_in(strategy.state_dict()) / 1e6,
    }
    return {"figures": figures}


def cells(method, has_lora):
    make, strengths = METHODS[method]

    def trial(strength):
        name = f"MiniLM{' with LoRA' if has_lora else ''}: {method}"
        if strength is None:
            return Trial(name, partial(measure, make, has_lora))
        at_strength = partial(make, strength=strength)
        return Trial(f"{name}, strength {strength}", partial(measure, at_strength, has_lora))

    def accuracies(*swept):
        strength, runs = best_on_validation(strengths, swept)
        return ", ".join(map(spread, runs["test"].T)) + (f" at {strength:,}" if strength else "")

    trials = [*map(trial, strengths)]
    return Cell(trials, accuracies), megabytes(trials[0])


TABLES = {
    "transformer": [
        ["Method", "All weights", "Kept, MB", "LoRA", "Kept, MB"],
        *([method, *cells(method, False), *cells(method, True)] for method in METHODS),
    ]
}
