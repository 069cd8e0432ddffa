"""GPT-2."""

from collections.abc import Mapping, Sequence
from typing import Any

from treadle import Tensor, nn
from treadle.models.config import ACTIVATIONS, EVERY_DECODER, Config
from treadle.models.decoder import AnyCache, Decoder, Position, attend, rows_at, split_heads
from treadle.models.errors import ModelError

ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
"""The names that other architectures use. In a file that has both, transformers takes these."""


class Projection:
    """A linear layer whose weight is (inputs, outputs), as GPT-2's checkpoints store it."""

    weight = nn.Quantizable(transposed=True)

    def __init__(self, inputs: int, outputs: int) -> None:
        initial = nn.Linear(inputs, outputs)
        self.weight, self.bias = initial.weight.T.clone(), initial.bias

    def __call__(self, x: Tensor) -> Tensor:
        return x.linear(self.weight, self.bias)


class GPT2Attention:
    def __init__(self, config: Config, layer: int) -> None:
        width, self.heads = config.size("n_embd"), config.size("n_head")
        if width % self.heads:
            raise ModelError(f"a width of {width} cannot be divided among {self.heads} heads.")
        self.c_attn, self.c_proj = Projection(width, 3 * width), Projection(width, width)
        self.scale = (width // self.heads) ** -0.5 if config.flag("scale_attn_weights", True) else 1.0
        if config.flag("scale_attn_by_inverse_layer_idx", False):
            self.scale /= layer + 1

    def __call__(self, x: Tensor, position: Position, cache: AnyCache | None) -> Tensor:
        query, keys, values = (split_heads(part, self.heads) for part in self.c_attn(x).chunk(3, -1))
        return self.c_proj(attend(query, keys, values, self.scale, position, cache))


class GPT2FeedForward:
    def __init__(self, config: Config) -> None:
        width = config.size("n_embd")
        inner = config.size("n_inner", 4 * width)
        self.c_fc, self.c_proj = Projection(width, inner), Projection(inner, width)
        self.activation = config.choice("activation_function", ACTIVATIONS, "gelu_new")

    def __call__(self, x: Tensor) -> Tensor:
        return self.c_proj(self.activation(self.c_fc(x)))


class GPT2Block:
    def __init__(self, config: Config, layer: int) -> None:
        self.ln_1, self.attn = _norm(config), GPT2Attention(config, layer)
        self.ln_2, self.mlp = _norm(config), GPT2FeedForward(config)

    def __call__(self, x: Tensor, position: Position, cache: AnyCache | None) -> Tensor:
        x = x + self.attn(self.ln_1(x), position, cache)
        return x + self.mlp(self.ln_2(x))


class GPT2(Decoder):
    """Made from the entries of a `config.json`."""

    checkpoint_prefix = "transformer."
    derived_names = (".attn.bias", ".attn.masked_bias")
    embedding_name = "wte.weight"

    def __init__(self, entries: Mapping[str, Any]) -> None:
        aliased = {name: entries[alias] for alias, name in ALIASES.items() if entries.get(alias)}
        config = Config({**entries, **aliased})
        config.require(EVERY_DECODER)
        vocabulary, width, heads = config.size("vocab_size"), config.size("n_embd"), config.size("n_head")
        self.max_context = config.size("n_positions", 1024)
        self.wte, self.wpe = nn.Embedding(vocabulary, width), nn.Embedding(self.max_context, width)
        self.h = [GPT2Block(config, layer) for layer in range(config.size("n_layer"))]
        self.ln_f = _norm(config)
        self.lm_head = nn.Linear(width, vocabulary, bias=False)
        if config.flag("tie_word_embeddings", True):
            self.lm_head.weight = self.wte.weight
        self.cache_shape = (len(self.h), heads, width // heads)

    def hidden(self, tokens: Tensor, position: Position, caches: Sequence[AnyCache | None]) -> Tensor:
        x = self.wte(tokens).float() + rows_at(self.wpe.weight, position, tokens.shape[-1])
        for block, cache in zip(self.h, caches):
            x = block(x, position, cache)
        return self.ln_f(x)


def _norm(config: Config) -> nn.LayerNorm:
    return nn.LayerNorm(config.size("n_embd"), config.number("layer_norm_epsilon", 1e-5))


Attention, FeedForward, Block = GPT2Attention, GPT2FeedForward, GPT2Block
"""The names that older pickles use."""
