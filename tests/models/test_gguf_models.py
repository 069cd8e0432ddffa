"""Language models from GGUF files, which the gguf package writes. transformers has the same models, as the oracle."""

import copy
import pickle
import types

import gguf
import huggingface_hub
import numpy as np
import pytest
import transformers
from gguf_blocks import decoded, ggml_type, random_blocks
from gguf_models import CASES, converted, is_matrix, tiny_model, write
from tiny_models import assert_logits_close, oracle_greedy, oracle_logits, random_tokens

import treadle as td
from treadle import Tensor, models, nn

TOKENS = random_tokens(20)


@pytest.fixture(autouse=True)
def on_the_reference_device():
    with td.Context(DEV="REF"):
        yield


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    oracle = tiny_model(folder, "llama")
    metadata, tensors = converted(oracle)
    return types.SimpleNamespace(folder=folder, oracle=oracle, metadata=metadata, tensors=tensors)


def logits(decoder):
    return decoder(Tensor(TOKENS)).numpy()


@pytest.mark.parametrize("case", CASES)
def test_each_architecture_has_the_logits_of_transformers(tmp_path, case):
    oracle = tiny_model(tmp_path, case)
    path = write(tmp_path / "model.gguf", *converted(oracle))
    assert_logits_close(logits(models.load_decoder(path)), oracle_logits(oracle, TOKENS))


@pytest.mark.parametrize(("case", "formats"), [("llama3", "q4_k q6_k q5_k q8_0 q4_0"), ("qwen3moe", "q8_0 q4_k")])
def test_quantised_weights_stay_blocks_and_give_the_logits_of_their_floats(tmp_path, case, formats):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 256, "head_dim": 64}
    metadata, floats = converted(tiny_model(tmp_path, case, num_hidden_layers=1, **sizes))
    stored, formats = dict(floats), formats.split()
    for number, name in enumerate(name for name, values in stored.items() if is_matrix(name, values)):
        format = formats[number % len(formats)]
        data = random_blocks(format, *floats[name].shape)
        stored[name], floats[name] = (data, ggml_type(format)), decoded(format, data)
    decoder = models.load_decoder(path := write(tmp_path / "blocks.gguf", metadata, stored))
    expected = logits(models.load_decoder(write(tmp_path / "floats.gguf", metadata, floats)))
    assert_logits_close(logits(decoder), expected)
    assert sum(tensor.nbytes() for tensor in nn.state.get_parameters(decoder)) < path.stat().st_size


@pytest.mark.parametrize("kind", ["F16", "BF16"])
def test_sixteen_bit_weights_stay_so(tmp_path, llama, kind):
    kind = gguf.GGMLQuantizationType[kind]
    matrices = {name: gguf.quantize(values, kind) for name, values in llama.tensors.items() if values.ndim > 1}
    stored = llama.tensors | {name: (data, kind) for name, data in matrices.items()}
    floats = llama.tensors | {name: gguf.dequantize(data, kind) for name, data in matrices.items()}
    decoder = models.load_decoder(write(tmp_path / "halves.gguf", llama.metadata, stored))
    expected = logits(models.load_decoder(write(tmp_path / "floats.gguf", llama.metadata, floats)))
    assert_logits_close(logits(decoder), expected)
    assert decoder.layers[0].self_attn.q_proj.weight.dtype.itemsize == 2


def test_a_reply_follows_the_chat_template_and_a_copy_gives_it_too(tmp_path, llama):
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama.folder)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True)["input_ids"]
    model = models.load(write(tmp_path / "model.gguf", llama.metadata, llama.tensors))
    assert model.stop_tokens == {257}
    for each in (model, copy.deepcopy(model)):
        list(generation := each.generate("Hi", max_tokens=3))
        assert (generation.prompt, generation.tokens) == (prompt, oracle_greedy(llama.oracle, prompt, 3))
    assert pickle.loads(pickle.dumps(model.tokenizer)).encode("a~~") == [256, 64, 259]


def test_a_file_is_known_by_its_content_or_named_in_its_folder(tmp_path, llama):
    path = write(tmp_path / "model.gguf", llama.metadata, llama.tensors).rename(tmp_path / "sha256-0123")
    for decoder in (models.load_decoder(str(path)), models.load_decoder(tmp_path, file=path.name)):
        assert_logits_close(logits(decoder), oracle_logits(llama.oracle, TOKENS))


def test_a_split_model_loads_from_any_part_and_needs_them_all(tmp_path, llama):
    write(tmp_path / "model.gguf", llama.metadata, llama.tensors, tensors_in_part=15)
    first, second, third = sorted(tmp_path.iterdir())
    assert_logits_close(logits(models.load_decoder(second)), oracle_logits(llama.oracle, TOKENS))
    third.write_bytes(second.read_bytes())
    with pytest.raises(td.FileFormatError, match="a tensor in two of its parts"):
        models.load(first)
    third.unlink()
    with pytest.raises(models.ModelError, match=r"one of 3 parts, but .*00003-of-00003\.gguf is missing"):
        models.load(first)
    with pytest.raises(models.ModelError, match="says that it has 3 parts, but its name says 1"):
        models.load(first.rename(tmp_path / "renamed.gguf"))


def test_only_the_chosen_file_is_downloaded_and_only_once(tmp_path, llama, monkeypatch):
    (remote := tmp_path / "remote" / "F32").mkdir(parents=True)
    write(remote / "model.gguf", llama.metadata, llama.tensors, tensors_in_part=20)
    parts = [f"F32/{path.name}" for path in sorted(remote.iterdir())]
    repository, downloads = tmp_path / "models--some--model", []

    def download(name, file, revision):
        downloads.append((name, file, revision))
        for path, content in [("refs/main", b"abc"), (f"snapshots/abc/{file}", (remote.parent / file).read_bytes())]:
            (repository / path).parent.mkdir(parents=True, exist_ok=True)
            (repository / path).write_bytes(content)
        return str(repository / path)

    listing = types.SimpleNamespace(siblings=[types.SimpleNamespace(rfilename=name) for name in [*parts, "Q8_0.gguf"]])
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "model_info", lambda *_, **__: listing)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    for file in (None, "Q4_0.gguf"):
        with pytest.raises(models.ModelError, match=rf"has no .* for --file or file=, are {parts[0]}, Q8_0\.gguf\.$"):
            models.load("some/model", file=file)
    models.load("some/model", file=parts[0])
    monkeypatch.setattr(huggingface_hub, "model_info", lambda *_, **__: pytest.fail("a cached model needs no hub"))
    decoder = models.load_decoder("some/model", file=parts[0])
    assert downloads == [("some/model", parts[0], None), ("some/model", parts[1], "abc")]
    assert_logits_close(logits(decoder), oracle_logits(llama.oracle, TOKENS))


def test_a_wrong_place_is_named(tmp_path, llama):
    path = write(tmp_path / "model.gguf", llama.metadata, llama.tensors)
    for source, file, cause in [
        ("absent.gguf", None, "there is no file absent.gguf"),
        (tmp_path, None, "has no config.json. Its GGUF files, for --file or file=, are model.gguf"),
        (tmp_path, "other.gguf", "has no other.gguf"),
        (path, "model.gguf", "is a file already"),
    ]:
        with pytest.raises(models.ModelError, match=cause):
            models.load(source, file=file)


@pytest.mark.parametrize(
    ("keys", "tensors", "cause"),
    [
        ({"general.architecture": "mamba"}, {}, "unsupported architecture 'mamba'"),
        ({"llama.expert_count": 8}, {}, "sets expert_count to 8"),
        ({"llama.block_count": None}, {}, "needs block_count to be a positive integer, but it is missing"),
        ({"llama.rope.scaling.type": "spiral"}, {}, "unsupported rope.scaling.type 'spiral'"),
        ({"llama.rope.dimension_count": 8}, {}, "partial_rotary_factor"),
        ({"llama.attention.value_length": 8}, {}, "sets attention.value_length to 8"),
        ({"tokenizer.ggml.model": "bert"}, {}, "unsupported tokenizer 'bert'"),
        ({"tokenizer.ggml.pre": "viking"}, {}, "unsupported pre-tokenizer 'viking'"),
        ({"tokenizer.ggml.merges": ["a b"]}, {}, "malformed vocabulary"),
        ({"tokenizer.ggml.tokens": None}, {}, "lacks the list tokenizer.ggml.tokens"),
        ({"tokenizer.ggml.token_type": [1]}, {}, "272 tokens, but 1 in tokenizer.ggml.token_type"),
        ({}, {"token_embd.weight": None}, "lacks the matrix token_embd.weight"),
        ({}, {"token_embd.weight": (16, 32)}, "272 tokens, but only 16 rows"),
        ({}, {"blk.0.attn_sinks.weight": (4,)}, "has the tensor 'blk.0.attn_sinks.weight'"),
        ({}, {"blk.1.ffn_up.weight": None}, "missing: layers.1.mlp.up_proj.weight"),
        ({}, {"blk.0.attn_q.weight": (63, 32)}, "wrong shape: layers.0.self_attn.q_proj.weight"),
        ({}, {"rope_factors_long.weight": (8,)}, "needs both"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tmp_path, llama, keys, tensors, cause):
    kept = {name: values for name, values in llama.tensors.items() if name not in tensors}
    added = {name: np.ones(shape, np.float32) for name, shape in tensors.items() if shape}
    with pytest.raises(td.TreadleError, match=cause):
        models.load(write(tmp_path / "model.gguf", llama.metadata | keys, kept | added))
