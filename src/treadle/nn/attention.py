"""Attention with its projections, in PyTorch's parameter names, layouts and initial values."""

import functools
import math

from treadle import ArgumentError, DTypeError, Index, ShapeError, Tensor
from treadle.nn.initial import parameter, require_probability, require_tensor
from treadle.nn.layers import Linear


def _projection(rows: int, columns: int) -> Tensor:
    return parameter(Tensor.glorot_uniform, rows, columns)


def _as_addend(name: str, mask: Tensor, shapes: list[tuple[Index, ...]], like: Tensor) -> Tensor:
    """What `mask` adds to the scores."""
    if not isinstance(mask, Tensor) or mask.dtype.is_integer:
        raise DTypeError(f"MultiheadAttention needs {name} to be a tensor of bools or floats, got {mask!r:.60}.")
    if mask.shape not in shapes:
        raise ShapeError(f"MultiheadAttention needs {name} of shape {' or '.join(map(str, shapes))}, got {mask.shape}.")
    return (mask if mask.is_floating_point() else mask.where(-math.inf, 0.0)).cast(like.dtype)


class MultiheadAttention:
    """Attention with several heads, as in PyTorch: `output, weights = attention(query, key, value)`.

    Each input is (length, batch, size), or (batch, length, size) with `batch_first`, or has no batch. `kdim` and `vdim`
    are the sizes of keys and values. `add_bias_kv` appends a learned key and value, and `add_zero_attn` one of zeros.
    """

    def __init__(
        self, embed_dim: int, num_heads: int, dropout: float = 0.0, bias: bool = True, add_bias_kv: bool = False,
        add_zero_attn: bool = False, kdim: int | None = None, vdim: int | None = None, batch_first: bool = False,
    ) -> None:  # fmt: skip
        if embed_dim < 1 or num_heads < 1 or embed_dim % num_heads:
            raise ArgumentError(
                f"MultiheadAttention needs embed_dim to be a multiple of num_heads, got {embed_dim} and {num_heads}."
            )
        require_probability(self, dropout)
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim = embed_dim if kdim is None else kdim
        self.vdim = embed_dim if vdim is None else vdim
        self.dropout, self.add_zero_attn, self.batch_first = dropout, add_zero_attn, batch_first
        self.in_proj_weight = None
        if self.kdim == self.vdim == embed_dim:
            self.in_proj_weight = _projection(3 * embed_dim, embed_dim)
        else:
            self.q_proj_weight = _projection(embed_dim, embed_dim)
            self.k_proj_weight = _projection(embed_dim, self.kdim)
            self.v_proj_weight = _projection(embed_dim, self.vdim)
        self.in_proj_bias = Tensor.zeros(3 * embed_dim) if bias else None
        normal = functools.partial(Tensor.normal, std=embed_dim**-0.5)
        self.bias_k = parameter(normal, 1, 1, embed_dim) if add_bias_kv else None
        self.bias_v = parameter(normal, 1, 1, embed_dim) if add_bias_kv else None
        self.out_proj = Linear(embed_dim, embed_dim, bias=False)
        self.out_proj.bias = Tensor.zeros(embed_dim) if bias else None

    def _swapped(self, x: Tensor) -> Tensor:
        """From the user's order of the batch and the length to one with the batch first, or back."""
        return x if self.batch_first or x.ndim == 2 else x.transpose(0, 1)

    def _with_batch_first(self, *inputs: Tensor) -> list[Tensor]:
        for each in inputs:
            require_tensor(self, each)
        if {each.ndim for each in inputs} in ({2}, {3}):
            query, key, value = map(self._swapped, inputs)
            widths = query.shape[-1], key.shape[-1], value.shape[-1]
            fits = query.shape[:-2] == key.shape[:-2] and key.shape[:-1] == value.shape[:-1]
            if fits and widths == (self.embed_dim, self.kdim, self.vdim):
                return [query, key, value]
        raise ShapeError(
            f"MultiheadAttention needs a query, key and value that end in {self.embed_dim}, {self.kdim} and "
            f"{self.vdim}, with one batch and as many keys as values, got {[each.shape for each in inputs]}."
        )

    def _heads(self, inputs: list[Tensor]) -> list[Tensor]:
        """The projected queries, keys and values, each (..., heads, length, head_dim)."""
        packed = self.in_proj_weight
        weights = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight) if packed is None else packed.chunk(3)
        biases = [None] * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        query, key, value = (x.linear(weight.T, bias) for x, weight, bias in zip(inputs, weights, biases))

        def extended(x: Tensor, learned: Tensor | None) -> Tensor:
            if learned is not None:
                x = x.cat(learned.flatten().expand(*x.shape[:-2], 1, self.embed_dim), dim=-2)
            return x.pad((0, 0, 0, 1)) if self.add_zero_attn else x

        projected = query, extended(key, self.bias_k), extended(value, self.bias_v)
        return [x.unflatten(-1, (self.num_heads, self.head_dim)).transpose(-3, -2) for x in projected]

    def _mask(
        self, query: Tensor, key: Tensor, padding: Tensor | None, mask: Tensor | None, is_causal: bool
    ) -> Tensor | None:
        """What is added to the scores, which are (..., heads, queries, keys)."""
        batch, pair, parts = query.shape[:-2], (query.shape[-2], key.shape[-2]), []
        if mask is None and is_causal:
            rows, columns = (Tensor.arange(size, device=query.device) for size in pair)
            mask = columns > rows.unsqueeze(1)
        if mask is not None:
            mask = _as_addend("attn_mask", mask, [pair, (math.prod(batch) * self.num_heads, *pair)], query)
            parts.append(mask if mask.ndim == 2 else mask.reshape(*batch, self.num_heads, *pair))
        if padding is not None:
            parts.append(_as_addend("key_padding_mask", padding, [key.shape[:-1]], query)[..., None, None, :])
        if not parts:
            return None
        total = functools.reduce(Tensor.add, parts)
        appended_keys = (0 if self.bias_k is None else 1) + (1 if self.add_zero_attn else 0)
        return total.pad((0, appended_keys))

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, key_padding_mask: Tensor | None = None,
        need_weights: bool = True, attn_mask: Tensor | None = None, average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:  # fmt: skip
        """A mask of bools is true where a key is hidden, and one of floats is added to the scores.

        `key_padding_mask` is (batch, keys), and `attn_mask` (queries, keys) or (batch * heads, queries, keys). Without
        that, `is_causal` hides later keys. The weights are (batch, queries, keys), with an axis for the heads unless
        they are averaged, or None without `need_weights`.
        """
        inputs = self._with_batch_first(query, key, value)
        mask = self._mask(inputs[0], inputs[1], key_padding_mask, attn_mask, is_causal)
        queries, keys, values = self._heads(inputs)
        weights = None
        if need_weights:
            scores = queries * self.head_dim**-0.5 @ keys.mT
            by_head = (scores if mask is None else scores + mask).softmax(-1).dropout(self.dropout)
            mixed = by_head @ values
            weights = by_head.mean(-3) if average_attn_weights else by_head
        else:
            mixed = queries.scaled_dot_product_attention(keys, values, mask, self.dropout)
        output = self.out_proj(mixed.transpose(-3, -2).flatten(-2))
        return self._swapped(output), weights
