"""Replay of a language model's own texts, against its own earlier predictions."""

import contextlib
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Unpack

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from fastcl._checks import checked_count, checked_non_negative, count_or_none
from fastcl._devices import seeded, sent
from fastcl._model.adapters import Adapters
from fastcl._model.batches import IGNORED_LABEL, LABELS, Batch, leaves, map_leaves
from fastcl._model.chunks import even_slices
from fastcl._model.outputs import logits_of
from fastcl._model.parameters import Watched
from fastcl._model.passes import outside_inference_mode, trial_pass
from fastcl._precision import widened
from fastcl.strategies._generation import Prompt, Writer, Written, padded, progress_bar
from fastcl.strategies._memory.draw import as_penalty
from fastcl.strategies._memory.pieces import piecewise
from fastcl.strategies._stepping import OncePerStep
from fastcl.strategies.base import Options, Strategy

_LIKELIEST = 256  # tokens whose probabilities are kept, at each position
_MOST_DRAWN = 32
_NOTED_AT_ONCE = 4
_OPENING_SHARE = 0.25  # of a chat's weight; chosen with bench/results/chat.py, on validation data


class _Text(NamedTuple):
    source: Tensor  # what an encoder reads; empty for a causal model
    tokens: Tensor  # [T]
    likeliest: Tensor  # [T, K]: candidates for the token after each
    log_probs: Tensor  # [T, K + 1]: theirs, and that of all the others together
    answer_start: int = 0  # in a chat, the index of the answer's first token

    @property
    def length(self) -> int:
        return len(self.source) + len(self.tokens)

    def weights(self) -> Tensor:
        """An answer's first token settles what kind of answer it is, and so counts for more."""
        weights = torch.ones(len(self.tokens), device="cpu")
        if self.answer_start:
            weights *= 1 - _OPENING_SHARE
            weights[self.answer_start - 1] += _OPENING_SHARE * len(self.tokens)
        return weights


class GeneratedReplay(Strategy):
    """Protects a generative language model from its first step, with no old data.

    It samples texts from the model as it is, and notes what the model predicts on them. The penalty
    is `strength` times the mean KL divergence from those predictions, over the tokens of a draw.
    It samples when a task's first penalty needs it. `end_task` only discards the texts, and does
    not read its loader. No weight is copied.

    Args:
        model: A causal or sequence-to-sequence model of Hugging Face, with or without an adapter.
        strength: Weight of the penalty.
        memory_size: Texts that are sampled. There is at least one for each of the `prompts`.
        sample_size: Texts drawn per optimizer step, over all ranks. By default they have about as
            many tokens as the batch, and are at most 32 on each rank.
        max_length: The most tokens that are sampled for a text, after its prompt. By default they
            are 128 for a chat model, so that its answers can end, and else 32.
        prompts: What the texts start from, in turn: strings, lists of token ids, or chats. By
            default a chat model answers a broad set of questions.
        tokenizer: By default the one saved with the model. Its chat template is used if it has one.
        progress: Shows a progress bar once sampling has taken two seconds.
        options: The keywords of `Strategy`, such as `seed`.

    Example:
        >>> from transformers import AutoModelForCausalLM, LlamaConfig
        >>> config = LlamaConfig(vocab_size=9, hidden_size=64, num_hidden_layers=1)
        >>> strategy = GeneratedReplay(AutoModelForCausalLM.from_config(config), memory_size=4)
        >>> tokens = torch.randint(9, (2, 8))
        >>> strategy.penalty({"input_ids": tokens}).item() < 1e-5  # Nothing has moved yet.
        True
    """

    def __init__(
        self,
        model: nn.Module,
        strength: float = 2.0,
        memory_size: int = 128,
        sample_size: int | None = None,
        max_length: int | None = None,
        *,
        prompts: Sequence[Prompt] | None = None,
        tokenizer: Any = None,
        progress: bool = True,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(model, **options)
        self.strength = checked_non_negative("strength", strength)
        self.memory_size = checked_count("memory_size", memory_size)
        self.sample_size = count_or_none("sample_size", sample_size)
        self.max_length = count_or_none("max_length", max_length)
        if prompts is not None and (isinstance(prompts, str) or not len(prompts)):
            raise ValueError(f"prompts must be a list with at least one prompt, got {prompts!r}")
        self._prompts, self._tokenizer = None if prompts is None else list(prompts), tokenizer
        self.progress = progress
        self._tokenizer = self._writer().tokenizer  # Any refusal comes now.
        self._drawn: OncePerStep[list[_Text]] = OncePerStep()
        with self.bound_model.collective():
            self._consolidate((), self._generator)

    @property
    def is_protecting(self) -> bool:
        return True

    def sample(self) -> None:
        """Samples its texts now, so that the model is protected as it is now. It is collective."""
        self.bound_model.note_precision(is_training=False)
        with self._collective():
            self._sample()

    def batches(self, batch_size: int = 8) -> list[dict[str, Tensor]]:
        """Gives the texts with their labels, on the CPU, as general data for another strategy.

        Args:
            batch_size: The texts in each batch.
        """
        if not self._texts:
            self.bound_model.note_precision(is_training=False)
            with self._collective():
                self._catch_up()
        batches = []
        for part in even_slices(len(self._texts), checked_count("batch_size", batch_size)):
            batch, is_real = _inputs_of(texts := self._texts[part])
            labels = padded([text.tokens.tolist() for text in texts])[0]
            labels = labels.masked_fill(is_real == 0, IGNORED_LABEL)
            if batch.pop("decoder_input_ids", None) is not None:
                labels = labels[:, 1:].contiguous()  # The model adds its start token itself.
            batches.append({**batch, LABELS: labels})
        return batches

    def penalty(self, batch: Batch) -> Tensor:
        zero, bound = super().penalty(batch), self.bound_model
        if not self.strength:
            return zero
        if not self._texts:
            self._catch_up()
        sizes = (leaf.numel() for _, leaf in leaves(batch) if isinstance(leaf, Tensor))
        tokens = max(sizes, default=0)
        drawn = self._drawn.get(bound, lambda: self._draw(tokens))
        here = drawn[bound.ranks.rank :: bound.ranks.size]
        fitting = max(1, tokens // max(text.length for text in drawn))
        parts = [here[part] for part in even_slices(len(here), fitting)]
        with bound.extra_pass():
            sums = piecewise(lambda i: self._divergence(parts[i]), len(parts), bound.module)
            total = sum(sums, zero)
        return as_penalty(total * (self.strength / sum(len(t.tokens) for t in drawn)), bound)

    def after_step(self) -> None:
        self._drawn.clear()

    def _draw(self, tokens: int) -> list[_Text]:
        """By default, as many as fit into one pass of so many tokens on each rank."""
        order = torch.randperm(len(self._texts), generator=self._generator, device="cpu")
        texts = [self._texts[index] for index in order.tolist()]
        if self.sample_size:
            return texts[: self.sample_size]
        longest = texts[0].length  # The others are padded to it.
        count = min(max(1, tokens // longest), _MOST_DRAWN) * self.bound_model.ranks.size
        return [text for text in texts if text.length <= longest][:count]

    def _divergence(self, texts: list[_Text]) -> Tensor:
        """Summed over their tokens."""
        logits = self._logits_on(texts)
        likeliest = sent(torch.cat([text.likeliest for text in texts]), logits.device)
        then = sent(torch.cat([text.log_probs for text in texts]), logits.device)
        weights = sent(torch.cat([text.weights() for text in texts]), logits.device)
        divergences = (then.exp() * (then - _log_probs_of(logits, likeliest.long()))).sum(1)
        return (divergences * weights).sum()

    def _logits_on(self, texts: list[_Text]) -> Tensor:
        """One row for each token. Any virtual tokens come before them."""
        inputs, is_real = _inputs_of(texts)
        placed = {name: sent(ids, self.bound_model.device) for name, ids in inputs.items()}
        logits = logits_of(self.bound_model.run(placed, _without_cache))
        rows = pad(is_real, (logits.shape[1] - is_real.shape[1], 0)).flatten().nonzero()[:, 0]
        return widened(logits.flatten(0, 1).index_select(0, sent(rows, logits.device)))

    def _consolidate(self, loader: Iterable[Batch], generator: torch.Generator) -> None:
        """The next task may never come, so its texts can wait."""
        self._watched = {name: Watched(value) for name, value in self.named_parameters().items()}
        self._texts: list[_Text] = []
        self._drawn.clear()

    def _catch_up(self) -> None:
        """Samples from the model as the last task left it, with the adapters that acted then."""
        module, adapters = self.bound_model.module, self._adapters
        changes = [name for name, weight in self._watched.items() if weight.has_changed()]
        try:
            if adapters is not None and any(adapters.merged_since(module)):
                adapters = Adapters(module, [])  # The weights now hold their effect.
        except ValueError:
            changes, adapters = ["an adapter", *changes], None
        if changes:
            message = (
                f"{changes[0]} has changed before GeneratedReplay sampled, so it protects the "
                "model as it is now; call strategy.sample() at the moment that you want to keep"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=4)
        with adapters.acting(module) if adapters else contextlib.nullcontext():
            self._sample()

    @outside_inference_mode()
    def _sample(self) -> None:
        bound, writer, texts = self.bound_model, self._writer(), []
        # Ranks share this generator, so they hold the same texts.
        seed = int(torch.randint(2**62, (), generator=self._generator, device="cpu"))
        with trial_pass(bound.module):
            with seeded(bound.device, seed):
                written = bound.run(None, lambda *_: writer.write(self.memory_size))
            with progress_bar("Noting predictions", len(written), self._shows_progress) as bar:
                for part in even_slices(len(written), _NOTED_AT_ONCE):
                    texts += self._with_predictions(written[part])
                    bar.update(len(written[part]))
        self._texts, self._watched = texts, {}
        self._drawn.clear()

    def _writer(self) -> Writer:
        module = self.bound_model.module
        return Writer(module, self._tokenizer, self.max_length, self._prompts, self._shows_progress)

    @property
    def _shows_progress(self) -> bool:
        return self.progress and not self.bound_model.ranks.rank

    def _with_predictions(self, written: list[Written]) -> list[_Text]:
        none = torch.zeros(0, device="cpu")
        bare = [_Text(padded([a])[0][0], padded([b])[0][0], none, none, at) for a, b, at in written]
        logits = self._logits_on(bare)
        likeliest = logits.topk(min(_LIKELIEST, logits.shape[1])).indices
        notes = likeliest.int().cpu(), _log_probs_of(logits, likeliest).cpu()
        if not notes[1].isfinite().all():
            raise ValueError("the model's predictions are not finite; check its weights")
        by_text = (values.split([len(text.tokens) for text in bare]) for values in notes)
        return [
            text._replace(likeliest=tokens, log_probs=values)
            for text, tokens, values in zip(bare, *by_text, strict=True)
        ]

    def _state(self) -> dict[str, Any]:
        return {"texts": [text._asdict() for text in self._texts]}

    def _load_state(self, state: Mapping[str, Any]) -> None:
        self._texts = [_Text(**map_leaves(_on_cpu, text)) for text in state["texts"]]
        self._watched = {}  # The model's weights may be loaded before or after.
        self._drawn.clear()


def _on_cpu(value: Any) -> Any:
    return value.cpu() if isinstance(value, Tensor) else value


def _without_cache(model: nn.Module, inputs: Batch) -> Any:
    return model(**inputs, use_cache=False)


def _inputs_of(texts: list[_Text]) -> tuple[dict[str, Tensor], Tensor]:
    """The model's keywords, and the mask of the decoder's real tokens."""
    tokens, is_real = padded([text.tokens.tolist() for text in texts])
    if not len(texts[0].source):
        return {"input_ids": tokens, "attention_mask": is_real}, is_real
    source, mask = padded([text.source.tolist() for text in texts])
    return {"input_ids": source, "attention_mask": mask, "decoder_input_ids": tokens}, is_real


def _log_probs_of(logits: Tensor, likeliest: Tensor) -> Tensor:
    """Those of the `likeliest` tokens, and in a last column that of all the others together."""
    least = torch.finfo(logits.dtype).min
    others = logits.scatter(1, likeliest, least).logsumexp(1, keepdim=True)
    return torch.cat([logits.gather(1, likeliest), others], 1).clamp(min=least / 2).log_softmax(1)
