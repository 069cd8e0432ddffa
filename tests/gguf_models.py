"""The tiny models of `tiny_models`, written to GGUF files by the gguf package, in llama.cpp's conventions."""

import math

import gguf
import numpy as np
import tokenizers
from tiny_models import TEMPLATE, save_model

ARCHITECTURES = {"qwen3_moe": "qwen3moe", "gemma3_text": "gemma3", "mistral": "llama"}
"""Where GGUF's name is not transformers'."""
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
ALPHABET = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
PADDING = [f"[PAD{id}]" for id in range(260, 272)]
BYTE_VOCABULARY = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "gpt-2",
    "tokenizer.ggml.tokens": [*ALPHABET, "<s>", "</s>", "<turn>", "~~", *PADDING],
    "tokenizer.ggml.merges": ["~ ~"],
    "tokenizer.ggml.token_type": [NORMAL] * 256 + [CONTROL] * 3 + [NORMAL] + [UNUSED] * len(PADDING),
    "tokenizer.ggml.bos_token_id": 256,
    "tokenizer.ggml.eos_token_id": 257,
    "tokenizer.ggml.add_bos_token": True,
    "tokenizer.chat_template": TEMPLATE,
}
"""That of `tiny_models.save_tokenizer`, with one merge, since a file cannot hold an empty list."""

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 75}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [1.5, 3.0, 6.0]}
CASES = {
    "llama": ("llama", {"head_dim": 16, "attention_bias": True, "mlp_bias": True}),
    "llama3": (
        "llama",
        {"tie_word_embeddings": True, "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 64}},
    ),
    "linear": ("mistral", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}, "sliding_window": None}),
    "qwen2": ("qwen2", {"rope_scaling": YARN}),
    "qwen3": ("qwen3", {"rope_theta": 500.0}),
    "qwen3moe": ("qwen3_moe", {"norm_topk_prob": True}),
    "phi3": ("phi3", {"partial_rotary_factor": 0.75, "original_max_position_embeddings": 16, "rope_scaling": LONGROPE}),
    "gemma3": (
        "gemma3_text",
        {
            "num_hidden_layers": 6,
            "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
            "query_pre_attn_scalar": 8,
            "rope_scaling": {"rope_type": "linear", "factor": 2.0},
        },
    ),
}
"""For `save_model`: a kind, and changes to its config. Between them they have every convention."""


def tiny_model(folder, case, **changes):
    """One of `CASES`, saved in `folder` as transformers saves it."""
    kind, own = CASES[case]
    return save_model(folder, kind, **{"vocab_size": 272, "hidden_size": 32} | own | changes)


def write(path, metadata, tensors, tensors_in_part=0):
    """A tensor is an array, or a pair of blocks and their type. Returns the path of the first part."""
    metadata = {key: value for key, value in metadata.items() if value is not None}
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"), split_max_tensors=tensors_in_part)
    for key, value in metadata.items():
        writer.add_key_value(key, value, _value_type(value))
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def _value_type(value):
    return gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)


def converted(model):
    """The metadata and the float32 tensors of a transformers model."""
    config = model.config
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rope_keys, rope_tensors = _rope(model, head_size)
    keys = {
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "block_count": config.num_hidden_layers,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.sliding_window": config.sliding_window if architecture in ("gemma3", "phi3") else None,
        **rope_keys,
    }
    if architecture == "qwen3moe":
        keys |= {"expert_count": config.num_experts, "expert_used_count": config.num_experts_per_tok}
        keys |= {"expert_feed_forward_length": config.moe_intermediate_size}
    metadata = {"general.architecture": architecture} | {f"{architecture}.{key}": keys[key] for key in keys}
    return metadata | BYTE_VOCABULARY, _tensors(model, architecture, head_size) | rope_tensors


def _rope(model, head_size):
    config = model.config
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    size, kind = int(head_size * rope.get("partial_rotary_factor", 1)), rope["rope_type"]
    keys, tensors = {"rope.freq_base": float(rope["rope_theta"]), "rope.dimension_count": size}, {}
    if kind in ("yarn", "longrope"):
        keys["rope.scaling.original_context_length"] = original = rope["original_max_position_embeddings"]
    if kind in ("linear", "yarn"):
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": rope["factor"]}
    if kind == "llama3":
        plain = rope["rope_theta"] ** -(np.arange(0, size, 2) / size)
        tensors["rope_freqs.weight"] = np.float32(plain / model.model.rotary_emb.inv_freq.numpy())
    if kind == "longrope":
        keys["rope.scaling.attn_factor"] = math.sqrt(1 + math.log(config.max_position_embeddings / original, original))
        tensors = {
            f"rope_factors_{length}.weight": np.float32(rope[f"{length}_factor"]) for length in ("short", "long")
        }
    return keys, tensors


def _tensors(model, architecture, head_size):
    [known] = [key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    names, tensors = gguf.get_tensor_name_map(known, model.config.num_hidden_layers), {}
    for name, parameter in model.named_parameters():
        values = parameter.detach().numpy()
        if architecture == "llama" and ("q_proj" in name or "k_proj" in name):
            values = values.reshape(-1, 2, head_size // 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
        if architecture == "gemma3" and name.endswith("norm.weight"):
            values = values + 1
        if name.endswith("experts.gate_up_proj"):
            for part, half in zip(("gate", "up"), np.split(values, 2, 1)):
                tensors[names.get_name(name.replace("gate_up", part)) + ".weight"] = half
        else:
            stored = names.get_name(name, [".weight", ".bias"])
            tensors[stored if stored.endswith((".weight", ".bias")) else f"{stored}.weight"] = values
    return tensors


def is_matrix(name, values):
    """Whether llama.cpp would store it in fewer bits."""
    return values.ndim > 1 and "gate_inp" not in name
