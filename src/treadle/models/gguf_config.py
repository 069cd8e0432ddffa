"""Internal: from a GGUF file's metadata to the entries of the `config.json` that describes the same model."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.models.config import Config
from treadle.models.errors import ModelError
from treadle.models.windows import FULL, SLIDING

Entries = dict[str, Any]
Shapes = Mapping[str, tuple[int, ...]]
Factors = Mapping[str, NDArray[np.float32]]

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
EVERY_LENGTH, SHORT, LONG = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
ROPE_FACTORS = (EVERY_LENGTH, SHORT, LONG)
"""Tensors that divide the rotary frequencies. Llama 3's scaling is stored as the first, and longrope as the others."""
LAYERS_OF_GEMMA3_27B = 62


def _llama(keys: Config, shapes: Shapes) -> Entries:
    keys.require({"expert_count": 0})
    return {
        "model_type": "llama",
        "attention_bias": "blk.0.attn_q.bias" in shapes,
        "mlp_bias": "blk.0.ffn_up.bias" in shapes,
    }


def _qwen3_moe(keys: Config, shapes: Shapes) -> Entries:
    return {
        "model_type": "qwen3_moe",
        "num_experts": keys.size("expert_count"),
        "num_experts_per_tok": keys.size("expert_used_count"),
        "moe_intermediate_size": keys.size("expert_feed_forward_length"),
        "norm_topk_prob": True,  # No key says so, and llama.cpp assumes it.
    }


def _phi3(keys: Config, shapes: Shapes) -> Entries:
    return {"model_type": "phi3", "sliding_window": keys.count("attention.sliding_window", 0) or None}


def _gemma3(keys: Config, shapes: Shapes) -> Entries:
    keys.require({"final_logit_softcapping": 0})
    layers, window = keys.size("block_count"), keys.count("attention.sliding_window", 0)
    slides = keys.entries.get("attention.sliding_window_pattern")
    if not isinstance(slides, list):
        period = keys.size("attention.sliding_window_pattern", 6)
        slides = [(layer + 1) % period != 0 for layer in range(layers)]
    # No key gives the attention's scale. The largest model alone does not take it from the size of a head.
    is_largest = layers == LAYERS_OF_GEMMA3_27B
    return {
        "model_type": "gemma3_text",
        "sliding_window": window or None,
        "layer_types": [SLIDING if window and is_sliding else FULL for is_sliding in slides],
        "rope_local_base_freq": keys.number("rope.freq_base_swa", 10_000),
        "query_pre_attn_scalar": _width_per_head(keys) if is_largest else _head_size(keys),
    }


OWN_ENTRIES: dict[str, Callable[[Config, Shapes], Entries]] = {
    "llama": _llama,
    "qwen2": lambda keys, shapes: {"model_type": "qwen2"},
    "qwen3": lambda keys, shapes: {"model_type": "qwen3"},
    "qwen3moe": _qwen3_moe,
    "phi3": _phi3,
    "gemma3": _gemma3,
}
"""For each of GGUF's architectures, the entries that are not the same for all."""


def config_entries(architecture: str, metadata: Mapping[str, Any], shapes: Shapes, factors: Factors) -> Entries:
    """The entries of the `config.json`. `factors` are those of `ROPE_FACTORS` that the file has."""
    prefix = f"{architecture}."
    keys = Config({key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)})
    heads, head_size = keys.size("attention.head_count"), _head_size(keys)
    keys.require({"attention.causal": True, "attention.value_length": head_size})
    rotated, context = keys.size("rope.dimension_count", head_size), keys.size("context_length")
    return {
        "vocab_size": shapes[EMBEDDING][0],
        "hidden_size": keys.size("embedding_length"),
        "intermediate_size": keys.size("feed_forward_length"),
        "num_hidden_layers": keys.size("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": keys.size("attention.head_count_kv", heads),
        "head_dim": head_size,
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": HEAD not in shapes,
        "max_position_embeddings": context,
        "original_max_position_embeddings": keys.size("rope.scaling.original_context_length", context),
        "partial_rotary_factor": rotated / head_size,
        "rope_theta": keys.number("rope.freq_base", 10_000),
        "rope_scaling": _rope_scaling(keys, factors, rotated // 2),
        **OWN_ENTRIES[architecture](keys, shapes),
    }


def _width_per_head(keys: Config) -> int:
    return keys.size("embedding_length") // keys.size("attention.head_count")


def _head_size(keys: Config) -> int:
    return keys.size("attention.key_length", _width_per_head(keys))


def _rope_scaling(keys: Config, factors: Factors, pairs: int) -> Entries:
    kind = keys.entries.get("rope.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise ModelError(f"unsupported rope.scaling.type {kind!r:.60}: expected none, linear, yarn or longrope.")
    # Older files have another key for the factor, and 0 stands for none.
    key = "rope.scaling.factor" if "rope.scaling.factor" in keys.entries else "rope.scale_linear"
    factor = keys.number(key) if kind != "none" and keys.entries.get(key) else 1.0
    if kind == "yarn":
        return _yarn(keys, factors, factor)
    magnitude = keys.number("rope.scaling.attn_factor", 1)
    if not factors and magnitude == 1:
        return {"rope_type": "default"} if factor == 1 else {"rope_type": "linear", "factor": factor}
    if (SHORT in factors) != (LONG in factors):
        raise ModelError(f"the model needs both {SHORT} and {LONG}, but has only one.")
    # Longrope is the scaling in which each frequency has a factor of its own.
    for_any_length = factors.get(EVERY_LENGTH, np.ones(pairs))
    return {
        "rope_type": "longrope",
        "short_factor": (factor * factors.get(SHORT, for_any_length)).tolist(),
        "long_factor": (factor * factors.get(LONG, for_any_length)).tolist(),
        "attention_factor": magnitude,
    }


def _yarn(keys: Config, factors: Factors, factor: float) -> Entries:
    if factors:
        raise ModelError(f"YaRN together with {', '.join(factors)} is not supported.")
    keys.require({"rope.scaling.attn_factor": 1, "rope.scaling.yarn_ext_factor": 1})
    keys.require({"rope.scaling.yarn_log_multiplier": 0})
    return {
        "rope_type": "yarn",
        "factor": factor,
        "attention_factor": keys.entries.get("rope.scaling.yarn_attn_factor"),
        "beta_fast": keys.entries.get("rope.scaling.yarn_beta_fast"),
        "beta_slow": keys.entries.get("rope.scaling.yarn_beta_slow"),
        "truncate": keys.entries.get("rope.scaling.yarn_truncate"),
    }
