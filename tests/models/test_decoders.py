"""Tiny random models give the logits that transformers gives."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
import transformers
from gguf_blocks import rounded as rounded_by_gguf
from safetensors.numpy import load_file, save_file
from tiny_models import CONTEXT, assert_logits_close, edit_json, oracle_logits, random_tokens, save_model

import treadle as td
from treadle import Tensor, dtypes, models, nn
from treadle.models.eight_bits import Int8Linear

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 256}
VARIANTS = {
    "llama": {},
    "tied and sharded": {"tie_word_embeddings": True, "shard_size": "10KB"},
    "biases and own head size": {"attention_bias": True, "mlp_bias": True, "head_dim": 8},
    "llama3 scaling": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5000.0, **LLAMA3}},
    "linear scaling": {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 3.0}},
    "mistral": {"kind": "mistral", "sliding_window": None},
    "qwen2": {"kind": "qwen2"},
    "gpt2": {"kind": "gpt2"},
    "gpt2 variant": {"kind": "gpt2", "scale_attn_by_inverse_layer_idx": True, "activation_function": "gelu"},
}


def assert_matches(folder, oracle):
    """On the reference device, since these tests are about the model and each variant would need its own kernels."""
    tokens = random_tokens(2, 40)
    with td.Context(DEV="REF"):
        decoder = models.load_decoder(folder)
        assert_logits_close(decoder(Tensor(tokens)).numpy(), oracle_logits(oracle, tokens))
    return decoder


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_at_every_position(tmp_path, variant):
    assert_matches(tmp_path, save_model(tmp_path, **VARIANTS[variant]))


@pytest.mark.parametrize(("stored", "expected"), [(torch.bfloat16, dtypes.bfloat16), (torch.float16, dtypes.float16)])
def test_weights_keep_their_stored_dtype(tmp_path, stored, expected):
    decoder = assert_matches(tmp_path, save_model(tmp_path, dtype=stored, shard_size="10KB"))
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert {parameter.dtype for parameter in nn.state.get_parameters(decoder)} == {expected}


def test_older_config_with_scaling_apart_from_the_base(tmp_path):
    oracle = save_model(tmp_path, **VARIANTS["llama3 scaling"])
    edit_json(
        tmp_path / "config.json", rope_parameters=None, rope_theta=5000, rope_scaling={"type": "llama3", **LLAMA3}
    )
    assert_matches(tmp_path, oracle)


def test_tied_weights_are_one_parameter_under_either_name(tmp_path):
    oracle = save_model(tmp_path, tie_word_embeddings=True)
    weights = load_file(tmp_path / "model.safetensors")
    weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")
    weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(3, np.float32)
    save_file(weights, tmp_path / "model.safetensors")
    assert len(nn.state.get_parameters(assert_matches(tmp_path, oracle))) == len(list(oracle.parameters()))


def test_stored_head_is_used_though_the_config_calls_it_tied(tmp_path):
    oracle = save_model(tmp_path)
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    assert_matches(tmp_path, oracle)


WINDOW = {"use_sliding_window": True, "sliding_window": 8, "layer_types": None}
FULL, SLIDING = "full_attention", "sliding_attention"
LLAMA3_ALONE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def edited_oracle(folder, kind, changes):
    save_model(folder, kind)
    edit_json(folder / "config.json", **changes)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"rope_parameters": LLAMA3_ALONE | LLAMA3, "original_max_position_embeddings": 32}),
        ("llama", {"rope_parameters": LLAMA3_ALONE}),
        ("llama", {"rope_parameters": LLAMA3_ALONE | LLAMA3 | {"low_freq_factor": 4.0, "high_freq_factor": 1.0}}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.5}, "max_position_embeddings": 16}),
        ("llama", {"use_sliding_window": True, "sliding_window": 8, "is_causal": True}),
        ("mistral", {"attention_bias": True, "mlp_bias": True}),
        ("mistral", {"sliding_window": 8, "layer_types": [FULL, FULL], "head_dim": 6}),
        ("qwen2", WINDOW | {"max_window_layers": 2}),
        ("qwen2", WINDOW | {"max_window_layers": 0, "layer_types": [FULL, FULL]}),
        ("qwen2", WINDOW | {"max_window_layers": 0, "use_sliding_window": False, "mlp_bias": True}),
        ("gpt2", {"num_attention_heads": 2}),
    ],
    ids=str,
)
def test_config_keys_are_honoured(tmp_path, kind, changes):
    assert_matches(tmp_path, edited_oracle(tmp_path, kind, changes))


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"is_causal": False}),
        ("gpt2", {"is_causal": False}),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 0.5}}}),
        ("qwen2", {"layer_types": [FULL, "chunked_attention"]}),
        ("qwen2", {"rope_parameters": {FULL: {"rope_theta": 50.0}}}),
    ],
    ids=str,
)
def test_config_keys_that_are_not_implemented_are_refused(tmp_path, kind, changes):
    save_model(tmp_path, kind)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(models.ModelError, match=next(iter(changes))):
        models.load_decoder(tmp_path)


def test_rotary_tables_cover_only_the_context(tmp_path):
    oracle, tokens = save_model(tmp_path, max_position_embeddings=2_000_000), random_tokens(8)
    tracemalloc.start()
    try:
        with td.Context(DEV="REF"):
            logits = models.load(tmp_path, context=8).session.next_logits(tokens)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert_logits_close(logits, oracle_logits(oracle, tokens)[-1])
    assert peak < 20e6  # Tables for every position are 72 MB.


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_one_trace_of_a_decoder_serves_every_batch(tmp_path, kind):
    oracle, traces = save_model(tmp_path, kind), []
    with td.Context(DEV="REF"):
        decoder = models.load_decoder(tmp_path)
        jitted = td.jit(lambda rows: traces.append(None) or decoder(rows), dynamic=True)
        for batch, length in [(3, 3), (2, 37)]:
            tokens = random_tokens(length)
            assert_logits_close(jitted(Tensor([tokens] * batch)).numpy()[-1], oracle_logits(oracle, tokens))
        assert len(traces) == 1
        with pytest.raises(td.ShapeError, match=f"rows of 1 to {decoder.max_context} tokens"):
            jitted(Tensor.zeros(2, decoder.max_context + 1, dtype="int32"))


@pytest.mark.parametrize(("kind", "dtype"), [("llama", torch.bfloat16), ("gpt2", torch.float32)])
def test_cache_serves_every_length_with_a_program_for_each_class(tmp_path, kind, dtype):
    oracle, tokens = save_model(tmp_path, kind, dtype), random_tokens(CONTEXT)
    model, expected = models.load(tmp_path), oracle_logits(oracle, tokens)
    session = model.session
    for count in (200, 201, 240, 5, 6, 250):
        assert_logits_close(session.next_logits(tokens[:count]), expected[count - 1])
    compiled = td.counters.compiled
    for count in (7, 7, 30, 3, 290, 291, CONTEXT):
        assert_logits_close(session.next_logits(tokens[:count]), expected[count - 1])
    for count in (1, 2, 255, 256, 257, CONTEXT):
        session.reset()
        assert_logits_close(session.next_logits(tokens[:count]), expected[count - 1])
    forked = tokens[:10] + tokens[50:60]
    assert_logits_close(session.next_logits(forked), oracle_logits(oracle, forked)[-1])
    assert td.counters.compiled == compiled

    if kind == "llama":  # One more program serves batches of every size.
        prompts = ["a" * length for length in (3, 62, 140, 9, 70)]
        alone = ["".join(model.generate(prompt, 4, raw=True)) for prompt in prompts]
        assert model.generate_many(prompts[:2], 4, raw=True) == alone[:2]
        compiled = td.counters.compiled
        assert model.generate_many(prompts * 3, 4, raw=True) == alone * 3
        assert td.counters.compiled == compiled

    with pytest.raises(IndexError):
        session.next_logits([*tokens[:8], 9999, 1])
    assert_logits_close(session.next_logits(forked), oracle_logits(oracle, forked)[-1])


def test_loading_holds_each_weight_once_and_draws_no_random_numbers(tmp_path):
    save_model(tmp_path, vocab_size=20_000)
    Tensor.manual_seed(1)
    expected = Tensor.rand(3).tolist()
    Tensor.manual_seed(1)
    td.counters.reset()
    before = td.counters.live_bytes
    decoder = models.load_decoder(tmp_path)
    Tensor.realize(*nn.state.get_parameters(decoder))
    assert td.counters.peak_bytes - before < 1.1 * (tmp_path / "model.safetensors").stat().st_size
    assert Tensor.rand(3).tolist() == expected


@pytest.mark.parametrize("variant", ["biases and own head size", "gpt2"])
def test_8_bit_weights_give_the_logits_of_the_rounded_ones(tmp_path, variant):
    oracle, tokens = save_model(tmp_path, **VARIANTS[variant]), random_tokens(2, 40)
    oracle.lm_head.weight = torch.nn.Parameter(oracle.lm_head.weight.clone())
    layers = [each for each in oracle.modules() if type(each).__name__ in ("Linear", "Conv1D")]
    for layer in layers:
        scale = layer.weight.data.abs().amax(int(isinstance(layer, torch.nn.Linear)), keepdim=True) / 127
        layer.weight.data = (layer.weight.data / scale).round() * scale
    with td.Context(DEV="REF"):
        models.to_int8(decoder := models.load_decoder(tmp_path))
        assert sum(each.dtype is dtypes.int8 for each in nn.state.get_parameters(decoder)) == len(layers)
        assert_logits_close(decoder(Tensor(tokens)).numpy(), oracle_logits(oracle, tokens))


def test_8_bit_weights_keep_their_names_and_their_older_pickles(on_ref):
    sizes = {"n_embd": 8, "n_head": 2, "n_layer": 1, "n_positions": 4}
    models.to_int8(decoder := models.GPT2({"vocab_size": 8, **sizes}))
    state = nn.state.get_state_dict(decoder.h[0].mlp.c_fc)
    stored = [(name, each.dtype.name, each.shape) for name, each in state.items()]
    assert stored == [("scale", "float32", (32,)), ("weight", "int8", (32, 8)), ("bias", "float32", (32,))]

    old = object.__new__(Int8Linear)
    vars(old).update(state)
    x = np.random.default_rng(0).standard_normal((3, 8), np.float32)
    scale, codes, bias = (each.numpy() for each in state.values())
    for layer in (decoder.h[0].mlp.c_fc, loaded := pickle.loads(pickle.dumps(old)), copy.deepcopy(loaded)):
        np.testing.assert_allclose(layer(Tensor(x)).numpy(), x @ codes.T * scale + bias, atol=1e-5)


@pytest.mark.parametrize("entries", [{"hidden_size": 32, "intermediate_size": 64}, {"kind": "gpt2", "n_embd": 32}])
def test_a_quantised_decoder_gives_the_logits_of_the_rounded_weights(tmp_path, on_ref, entries):
    oracle, tokens = save_model(tmp_path, **entries), random_tokens(6)
    turned = {id(each.weight) for each in oracle.modules() if type(each).__name__ == "Conv1D"}
    for weight in (each for each in oracle.parameters() if each.ndim == 2):
        rows = weight.data.T if id(weight) in turned else weight.data
        rows[:] = torch.tensor(rounded_by_gguf("q4_0", rows.numpy().copy()))
    nn.quantize(decoder := models.load_decoder(tmp_path), "q4_0")
    assert all(each.ndim != 2 for each in nn.state.get_parameters(decoder))
    session = models.Session(decoder, context=8)
    for length in (5, 6):
        assert_logits_close(session.next_logits(tokens[:length]), oracle_logits(oracle, tokens)[length - 1])


def test_8_bit_weights_reach_the_layers_of_a_subclass_and_leave_an_adapter_whole():
    class Doubled(nn.Linear):
        def __call__(self, x):
            return 2 * super().__call__(x)

    class Classifier(models.Llama):
        pass

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    with td.Context(DEV="REF"):
        decoder = Classifier({"vocab_size": 8, **sizes})
        decoder.labels, decoder.lm_head = ["yes", "no"], Doubled(8, 2)
        models.to_int8(decoder)
    rounded = {
        name.split(".")[-2] for name, each in nn.state.get_state_dict(decoder).items() if each.dtype is dtypes.int8
    }
    assert rounded == {f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")}
    with pytest.raises(td.ArgumentError, match=r"model\.session\.decoder, got list"):
        models.to_int8(decoder.layers)


def test_cached_decoder_needs_neither_a_tokenizer_nor_the_hub(tmp_path, monkeypatch):
    repository = tmp_path / "models--tiny--model"
    oracle, tokens = save_model(snapshot := repository / "snapshots" / ("0" * 40)), random_tokens(5)
    (snapshot / "tokenizer.json").unlink()
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(snapshot.name)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.model_info", lambda *_, **__: pytest.fail("a cached model needs no hub"))
    with td.Context(DEV="REF"):
        assert_logits_close(models.load_decoder("tiny/model")(Tensor(tokens)).numpy(), oracle_logits(oracle, tokens))
