"""The Llama family: Llama, SmolLM, Mistral and Qwen2. Later architectures replace some of its parts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from treadle import Tensor, nn
from treadle.models.config import ACTIVATIONS, EVERY_DECODER, Config
from treadle.models.decoder import AnyCache, Decoder, Position, attend, split_heads
from treadle.models.errors import ModelError
from treadle.models.rope_scaling import rope_settings
from treadle.models.rotary import Rotary, Rotation
from treadle.models.windows import Windows, no_windows, qwen_windows, sliding_layers, windows_of

FAMILY_DEFAULTS = {
    "mistral": {"max_position_embeddings": 131_072, "sliding_window": 4096},
    "qwen2": {"max_position_embeddings": 32_768, "sliding_window": 4096},
}


def head_sizes(config: Config) -> tuple[int, int, int]:
    """The query heads, the key heads, and the size of a head."""
    heads = config.size("num_attention_heads")
    key_heads = config.size("num_key_value_heads", heads)
    if heads % key_heads:
        raise ModelError(f"{heads} attention heads cannot share {key_heads} key heads evenly.")
    return heads, key_heads, config.size("head_dim", config.size("hidden_size") // heads)


def rms_norm(config: Config, size: int | None = None) -> nn.RMSNorm:
    return nn.RMSNorm(size or config.size("hidden_size"), config.number("rms_norm_eps", 1e-6))


class RotaryAttention(ABC):
    """Attention with a rotary embedding. Each architecture has its own projections to queries, keys and values."""

    o_proj: nn.Linear
    window: int | None = None  # Older pickles have none.

    def __init__(self, config: Config, window: int | None) -> None:
        self.window = window
        self.heads, self.key_heads, self.head_size = head_sizes(config)

    @abstractmethod
    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The query, keys and values, each (..., heads, length, size)."""

    def _score_scale(self) -> float:
        return float(self.head_size**-0.5)

    def __call__(self, x: Tensor, rotate: Rotation, position: Position, cache: AnyCache | None) -> Tensor:
        query, keys, values = self.project(x)
        query, keys = rotate(query), rotate(keys)
        return self.o_proj(attend(query, keys, values, self._score_scale(), position, cache, self.window))


class LlamaAttention(RotaryAttention):
    def __init__(self, config: Config, window: int | None = None) -> None:
        super().__init__(config, window)
        width = config.size("hidden_size")
        has_bias, is_qwen = _has_bias(config, "attention_bias"), _family(config) == "qwen2"
        self.q_proj = nn.Linear(width, self.heads * self.head_size, has_bias or is_qwen)
        self.k_proj = nn.Linear(width, self.key_heads * self.head_size, has_bias or is_qwen)
        self.v_proj = nn.Linear(width, self.key_heads * self.head_size, has_bias or is_qwen)
        self.o_proj = nn.Linear(self.heads * self.head_size, width, has_bias)

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        query = split_heads(self.q_proj(x), self.heads)
        return query, split_heads(self.k_proj(x), self.key_heads), split_heads(self.v_proj(x), self.key_heads)


class LlamaFeedForward:
    def __init__(self, config: Config, has_bias: bool = False, activation: str = "hidden_act") -> None:
        width, inner = config.size("hidden_size"), config.size("intermediate_size")
        self.gate_proj, self.up_proj = nn.Linear(width, inner, has_bias), nn.Linear(width, inner, has_bias)
        self.down_proj = nn.Linear(inner, width, has_bias)
        self.activation = config.choice(activation, ACTIVATIONS, "silu")

    def __call__(self, x: Tensor) -> Tensor:
        return self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))


class LlamaBlock:
    def __init__(self, config: Config, attention: Callable[..., Tensor], mlp: Callable[[Tensor], Tensor]) -> None:
        self.input_layernorm, self.self_attn = rms_norm(config), attention
        self.post_attention_layernorm, self.mlp = rms_norm(config), mlp

    def __call__(self, x: Tensor, rotate: Rotation, position: Position, cache: AnyCache | None) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), rotate, position, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(Decoder):
    """Made from the entries of a `config.json`."""

    checkpoint_prefix = "model."
    derived_names = (".rotary_emb.inv_freq",)
    embedding_name = "embed_tokens.weight"
    defaults: ClassVar[Mapping[str, Any]] = {"max_position_embeddings": 2048}
    """What transformers takes for entries that are not in the file."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        family_defaults = FAMILY_DEFAULTS.get(_family(Config(entries)), {})
        config = Config(entries, {**self.defaults, **family_defaults})
        config.require(EVERY_DECODER)
        vocabulary, width = config.size("vocab_size"), config.size("hidden_size")
        self.embed_tokens = nn.Embedding(vocabulary, width)
        self.layers = self._blocks(config)
        self.norm = self._final_norm(config)
        self.lm_head = nn.Linear(width, vocabulary, bias=False)
        if config.flag("tie_word_embeddings", False):
            self.lm_head.weight = self.embed_tokens.weight

        _, key_heads, head_size = head_sizes(config)
        self.cache_shape = (len(self.layers), key_heads, head_size)
        self.rotary = self._rotary(config, head_size)
        self.max_context, self.short_context = self.rotary.positions, self.rotary.short_positions

    def _blocks(self, config: Config) -> list[Any]:
        has_bias = _has_bias(config, "mlp_bias")
        return [
            LlamaBlock(config, LlamaAttention(config, window), LlamaFeedForward(config, has_bias))
            for window in _windows(config)
        ]

    def _final_norm(self, config: Config) -> Callable[[Tensor], Tensor]:
        return rms_norm(config)

    def _rotary(self, config: Config, head_size: int) -> Rotary:
        settings = rope_settings(config)
        settings.require({"partial_rotary_factor": 1})
        return Rotary(settings, head_size)

    def _rotated_positions(self, caches: Sequence[AnyCache | None]) -> int:
        """How many positions need an angle."""
        return self.max_context if caches[0] is None else min(self.max_context, caches[0].context)

    def splits_keys(self) -> bool:
        return bool(self.layers[0].self_attn.k_proj.weight.placement.axis == 0)

    def hidden(self, tokens: Tensor, position: Position, caches: Sequence[AnyCache | None]) -> Tensor:
        x = self.embed_tokens(tokens).float()
        rotate = self.rotary.rotation(position, tokens.shape[-1], self._rotated_positions(caches))
        for block, cache in zip(self.layers, caches):
            x = block(x, rotate, position, cache)
        return self.norm(x)


def _family(config: Config) -> str:
    return str(config.entries.get("model_type"))


def _has_bias(config: Config, key: str) -> bool:
    """Mistral's and Qwen2's biases are fixed by the architecture."""
    return _family(config) not in ("mistral", "qwen2") and config.flag(key, False)


def _windows(config: Config) -> Windows:
    if _family(config) == "qwen2":
        return qwen_windows(config)
    slides = sliding_layers(config, lambda _: True)  # For a Llama too, so that malformed layer types are refused.
    return windows_of(config, slides) if _family(config) == "mistral" else no_windows(config)


Attention, FeedForward, Block = LlamaAttention, LlamaFeedForward, LlamaBlock
"""The names that older pickles use."""
