"""Samples texts from a Hugging Face language model: causal, chat or sequence-to-sequence."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fastcl._model.parameters import device_of

Prompt = str | Sequence[int] | Tensor | Sequence[Mapping[str, str]]
Tokens = list[int]
_AT_ONCE = 32  # Sampling keeps no activations, so it can take more than a training batch.
_MARK = "\N{OBJECT REPLACEMENT CHARACTER}"
# A model's own settings aim at good answers, and we want its whole distribution.
_AS_PREDICTED = {
    "do_sample": True,
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "num_return_sequences": 1,
    "min_new_tokens": 1,
    "use_cache": True,
    "synced_gpus": False,  # Its own collectives would come between ours.
    "return_dict_in_generate": False,
}


class Writer:
    """Each text is a pair: the encoder's tokens, which a causal model lacks, and the decoder's."""

    def __init__(self, model: Any, tokenizer: Any, length: int) -> None:
        if not getattr(model, "can_generate", lambda: False)():
            raise TypeError(
                f"GeneratedReplay needs a Hugging Face model that generates text, and "
                f"{type(model).__name__} cannot. Use Replay on a little general data, or LwF with "
                "no data: call its end_task on the new task's batches before you train"
            )
        self._model = model
        if self._model.main_input_name != "input_ids":
            raise TypeError(
                f"GeneratedReplay cannot make up {self._model.main_input_name} for the model to "
                "read. Use Replay on a little general data, or LwF"
            )
        self.tokenizer = _tokenizer_of(self._model) if tokenizer is None else tokenizer
        self._length, self.has_encoder = length, self._model.config.is_encoder_decoder
        self._is_chat = bool(getattr(self.tokenizer, "chat_template", None))
        self._ends = self._special("eos_token_id")

    def write(self, count: int, prompts: Sequence[Prompt] | None) -> list[tuple[Tokens, Tokens]]:
        starts = [*map(self._encoded, prompts or self._own_prompts(count))]
        starts = [starts[index % len(starts)] for index in range(count)]
        answers = self._continued(starts, self._length)
        if self.has_encoder:
            return [*zip(starts, answers, strict=True)]
        if self._is_chat and not prompts:
            # It also knows plain text, which its template's tokens would not hold in place.
            starts[1::2] = len(starts[1::2]) * [self.tokenizer("")["input_ids"]]
        return [([], start + answer) for start, answer in zip(starts, answers, strict=True)]

    def _own_prompts(self, count: int) -> list[Any]:
        """The model writes what it is to answer, too."""
        if self._is_chat:
            opening = self._in_template(_MARK).partition(_MARK)[0]
            turns = self._continued(count * [self._tokens_of(opening)], -(-self._length // 2))
            return self.tokenizer.batch_decode(turns, skip_special_tokens=True)
        start = self._special("bos_token_id")[:1] or self._ends[:1]
        if not start:
            raise ValueError("the model has no token that starts or ends a text; pass prompts=")
        if not self.has_encoder:
            return [start]
        return [text[1:] for text in self._continued(count * [start], self._length)]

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

    def _continued(self, starts: list[Tokens], length: int) -> list[Tokens]:
        """What follows each, up to its first end. A decoder's tokens begin with its start token."""
        filler, texts = [*self._special("pad_token_id"), *self._ends, 0][0], []
        for first in range(0, len(starts), _AT_ONCE):
            side = "right" if self.has_encoder else "left"
            ids, mask = padded(starts[first : first + _AT_ONCE], filler, side)
            taken, device = 1 if self.has_encoder else ids.shape[1], device_of(self._model)
            limit = getattr(self._model.config, "max_position_embeddings", None) or taken + length
            if taken >= limit:
                raise ValueError(f"a prompt has {taken} tokens, and the model reads only {limit}")
            rows = self._model.generate(
                input_ids=ids.to(device),
                attention_mask=mask.to(device),
                max_new_tokens=min(length, limit - taken),
                pad_token_id=filler,
                eos_token_id=self._ends or None,
                **_AS_PREDICTED,
            )
            for row in rows.tolist():
                end = next((i for i in range(taken, len(row)) if row[i] in self._ends), len(row))
                texts.append(row[0 if self.has_encoder else taken : end + 1])
        return texts

    def _special(self, name: str) -> Tokens:
        sources = self._model.generation_config, self._model.config, self.tokenizer
        values = [value for source in sources if (value := getattr(source, name, None)) is not None]
        return [token for value in values for token in ([value] if type(value) is int else value)]


def padded(texts: Sequence[Tokens], filler: int = 0, side: str = "right") -> tuple[Tensor, Tensor]:
    """Their ids, and the mask of those that are real."""
    rows = [torch.tensor(text, dtype=torch.int64, device="cpu") for text in texts]
    masks = [*map(torch.ones_like, rows)]
    return pad_sequence(rows, True, filler, side), pad_sequence(masks, True, 0, side)


def _tokenizer_of(model: Any) -> Any:
    """The one that was saved with the model. Only it can show that this is a chat model."""
    from transformers import AutoTokenizer

    if not model.name_or_path:
        return None
    try:
        return AutoTokenizer.from_pretrained(model.name_or_path, trust_remote_code=False)
    except (ImportError, OSError, TypeError, ValueError) as error:
        message = "%s has no tokenizer that loads (%r); for a chat model, pass tokenizer="
        logging.getLogger(__name__).warning(message, model.name_or_path, error)
        return None
