"""Prompts, sampling and streaming."""

import numpy as np
import pytest
import tokenizers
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
