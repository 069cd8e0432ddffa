"""A Llama decoder with tied embeddings, on tinygrad's public API."""

import functools
import json
from pathlib import Path

import ml_dtypes  # noqa: F401 (teaches NumPy the name bfloat16)
import numpy as np
from safetensors.numpy import load_file
from tinygrad import Tensor, TinyJit, UOp, Variable


class Llama:
    def __init__(self, folder: Path, context: int) -> None:
        config = json.loads((folder / "config.json").read_bytes())
        # As float16, because not every version of clang can compile bfloat16.
        stored = load_file(folder / "model.safetensors")
        self.weights = {name: Tensor(values.astype(np.float16)).realize() for name, values in stored.items()}
        self.epsilon, self.head_size = config["rms_norm_eps"], config["hidden_size"] // config["num_attention_heads"]
        shape = (2, config["num_key_value_heads"], context, self.head_size)
        self.caches = [Tensor(np.zeros(shape, np.float32)).realize() for _ in range(config["num_hidden_layers"])]
        angles = np.outer(range(context), config["rope_theta"] ** -(np.arange(0, self.head_size, 2) / self.head_size))
        self.cos, self.sin = (Tensor(wave(angles).astype(np.float32)).realize() for wave in (np.cos, np.sin))
        self.position = Variable("position", 1, context - 1)
        self.jitted = functools.cache(lambda length: TinyJit(self.step))

    def feed(self, tokens: list[int], kept: int) -> np.ndarray:
        """Takes either a whole prompt, or one more token."""
        position = self.position.bind(kept) if kept else 0
        return self.jitted(len(tokens) - kept)(Tensor(tokens[kept:]).realize(), position).numpy()

    def step(self, tokens: Tensor, position: int | UOp) -> Tensor:
        table = self.weights["model.embed_tokens.weight"]
        x = table[tokens].float().contiguous()
        for number, cache in enumerate(self.caches):
            layer = f"model.layers.{number}"
            x = x + self.attend(self.norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn", cache, position)
            normed = self.norm(x, f"{layer}.post_attention_layernorm")
            gated = self.linear(normed, f"{layer}.mlp.gate_proj").silu() * self.linear(normed, f"{layer}.mlp.up_proj")
            x = (x + self.linear(gated.contiguous(), f"{layer}.mlp.down_proj")).contiguous()
        return (self.norm(x[-1], "model.norm") @ table.T).realize()

    def linear(self, x: Tensor, name: str) -> Tensor:
        return x @ self.weights[f"{name}.weight"].T

    def norm(self, x: Tensor, name: str) -> Tensor:
        return x * (x.square().mean(-1, keepdim=True) + self.epsilon).rsqrt() * self.weights[f"{name}.weight"]

    def attend(self, x: Tensor, name: str, cache: Tensor, position: int | UOp) -> Tensor:
        length = x.shape[0]
        end = position + length
        cos, sin = self.cos[position:end], self.sin[position:end]

        def heads(letter: str) -> Tensor:
            return self.linear(x, f"{name}.{letter}_proj").reshape(length, -1, self.head_size).transpose(0, 1)

        def rotate(features: Tensor) -> Tensor:
            low, high = features.chunk(2, -1)
            return (low * cos - high * sin).cat(high * cos + low * sin, dim=-1)

        cache[:, :, position:end].assign(rotate(heads("k")).stack(heads("v"))).realize()
        mixed = rotate(heads("q")).scaled_dot_product_attention(
            cache[0, :, :end], cache[1, :, :end], is_causal=length > 1, enable_gqa=True
        )
        return self.linear(mixed.transpose(0, 1).reshape(length, -1), f"{name}.o_proj")
