"""Samples texts from a Hugging Face language model: causal, chat or sequence-to-sequence."""

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fastcl._model.parameters import device_of
from fastcl.strategies._questions import QUESTIONS

Prompt = str | Sequence[int] | Tensor | Sequence[Mapping[str, str]]
Tokens = list[int]
_AT_ONCE = 32  # Sampling keeps no activations, so it can take more than a training batch.
_TEXT_LENGTH, _TURN_LENGTH = 32, 128  # A turn of a chat must have room to end.
_PLAIN_EVERY = 4
_QUIET_SECONDS = 2
_MARK = "\N{OBJECT REPLACEMENT CHARACTER}"
# A model's own settings aim at good answers, and we want its whole distribution.
_AS_PREDICTED = {"do_sample": True, "top_k": 0, "min_new_tokens": 1, "use_cache": True}
_FIRST_TOKENS = "bos_token_id", "decoder_start_token_id"


class Written(NamedTuple):
    source: Tokens  # what an encoder reads; empty for a causal model
    tokens: Tokens
    answer_start: int = 0  # in a chat, the index of the answer's first token


class Writer:
    """Building one runs no model, and refuses whatever could not be written."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        length: int | None,
        prompts: Sequence[Prompt] | None,
        shows_progress: bool,
    ) -> None:
        _check_generates(model)
        self._model, self._shows_progress = model, shows_progress
        self.tokenizer = _tokenizer_of(model) if tokenizer is None else tokenizer
        self._has_encoder = model.config.is_encoder_decoder
        self._is_chat = bool(getattr(self.tokenizer, "chat_template", None))
        self._length = length or (_TURN_LENGTH if self._is_chat else _TEXT_LENGTH)
        self._ends = self._special("eos_token_id")
        self._first = self._special("bos_token_id")[:1] or self._ends[:1]
        self._given = [self._encoded(prompt) for prompt in prompts or ()]
        if not (self._given or self._is_chat or self._first):
            raise ValueError("the model has no token that starts or ends a text; pass prompts=")
        for tokens in self._given:
            self._room_after(len(tokens))

    def write(self, count: int) -> list[Written]:
        """So many texts, or one for each given prompt if those are more."""
        starts = self._given or self._default_starts(count)
        count = max(count, len(self._given))
        starts = [starts[index % len(starts)] for index in range(count)]
        answers = self._continued(starts)
        if self._has_encoder:
            return [*map(Written, starts, answers)]
        texts = [
            Written([], start + answer, len(start) if self._is_chat else 0)
            for start, answer in zip(starts, answers, strict=True)
        ]
        if self._is_chat and not self._given:
            # It also knows plain text, which its template's tokens would not hold in place.
            for index in range(_PLAIN_EVERY - 1, count, _PLAIN_EVERY):
                texts[index] = Written([], self.tokenizer("")["input_ids"] + answers[index])
        return texts

    def _default_starts(self, count: int) -> list[Tokens]:
        if self._is_chat:
            knows_english = 2 * sum(map(self._can_spell, QUESTIONS)) > len(QUESTIONS)
            questions = QUESTIONS if knows_english else self._invented_questions(count)
            return [self._encoded(text) for text in questions]
        if self._has_encoder:
            return [text[1:] for text in self._continued(count * [self._first])]
        return [self._first]

    def _can_spell(self, text: str) -> bool:
        spelled = self.tokenizer.decode(self._tokens_of(text))
        return "".join(spelled.lower().split()) == "".join(text.lower().split())

    def _invented_questions(self, count: int) -> list[str]:
        """The model writes the user's turns. Those that break off serve only if most do."""
        opening = self._in_template(_MARK).partition(_MARK)[0]
        turns = self._continued(count * [self._tokens_of(opening)])
        whole = [turn for turn in turns if turn[-1] in self._ends]
        kept = whole if 2 * len(whole) >= len(turns) else turns
        return self.tokenizer.batch_decode(kept, skip_special_tokens=True)

    def _encoded(self, prompt: Any) -> Tokens:
        if len(prompt) and not isinstance(prompt, str) and not isinstance(prompt[0], Mapping):
            return [int(token) for token in prompt]
        if self.tokenizer is None:
            raise ValueError("prompts that are not token ids need tokenizer=")
        if self._is_chat or not isinstance(prompt, str):
            return self._tokens_of(self._in_template(prompt))
        if tokens := self.tokenizer(prompt)["input_ids"]:
            return tokens
        raise ValueError(f"the prompt {prompt!r} has no token")

    def _in_template(self, prompt: Any) -> str:
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return self.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)

    def _tokens_of(self, text: str) -> Tokens:
        return self.tokenizer(text, add_special_tokens=False)["input_ids"]

    def _continued(self, starts: list[Tokens]) -> list[Tokens]:
        """What follows each, up to its first end. A decoder's tokens begin with its start token."""
        texts: list[Tokens] = []
        with progress_bar("Sampling texts", len(starts), self._shows_progress) as bar:
            for first in range(0, len(starts), _AT_ONCE):
                texts += self._continued_together(starts[first : first + _AT_ONCE], bar)
        return texts

    def _continued_together(self, starts: list[Tokens], bar: Any) -> list[Tokens]:
        filler = [*self._special("pad_token_id"), *self._ends, 0][0]
        ids, mask = padded(starts, filler, "right" if self._has_encoder else "left")
        length, device = self._room_after(ids.shape[1]), device_of(self._model)
        with _without_own_settings(self._model):
            rows = self._model.generate(
                input_ids=ids.to(device),
                attention_mask=mask.to(device),
                max_new_tokens=length,
                pad_token_id=filler,
                eos_token_id=self._ends or None,
                streamer=_Ticks(bar, len(starts), length),
                synced_gpus=False,  # Its own collectives would come between ours.
                **_AS_PREDICTED,
            )
        taken, texts = 1 if self._has_encoder else ids.shape[1], []
        for row in rows.tolist():
            end = next((i for i in range(taken, len(row)) if row[i] in self._ends), len(row))
            texts.append(row[0 if self._has_encoder else taken : end + 1])
        return texts

    def _room_after(self, prompt_length: int) -> int:
        """The most tokens to sample."""
        taken = 1 if self._has_encoder else prompt_length
        limit = getattr(self._model.config, "max_position_embeddings", None) or taken + self._length
        if taken >= limit:
            raise ValueError(f"a prompt has {taken} tokens, and the model reads only {limit}")
        return min(self._length, limit - taken)

    def _special(self, name: str) -> Tokens:
        sources = self._model.generation_config, self._model.config, self.tokenizer
        values = [value for source in sources if (value := getattr(source, name, None)) is not None]
        return [token for value in values for token in ([value] if type(value) is int else value)]


class _Ticks:
    """A streamer for `generate`, which moves the bar by a share of the texts at each token."""

    def __init__(self, bar: Any, count: int, length: int) -> None:
        self._bar, self._end = bar, bar.n + count
        self._share = count / (length + 1)  # The prompts arrive first.

    def put(self, _: Tensor) -> None:
        self._bar.update(min(self._share, self._end - self._bar.n))

    def end(self) -> None:
        self._bar.update(self._end - self._bar.n)


def progress_bar(work: str, texts: int, is_shown: bool) -> Any:
    """It appears only once the work has taken a while."""
    from tqdm import tqdm  # Strategies need only torch and NumPy to import.

    layout = "{l_bar}{bar}| {total} texts [{elapsed}<{remaining}]"
    return tqdm(
        desc=work, total=texts, disable=not is_shown, delay=_QUIET_SECONDS, bar_format=layout
    )


def padded(texts: Sequence[Tokens], filler: int = 0, side: str = "right") -> tuple[Tensor, Tensor]:
    """Their ids, and the mask of those that are real."""
    rows = [torch.tensor(text, dtype=torch.int64, device="cpu") for text in texts]
    masks = [*map(torch.ones_like, rows)]
    return pad_sequence(rows, True, filler, side), pad_sequence(masks, True, 0, side)


@contextlib.contextmanager
def _without_own_settings(model: Any) -> Iterator[None]:
    """`generate` takes whatever it is not told from the model's `generation_config`."""
    holders = [vars(module) for module in model.modules()]
    originals = [(h, config) for h in holders if (config := h.get("generation_config"))]
    try:
        for holder, config in originals:
            tokens = {name: getattr(config, name, None) for name in _FIRST_TOKENS}
            holder["generation_config"] = type(config)(**tokens)
        yield
    finally:
        for holder, config in originals:
            holder["generation_config"] = config


def _check_generates(model: Any) -> None:
    if not getattr(model, "can_generate", lambda: False)():
        raise TypeError(
            f"GeneratedReplay needs a Hugging Face model that generates text, and "
            f"{type(model).__name__} cannot. Use Replay on a little general data, or LwF with "
            "no data: call its end_task on the new task's batches before you train"
        )
    if model.main_input_name != "input_ids":
        raise TypeError(
            f"GeneratedReplay cannot make up {model.main_input_name} for the model to "
            "read. Use Replay on a little general data, or LwF"
        )


def _tokenizer_of(model: Any) -> Any:
    """The one that was saved with the model. Only it can show that this is a chat model."""
    from transformers import AutoTokenizer

    if not model.name_or_path:
        return None
    try:
        tokenizer = AutoTokenizer.from_pretrained(model.name_or_path, trust_remote_code=False)
        # With no file to read, transformers builds one that has special tokens alone.
        if not tokenizer.get_vocab().keys() - set(tokenizer.all_special_tokens):
            raise ValueError("it has no vocabulary")
    except (ImportError, OSError, TypeError, ValueError) as error:
        message = "%s has no tokenizer that loads (%r); for a chat model, pass tokenizer="
        logging.getLogger(__name__).warning(message, model.name_or_path, error)
        return None
    return tokenizer
