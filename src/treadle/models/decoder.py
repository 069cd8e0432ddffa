"""What the decoder-only transformers share: causal attention over a cache, and the way from tokens to logits."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple, SupportsIndex

from treadle import Index, ShapeError, Size, Tensor, nn
from treadle.models.paged_attention import Batch, PagedCache, Piece


class Cache(NamedTuple):
    """One layer's keys and values, each (key heads, context, head size)."""

    keys: Tensor
    values: Tensor

    @property
    def context(self) -> int:
        return int(self.keys.shape[1])


Position = Index | Piece | Batch
"""Where tokens lie in their sequences. A decoder that never looks inside a position can run many sequences at once."""
AnyCache = Cache | PagedCache


class Decoder(ABC):
    """A causal language model. Its attributes have the names that its checkpoints use.

    Activations are float32, whatever the dtype of the weights.
    """

    checkpoint_prefix: ClassVar[str]
    """What checkpoints may put before the names of all but the head."""
    derived_names: ClassVar[tuple[str, ...]]
    """The endings of the names under which old checkpoints store masks and other constants."""
    embedding_name: ClassVar[str]

    lm_head: nn.Linear
    cache_shape: tuple[int, int, int]
    """The layers, the key heads, and the size of a head."""
    max_context: int
    context_limit: str = "the positions that it was trained for"
    """For errors: where the limit `max_context` comes from."""
    short_context: int | None = None
    """A longer sequence is computed differently from its first token on, so it shares no keys with a shorter one.

    The decoder can tell which it has by the `context` of its caches.
    """

    @abstractmethod
    def hidden(self, tokens: Tensor, position: Position, caches: Sequence[AnyCache | None]) -> Tensor:
        """The input of `lm_head` for `tokens` (..., length). They are at `position`, and enter the caches there.

        To run in batches, hand `position` and the caches only to `attend`, `rows_at` and a rotary embedding.
        """

    def splits_keys(self) -> bool:
        """Whether the weights are sharded so that each device computes the keys of some heads."""
        return False

    def arrange_weights(self, weights: dict[str, Tensor]) -> None:  # noqa: B027
        """Changes a checkpoint's `weights` in place, if files store some in another form than the layers hold."""

    def __call__(self, tokens: Tensor) -> Tensor:
        """The logits after every token, with no cache: (..., length) to (..., length, vocabulary)."""
        length = tokens.shape[-1] if tokens.ndim else 0
        if isinstance(length, SupportsIndex) and not 1 <= length <= self.max_context:
            raise ShapeError(
                f"the model takes rows of 1 to {self.max_context} tokens ({self.context_limit}), "
                f"got shape {tokens.shape}."
            )
        layers, _, _ = self.cache_shape
        return self.lm_head(self.hidden(tokens, 0, [None] * layers))


def split_heads(x: Tensor, heads: int) -> Tensor:
    """(..., length, heads * size) to (..., heads, length, size)."""
    return x.unflatten(-1, (heads, -1)).transpose(-3, -2)


def rows_at(table: Tensor, position: Position, length: Index) -> Tensor:
    """For each of `length` tokens at `position`, its row of a table that has one for every position."""
    if isinstance(position, Batch):
        return table[position.positions.to(table.device)]
    start = position.start if isinstance(position, Piece) else position
    return table[start : start + length]


def keys_before(position: Index, window: int | None) -> Index:
    """How many earlier keys the token at `position` sees. A window counts the token itself."""
    if window is None:
        return position
    if isinstance(position, int | Size):
        return min(position, window - 1)
    if position.high < window:
        return position
    # A `Variable` cannot be compared, so the minimum is found by division: `is_past` is 1 if position >= window, or 0.
    is_past = 1 + (position - window) // (position.high + 1)
    # The remainder changes no value. It gives the compiler the bounds.
    return (position - is_past * (position + 1 - window)) % window


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    position: Position,
    cache: AnyCache | None,
    window: int | None = None,
) -> Tensor:
    """Causal attention from (..., heads, length, size) to (..., length, heads * size). Heads may share keys.

    With a sliding `window`, a token sees only that many keys, its own included, and no earlier key is read.
    """
    groups = query.unflatten(-3, (keys.shape[-3], -1))
    if isinstance(position, Batch):
        assert isinstance(cache, PagedCache)
        cache.write(position.slots, keys, values)
        mixed = position.attend(groups.reshape(groups.shape[-4:]), cache, scale, window).reshape(groups.shape)
    else:
        start = position.start if isinstance(position, Piece) else position
        length, earlier = query.shape[-2], keys_before(start, window)
        if isinstance(cache, PagedCache):
            assert isinstance(position, Piece)
            cache.write(position.slots, keys, values)
            keys, values = position.read(cache, start - earlier, earlier + length)
        elif cache is not None:
            own, seen = slice(start, start + length), slice(start - earlier, start + length)
            cache.keys[:, own], cache.values[:, own] = keys, values
            keys, values = cache.keys[:, seen].float(), cache.values[:, seen].float()
        mixed = _attend_in_order(groups, keys, values, scale, earlier, window)
    return mixed.flatten(-4, -3).transpose(-3, -2).flatten(-2)


def _attend_in_order(
    groups: Tensor, keys: Tensor, values: Tensor, scale: float, earlier: Index, window: int | None
) -> Tensor:
    """The queries are consecutive tokens, and their own keys follow `earlier` others."""
    length = groups.shape[-2]
    scores = groups @ keys.unsqueeze(-3).transpose(-2, -1) * scale
    if length != 1:
        places = Tensor.arange(earlier + length, device=groups.device)
        own = places[earlier:].unsqueeze(-1)
        is_seen = places <= own
        if window is not None:
            is_seen = is_seen & (places > own - window)
        scores = is_seen.where(scores, -math.inf)
    return scores.softmax(-1) @ values.unsqueeze(-3)
