import copy
import io
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
import transformers
from helpers import assert_near
from strategy_cases import same_bits
from transformer_cases import collate, in_batches, make_model, make_texts, make_tokenizer

from bench.results import general_questions
from fastcl.strategies import EWC, GeneratedReplay, _generation, generated
from fastcl.strategies._questions import QUESTIONS

Small = partial(GeneratedReplay, memory_size=12, max_length=6, seed=0)
GENERATING = ["causal", "llama", "translator"]


def train(strategy, batches, rate=0.02):
    optimizer = torch.optim.AdamW([p for p in strategy.model.parameters() if p.requires_grad], rate)
    for batch in batches:
        strategy.step(batch, optimizer)


def divergence(teacher, student, batches, kind):
    """The mean KL over the real tokens, and for a decoder over one more position."""
    values = []
    for batch in batches:
        real = batch["labels"] != -100
        if kind == "translator":
            real = torch.nn.functional.pad(real, (1, 0), value=True)
            batch = batch | {"labels": torch.nn.functional.pad(batch["labels"], (0, 1))}
        then, now = (
            own(**batch).logits.log_softmax(-1)[:, -real.shape[1] :] for own in (teacher, student)
        )
        values.append((then.exp() * (then - now)).sum(-1)[real])
    return torch.cat(values).mean()


def prompted():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    return peft.get_peft_model(make_model("llama"), config)


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize("kind", [*GENERATING, "lora", "prompt"])
def test_the_penalty_is_the_divergence_from_the_model_as_it_came(kind):
    model = (
        prompted()
        if kind == "prompt"
        else make_model(kind.replace("lora", "llama"), kind == "lora")
    )
    teacher, strategy = copy.deepcopy(model), Small(model, strength=2, sample_size=12)
    assert abs(strategy.penalty(None).item()) < 1e-6
    train(strategy, in_batches(make_texts("translator" if kind == "translator" else "llama", 0), 4))
    expected = divergence(teacher, model, strategy.batches(5), kind)
    assert expected > 1e-4
    assert_near(strategy.penalty(collate(make_texts("llama", 0, 3))), 2 * expected, 1e-3)


def test_unlikely_tokens_count_together(monkeypatch):
    monkeypatch.setattr(generated, "_LIKELIEST", 4)
    teacher, strategy = make_model("llama"), Small(make_model("llama"), 1, sample_size=12)
    train(strategy, in_batches(make_texts("llama", 0), 4))
    values = []
    for batch in strategy.batches(1):
        then, now = (own(**batch).logits[0].softmax(-1) for own in (teacher, strategy.model))
        likeliest = then.topk(4).indices
        then, now = (own.gather(1, likeliest) for own in (then, now))
        then, now = (torch.cat([own, 1 - own.sum(1, keepdim=True)], 1) for own in (then, now))
        values.append((then * (then / now).log()).sum(1))
    assert_near(strategy.penalty(None), torch.cat(values).mean(), 1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_it_protects_texts_that_it_never_saw(seed):
    unseen, drifts = Small(make_model("llama"), seed=100 + seed).batches(), []
    for strength in (0, 1):
        strategy = Small(make_model("llama"), strength, memory_size=64, seed=seed)
        train(strategy, 8 * in_batches(make_texts("llama", 0), 8))
        drifts.append(divergence(make_model("llama"), strategy.model, unseen, "llama"))
    assert drifts[1] < drifts[0] / 2


@pytest.mark.parametrize("kind", GENERATING)
def test_it_resumes_exactly_and_samples_anew(kind):
    strategy, batches = Small(make_model(kind)), in_batches(make_texts(kind, 0), 4)
    train(strategy, batches)
    torch.save(strategy.state_dict(), file := io.BytesIO())
    resumed, first = Small(copy.deepcopy(strategy.model), seed=5), strategy.batches()
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for own in (strategy, resumed):
        train(own, batches)
        own.end_task([])
        assert abs(own.penalty(None).item()) < 1e-6
        own.after_step()
        train(own, batches)
    assert same_bits(strategy.model, resumed.model)
    assert not same_bits(strategy.batches(), first)


@pytest.mark.parametrize("folder", ["format-3", "format-4"])
def test_a_stored_state_opens(folder):
    path = Path(__file__).parents[1] / "stored" / folder / "generated.pt"
    saved, strategy = torch.load(path, weights_only=True), Small(make_model("llama"), sample_size=2)
    strategy.model.load_state_dict(saved["model"])
    strategy.load_state_dict(saved["strategy"])
    assert strategy.penalty(None).item() == pytest.approx(saved["penalty"], rel=1e-3)


def test_it_leaves_the_model_and_the_global_generator():
    model, before = make_model("llama").train(), torch.get_rng_state()
    model.generation_config.update(do_sample=True, top_k=1)
    texts = Small(model).batches(12)[0]["input_ids"]
    assert len(texts.unique(dim=0)) > 6
    assert torch.equal(torch.get_rng_state(), before)
    assert model.training
    assert model.generation_config.top_k == 1


def test_a_pass_has_no_more_tokens_than_the_batch():
    strategy, sizes = Small(make_model("llama")), []
    strategy.sample()
    strategy.model.lm_head.register_forward_hook(
        lambda *call: sizes.append(call[2].shape[:2].numel())
    )
    for _ in range(20):
        strategy.penalty({"input_ids": torch.ones(1, 34)})
        strategy.after_step()
    assert len(sizes) == 20
    assert 28 <= max(sizes) <= 34  # The longest text has 7.


def words_of(strategy, tokenizer):
    return [tokenizer.decode(batch["input_ids"][0]).split() for batch in strategy.batches(1)]


@pytest.mark.parametrize("prompts", [["a b c", "d"], [[6, 7, 8], torch.tensor([9])]])
def test_texts_start_from_the_prompts_in_turn(prompts):
    strategy = Small(
        make_model("llama"), prompts=prompts, tokenizer=(tokenizer := make_tokenizer())
    )
    texts = words_of(strategy, tokenizer)
    assert {tuple(text[:3]) for text in texts[::2]} == {("a", "b", "c")}
    assert {text[0] for text in texts[1::2]} == {"d"}


def test_a_chat_model_is_sampled_through_the_template_that_it_was_saved_with(tmp_path):
    tokenizer = make_tokenizer(is_chat=True)
    for part in (tokenizer, make_model("llama")):
        part.save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    read = []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0]))
    texts = words_of(Small(model), tokenizer)
    questions, chats = (
        next(own for own in read if own.shape[1] > 1),
        [t for i, t in enumerate(texts) if i % 4 < 3],
    )
    assert {tuple(row[-2:]) for row in questions.tolist()} == {(2, 5)}  # </s> assistant
    assert all(text[0] == "user" and "</s> assistant" in " ".join(text) for text in chats)
    assert len({text[1] for text in chats}) > 2  # The model wrote the questions too.
    assert max(map(len, texts[3::4])) <= 6  # The other answers stand alone.
    for prompt in ("a", [{"role": "user", "content": "a"}]):
        (text,) = words_of(Small(model, memory_size=1, prompts=[prompt]), tokenizer)
        assert text[:4] == ["user", "a", "</s>", "assistant"]


@pytest.mark.parametrize("kind", GENERATING)
def test_its_texts_serve_another_strategy(kind):
    ewc = EWC(make_model(kind), fisher="empirical")
    ewc.end_task(Small(ewc.model).batches())
    assert ewc.importance


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("classifier", {}, "BertForSequenceClassification cannot. Use Replay .* or LwF"),
        ("llama", {"prompts": "a b"}, "must be a list"),
        ("llama", {"prompts": ["a b"]}, "need tokenizer="),
        ("causal", {"prompts": [16 * [3]]}, "has 16 tokens, and the model reads only 16"),
    ],
)
def test_refusals_name_the_cause(kind, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Small(make_model(kind), **options)


def count_sampling(model):
    calls, generate = [], model.generate
    model.generate = lambda **options: calls.append(1) or generate(**options)
    return calls


def test_it_samples_only_for_a_task_that_comes():
    calls, batches = (
        count_sampling(model := make_model("llama")),
        in_batches(make_texts("llama", 0), 8),
    )
    strategy = Small(model)
    assert not calls
    train(strategy, batches)
    Small(model).load_state_dict(strategy.state_dict())
    strategy.end_task([])
    (resumed := Small(model)).load_state_dict(strategy.state_dict())
    assert len(calls) == 1
    assert abs(resumed.penalty(None).item()) < 1e-6
    assert len(calls) == 2


def test_a_change_before_it_has_sampled_is_named():
    late, early = Small(model := make_model("llama")), Small(model)
    early.sample()
    with torch.no_grad():
        model.lm_head.weight *= 2
    assert early.penalty(None) > 1e-3
    with pytest.warns(RuntimeWarning, match=r"lm_head\.weight has changed.*strategy\.sample\(\)"):
        late.penalty(None)


@pytest.mark.parametrize("is_shown", [False, True])
def test_long_sampling_shows_its_progress(is_shown, capsys, monkeypatch):
    monkeypatch.setattr(_generation, "_QUIET_SECONDS", 0)
    Small(make_model("llama"), progress=is_shown).sample()
    assert ("Sampling texts: 100%" in capsys.readouterr().err) == is_shown


@pytest.mark.parametrize(
    "setting",
    [
        {"min_p": 0.9},
        {"typical_p": 0.2},
        {"suppress_tokens": [3, 4]},
        {"max_time": 1e-6},
        {"num_beams": 2},
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", ["llama", "translator", "lora"])
def test_no_setting_of_the_model_changes_a_text(kind, setting):
    plain, model = (make_model(kind.replace("lora", "llama"), kind == "lora") for _ in range(2))
    vars(model.generation_config).update(setting)
    assert same_bits(Small(model).batches(), Small(plain).batches())
    assert all(getattr(model.generation_config, name) == value for name, value in setting.items())


def test_every_prompt_is_used():
    batches = Small(
        make_model("llama"), memory_size=2, prompts=[[n] for n in range(3, 17)]
    ).batches(1)
    assert [int(batch["input_ids"][0, 0]) for batch in batches] == [*range(3, 17)]


def test_a_folder_with_no_tokenizer_is_noticed(tmp_path, caplog):
    config = transformers.Qwen2Config(
        vocab_size=9,
        hidden_size=4,
        intermediate_size=4,
        num_hidden_layers=1,
        num_attention_heads=1,
        num_key_value_heads=1,
        eos_token_id=2,
    )
    transformers.Qwen2ForCausalLM(config).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="need tokenizer="):
        Small(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), prompts=["a cat"])
    assert "has no tokenizer that loads" in caplog.text


def chatting():
    """A model with a tokenizer for every byte."""
    tokenizer = transformers.ByT5Tokenizer(extra_ids=0)
    tokenizer.chat_template = "{{ messages[0].content }}>"
    config = transformers.GPT2Config(
        vocab_size=len(tokenizer), n_embd=4, n_layer=1, n_head=1, bos_token_id=1, eos_token_id=1
    )
    return transformers.GPT2LMHeadModel(config).eval(), tokenizer


def test_a_chat_model_is_asked_whole_questions():
    model, tokenizer = chatting()
    batches = Small(model, tokenizer=tokenizer).batches(1)
    for index in (0, 1, 2, 4, 10):
        asked = tokenizer(f"{QUESTIONS[index]}>", add_special_tokens=False)["input_ids"]
        assert batches[index]["input_ids"][0, : len(asked)].tolist() == asked


def test_the_first_token_of_an_answer_has_a_quarter_of_its_chats_weight():
    model, tokenizer = chatting()
    strategy, teacher = (
        Small(model, 1, memory_size=1, tokenizer=tokenizer, prompts=["why"]),
        copy.deepcopy(model),
    )
    tokens = strategy.batches()[0]["input_ids"]
    torch.nn.init.normal_(model.transformer.ln_f.weight, std=30)
    then, now = (own(tokens).logits[0].log_softmax(-1) for own in (teacher, model))
    divergences = (then.exp() * (then - now)).sum(1)
    assert_near(strategy.penalty(None), 0.75 * divergences.mean() + 0.25 * divergences[3], 2e-2)


def test_the_benchmark_asks_no_question_that_is_shipped():
    assert not {*general_questions.TEST, *general_questions.VALIDATION} & {*QUESTIONS}
