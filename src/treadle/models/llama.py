"""The Llama family: Llama, SmolLM, Mistral and Qwen2."""

from collections.abc import Mapping, Sequence
from typing import Any

from treadle import Index, Tensor, nn
from treadle.models.config import ACTIVATIONS, EVERY_DECODER, Config
from treadle.models.decoder import Cache, Decoder, attend, split_heads
from treadle.models.errors import ModelError
from treadle.models.rotary import Rotary, Rotation

# What transformers takes for entries that are not in the file.
DEFAULT_POSITIONS = {"mistral": 131_072, "qwen2": 32_768}
DEFAULT_WINDOW = 4096
DEFAULT_FULL_LAYERS = 28

FULL, SLIDING = "full_attention", "sliding_attention"


class LlamaAttention:
    def __init__(self, config: Config) -> None:
        width, self.heads = config.size("hidden_size"), config.size("num_attention_heads")
        self.key_heads = config.size("num_key_value_heads", self.heads)
        self.head_size = config.size("head_dim", width // self.heads)
        if self.heads % self.key_heads:
            raise ModelError(f"{self.heads} attention heads cannot share {self.key_heads} key heads evenly.")
        has_bias, is_qwen = _has_bias(config, "attention_bias"), _family(config) == "qwen2"
        self.q_proj = nn.Linear(width, self.heads * self.head_size, has_bias or is_qwen)
        self.k_proj = nn.Linear(width, self.key_heads * self.head_size, has_bias or is_qwen)
        self.v_proj = nn.Linear(width, self.key_heads * self.head_size, has_bias or is_qwen)
        self.o_proj = nn.Linear(self.heads * self.head_size, width, has_bias)

    def __call__(self, x: Tensor, rotate: Rotation, position: Index, cache: Cache | None) -> Tensor:
        query = rotate(split_heads(self.q_proj(x), self.heads))
        keys = rotate(split_heads(self.k_proj(x), self.key_heads))
        values = split_heads(self.v_proj(x), self.key_heads)
        return self.o_proj(attend(query, keys, values, self.head_size**-0.5, position, cache))


class LlamaFeedForward:
    def __init__(self, config: Config) -> None:
        width, inner = config.size("hidden_size"), config.size("intermediate_size")
        has_bias = _has_bias(config, "mlp_bias")
        self.gate_proj, self.up_proj = nn.Linear(width, inner, has_bias), nn.Linear(width, inner, has_bias)
        self.down_proj = nn.Linear(inner, width, has_bias)
        self.activation = config.choice("hidden_act", ACTIVATIONS, "silu")

    def __call__(self, x: Tensor) -> Tensor:
        return self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))


class LlamaBlock:
    def __init__(self, config: Config) -> None:
        self.input_layernorm, self.self_attn = _norm(config), LlamaAttention(config)
        self.post_attention_layernorm, self.mlp = _norm(config), LlamaFeedForward(config)

    def __call__(self, x: Tensor, rotate: Rotation, position: Index, cache: Cache | None) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), rotate, position, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(Decoder):
    """Made from the entries of a `config.json`."""

    checkpoint_prefix = "model."
    derived_names = (".rotary_emb.inv_freq",)
    embedding_name = "embed_tokens.weight"

    def __init__(self, entries: Mapping[str, Any]) -> None:
        config = Config(entries)
        config.require(EVERY_DECODER)
        vocabulary, width = config.size("vocab_size"), config.size("hidden_size")
        self.embed_tokens = nn.Embedding(vocabulary, width)
        self.layers = [LlamaBlock(config) for _ in range(config.size("num_hidden_layers"))]
        self.norm = _norm(config)
        self.lm_head = nn.Linear(width, vocabulary, bias=False)
        if config.flag("tie_word_embeddings", False):
            self.lm_head.weight = self.embed_tokens.weight

        attention = self.layers[0].self_attn
        self.cache_shape = (len(self.layers), attention.key_heads, attention.head_size)
        trained = config.size("max_position_embeddings", DEFAULT_POSITIONS.get(_family(config), 2048))
        self.rotary = Rotary(config, attention.head_size, trained)
        self.max_context = self.rotary.positions
        if (window := _sliding_window(entries)) and window < self.max_context:
            # Up to its own size, a window hides nothing.
            self.max_context, self.context_limit = window, "its sliding window, which is not implemented"

    def splits_keys(self) -> bool:
        return self.layers[0].self_attn.k_proj.weight.placement.axis == 0

    def hidden(self, tokens: Tensor, position: Index, caches: Sequence[Cache | None]) -> Tensor:
        x = self.embed_tokens(tokens).float()
        limit = self.max_context if caches[0] is None else min(self.max_context, int(caches[0].keys.shape[1]))
        rotate = self.rotary.rotation(position, tokens.shape[-1], limit)
        for block, cache in zip(self.layers, caches):
            x = block(x, rotate, position, cache)
        return self.norm(x)


def _norm(config: Config) -> nn.RMSNorm:
    return nn.RMSNorm(config.size("hidden_size"), config.number("rms_norm_eps", 1e-6))


def _family(config: Config) -> str:
    return str(config.entries.get("model_type"))


def _has_bias(config: Config, key: str) -> bool:
    """Mistral's and Qwen2's biases are fixed by the architecture."""
    return _family(config) not in ("mistral", "qwen2") and config.flag(key, False)


def _sliding_window(entries: Mapping[str, Any]) -> int | None:
    """The window's size, if any layer has one. A null size means none, and an absent one the default."""
    config = Config(entries)
    layer_types = config.items("layer_types", f"{FULL} or {SLIDING}", lambda name: name in (FULL, SLIDING))
    if _family(config) == "mistral":
        slides = SLIDING in layer_types or not layer_types
    elif _family(config) != "qwen2" or not config.flag("use_sliding_window", False):
        slides = False
    elif layer_types:
        slides = SLIDING in layer_types
    else:
        slides = config.count("max_window_layers", DEFAULT_FULL_LAYERS) < config.size("num_hidden_layers")
    has_size = entries.get("sliding_window", DEFAULT_WINDOW) is not None
    return config.size("sliding_window", DEFAULT_WINDOW) if slides and has_size else None


Attention, FeedForward, Block = LlamaAttention, LlamaFeedForward, LlamaBlock
"""The names that older pickles use."""
