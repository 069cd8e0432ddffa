"""Internal: a model in GGUF files, under the names that transformers has for its config and its weights."""

import functools
import os
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle import FileFormatError, Tensor, nn
from treadle.models.errors import ModelError
from treadle.models.gguf_config import EMBEDDING, HEAD, OWN_ENTRIES, ROPE_FACTORS, config_entries
from treadle.models.gguf_files import find_parts
from treadle.models.gguf_tokenizer import Vocabulary

OUTSIDE_LAYERS = {EMBEDDING: "embed_tokens.weight", "output_norm.weight": "norm.weight", HEAD: "lm_head.weight"}
IN_LAYER = re.compile(r"blk\.(?P<layer>\d+)\.(?P<part>\w+)(?P<suffix>\.weight|\.bias)")
PARTS = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
}
OWN_PARTS = {
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
    "gemma3": {
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    },
}
EXPERTS = {f"ffn_{name}_exps": f"mlp.experts.{name}_proj" for name in ("gate", "up", "down")}
"""Each of these tensors holds the weights of all the experts. Its name in the decoder has no `.weight`."""


class GGUFCheckpoint:
    """One file, or the parts of a split one, of which the first has the metadata."""

    def __init__(self, source: str | os.PathLike[str], file: str | None = None) -> None:
        self.name = os.fspath(source) if file is None else f"{os.fspath(source)}/{file}"
        self._parts = [nn.state.GGUFFile(path) for path in find_parts(source, file)]
        self.metadata = self._parts[0].metadata
        self._shapes = {name: shape for part in self._parts for name, shape in part.shapes.items()}
        self._require_all_parts()
        self._architecture: str = self.metadata.get("general.architecture", "")
        if not isinstance(self._architecture, str) or self._architecture not in OWN_ENTRIES:
            raise ModelError(
                f"{self.name} has the unsupported architecture {self._architecture!r:.60}: "
                f"general.architecture must be one of {', '.join(OWN_ENTRIES)}."
            )
        if len(self._shapes.get(EMBEDDING, ())) != 2:
            raise ModelError(f"{self.name} is not a whole model: it lacks the matrix {EMBEDDING}.")
        self._names = {name: self._translated(name) for name in self._shapes if name not in ROPE_FACTORS}
        self.config: dict[str, Any] = config_entries(
            self._architecture, self.metadata, self._shapes, self._rope_factors()
        )

    def _require_all_parts(self) -> None:
        if (count := self.metadata.get("split.count") or 1) != len(self._parts):
            raise ModelError(
                f"{self.name} says that it has {count!r:.20} parts, but its name says {len(self._parts)}. "
                "The parts of a split model must have names such as model-00001-of-00003.gguf."
            )
        if len(self._shapes) != sum(len(part.shapes) for part in self._parts):
            raise FileFormatError(f"{self.name} has a tensor in two of its parts, so they do not belong together.")

    def _translated(self, name: str) -> str:
        if name in OUTSIDE_LAYERS:
            return OUTSIDE_LAYERS[name]
        if match := IN_LAYER.fullmatch(name):
            layer, part, suffix = match.groups()
            parts = PARTS | OWN_PARTS.get(self._architecture, {})
            if part in parts:
                return f"layers.{layer}.{parts[part]}{suffix}"
            if part in EXPERTS and suffix == ".weight":
                return f"layers.{layer}.{EXPERTS[part]}"
        raise ModelError(f"{self.name} has the tensor {name!r:.100}, which is not supported in {self._architecture}.")

    def _rope_factors(self) -> dict[str, NDArray[np.float32]]:
        factors: dict[str, NDArray[np.float32]] = {}
        for part in self._parts:
            factors |= {name: part.tensor(name).numpy() for name in ROPE_FACTORS if name in part.shapes}
        return factors

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        vocabulary, rows = Vocabulary(self.name, self.metadata), self.config["vocab_size"]
        if vocabulary.size > rows:
            raise FileFormatError(f"{self.name} has {vocabulary.size} tokens, but only {rows} rows in {EMBEDDING}.")
        return vocabulary

    def weights(self) -> dict[str, Tensor]:
        """Every weight. A quantised one is an `nn.Dequantized`."""
        stored: dict[str, Tensor] = {}
        for part in self._parts:
            stored |= part.tensors(self._row_orders(part))
        if self._architecture == "gemma3":
            # The file stores a norm's scale, where transformers stores the scale minus 1.
            stored |= {name: Tensor(stored[name].numpy() - 1) for name in stored if name.endswith("norm.weight")}
        return {translated: stored[name] for name, translated in self._names.items()}

    def _row_orders(self, part: nn.state.GGUFFile) -> dict[str, NDArray[np.integer]]:
        """For the weights of queries and keys, the order of rows that gives transformers' layout.

        A llama's file has the two features that rotate together side by side. The decoder has them half a head apart.
        """
        if self._architecture != "llama":
            return {}
        size = self.config["head_dim"]
        orders: dict[str, NDArray[np.integer]] = {}
        for name, shape in part.shapes.items():
            is_rotated = ".attn_q." in name or ".attn_k." in name
            # A tensor that is not made of whole heads is refused later, for its shape.
            if is_rotated and shape and shape[0] % size == 0:
                orders[name] = np.arange(shape[0]).reshape(-1, size // 2, 2).swapaxes(1, 2).flatten()
        return orders
