"""Converts a Llama checkpoint to llama.cpp's format, with 16-bit matrices."""

import json
from pathlib import Path

import numpy as np
import platformdirs


def gguf_file(folder: Path, kind: str) -> Path:
    """The converted file, made once. `kind` is F16 or BF16."""
    path = platformdirs.user_cache_path("treadle-benchmarks", ensure_exists=True) / f"{folder.name}-{kind}.gguf"
    if not path.exists():
        partial = path.with_suffix(".partial")
        _convert(folder, kind, partial)
        partial.replace(path)
    return path


def _convert(folder: Path, kind: str, path: Path) -> None:
    import gguf
    import ml_dtypes  # noqa: F401 (teaches NumPy the name bfloat16)
    from safetensors.numpy import load_file

    config = json.loads((folder / "config.json").read_bytes())
    vocabulary = json.loads((folder / "tokenizer.json").read_bytes())["model"]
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
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary["vocab"], key=vocabulary["vocab"].get))
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in vocabulary["merges"]])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, stored in load_file(folder / "model.safetensors").items():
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
