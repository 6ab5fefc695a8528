"""A chat model learns to answer Banking77's questions with a label, and should still chat."""

import re
import time
from functools import partial

import pandas as pd
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench.results import general_questions
from bench.results.language import METHODS, MODELS, fine_tune
from bench.results.tables import Cell, Trial, percent

INTENTS, SCORED_PER_INTENT = 8, 25
STEPS, BATCH_SIZE, RATE = 60, 4, 1e-4
REPLY_LENGTH = 16  # tokens, which is enough to tell a sentence from a label
QUESTIONS = {"validation": general_questions.VALIDATION, "test": general_questions.TEST}


def banking(folder, split):
    """Questions to train on, and to score. Validation takes its own from the training file."""
    train, test = (
        pd.read_csv(folder / f"banking77-{name}.csv").sample(frac=1, random_state=0)
        for name in ("train", "test")
    )
    intents = train.category.unique()[:INTENTS]
    train, test = (frame[frame.category.isin(intents)] for frame in (train, test))
    held_out = train.groupby("category").head(SCORED_PER_INTENT)
    scored = test.groupby("category").head(SCORED_PER_INTENT) if split == "test" else held_out
    return train.drop(held_out.index), scored


def asked(tokenizer, question):
    turns = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)


def chats_of(tokenizer, frame):
    """The loss is on the answer alone."""
    chats = []
    for text, label in zip(frame.text, frame.category, strict=True):
        prompt = tokenizer(asked(tokenizer, text))["input_ids"]
        answer = tokenizer(label + tokenizer.eos_token)["input_ids"]
        chats.append((torch.tensor(prompt + answer), torch.tensor(len(prompt) * [-100] + answer)))
    return chats


def collate(chats):
    tokens, labels = (pad_sequence(part, True, -100) for part in zip(*chats, strict=True))
    return {"input_ids": tokens.clamp(min=0), "attention_mask": 1 * (tokens >= 0), "labels": labels}


@torch.no_grad()
def label_accuracy(model, chats):
    """Greedy decoding gives the label exactly if each of its tokens is the likeliest."""
    chats, right = sorted(chats, key=lambda chat: len(chat[0])), 0
    for start in range(0, len(chats), 8):
        batch = collate(chats[start : start + 8])
        labels = batch.pop("labels")[:, 1:]
        predicted = model(**batch).logits[:, :-1].argmax(-1)
        right += int(((predicted == labels) | (labels == -100)).all(1).sum())
    return right / len(chats)


def replies_to(model, tokenizer, questions):
    prompts = [asked(tokenizer, question) for question in questions]
    inputs = tokenizer(prompts, return_tensors="pt", padding=True, padding_side="left")
    rows = model.generate(**inputs, max_new_tokens=REPLY_LENGTH, do_sample=False)
    return tokenizer.batch_decode(rows[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)


def is_in_words(reply):
    """Three words or more, and nothing that looks like a label."""
    return "_" not in reply and len(re.findall(r"[A-Za-z]+", reply)) >= 3


def run(make, schedule, folder, seed, split="test"):
    """The figures, and the replies. With no strategy to `make`, it scores the model as it comes."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_pretrained(MODELS["SmolLM2"], dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(MODELS["SmolLM2"])
    train, scored = (chats_of(tokenizer, frame) for frame in banking(folder, split))
    figures = {}
    if make:
        start = time.process_time()
        strategy = make(model, collate(train[:BATCH_SIZE]))
        figures["start_seconds"] = time.process_time() - start
        figures["step_seconds"] = fine_tune(
            strategy, train, collate, STEPS, BATCH_SIZE, RATE, seed, schedule
        )
    replies = replies_to(model.eval(), tokenizer, QUESTIONS[split])
    figures["words"] = sum(map(is_in_words, replies)) / len(replies)
    figures["labels"] = label_accuracy(model, scored)
    return figures, replies


def measure(method, schedule, folder, seed, _):
    return {"figures": run(METHODS.get(method), schedule, folder, seed)[0]}


def row(method, schedule="constant"):
    name, settings = (
        f"SmolLM2 on labels: {method}" + ", linear" * (schedule == "linear"),
        {"steps": STEPS},
    )
    trial = Trial(
        name, partial(measure, method, schedule), settings, needs_every_seed=method in METHODS
    )

    def seconds(key, digits):
        return Cell([trial], lambda runs: f"{runs[key].mean():.{digits}f}" if key in runs else "")

    shares = percent(trial, "labels"), percent(trial, "words")
    rate = {"constant": "Constant", "linear": "Falling"}[schedule] * (method in METHODS)
    return [method, rate, *shares, seconds("start_seconds", 0), seconds("step_seconds", 1)]


TABLES = {
    "chat": [
        [
            "Method",
            "Rate",
            "Right label, %",
            "General questions answered in words, %",
            "Start, s",
            "Step, s",
        ],
        *map(row, ("Untrained", "Plain training", "`GeneratedReplay`", "LwF")),
        *(row(method, "linear") for method in ("Plain training", "`GeneratedReplay`")),
    ]
}
