"""Qwen3: a Llama that normalises each head of its queries and keys."""

from collections.abc import Mapping
from typing import Any, ClassVar

from treadle import Tensor
from treadle.models.config import Config
from treadle.models.llama import Llama, LlamaAttention, LlamaBlock, LlamaFeedForward, rms_norm
from treadle.models.windows import qwen_windows


class Qwen3Attention(LlamaAttention):
    def __init__(self, config: Config, window: int | None) -> None:
        super().__init__(config, window)
        self.q_norm, self.k_norm = rms_norm(config, self.head_size), rms_norm(config, self.head_size)

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        query, keys, values = super().project(x)
        return self.q_norm(query), self.k_norm(keys), values


class Qwen3(Llama):
    """Made from the entries of a `config.json`."""

    defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 151_936, "hidden_size": 4096, "intermediate_size": 22_016, "num_hidden_layers": 32,
        "num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 128,
        "max_position_embeddings": 32_768, "sliding_window": 4096,
    }  # fmt: skip

    def _blocks(self, config: Config) -> list[LlamaBlock]:
        return [
            LlamaBlock(config, Qwen3Attention(config, window), LlamaFeedForward(config))
            for window in qwen_windows(config)
        ]
