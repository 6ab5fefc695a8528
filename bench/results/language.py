"""Language models are fine-tuned on Banking77's questions, and should still model news.

The news are Lee's corpus, `lee_background.cor`, which comes with gensim. No strategy sees any.
"""

import multiprocessing
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import pairwise

import pandas as pd
import peft
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

from bench.results.tables import Cell, Trial, spread
from fastcl.huggingface import ContinualTrainer
from fastcl.strategies import EWC, GeneratedReplay, LwF, Naive

MODELS = {"distilgpt2": "distilbert/distilgpt2", "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
FULL_RATE, LORA_RATE = 1e-4, 2e-3  # usual values, not tuned
STEPS, BATCH_SIZE, LENGTH = 150, 4, 32
SCORED = {"questions": 64, "news": 24}


def lwf(model, batch):
    strategy = LwF(model)
    strategy.end_task([batch])
    return strategy


def generated(model, _):
    strategy = GeneratedReplay(model)
    strategy.sample()  # Otherwise the first step would.
    return strategy


def ewc(model, _):
    strategy = EWC(model, "auto", fisher="sampled")
    strategy.end_task(GeneratedReplay(model, memory_size=16).batches(4))
    return strategy


# Each is built from the model and one batch of the new task.
METHODS = {
    "Plain training": lambda model, _: Naive(model),
    "`GeneratedReplay`": generated,
    "LwF": lwf,
    "EWC": ewc,
}


def texts_of(folder, tokenizer, split):
    """Questions to train on, and questions and news to score. Validation shares none with test."""
    train, test = (
        pd.read_csv(folder / f"banking77-{own}.csv").text.sample(frac=1, random_state=0).tolist()
        for own in ("train", "test")
    )
    news = (folder / "lee_background.cor").read_text().splitlines()
    held = (test, news[150:]) if split == "test" else (train[-1000:], news[:150])

    def encoded(texts, length):
        return [torch.tensor(ids[:length]) for ids in tokenizer(texts)["input_ids"]]

    scored = zip(held, SCORED.values(), (LENGTH, 2 * LENGTH), strict=True)
    return encoded(train[:-1000], LENGTH), [encoded(own[:n], length) for own, n, length in scored]


def collate(texts):
    labels = pad_sequence(texts, True, -100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": 1 * (labels >= 0), "labels": labels}


@torch.no_grad()
def loss_on(model, texts):
    texts = sorted(texts, key=len)
    parts = [texts[start : start + 2] for start in range(0, len(texts), 2)]
    counts = [sum(len(text) - 1 for text in part) for part in parts]
    losses = (float(model.eval()(**collate(part)).loss) for part in parts)
    return sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)


class Clock(transformers.TrainerCallback):
    def __init__(self):
        self.times = []

    def on_step_end(self, *_, **__):
        self.times.append(time.process_time())


def fine_tune(strategy, texts, collate, steps, batch_size, rate, seed, schedule="constant"):
    """Returns a step's median seconds."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {"learning_rate": rate, "max_steps": steps, "save_strategy": "no", "seed": seed}
        args = TrainingArguments(
            folder,
            per_device_train_batch_size=batch_size,
            use_cpu=True,
            disable_tqdm=True,
            lr_scheduler_type=schedule,
            **settings,
        )
        trainer = ContinualTrainer(
            strategy.model, args, collate, texts, strategy=strategy, end_task=False
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(clock := Clock())
        trainer.train()
    return statistics.median(end - start for start, end in pairwise(clock.times))


def run(name, has_lora, make, folder, seed, split="test"):
    """With no strategy to `make`, it scores the model as it comes."""
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_pretrained(MODELS[name], dtype=torch.float32)
    train, scored = texts_of(folder, AutoTokenizer.from_pretrained(MODELS[name]), split)
    if has_lora:
        config = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=name == "distilgpt2")
        model = peft.get_peft_model(model, config)
    figures = {}
    if make:
        start = time.process_time()
        strategy = make(model, collate(train[:BATCH_SIZE]))
        figures["start_seconds"] = time.process_time() - start
        rate = LORA_RATE if has_lora else FULL_RATE
        figures["step_seconds"] = fine_tune(strategy, train, collate, STEPS, BATCH_SIZE, rate, seed)
        figures["gigabytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return figures | {key: loss_on(model, own) for key, own in zip(SCORED, scored, strict=True)}


def _run_method(name, has_lora, method, folder, seed):
    return run(name, has_lora, METHODS.get(method), folder, seed)


def measure(name, has_lora, method, folder, seed, _):
    """In a new process, so that its peak memory is this run's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        figures = pool.submit(_run_method, name, has_lora, method, folder, seed).result()
    return {"figures": figures}


def row(name, has_lora, method):
    def trial(method, has_lora=has_lora):
        title = f"{name}{' with LoRA' * has_lora} on questions: {method}"
        return Trial(title, partial(measure, name, has_lora, method), {"steps": STEPS})

    trials = [trial("untrained", False), trial("Plain training"), trial(method)]

    def loss(key, as_share):
        def text(before, plain, runs):
            count, start = min(len(plain[key]), len(runs[key])), before[key][0]
            shares = as_share((runs[key][:count] - start) / (plain[key][:count] - start))
            if method == "Plain training":
                return f"{start:.2f} to {runs[key].mean():.2f}"
            return f"{runs[key].mean():.2f} ({spread(shares)}%)"

        return Cell(trials, text)

    def mean(key, digits):
        return Cell(trials[-1:], lambda runs: f"{runs[key].mean():.{digits}f}")

    title = f"{name}{', LoRA' * has_lora}" * (method == "Plain training")
    losses = loss("questions", lambda share: share), loss("news", lambda share: 1 - share)
    return [
        title,
        method,
        *losses,
        mean("start_seconds", 0),
        mean("step_seconds", 2),
        mean("gigabytes", 1),
    ]


TABLES = {
    "language": [
        [
            "Model",
            "Method",
            "Questions (gain kept)",
            "News (rise prevented)",
            "Start, s",
            "Step, s",
            "Peak, GB",
        ],
        *(
            row(name, lora, method)
            for name in MODELS
            for lora in (False, True)
            for method in METHODS
        ),
    ]
}
