"""Gemma 3's language model. Most layers have a sliding window, and a rotary base of their own."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from treadle import Tensor
from treadle.models.config import Config
from treadle.models.decoder import AnyCache, Position
from treadle.models.errors import ModelError
from treadle.models.llama import Llama, LlamaAttention, LlamaFeedForward, head_sizes
from treadle.models.rope_scaling import rope_settings
from treadle.models.rotary import Rotary, Rotation
from treadle.models.windows import FULL, SLIDING, sliding_layers

NOT_IMPLEMENTED = {
    "use_bidirectional_attention": False,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
}


class Gemma3Norm:
    """An RMS norm whose scale is `1 + weight`."""

    def __init__(self, config: Config, size: int | None = None) -> None:
        self.weight = Tensor.zeros(size or config.size("hidden_size"))
        self.eps = config.number("rms_norm_eps", 1e-6)

    def __call__(self, x: Tensor) -> Tensor:
        return x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt() * (1 + self.weight.float())


class Gemma3Attention(LlamaAttention):
    def __init__(self, config: Config, window: int | None) -> None:
        super().__init__(config, window)
        self.q_norm, self.k_norm = Gemma3Norm(config, self.head_size), Gemma3Norm(config, self.head_size)
        self.scale = config.number("query_pre_attn_scalar") ** -0.5

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        query, keys, values = super().project(x)
        return self.q_norm(query), self.k_norm(keys), values

    def _score_scale(self) -> float:
        return float(self.scale)


class Gemma3Block:
    def __init__(self, config: Config, is_local: bool) -> None:
        self.is_local = is_local
        self.self_attn = Gemma3Attention(config, config.size("sliding_window") if is_local else None)
        self.mlp = LlamaFeedForward(config, activation="hidden_activation")
        self.input_layernorm, self.post_attention_layernorm = Gemma3Norm(config), Gemma3Norm(config)
        self.pre_feedforward_layernorm, self.post_feedforward_layernorm = Gemma3Norm(config), Gemma3Norm(config)

    def __call__(self, x: Tensor, rotate: Rotation, position: Position, cache: AnyCache | None) -> Tensor:
        x = x + self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), rotate, position, cache))
        return x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))


class Gemma3(Llama):
    """Made from the entries of a `config.json`."""

    defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256,
        "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": True,
        "max_position_embeddings": 131_072, "sliding_window": 4096,
    }  # fmt: skip

    def __init__(self, entries: Mapping[str, Any]) -> None:
        config = Config(entries, self.defaults)
        config.require(NOT_IMPLEMENTED)
        super().__init__(entries)
        base = config.number("rope_local_base_freq", 10_000)
        self.local_rotary = _rotary_for(config, SLIDING, base, scaling={})
        if self.local_rotary.short_positions is not None:
            raise ModelError(f"the rope_type longrope is not supported for {SLIDING}.")
        self.max_context = min(self.rotary.positions, self.local_rotary.positions)

    def _blocks(self, config: Config) -> list[Gemma3Block]:
        period = config.size("sliding_window_pattern", 6)
        slides = sliding_layers(config, lambda layer: (layer + 1) % period != 0)
        return [Gemma3Block(config, is_local) for is_local in slides]

    def _final_norm(self, config: Config) -> Gemma3Norm:
        return Gemma3Norm(config)

    def _rotary(self, config: Config, head_size: int) -> Rotary:
        return _rotary_for(config, FULL, config.number("rope_theta", 1_000_000), config.section("rope_scaling"))

    def hidden(self, tokens: Tensor, position: Position, caches: Sequence[AnyCache | None]) -> Tensor:
        x = self.embed_tokens(tokens).float()
        x = x * math.sqrt(int(x.shape[-1]))
        length, limit = tokens.shape[-1], self._rotated_positions(caches)
        rotate = self.rotary.rotation(position, length, limit)
        rotate_local = self.local_rotary.rotation(position, length, limit)
        for block, cache in zip(self.layers, caches):
            x = block(x, rotate_local if block.is_local else rotate, position, cache)
        return self.norm(x)


def _rotary_for(config: Config, layer_type: str, base: float, scaling: Mapping[str, Any]) -> Rotary:
    """Newer files have a section for each type of layer. Older ones have only its `base` and `scaling`."""
    sections = Config(config.section("rope_parameters"))
    if not sections.entries.keys() <= {FULL, SLIDING}:
        raise ModelError(f"the model's config needs rope_parameters to have only the sections {FULL} and {SLIDING}.")
    settings = rope_settings(config, {"rope_theta": base, **sections.section(layer_type), **scaling})
    settings.require({"partial_rotary_factor": 1})
    _, _, head_size = head_sizes(config)
    return Rotary(settings, head_size)
