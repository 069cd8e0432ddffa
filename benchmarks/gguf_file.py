"""The GGUF files that Treadle and llama.cpp both run. Each is made once, and kept in the user's cache folder."""

import ctypes
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import platformdirs

FLOATS = ("F16", "BF16")
RANDOM_SIZES = {
    "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 23,
    "num_attention_heads": 16, "num_key_value_heads": 4,
}  # fmt: skip
"""A Llama of 400M weights, with SmolLM2's vocabulary. K-quants need widths that 256 divides, unlike SmolLM2's."""

Weights = Iterable[tuple[str, np.ndarray]]


def gguf_file(folder: Path, kind: str) -> Path:
    """The Llama in `folder`. `kind` is F16, BF16, or what llama.cpp's quantiser makes, such as Q8_0."""
    if kind in FLOATS:
        return _cached(
            f"{folder.name}.{kind}", lambda path: _write(path, folder, _config(folder), _stored(folder), kind)
        )
    return _cached(f"{folder.name}.{kind}", lambda path: quantise(gguf_file(folder, "F16"), path, kind))


def random_gguf_file(folder: Path, kind: str) -> Path:
    """A quantised Llama of `RANDOM_SIZES` and random weights, with the tokenizer of `folder`."""

    def make(path: Path) -> None:
        config = _config(folder) | RANDOM_SIZES
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            _write(floats := Path(scratch, "F16.gguf"), folder, config, _random(config), "F16")
            quantise(floats, path, kind)

    return _cached(f"random-400M.{kind}", make)


def quantise(source: Path, path: Path, kind: str) -> None:
    import llama_cpp

    parameters = llama_cpp.llama_model_quantize_default_params()
    parameters.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(parameters)):
        raise RuntimeError(f"llama.cpp could not quantise {source} to {kind}")


def _cached(name: str, make: Callable[[Path], None]) -> Path:
    path = platformdirs.user_cache_path("treadle-benchmarks", ensure_exists=True) / f"{name}.gguf"
    if not path.exists():
        make(partial := path.with_suffix(".partial"))
        partial.replace(path)
    return path


def _config(folder: Path) -> dict:
    return json.loads((folder / "config.json").read_bytes())


def _stored(folder: Path) -> Weights:
    import ml_dtypes  # noqa: F401 (teaches NumPy the name bfloat16)
    from safetensors.numpy import load_file

    return load_file(folder / "model.safetensors").items()


def _random(config: dict) -> Iterator[tuple[str, np.ndarray]]:
    generator = np.random.default_rng(0)
    width, inner = config["hidden_size"], config["intermediate_size"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {
        "input_layernorm": (width,), "post_attention_layernorm": (width,),
        "self_attn.q_proj": (width, width), "self_attn.k_proj": (keys, width), "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, width),
        "mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner),
    }  # fmt: skip
    shapes = {"embed_tokens": (config["vocab_size"], width), "norm": (width,)}
    for number in range(config["num_hidden_layers"]):
        shapes |= {f"layers.{number}.{name}": shape for name, shape in layer.items()}
    for name, shape in shapes.items():
        # As before training: small matrices, and norms that scale by about 1.
        yield f"model.{name}.weight", 0.01 * generator.standard_normal(shape, np.float32) + (len(shape) == 1)


def _write(path: Path, folder: Path, config: dict, weights: Weights, kind: str) -> None:
    import gguf

    head_size = config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(head_size)
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])

    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    ids, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    added = {token["id"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(ids, key=ids.get))
    writer.add_token_types([gguf.TokenType.CONTROL if id in added else gguf.TokenType.NORMAL for id in range(len(ids))])
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_chat_template(json.loads((folder / "tokenizer_config.json").read_bytes())["chat_template"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, stored in weights:
        values = stored.astype(np.float32)
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring features together; the checkpoint pairs the two halves of a head.
            values = values.reshape(-1, 2, head_size // 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        element = gguf.GGMLQuantizationType[kind if values.ndim == 2 else "F32"]
        writer.add_tensor(names.get_name(name, [".weight"]), gguf.quantize(values, element), raw_dtype=element)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
