"""Tiny Hugging Face models with no dropout, and ragged texts for them."""

from functools import partial

import torch
import transformers
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit
from torch.nn.utils.rnn import pad_sequence
from transformers import BatchEncoding

VOCABULARY, CLASSES, PAD = 17, 3, 1
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 12,
    "initializer_range": 0.3,
}
_BERT = partial(
    transformers.BertConfig,
    **_SIZES,
    max_position_embeddings=16,
    hidden_dropout_prob=0.0,
    attention_probs_dropout_prob=0.0,
    num_labels=CLASSES,
    pad_token_id=PAD,
)
_GPT2 = partial(
    transformers.GPT2Config,
    **_SIZES,
    n_positions=16,
    resid_pdrop=0.0,
    embd_pdrop=0.0,
    attn_pdrop=0.0,
    num_labels=CLASSES,
    pad_token_id=PAD,
    bos_token_id=0,
    eos_token_id=0,
)
_LLAMA = partial(transformers.LlamaConfig, **_SIZES)
_T5 = partial(
    transformers.T5Config,
    vocab_size=VOCABULARY,
    d_model=8,
    d_kv=4,
    d_ff=12,
    num_layers=1,
    num_heads=2,
    dropout_rate=0.0,
    decoder_start_token_id=0,
    pad_token_id=PAD,
)


def _one_class(tokens):
    return tokens[0] % CLASSES


def _same_tokens(tokens):
    return tokens


# For each kind: its model, and the labels of a text.
KINDS = {
    "classifier": (lambda: transformers.BertForSequenceClassification(_BERT()), _one_class),
    "decoder classifier": (lambda: transformers.GPT2ForSequenceClassification(_GPT2()), _one_class),
    "regression": (
        lambda: transformers.BertForSequenceClassification(_BERT(num_labels=1)),
        lambda tokens: tokens[0] / 10,
    ),
    "multi-label": (
        lambda: transformers.BertForSequenceClassification(_BERT()),
        lambda tokens: (tokens[:CLASSES] % 2).float(),
    ),
    "tagger": (lambda: transformers.BertForTokenClassification(_BERT()), lambda t: t % CLASSES),
    "causal": (lambda: transformers.GPT2LMHeadModel(_GPT2()), _same_tokens),
    "llama": (lambda: transformers.LlamaForCausalLM(_LLAMA()), _same_tokens),
    "translator": (lambda: transformers.T5ForConditionalGeneration(_T5()), lambda t: t[1:].flip(0)),
}


def make_model(kind, has_lora=False):
    torch.manual_seed(0)
    model = KINDS[kind][0]()
    return with_lora(model) if has_lora else model


def with_lora(model):
    import peft

    is_gpt2 = isinstance(model.config, transformers.GPT2Config)
    task = "CAUSAL_LM" if model.can_generate() else "SEQ_CLS"
    return peft.get_peft_model(model, peft.LoraConfig(task_type=task, r=2, fan_in_fan_out=is_gpt2))


def make_texts(kind, task, count=16):
    generator = torch.Generator().manual_seed(task)
    lengths = torch.randint(3, 10, (count,), generator=generator).tolist()
    words = (9, VOCABULARY) if task % 2 else (2, 10)  # So that the tasks conflict.
    texts = [torch.randint(*words, (length,), generator=generator) for length in lengths]
    return [
        {"input_ids": own, "attention_mask": torch.ones_like(own), "labels": KINDS[kind][1](own)}
        for own in texts
    ]


def collate(texts):
    """Pads to the batch's own longest."""
    values, batch = {"input_ids": PAD, "attention_mask": 0, "labels": -100}, {}
    for name, value in values.items():
        parts = [text[name] for text in texts]
        batch[name] = pad_sequence(parts, True, value) if parts[0].ndim else torch.stack(parts)
    return BatchEncoding(batch)


def in_batches(texts, size):
    return [collate(texts[start : start + size]) for start in range(0, len(texts), size)]


def make_tokenizer(is_chat=False):
    """For the words a to k, which are the tokens 6 to 16."""
    words = ["<unk>", "<s>", "</s>", "<pad>", "user", "assistant", *"abcdefghijk"]
    core = Tokenizer(WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = WhitespaceSplit()
    template = (
        "{% for turn in messages %}{{ turn.role }} {{ turn.content }} </s> {% endfor %}"
        "{% if add_generation_prompt %}assistant{% endif %}"
    )
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=template if is_chat else None, **special
    )
