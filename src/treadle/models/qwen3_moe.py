"""Qwen3 with a mixture of experts in the place of its feed-forward networks."""

from collections.abc import Mapping
from typing import Any, ClassVar

from treadle import Tensor
from treadle.models.config import ACTIVATIONS, Config
from treadle.models.experts import Experts, MixtureOfExperts, Router, stack_experts
from treadle.models.llama import LlamaBlock, LlamaFeedForward
from treadle.models.qwen3 import Qwen3, Qwen3Attention
from treadle.models.windows import equal_windows, no_windows


def _feed_forward(config: Config, layer: int) -> LlamaFeedForward | MixtureOfExperts:
    count = config.count("num_local_experts", config.count("num_experts", 128))  # Files have either name.
    dense_layers = config.items("mlp_only_layers", "numbers of layers", lambda value: type(value) is int)
    if count == 0 or layer in dense_layers or (layer + 1) % config.size("decoder_sparse_step", 1) != 0:
        return LlamaFeedForward(config)
    width, inner = config.size("hidden_size"), config.size("moe_intermediate_size", 768)
    router = Router(width, count, config.size("num_experts_per_tok", 8), config.flag("norm_topk_prob", False))
    return MixtureOfExperts(router, Experts(count, width, inner, config.choice("hidden_act", ACTIVATIONS, "silu")))


class Qwen3Moe(Qwen3):
    """Made from the entries of a `config.json`."""

    defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 151_936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24,
        "num_attention_heads": 32, "num_key_value_heads": 4, "max_position_embeddings": 32_768, "sliding_window": 4096,
    }  # fmt: skip

    def _blocks(self, config: Config) -> list[LlamaBlock]:
        windows = equal_windows(config) if config.flag("use_sliding_window", False) else no_windows(config)
        return [
            LlamaBlock(config, Qwen3Attention(config, window), _feed_forward(config, layer))
            for layer, window in enumerate(windows)
        ]

    def arrange_weights(self, weights: dict[str, Tensor]) -> None:
        for layer, block in enumerate(self.layers):
            if isinstance(block.mlp, MixtureOfExperts):
                stack_experts(weights, f"layers.{layer}.mlp.experts.", block.mlp.experts.count)
