"""Each architecture, window and rotary scaling gives the logits that transformers gives, whole and step by step."""

import json
import pickle

import numpy as np
import pytest
import torch
import transformers
from gguf_blocks import rounded as rounded_by_gguf
from safetensors.torch import load_file, save_file
from tiny_models import assert_logits_close, oracle_logits, random_tokens, save_model

import treadle as td
from treadle import Tensor, Variable, dtypes, models, nn
from treadle.models.decoder import Cache, attend
from treadle.models.experts import Experts, MixtureOfExperts, Router

FULL, SLIDING = "full_attention", "sliding_attention"
ORIGINAL = "original_max_position_embeddings"
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 8, "layer_types": None}
YARN = {"rope_type": "yarn", "rope_theta": 20.0, "factor": 4.0, ORIGINAL: 16}
LONGROPE = {"short_factor": [1.0, 1.3, 1.7], "long_factor": [1.5, 4.0, 9.0]}
PHI4_MINI = {"hidden_size": 32, "partial_rotary_factor": 0.75, ORIGINAL: 16, "tie_word_embeddings": True}
ABSENT = object()


def saved(folder, kind, changes=None, **entries):
    """The oracle of a model whose config has been edited, as by hand or by an older transformers."""
    save_model(folder, kind, **entries)
    config = json.loads((folder / "config.json").read_text()) | (changes or {})
    (folder / "config.json").write_text(json.dumps({key: each for key, each in config.items() if each is not ABSENT}))
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def assert_whole_matches(decoder, oracle, length=24):
    tokens = random_tokens(2, length)
    assert_logits_close(decoder(Tensor(tokens)).numpy(), oracle_logits(oracle, tokens))


def assert_steps_match(decoder, oracle, lengths=(6, 7, 8, 9, 21, 22)):
    """Single tokens cross the edge of a window of 8, and a chunk that is longer than it follows."""
    session, tokens = models.Session(decoder), random_tokens(max(lengths))
    expected = oracle_logits(oracle, tokens)
    for length in lengths:
        assert_logits_close(session.next_logits(tokens[:length]), expected[length - 1])


@pytest.mark.parametrize(
    ("kind", "entries"),
    [
        ("mistral", {"sliding_window": 8}),
        ("qwen3", QWEN_WINDOW | {"max_window_layers": 1, "attention_bias": True, "rope_parameters": YARN}),
        ("qwen3_moe", QWEN_WINDOW | {"norm_topk_prob": True}),
        ("phi3", PHI4_MINI | {"sliding_window": 8}),
        ("gemma3_text", {"dtype": torch.bfloat16}),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_logits_whole_and_step_by_step(tmp_path, on_ref, kind, entries):
    oracle = save_model(tmp_path, kind, **entries)
    decoder = pickle.loads(pickle.dumps(models.load_decoder(tmp_path)))
    assert_whole_matches(decoder, oracle)
    assert_steps_match(decoder, oracle)


OLDER = {"rope_parameters": ABSENT}
OLDER_GEMMA = OLDER | {"layer_types": ABSENT, "sliding_window_pattern": 2}
CONFIGS = {
    "mistral by layer": ("mistral", {"sliding_window": 8, "layer_types": [FULL, SLIDING], "head_dim": 6}),
    "mistral has no switch": ("mistral", {"sliding_window": 8, "use_sliding_window": False}),
    "qwen2 from a layer on": ("qwen2", QWEN_WINDOW | {"max_window_layers": 1}),
    "qwen2 by layer": ("qwen2", QWEN_WINDOW | {"max_window_layers": 2, "layer_types": [SLIDING, FULL]}),
    "yarn added by hand": (
        "qwen2",
        OLDER | {"max_position_embeddings": 16, "rope_theta": 50, "rope_scaling": {"type": "yarn", "factor": 2.0}},
    ),
    "yarn's own bounds": (
        "qwen3",
        {"rope_parameters": YARN | {"beta_fast": 2, "beta_slow": 0.5, "truncate": False, "attention_factor": 1.5}},
    ),
    "yarn's mscale": (
        "qwen3",
        {"rope_parameters": YARN | {"factor": None, "mscale": 2.0, "mscale_all_dim": 0.5, ORIGINAL: 250}},
    ),
    "experts' older name": ("qwen3_moe", {"num_local_experts": ABSENT, "num_experts": 6, "norm_topk_prob": ABSENT}),
    "longrope's older name": ("phi3", OLDER | {"rope_scaling": {"type": "su", ORIGINAL: 8, **LONGROPE}, ORIGINAL: 16}),
    "phi3's defaults": ("phi3", dict.fromkeys(["rope_parameters", "rms_norm_eps", "sliding_window"], ABSENT)),
    "gemma3's older form": (
        "gemma3_text",
        OLDER_GEMMA
        | {"rope_theta": 300, "rope_local_base_freq": 20, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gemma3's sections": ("gemma3_text", {"rope_parameters": {FULL: YARN, SLIDING: {"rope_theta": 70.0}}}),
    "gemma3's defaults": (
        "gemma3_text",
        OLDER_GEMMA | dict.fromkeys(["query_pre_attn_scalar", "hidden_activation", "tie_word_embeddings"], ABSENT),
    ),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_configs_as_people_have_them(tmp_path, on_ref, name):
    oracle = saved(tmp_path, *CONFIGS[name])
    assert_whole_matches(models.load_decoder(tmp_path), oracle)


@pytest.mark.parametrize("name", ["Qwen3", "Qwen3Moe", "Phi3", "Gemma3"])
def test_defaults_are_those_of_transformers(name):
    expected = getattr(transformers, {"Gemma3": "Gemma3Text"}.get(name, name) + "Config")
    defaults = getattr(models, name).defaults
    assert defaults == {key: getattr(expected, key) for key in defaults}


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("Qwen3", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}),
        ("Qwen3", {"partial_rotary_factor": 0.5}),
        ("Qwen3", {"layer_types": [FULL]}),
        ("Qwen3Moe", {"num_experts_per_tok": 9, "num_experts": 8}),
        ("Phi3", {"layer_types": [FULL, SLIDING], "sliding_window": 8}),
        ("Phi3", {"partial_rotary_factor": 2}),
        ("Phi3", {"long_factor": [1.0], "rope_scaling": {"type": "longrope", "short_factor": [1.0, 2.0]}}),
        ("Gemma3", {"use_bidirectional_attention": True}),
        ("Gemma3", {"final_logit_softcapping": 30.0}),
        ("Gemma3", {"attn_logit_softcapping": 50.0}),
        ("Gemma3", {"rope_parameters": {"rope_type": "linear", "factor": 8.0}}),
        ("Gemma3", {"sliding_window": None}),
    ],
    ids=str,
)
def test_entries_that_cannot_be_honoured_are_refused_by_name(name, changes):
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    key = next(iter(changes)).replace("rope_scaling", "rope_type 'dynamic'")
    with nn.skip_init(), pytest.raises(models.ModelError, match=key):
        getattr(models, name)(sizes | changes)


def test_longrope_changes_its_factors_past_the_original_length(tmp_path, on_ref):
    oracle = save_model(tmp_path, "phi3", **PHI4_MINI, rope_parameters={"rope_type": "longrope", **LONGROPE})
    decoder = models.load_decoder(tmp_path)
    jitted = td.jit(decoder, dynamic=True)
    for length in (16, 17):
        assert_whole_matches(decoder, oracle, length)
        assert_whole_matches(jitted, oracle, length)


class WithPlainCache(models.Phi3):
    def hidden(self, tokens, position, caches):
        return super().hidden(tokens, position + 0, caches)


@pytest.mark.parametrize("architecture", [models.Phi3, WithPlainCache])
def test_longrope_keeps_the_keys_of_short_and_long_sequences_apart(tmp_path, on_ref, architecture):
    longrope = {"rope_type": "longrope", **LONGROPE}
    oracle = save_model(tmp_path, "phi3", **PHI4_MINI, num_hidden_layers=1, rope_parameters=longrope)
    decoder, tokens = models.load_decoder(tmp_path), random_tokens(18)
    decoder.__class__ = architecture
    session = models.Session(decoder)
    for length in (15, 16, 17, 18, 16):
        assert_logits_close(session.next_logits(tokens[:length]), oracle_logits(oracle, tokens[:length])[-1])


def test_longrope_serves_short_and_long_sequences_in_one_batch(tmp_path, on_ref):
    longrope = {"rope_type": "longrope", **LONGROPE}
    oracle = save_model(tmp_path, "phi3", **PHI4_MINI, num_hidden_layers=1, rope_parameters=longrope)
    runner = models.Session(models.load_decoder(tmp_path)).scheduler.runner
    sequences = [random_tokens(length) for length in (16, 20, 9)]
    for tokens in sequences:
        (prefix,) = runner.admit([tokens])
        if prefix.missing > 1:
            runner.feed(prefix, prefix.missing - 1)
    for logits, tokens in zip(runner.decode(runner.admit(sequences)), sequences, strict=True):
        assert_logits_close(logits, oracle_logits(oracle, tokens)[-1])


def test_a_window_reads_no_key_outside_it():
    """Compiled, with a position that is a variable. A NaN that was read and then masked would still spoil the sum."""
    query, keys, values = np.random.default_rng(0).standard_normal((3, 2, 40, 8), np.float32)
    distance = torch.arange(40)[:, None] - torch.arange(40)
    whole = map(torch.tensor, (query, keys, values))
    expected = torch.nn.functional.scaled_dot_product_attention(*whole, (distance >= 0) & (distance < 8), scale=0.3)
    step = td.jit(lambda new, position, cache: attend(*new, 0.3, position, cache, window=8))
    for at in (0, 6, 7, 8, 39):
        is_seen = (np.arange(40) > at - 8) & (np.arange(40) < at)
        cache = Cache(*(Tensor(np.where(is_seen[:, None], each, np.nan)) for each in (keys, values)))
        new = [Tensor(each[:, at : at + 1]) for each in (query, keys, values)]
        mixed = step(new, Variable("position", 0, 39).bind(at), cache)
        np.testing.assert_allclose(mixed.numpy()[0], expected[:, at].flatten(), atol=1e-5)


@pytest.mark.parametrize("entries", [{"mlp_only_layers": [1]}, {"decoder_sparse_step": 2}], ids=str)
def test_experts_load_from_either_form_beside_dense_layers(tmp_path, on_ref, entries):
    oracle, path = save_model(tmp_path, "qwen3_moe", **entries), tmp_path / "model.safetensors"
    apart = load_file(path)
    assert_whole_matches(models.load_decoder(tmp_path), oracle)
    save_file(oracle.state_dict(), path)
    assert any(name.endswith("experts.gate_up_proj") for name in load_file(path))
    assert_whole_matches(models.load_decoder(tmp_path), oracle)
    save_file({name: each for name, each in apart.items() if "experts.4.up_proj" not in name}, path)
    with pytest.raises(models.ModelError, match=r"lack .*experts\.4\.up_proj"):
        models.load_decoder(tmp_path)


def test_no_token_is_dropped_when_all_choose_the_same_experts(tmp_path, on_ref):
    oracle, tokens = save_model(tmp_path, "qwen3_moe"), [7] * 40
    assert_logits_close(models.load_decoder(tmp_path)(Tensor(tokens)).numpy(), oracle_logits(oracle, tokens))


def test_experts_are_quantised_and_their_router_is_not(tmp_path, on_ref):
    sizes = {"hidden_size": 32, "moe_intermediate_size": 32, "num_hidden_layers": 1}
    oracle = save_model(tmp_path, "qwen3_moe", **sizes)
    for name, weight in oracle.named_parameters():
        if weight.ndim > 1 and not name.endswith("gate.weight"):
            rows = weight.data.view(-1, 32)
            rows[:] = torch.tensor(rounded_by_gguf("q4_0", rows.numpy().copy()))
    nn.quantize(decoder := models.load_decoder(tmp_path), "q4_0")
    assert_steps_match(decoder, oracle, (20, 21))


def test_8_bit_experts_give_the_logits_of_the_rounded_weights(tmp_path, on_ref):
    oracle = save_model(tmp_path, "qwen3_moe", num_hidden_layers=1)
    for name, weight in oracle.named_parameters():
        if "_proj" in name or "lm_head" in name:
            scale = weight.data.abs().amax(-1, keepdim=True) / 127
            weight.data = (weight.data / scale).round() * scale
    models.to_int8(decoder := models.load_decoder(tmp_path))
    assert nn.state.get_state_dict(decoder)["layers.0.mlp.experts.up_proj"].dtype is dtypes.int8
    assert_whole_matches(decoder, oracle)


@pytest.mark.parametrize("length", [1, Variable("length", 2, 256).bind(200)], ids=["token", "chunk"])
def test_routing_has_no_check_or_loop_for_which_a_cache_would_be_copied(length):
    mixture = MixtureOfExperts(Router(8, 128, 8, is_normalised=True), Experts(128, 8, 8, Tensor.relu))
    plan = str(td.plan(mixture(Tensor.randn(256, 8)[:length])))
    assert "matmul" in plan and "check_indices" not in plan and "loop" not in plan


def test_a_token_reads_only_its_experts_and_decodes_no_copy_of_them():
    rng, chosen = np.random.default_rng(0), [[5, 2]]
    with nn.skip_init():
        experts = Experts(8, 64, 64, Tensor.relu)
    floats = []
    for name in ("gate_proj", "up_proj", "down_proj"):
        blocks = nn.Blocks.quantize(Tensor(weight := rng.standard_normal((8, 64, 64), np.float32)), "q8_0")
        floats.append(rounded_by_gguf("q8_0", weight))
        data = blocks.data()
        data[~np.isin(np.arange(8), chosen)] = 255  # Their scales are NaN.
        setattr(experts, name, nn.Blocks("q8_0", data))
    x = rng.standard_normal((1, 64), np.float32)
    result = experts(Tensor(x), Tensor(chosen))
    assert td.plan(result).scratch_bytes < 64 * 64
    gate, up, down = (each[chosen[0]] for each in floats)
    expected = np.einsum("eoi,ei->eo", down, np.maximum(gate @ x[0], 0) * (up @ x[0]))
    assert_logits_close(result.numpy()[0], expected)
