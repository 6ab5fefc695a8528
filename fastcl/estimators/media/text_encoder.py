"""A model of sentence-transformers, with its own pooling and prompt."""

import copy
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastcl._errors import needing
from fastcl.estimators.export.front_ends import Network
from fastcl.estimators.media.encoder import Encoder

with needing("text", "encoding texts"):
    from sentence_transformers import SentenceTransformer
    from tokenizers import Tokenizer

_PROBE = "Where is my Caf\u00e9 order, No. 4711? It should have come on Monday."
_LONGEST_TOKEN = 100  # characters. So an endless text costs no more than a long one.


class TextEncoder(Encoder):
    lot = 512  # The library sorts these by length, and so pads little.

    def checked(self, X: Any) -> list[str]:
        texts = np.asarray([X] if isinstance(X, str) else X, object)
        if not texts.size or texts.shape[1:] not in ((), (1,)) or not texts.ndim:
            raise ValueError(f"X must be one column of texts, got the shape {[*texts.shape]}")
        listed = texts.ravel().tolist()
        for index, text in enumerate(listed):
            if not isinstance(text, str):
                raise ValueError(f"text {index} must be a string, got {text!r:.40}")
        self._warn_of_losses(listed)
        return listed

    def exported(self) -> Network:
        tokenizer = copy.deepcopy(self._tokenizer)
        tokenizer.enable_truncation(self._most_tokens)
        padding = self._model.tokenizer
        tokenizer.enable_padding(
            direction=padding.padding_side, pad_id=padding.pad_token_id, pad_token=padding.pad_token
        )
        texts = [_PROBE, "Hi"]
        features = self._model.preprocess(texts, prompt=self._prompt)
        encodings = tokenizer.encode_batch([self._prompt + text for text in texts])
        if [encoding.ids for encoding in encodings] != features["input_ids"].tolist():
            raise ValueError(
                "the encoder cannot be exported: its tokenizer alone gives other tokens"
            )
        return Network(
            _OfTokens(self._model, features),
            inputs={name: features[name] for name in ("input_ids", "attention_mask")},
            free_axes=("B", "T"),
            facts={"prompt": self._prompt, "max_tokens": self._most_tokens},
            files={".tokenizer.json": tokenizer.to_str()},
        )

    def _opened(self, folder: Path) -> nn.Module:
        self._model = model = SentenceTransformer(
            str(folder),
            device="cpu",
            trust_remote_code=False,
            local_files_only=True,
            model_kwargs={"dtype": torch.float32},
        )
        # Any other kind would take a text that looks like a path or a link for one, and open it.
        if not {"text"} <= {*model.modalities} <= {"text", "message"}:
            raise ValueError("it is not a model of text alone")
        prompts = {name.casefold(): prompt for name, prompt in model.prompts.items()}
        default = model.prompts.get(model.default_prompt_name or "")
        self._prompt = prompts.get("classification") or default or ""
        self._most_tokens = model.max_seq_length or 512

        tokenizer = getattr(model.tokenizer, "backend_tokenizer", model.tokenizer)
        self._tokenizer = Tokenizer.from_str(tokenizer.to_str())
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        return model

    def _probe(self) -> str:
        return _PROBE

    def _embeddings(self, samples: Sequence[str]) -> Tensor:
        return self._model.encode(
            [*map(self._legible, samples)],
            prompt=self._prompt,
            convert_to_tensor=True,
            show_progress_bar=False,
        )

    def _legible(self, text: str) -> str:
        """A tokenizer fails on half of a surrogate pair."""
        return text[: _LONGEST_TOKEN * self._most_tokens].encode(errors="replace").decode()

    def _warn_of_losses(self, texts: list[str]) -> None:
        unknown: Any = getattr(self._model.tokenizer, "unk_token_id", None)
        cut = foreign = 0
        for text in texts:
            tokens = self._tokenizer.encode(self._prompt + self._legible(text))
            cut += len(tokens) > self._most_tokens
            foreign += 4 * tokens.ids.count(unknown) > tokens.special_tokens_mask.count(0)
        if cut:
            warnings.warn(
                f"{cut:,} of {len(texts):,} texts were cut after {self._most_tokens:,} tokens, "
                "which is all that the encoder reads.",
                stacklevel=2,
            )
        if foreign:
            warnings.warn(
                f"In {foreign:,} of {len(texts):,} texts, the encoder does not know over a quarter "
                "of the tokens. Other languages need a multilingual encoder, such as "
                "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2.",
                stacklevel=2,
            )


class _OfTokens(nn.Module):
    def __init__(self, model: nn.Module, features: dict[str, Any]) -> None:
        super().__init__()
        self.model = model
        self._settings = {name: v for name, v in features.items() if not isinstance(v, Tensor)}

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        tokens = {"input_ids": input_ids, "attention_mask": attention_mask}
        return self.model(self._settings | tokens)["sentence_embedding"]
