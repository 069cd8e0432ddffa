"""ONNX Runtime's attention operators. All are a softmax between two products, which the compiler fuses.

Inside this file, queries, keys and values have the shape (batch, heads, positions, width).
"""

import math
from typing import Literal

from treadle import ArgumentError, ShapeError, Tensor
from treadle.onnx.errors import UnsupportedError
from treadle.onnx.operators.axes import along, places
from treadle.onnx.operators.integer_products import scaled_matmul
from treadle.onnx.operators.widening import widened
from treadle.onnx.registry import extension
from treadle.onnx.sizes import Size, sizes_of
from treadle.onnx.values import Ints, ZeroPoint

MASK_FILTER = -10000.0
"""What is added to the score of a key that is padding, unless the node says otherwise."""


def _split_heads(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(2, (heads, int(sizes_of(x)[2]) // heads)).transpose(1, 2)


def _join_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def _grouped_product(a: Tensor, b: Tensor) -> Tensor:
    """In 32 bits or more. Each head of `b` serves a group of neighbouring heads of `a`."""
    if a.shape[1] == b.shape[1]:
        return a.matmul(b, a.dtype.arithmetic)
    return a.unflatten(1, (b.shape[1], -1)).matmul(b.unsqueeze(2), a.dtype.arithmetic).flatten(1, 2)


def _scores(query: Tensor, key: Tensor, scale: float) -> Tensor:
    """A scale of 0 stands for one over the square root of the heads' width."""
    return _grouped_product(query, key.transpose(2, 3)) * (scale or int(sizes_of(query)[3]) ** -0.5)


def _weighted(weights: Tensor, value: Tensor) -> Tensor:
    return _join_heads(_grouped_product(weights.cast(value.dtype), value)).cast(value.dtype)


def _is_token(mask: Tensor, scores: Tensor) -> Tensor:
    """Which keys are not padding. A vector has each text's end, and after those it may have each one's start."""
    batch, keys = sizes_of(scores)[0], places(scores, 3)
    if mask.ndim == 1 and mask.shape[0] == batch:
        return keys < along(mask, 0, 4)
    if mask.ndim == 1 and mask.shape[0] == 2 * batch:
        return (keys < along(mask[:batch], 0, 4)) & (keys >= along(mask[batch:], 0, 4))
    if mask.ndim == 2:
        return mask[:, None, None] > 0
    if mask.ndim == 3:
        return mask[:, None] > 0
    raise UnsupportedError(f"a mask of shape {mask.shape} for a batch of {batch} is not supported.")


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, bias: Tensor | None, *, past_length: Size,
    scale: float, mask_filter_value: float, unidirectional: int,
) -> Tensor:  # fmt: skip
    scores = _scores(query, key, scale)
    if bias is not None:
        scores = scores + bias
    if mask is not None:
        scores = scores + _is_token(mask, scores).where(0.0, mask_filter_value)
    if unidirectional and query.shape[2] != 1:  # A lone query sees every key.
        if past_length + sizes_of(query)[2] != key.shape[2]:
            raise UnsupportedError("unidirectional is not supported unless there is a new key for each query.")
        scores = (places(scores, 3) <= places(scores, 2) + past_length).where(scores, -math.inf)
    return _weighted(scores.softmax(), value)


def _self_attention(
    projected: Tensor, widths: Ints | None, heads: int, mask: Tensor | None, past: Tensor | None, bias: Tensor | None,
    scale: float, mask_filter_value: float, unidirectional: int,
) -> tuple[Tensor, ...]:  # fmt: skip
    """`projected` has the queries, keys and values side by side. Keys and values of one width are a second result."""
    parts = projected.split(widths or [sizes_of(projected)[2] // 3] * 3, 2)
    query, key, value = (_split_heads(part, heads) for part in parts)
    if past is not None:
        key, value = past[0].cat(key, dim=2), past[1].cat(value, dim=2)
    y = _attend(
        query, key, value, mask, bias, past_length=0 if past is None else sizes_of(past)[3], scale=scale,
        mask_filter_value=mask_filter_value, unidirectional=unidirectional,
    )  # fmt: skip
    return (y, Tensor.stack(key, value)) if key.shape[3] == value.shape[3] else (y,)


@extension("Attention")
def attention(
    x: Tensor, weights: Tensor, bias: Tensor | None = None, mask: Tensor | None = None, past: Tensor | None = None,
    attention_bias: Tensor | None = None, past_sequence_length: None = None, *, num_heads: int, scale: float = 0.0,
    mask_filter_value: float = MASK_FILTER, unidirectional: int = 0, qkv_hidden_sizes: Ints | None = None,
    do_rotary: Literal[0] = 0, rotary_embedding_dim: Literal[0] = 0, past_present_share_buffer: Literal[0] = 0,
) -> tuple[Tensor, ...]:  # fmt: skip
    projected = x.linear(weights, bias)
    return _self_attention(
        projected, qkv_hidden_sizes, num_heads, mask, past, attention_bias, scale, mask_filter_value, unidirectional
    )


@extension("QAttention")
def quantised_attention(
    x: Tensor, weights: Tensor, bias: Tensor, x_scale: Tensor, weight_scale: Tensor, mask: Tensor | None = None,
    x_zero: ZeroPoint = None, weight_zero: ZeroPoint = None, past: Tensor | None = None, *, num_heads: int,
    scale: float = 0.0, mask_filter_value: float = MASK_FILTER, unidirectional: int = 0, do_rotary: Literal[0] = 0,
    past_present_share_buffer: Literal[0] = 0,
) -> tuple[Tensor, ...]:  # fmt: skip
    projected = scaled_matmul(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _self_attention(projected, None, num_heads, mask, past, None, scale, mask_filter_value, unidirectional)


@extension("MultiHeadAttention")
def multi_head_attention(
    query: Tensor, key: Tensor | None = None, value: Tensor | None = None, bias: Tensor | None = None,
    mask: Tensor | None = None, attention_bias: Tensor | None = None, past_key: Tensor | None = None,
    past_value: Tensor | None = None, past_sequence_length: None = None, cache_indirection: None = None, *,
    num_heads: int, scale: float = 0.0, mask_filter_value: float = MASK_FILTER, unidirectional: int = 0, outputs: int,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Keys and values that come in heads already, as a cross-attention's cache does, include their biases."""
    if key is None or value is None:
        raise UnsupportedError("queries, keys and values that are packed into one input are not supported.")
    if outputs > 3:
        raise UnsupportedError("the output qk is not supported.")
    if bias is not None:
        width = sizes_of(query)[2]
        query = query + bias[:width]
        if key.ndim == 3:
            key, value = key + bias[width : 2 * width], value + bias[2 * width :]
    if key.ndim == 3:
        key, value = _split_heads(key, num_heads), _split_heads(value, num_heads)
    _require_both_or_neither(past_key, past_value)
    past_length = 0
    if past_key is not None and past_value is not None:
        key, value, past_length = past_key.cat(key, dim=2), past_value.cat(value, dim=2), sizes_of(past_key)[2]
    y = _attend(
        _split_heads(query, num_heads), key, value, mask, attention_bias, past_length=past_length, scale=scale,
        mask_filter_value=mask_filter_value, unidirectional=unidirectional,
    )  # fmt: skip
    return y, key, value


def _require_both_or_neither(past_key: Tensor | None, past_value: Tensor | None) -> None:
    if (past_key is None) != (past_value is None):
        raise ArgumentError("it needs both past_key and past_value, or neither.")


def _rotated(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, is_interleaved: int) -> Tensor:
    """`positions` is (batch, positions). Each column of the tables turns one pair of a head's elements."""
    half, wide = int(sizes_of(cos)[1]), widened(x)
    cos, sin = cos[positions].unsqueeze(1), sin[positions].unsqueeze(1)
    axis = 4 if is_interleaved else 3
    pairs = wide[..., : 2 * half].unflatten(3, (half, 2) if is_interleaved else (2, half))
    signs = along(Tensor.arange(-1, 2, 2), axis, 5)  # (a, b) becomes (a cos - b sin, b cos + a sin).
    turned = (pairs * cos.unsqueeze(axis) + pairs.flip(axis) * (sin.unsqueeze(axis) * signs)).flatten(3).cast(x.dtype)
    return turned if x.shape[3] == 2 * half else turned.cat(x[..., 2 * half :], dim=3)


@extension("RotaryEmbedding")
def rotary_embedding(
    x: Tensor, position_ids: Tensor, cos: Tensor, sin: Tensor, *, interleaved: int = 0, num_heads: int = 0,
    rotary_embedding_dim: int = 0, scale: Literal[1] = 1, is_packed_batching: Literal[0] = 0,
) -> Tensor:  # fmt: skip
    """A lone position is that of the first token."""
    heads = x if x.ndim == 4 else _split_heads(x, num_heads or int(sizes_of(x)[2] // (2 * sizes_of(cos)[1])))
    if 2 * sizes_of(cos)[1] != (rotary_embedding_dim or heads.shape[3]):
        raise ShapeError(f"tables of shape {cos.shape} cannot turn {rotary_embedding_dim or heads.shape[3]} elements.")
    if position_ids.ndim < 2:
        position_ids = position_ids.reshape(1, 1) + Tensor.arange(heads.shape[2])
    y = _rotated(heads, position_ids, cos, sin, interleaved)
    return y if x.ndim == 4 else _join_heads(y)


def _appended(past: Tensor | None, new: Tensor, starts: Tensor, length: Size) -> Tensor:
    """A cache of `length` positions or more: for each text its past up to its start, then what is new, then zeros."""
    if past is None:
        past = new[:, :, :0]
    if length > sizes_of(past)[2]:
        past = past.pad([None, None, (0, length - sizes_of(past)[2]), None])
    # A negative position would count from the end, and must be out of range.
    positions = (starts >= 0).where(starts + places(new, 2), past.shape[2])
    return (places(past, 2) < starts).where(past, 0).scatter(2, positions.expand(new.shape), new)


def _masked_causally(scores: Tensor, newest: Tensor, window: int) -> Tensor:
    """Each query sees the keys up to its `newest`, and only the last `window` of those unless that is negative."""
    keys = places(scores, 3)
    is_seen = keys <= newest
    if window >= 0:
        is_seen = is_seen & (keys > newest - window)
    return is_seen.where(scores, -math.inf)


@extension("GroupQueryAttention")
def group_query_attention(
    query: Tensor, key: Tensor | None, value: Tensor | None, past_key: Tensor | None, past_value: Tensor | None,
    last_positions: Tensor, total_length: Size, cos: Tensor | None = None, sin: Tensor | None = None,
    position_ids: Tensor | None = None, attention_bias: Tensor | None = None, head_sink: Tensor | None = None,
    k_scale: None = None, v_scale: None = None, q_norm_weight: None = None, k_norm_weight: None = None,
    query_seqlens: None = None, *, num_heads: int, kv_num_heads: int, scale: float = 0.0, softcap: float = 0.0,
    local_window_size: int = -1, do_rotary: int = 0, rotary_interleaved: int = 0, smooth_softmax: int = -1,
    causal: Literal[1] = 1, qk_output: Literal[0] = 0, sliding_window_cache: Literal[0] = 0,
    k_quant_type: Literal["NONE"] = "NONE", v_quant_type: Literal["NONE"] = "NONE",
) -> tuple[Tensor, ...]:  # fmt: skip
    """Each text of a batch ends at its own last position. A first prompt is padded on the right, up to the longest."""
    if key is None or value is None:
        counts = [num_heads, kv_num_heads, kv_num_heads]
        query, key, value = _split_heads(query, sum(counts)).split(counts, 1)
    else:
        query = _split_heads(query, num_heads)
        key, value = _split_heads(key, kv_num_heads), _split_heads(value, kv_num_heads)
    length, lasts = sizes_of(query)[2], along(last_positions, 0, 4)
    if key.shape[2] != length:
        raise UnsupportedError(f"{key.shape[2]} new keys for {length} queries are not supported.")
    is_first = length == total_length
    starts = lasts.zeros_like() if is_first else lasts + 1 - length
    positions = starts + places(query, 2)
    if do_rotary:
        if cos is None or sin is None:
            raise ArgumentError("do_rotary needs cos_cache and sin_cache.")
        turns = positions[:, 0, :, 0]
        if position_ids is not None:
            turns = position_ids.flatten()[0] + turns if is_first else position_ids
        query, key = (_rotated(each, turns, cos, sin, rotary_interleaved) for each in (query, key))
    _require_both_or_neither(past_key, past_value)
    key, value = _appended(past_key, key, starts, total_length), _appended(past_value, value, starts, total_length)

    scores = _scores(query, key[:, :, :total_length], scale)
    if softcap > 0:
        scores = (scores / softcap).tanh() * softcap
    if attention_bias is not None:
        scores = scores + attention_bias[..., :total_length]
    scores = _masked_causally(scores, positions.minimum(lasts), local_window_size)
    weights = scores.softmax()
    if head_sink is not None or smooth_softmax == 1:
        # A sink is one more score, which has no value.
        sink = 0 if head_sink is None else along(head_sink, 1, 4)
        weights = weights * (scores.logsumexp(-1, keepdim=True) - sink).sigmoid()
    return _weighted(weights, value[:, :, :total_length]), key, value
