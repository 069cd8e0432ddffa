"""Phi-3 and Phi-4: a Llama whose projections are joined, and which may rotate only the start of each head."""

from collections.abc import Mapping
from typing import Any, ClassVar

from treadle import Tensor, nn
from treadle.models.config import ACTIVATIONS, Config
from treadle.models.decoder import split_heads
from treadle.models.errors import ModelError
from treadle.models.llama import Llama, LlamaBlock, RotaryAttention
from treadle.models.rope_scaling import rope_settings
from treadle.models.rotary import Rotary
from treadle.models.windows import equal_windows

ROPE_TYPES = {"default": "default", "longrope": "longrope", "su": "longrope", "yarn": "longrope"}
"""The first releases had other names for longrope."""


class Phi3Attention(RotaryAttention):
    def __init__(self, config: Config, window: int | None) -> None:
        super().__init__(config, window)
        width = config.size("hidden_size")
        self.qkv_proj = nn.Linear(width, (self.heads + 2 * self.key_heads) * self.head_size, bias=False)
        self.o_proj = nn.Linear(self.heads * self.head_size, width, bias=False)

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        counts = [self.heads, self.key_heads, self.key_heads]
        query, keys, values = split_heads(self.qkv_proj(x), sum(counts)).split(counts, -3)
        return query, keys, values


class Phi3FeedForward:
    def __init__(self, config: Config) -> None:
        width, inner = config.size("hidden_size"), config.size("intermediate_size")
        self.gate_up_proj, self.down_proj = nn.Linear(width, 2 * inner, bias=False), nn.Linear(inner, width, bias=False)
        self.activation = config.choice("hidden_act", ACTIVATIONS, "silu")

    def __call__(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up_proj(x).chunk(2, -1)
        return self.down_proj(self.activation(gate) * up)


class Phi3(Llama):
    """Made from the entries of a `config.json`."""

    defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 32_064, "hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 32,
        "num_attention_heads": 32, "rms_norm_eps": 1e-5,
        "max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
    }  # fmt: skip

    def _blocks(self, config: Config) -> list[LlamaBlock]:
        return [
            LlamaBlock(config, Phi3Attention(config, window), Phi3FeedForward(config))
            for window in equal_windows(config)
        ]

    def _rotary(self, config: Config, head_size: int) -> Rotary:
        settings = rope_settings(config)
        if (share := settings.number("partial_rotary_factor", 1)) > 1:
            raise ModelError(f"the model's config needs partial_rotary_factor to be at most 1, got {share}.")
        rope_type = settings.choice("rope_type", ROPE_TYPES, "default")
        return Rotary(Config({**settings.entries, "rope_type": rope_type}), int(head_size * share))

    def splits_keys(self) -> bool:
        return False  # The keys are only some of the rows of one weight.
