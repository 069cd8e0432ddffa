"""Prompts, sampling and streaming."""

import copy
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from tiny_models import edit_json, oracle_greedy, save_model, save_tokenizer

import treadle as td
from treadle import models
from treadle.models.checkpoint import Checkpoint


@pytest.fixture
def oracle(tmp_path):
    with td.Context(DEV="REF"):
        yield save_model(tmp_path)


@pytest.mark.parametrize("raw", [False, True])
def test_greedy_tokens_match_transformers(tmp_path, oracle, raw):
    tokenizer, text = transformers.AutoTokenizer.from_pretrained(tmp_path), "{{ 1 + 1 }} é"
    chat = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
    prompt = (tokenizer(text) if raw else chat)["input_ids"]
    generation = models.load(tmp_path).generate(text, max_tokens=12, raw=raw)
    streamed = "".join(generation)
    assert (generation.prompt, generation.tokens) == (prompt, oracle_greedy(oracle, prompt, 12))
    assert streamed == tokenizer.decode(generation.tokens, skip_special_tokens=True).rstrip("\ufffd")
    assert generation.ending == "max tokens"


def test_generation_ends_at_a_stop_token_or_a_full_context(tmp_path, oracle):
    generation = models.load(tmp_path, context=8).generate("abc", raw=True)
    list(generation)
    assert (generation.tokens, generation.ending) == (oracle_greedy(oracle, generation.prompt, 5), "context full")

    stop = generation.tokens[2]
    edit_json(tmp_path / "generation_config.json", eos_token_id=[257, stop])
    stopped = models.load(tmp_path).generate("abc", raw=True)
    list(stopped)
    assert (stopped.tokens, stopped.ending) == (generation.tokens[: generation.tokens.index(stop) + 1], "stop token")


def test_interleaved_generations_do_not_disturb_each_other(tmp_path, oracle):
    model = models.load(tmp_path)
    first, second = (model.generate(text, max_tokens=10, raw=True) for text in ("one thing", "one other"))
    for generation in [first, second] * 11:
        next(generation, None)
    for generation in (first, second):
        assert generation.tokens == oracle_greedy(oracle, generation.prompt, 10)


def test_threads_that_share_a_model_get_their_own_replies(tmp_path, oracle):
    model = models.load(tmp_path)
    abandoned = model.generate("one left open", raw=True)
    next(abandoned)
    generations = [model.generate(f"one {number} " * (1 + number % 3), 6, raw=True) for number in range(8)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(list, generations))
    for generation in generations:
        assert generation.tokens == oracle_greedy(oracle, generation.prompt, len(generation.tokens))


def test_start_shared_with_an_abandoned_generation_is_not_run_again(tmp_path, oracle):
    model = models.load(tmp_path)
    abandoned = model.generate("a long shared start, one", raw=True)
    next(abandoned)
    del abandoned
    before = model.session.tokens_run
    list(model.generate("a long shared start, two", 1, raw=True))
    assert model.session.tokens_run - before == len("two")


def test_copy_of_a_model_generates_the_same(tmp_path, oracle):
    model = models.load(tmp_path)
    assert list(copy.deepcopy(model).generate("abc", 4)) == list(model.generate("abc", 4))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """A model's folder, and the tokens that follow "a" if nothing adjusts the logits."""
    folder = tmp_path_factory.mktemp("plain")
    tokens = oracle_greedy(save_model(folder), [256, 64], 24)
    return folder, tokens


GENERATION_CONFIGS = {
    "repetition_penalty": lambda _: {"repetition_penalty": 1.8},
    "reward for repetition": lambda _: {"repetition_penalty": 0.5},
    "no_repeat_ngram_size": lambda _: {"repetition_penalty": 0.2, "no_repeat_ngram_size": 2},
    "no token twice": lambda _: {"no_repeat_ngram_size": 1},
    "bad_words_ids": lambda tokens: {"bad_words_ids": [[257], tokens[2:4], tokens[8:9]]},
    "sequence_bias": lambda tokens: {"sequence_bias": [[[tokens[1], 7], 9.0], [[9], 1.5]]},
    "suppress_tokens": lambda tokens: {"suppress_tokens": [tokens[2], 9999]},
    "begin_suppress_tokens": lambda tokens: {"begin_suppress_tokens": tokens[:4]},
    "min_new_tokens": lambda tokens: {"eos_token_id": tokens[2], "min_new_tokens": 3},
    "min_length": lambda tokens: {"eos_token_id": tokens[2], "min_length": 5},
    "forced_eos_token_id": lambda _: {"forced_eos_token_id": 257},
    "stop_strings": lambda tokens: {"sequence_bias": [[[tokens[1], 64], 30.0], [[64, 65], 30.0]], "stop_strings": "ab"},
}


@pytest.mark.parametrize(
    ("name", "case"),
    [*(("generation_config.json", case) for case in GENERATION_CONFIGS), ("config.json", "repetition_penalty")],
)
def test_generation_config_is_honoured(plain, tmp_path, name, case):
    folder, unadjusted = shutil.copytree(plain[0], tmp_path / "model"), plain[1]
    if name == "config.json":
        (folder / "generation_config.json").unlink()
    edit_json(folder / name, **GENERATION_CONFIGS[case](unadjusted))
    with td.Context(DEV="REF"):
        list(generation := models.load(folder).generate("a", len(unadjusted), raw=True))
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder).generate(
        torch.tensor([generation.prompt]),
        max_new_tokens=len(unadjusted),
        tokenizer=transformers.AutoTokenizer.from_pretrained(folder),
    )
    assert generation.tokens == expected[0, len(generation.prompt) :].tolist() != unadjusted


@pytest.mark.parametrize(
    "changes",
    [
        {"num_beams": 4},
        {"guidance_scale": 2.0},
        {"penalty_alpha": 0.6},
        {"repetition_penalty": 0},
        {"bad_words_ids": [1]},
    ],
    ids=str,
)
def test_generation_config_that_cannot_be_honoured_refuses_only_to_generate(tmp_path, oracle, changes):
    edit_json(tmp_path / "generation_config.json", **changes)
    model = models.load(tmp_path)
    with pytest.raises(models.ModelError, match=next(iter(changes))):
        model.generate("abc")
    model.generation_config = transformers.GenerationConfig._get_default_generation_params()
    list(generation := model.generate("abc", 3))
    assert generation.tokens == oracle_greedy(oracle, generation.prompt, 3)


def test_stream_yields_whole_characters_only(tmp_path):
    save_tokenizer(tmp_path)
    tokenizer = models.Tokenizer(Checkpoint(tmp_path))
    tokens = tokenizer.encode("aé語🧵")
    assert list(tokenizer.stream(tokens)) == ["a", "é", "語", "🧵"]
    assert list(tokenizer.stream(tokens[:-1])) == ["a", "é", "語"]


def test_stream_keeps_spaces_that_depend_on_the_token_before(tmp_path):
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁warp": 0, "▁and": 1, "▁weft": 2}, "▁and"))
    core.pre_tokenizer, core.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    core.enable_truncation(1)
    core.save(str(tmp_path / "tokenizer.json"))
    tokenizer = models.Tokenizer(Checkpoint(tmp_path))
    assert tokenizer.encode("warp and weft") == [0, 1, 2]
    assert list(tokenizer.stream([1, 2], after=[0])) == [" and", " weft"]


def test_chat_template_has_the_helpers_of_transformers(tmp_path):
    template = "{% for m in messages %}{% generation %}{{ m | tojson }}{% endgeneration %}{% break %}{% endfor %}"
    messages = [{"role": "user", "content": "<é>"}, {"role": "assistant", "content": "no"}]
    expected = save_tokenizer(tmp_path, template).apply_chat_template(messages, add_generation_prompt=True)
    assert models.Tokenizer(Checkpoint(tmp_path)).encode_chat(messages) == expected["input_ids"]


@pytest.mark.parametrize(
    ("template", "cause"), [("{{ messages.__class__.__name__ }}", "unsafe"), ("{{ raise_exception('No') }}", "No")]
)
def test_failing_or_unsafe_template_is_refused(tmp_path, template, cause):
    save_tokenizer(tmp_path, template)
    with pytest.raises(models.ModelError, match=f"chat template failed.*{cause}"):
        models.Tokenizer(Checkpoint(tmp_path)).encode_chat([{"role": "user", "content": "hello"}])


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e-320}, [0, 1, 0, 0, 0]),
        ({"temperature": 1}, [1, 4, 0, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 0, 4, 9]),
        ({"temperature": 1, "top_k": 2}, [0, 4, 0, 0, 3]),
        ({"temperature": 1, "top_p": 0.75}, [0, 4, 0, 2, 3]),
        ({"temperature": 1, "top_k": 3, "top_p": 0.75}, [0, 4, 0, 0, 3]),
    ],
)
def test_sampler_draws_from_the_right_distribution(options, weights):
    logits = np.array([0, np.log(4), -np.inf, np.log(2), np.log(3)], np.float32)
    sampler, twin = models.Sampler(seed=0, **options), models.Sampler(seed=0, **options)
    draws = [sampler(logits) for _ in range(4000)]
    assert set(draws) == set(np.flatnonzero(weights))
    np.testing.assert_allclose(np.bincount(draws, minlength=5) / 4000, np.divide(weights, sum(weights)), atol=0.025)
    assert [twin(logits) for _ in range(50)] == draws[:50]


def test_sampler_refuses_nan_logits():
    with pytest.raises(models.ModelError, match="nan"):
        models.Sampler()(np.array([1, np.nan], np.float32))


def test_sampler_takes_one_row_of_logits():
    assert models.Sampler(1.0)(td.Tensor([-np.inf, 1.0, -np.inf])) == 1
    with pytest.raises(td.ShapeError, match=r"got shape \(1, 3\)"):
        models.Sampler()(np.zeros((1, 3), np.float32))


@pytest.mark.parametrize("prompt", [[97, 98], ["hello"], {"role": "user", "content": "hello"}, [{"user": "hello"}]])
def test_malformed_conversation_is_refused(tmp_path, oracle, prompt):
    with pytest.raises(td.ArgumentError, match="list of dicts with a role"):
        models.load(tmp_path).generate(prompt)
