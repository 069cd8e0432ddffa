"""Requests that share batches and a cache get the replies that they would get alone."""

import dataclasses
import pickle
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from tiny_models import assert_logits_close, oracle_greedy, oracle_logits, random_tokens, save_model

import treadle as td
from treadle import Tensor, models
from treadle.models.decoder import attend
from treadle.models.pages import PAGE
from treadle.models.reply import Reply
from treadle.models.runners import MAX_ROWS
from treadle.models.scheduler import SHARED_CHUNK
from treadle.models.stop_strings import StopStrings

PAGE_BYTES = 2 * 2 * 2 * 6 * 4 * PAGE  # Keys and values, layers, key heads, head size, float32.


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("batches")
    return folder, save_model(folder)


@pytest.fixture
def oracle(saved):
    return saved[1]


@pytest.fixture
def load(saved, on_ref):
    def load(folder=saved[0], **options):
        model = models.load(folder, **{"cache_bytes": 20 * PAGE_BYTES} | options)
        model.stop_tokens.clear()
        return model

    return load


@pytest.fixture(scope="module")
def traced(saved):
    with td.Context(DEV="REF"):
        return models.load(saved[0], cache_bytes=20 * PAGE_BYTES)


@pytest.fixture
def model(traced, on_ref):
    """With an empty cache, and the traces of earlier tests."""
    traced.session.reset()
    traced.session.scheduler.steps = traced.session.scheduler.tokens_run = 0
    return dataclasses.replace(traced, stop_tokens=set(), generation_config={})


def text(length, seed=0):
    """With the start token, it has `length` tokens."""
    return "".join(np.random.default_rng(seed).choice(list("abcdefgh"), length - 1))


class Recorder(models.Sampler):
    """Keeps the logits, and replies with letters, so that each token is a piece."""

    def __init__(self, on_call=lambda: None):
        super().__init__()
        self.logits, self.tokens, self._on_call = [], [], on_call

    def __call__(self, logits):
        self._on_call()
        self.logits.append(logits)
        self.tokens.append(64 + super().__call__(logits[64:90]))
        return self.tokens[-1]

    def assert_matches(self, oracle, prompt):
        expected = oracle_logits(oracle, prompt + self.tokens[:-1])[len(prompt) - 1 :]
        assert_logits_close(np.array(self.logits), expected)


def assert_batch_matches(model, oracle, lengths, count):
    prompts, recorders = [text(length, length) for length in lengths], [Recorder() for _ in lengths]
    replies = model.generate_many(prompts, count, recorders, raw=True)
    for prompt, recorder, reply in zip(prompts, recorders, replies, strict=True):
        recorder.assert_matches(oracle, model.tokenizer.encode(prompt))
        assert len(reply) == count


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("gpt2", {}),
        ("mistral", {"sliding_window": PAGE + 1}),
        ("gemma3_text", {"sliding_window": 5, "head_dim": 8, "layer_types": ["sliding_attention", "full_attention"]}),
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}),
    ],
)
def test_rows_of_different_lengths_match_transformers(tmp_path, load, kind, changes):
    oracle, lengths = save_model(tmp_path, kind, **changes), [3, PAGE - 1, 3 * PAGE - 2]
    model = load(tmp_path)
    assert_batch_matches(model, oracle, lengths, 5)
    assert (model.session.steps, model.session.tokens_run) == (3 + 4, sum(lengths) - 2 + 3 * 4)  # One start token.


def test_one_program_serves_every_batch(load, oracle, monkeypatch):
    model, hidden, traces = load(), models.Llama.hidden, []
    monkeypatch.setattr(models.Llama, "hidden", lambda *arguments: traces.append(None) or hidden(*arguments))
    assert_batch_matches(model, oracle, range(3, 4 + MAX_ROWS), 2)
    assert_batch_matches(model, oracle, [PAGE - 1, PAGE, 2 * PAGE], 3)
    assert len(traces) == 3, "a piece of a prompt, a batch, and a single token"


def test_more_requests_than_fit_take_turns_within_the_budget(load, oracle):
    model = load(context=2 * PAGE, cache_bytes=3 * PAGE_BYTES + 100)
    assert model.session.cache_bytes == 3 * PAGE_BYTES
    caches = model.session.scheduler.runner.caches
    assert sum(cache.key_pages.nbytes() + cache.value_pages.nbytes() for cache in caches) == 3 * PAGE_BYTES
    assert_batch_matches(model, oracle, [PAGE - 2, PAGE - 3, 5, PAGE + 3], 6)  # The first two outgrow their room.
    with pytest.raises(td.ArgumentError, match=f"128 tokens needs a cache of {3 * PAGE_BYTES:,} bytes"):
        load(context=2 * PAGE, cache_bytes=2 * PAGE_BYTES)


def test_least_recently_used_conversation_is_forgotten_first(load, oracle):
    session = load(context=2 * PAGE, cache_bytes=6 * PAGE_BYTES).session
    first, second, third, fourth = random_tokens(4, 100)

    def tokens_run(tokens):
        before = session.tokens_run
        assert_logits_close(session.next_logits(tokens), oracle_logits(oracle, tokens)[-1])
        return session.tokens_run - before

    assert [tokens_run(each[:90]) for each in (first, second, third)] == [90, 90, 90]
    assert [tokens_run(each) for each in (first, fourth, third, second)] == [10, 100, 10, 100]


def test_random_forks_of_conversations_read_only_their_own_keys(load, oracle):
    session, random = load(cache_bytes=8 * PAGE_BYTES).session, np.random.default_rng(0)
    conversations = [random_tokens(150)]
    for _ in range(12):
        start = conversations[random.integers(len(conversations))][: random.choice([1, 63, 64, 65, 128, 200])]
        conversations.append(tokens := start + random.integers(0, 2, random.choice([0, 1, 2, 70])).tolist())
        assert_logits_close(session.next_logits(tokens), oracle_logits(oracle, tokens)[-1])


def test_threads_that_join_and_leave_get_their_own_logits(model, oracle):
    barrier = threading.Barrier(4)

    def converse(number):
        barrier.wait()
        for turn in range(2):
            generation = model.generate(text(5 + 20 * turn + number, number), 12, recorder := Recorder(), raw=True)
            for count, _ in enumerate(generation):
                if count == 6 + 2 * number:
                    generation.close()
            yield generation.prompt, recorder

    with ThreadPoolExecutor(4) as pool:
        results = [each for turns in pool.map(list, map(converse, range(4))) for each in turns]
    for prompt, recorder in results:
        recorder.assert_matches(oracle, prompt)
    assert [len(recorder.tokens) for _, recorder in results] == [7, 7, 9, 9, 11, 11, 12, 12]


def test_stream_keeps_flowing_while_a_long_prompt_goes_in(model):
    progress = []
    flowing = Reply(model, [1], [], 6, Recorder(lambda: progress.append(model.session.tokens_run)), StopStrings(()))
    long = Reply(model, random_tokens(4 * SHARED_CHUNK), [], 1, Recorder(), StopStrings(()))
    flowing.is_streamed, flowing.pieces = True, deque(maxlen=0)  # Its reader takes each piece at once.
    model.session.scheduler.serve([flowing, long])
    assert np.diff(progress).tolist() == [SHARED_CHUNK + 1] * 3 + [1, 1]


def test_each_prompt_has_its_own_seed(model):
    prompts = ["one", "two", "one"]
    alone = ["".join(model.generate(prompt, 6, models.Sampler(1.0, seed=3))) for prompt in prompts]
    assert model.generate_many(prompts, 6, models.Sampler(1.0, seed=3)) == alone
    assert len(set(model.generate_many(["one"] * 3, 6, models.Sampler(100.0)))) > 1


def test_reply_ends_before_a_stop_string_that_spans_tokens(model):
    whole = "".join(model.generate("abc", 12, Recorder()))
    stop = whole[4:7]
    generation = model.generate("abc", 12, Recorder(), stop=["?", stop])
    assert ("".join(generation), generation.ending) == (whole[: whole.index(stop)], "stop string")
    assert model.generate_many(["abc"], 12, Recorder(), stop=whole[-2:] + "?") == [whole]


def test_penalties_see_the_reply(model, oracle):
    list(generation := model.generate("a", 12, models.Sampler(repetition_penalty=0.2), raw=True))
    assert generation.tokens != oracle_greedy(oracle, generation.prompt, 12)
    model.generation_config["repetition_penalty"] = 0.2
    list(configured := model.generate("a", 12, raw=True))
    assert generation.tokens == configured.tokens


def test_repetition_penalty_of_a_sampler_replaces_that_of_the_model(model, oracle):
    model.generation_config["repetition_penalty"] = 5.0
    list(generation := model.generate("a", 8, models.Sampler(repetition_penalty=0.2), raw=True))
    prompt = torch.tensor([generation.prompt])
    expected = oracle.generate(prompt, max_new_tokens=8, do_sample=False, eos_token_id=None, repetition_penalty=0.2)
    assert generation.prompt + generation.tokens == expected[0].tolist()
    assert model.generation_config["repetition_penalty"] == 5.0


@pytest.mark.parametrize(
    ("stop", "reply", "ending"), [("<turn>", "a", "stop string"), ("ax", "ab", "max tokens"), ("n", "ab", "max tokens")]
)
def test_stop_string_may_spell_a_special_token(model, stop, reply, ending):
    draws = iter(model.tokenizer.encode("a<turn>b", add_special_tokens=False))
    generation = model.generate("x", 3, lambda _: next(draws), raw=True, stop=[stop, "a?"])
    assert ("".join(generation), generation.ending) == (reply, ending)


@pytest.mark.parametrize("max_tokens", [None, models.Sampler()])
def test_max_tokens_must_be_a_number(model, max_tokens):
    with pytest.raises(td.ArgumentError, match="max_tokens must be a number"):
        model.generate("a", max_tokens)


def test_paused_generation_takes_one_more_step_and_a_closed_or_dropped_one_none(model):
    paused, closed, dropped = (model.generate(prompt, 99, Recorder(), raw=True) for prompt in "abc")
    for generation in (dropped, closed, paused):
        next(generation)
    del dropped, generation
    with ThreadPoolExecutor(1) as pool:
        pool.submit(closed.close).result()
    before = model.session.tokens_run
    list(model.generate("d", 5, raw=True))
    assert model.session.tokens_run - before == 5 + 1
    assert (list(closed), closed.ending, len(paused.tokens), paused.ending) == ([], "closed", 1, None)


@pytest.mark.parametrize(("token", "error"), [(9999, IndexError), (7, models.ModelError), (None, TypeError)])
def test_bad_request_harms_no_neighbour_and_no_later_one(load, oracle, token, error):
    model = load(context=PAGE, cache_bytes=4 * PAGE_BYTES)
    with td.no_grad():
        model.session.decoder.embed_tokens.weight[7] = np.nan
    draws, recorders = iter([65, 66, token]), [Recorder(), Recorder()]

    def bad(logits):
        models.Sampler()(logits)
        return next(draws)

    with pytest.raises(error, match="prompt 1,"):
        model.generate_many(["x", "y", "z"], 6, [recorders[0], bad, recorders[1]], raw=True)
    for prompt, recorder in zip("xz", recorders):
        recorder.assert_matches(oracle, model.tokenizer.encode(prompt))
        assert len(recorder.tokens) == 6
    assert np.isnan(model.session.next_logits([256, 1, 2, 3, 7, 7])).all()
    assert_logits_close(model.session.next_logits([256, 1, 2, 3]), oracle_logits(oracle, [256, 1, 2, 3])[-1])
    assert_batch_matches(model, oracle, [2, 3, 4], 2)


@pytest.mark.parametrize("place", ["PagedRunner._commit", "PageTable.commit", "PageTable._allocate"])
def test_interrupt_leaves_the_model_and_its_generations_usable(model, oracle, monkeypatch, place):
    def interrupt(*_):
        raise KeyboardInterrupt

    recorders = [Recorder(), Recorder()]
    generations = [model.generate(text(PAGE - 1, seed), 4, recorders[seed], raw=True) for seed in range(2)]
    for generation in generations:
        next(generation)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(f"treadle.models.runners.{place}", interrupt)
        list(generations[1])
    for generation, recorder in zip(generations, recorders):
        list(generation)
        recorder.assert_matches(oracle, generation.prompt)
        assert len(recorder.tokens) == 4


def test_sampler_may_use_the_model(model, oracle):
    recorders = [Recorder(lambda: model.session.next_logits([1, 2])), Recorder()]
    model.generate_many(["a", "b"], 3, recorders, raw=True)
    for prompt, recorder in zip("ab", recorders):
        recorder.assert_matches(oracle, model.tokenizer.encode(prompt))


class OwnDecoder(models.Decoder):
    """It computes with its position and slices its cache."""

    cache_shape, max_context = (1, 1, 8), 20

    def __init__(self):
        self.table, self.lm_head = Tensor.randn(259, 8), td.nn.Linear(8, 259)

    def hidden(self, tokens, position, caches):
        x = (self.table[tokens] + (Tensor.arange(tokens.shape[-1]) + position).unsqueeze(-1).sin()).unsqueeze(0)
        mixed = attend(x, x, x, 0.1, position, caches[0])
        return mixed + (x if caches[0] is None else caches[0].keys)[0, 0]


def test_decoder_that_looks_inside_its_position_runs_one_request_at_a_time(model):
    recorders = [Recorder(), Recorder()]
    model.session = models.Session(decoder := OwnDecoder())
    model.generate_many(["abc", "abde"], 3, recorders, raw=True)
    assert model.session.tokens_run == (4 + 2) + (2 + 2)
    for prompt, recorder in zip(["abc", "abde"], recorders):
        whole = decoder(Tensor(model.tokenizer.encode(prompt) + recorder.tokens[:-1])).numpy()
        assert_logits_close(np.array(recorder.logits), whole[-3:])


def test_pickle_of_a_used_session_keeps_its_budget(load, oracle):
    session, tokens = load(cache_bytes=7 * PAGE_BYTES).session, random_tokens(5)
    session.next_logits(tokens)
    loaded = pickle.loads(pickle.dumps(session))
    assert loaded.cache_bytes == 7 * PAGE_BYTES
    assert_logits_close(loaded.next_logits(tokens), oracle_logits(oracle, tokens)[-1])


def test_cache_of_16_bits_gives_the_logits_of_rounded_keys_and_values(load, oracle):
    class Rounded(transformers.DynamicCache):
        def update(self, keys, values, *arguments, **options):
            return super().update(keys.bfloat16().float(), values.bfloat16().float(), *arguments, **options)

    session, tokens = load(context=PAGE, cache_bytes=PAGE_BYTES, cache_dtype="bfloat16").session, random_tokens(8)
    expected = oracle(torch.tensor([tokens]), cache=Rounded()).logits[0].detach().numpy()
    for count in (7, 8, 5):
        assert_logits_close(session.next_logits(tokens[:count]), expected[count - 1])
    with pytest.raises(td.ArgumentError, match=r"cache_dtype must be one of .* got 'int8'"):
        load(cache_dtype="int8")
