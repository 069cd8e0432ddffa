"""What the decoder-only transformers share: causal attention over a cache, and the way from tokens to logits."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple, SupportsIndex

from treadle import Index, ShapeError, Size, Tensor, nn


class Cache(NamedTuple):
    """One layer's keys and values, each (key heads, context, head size)."""

    keys: Tensor
    values: Tensor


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
    """What `max_context` comes from."""

    @abstractmethod
    def hidden(self, tokens: Tensor, position: Index, caches: Sequence[Cache | None]) -> Tensor:
        """The input of `lm_head` for `tokens` (..., length). They start at `position`, and enter the caches there."""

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
        return self.lm_head(self.hidden(tokens, 0, [None] * self.cache_shape[0]))


def split_heads(x: Tensor, heads: int) -> Tensor:
    """(..., length, heads * size) to (..., heads, length, size)."""
    return x.unflatten(-1, (heads, -1)).transpose(-3, -2)


def keys_before(position: Index, window: int | None) -> Index:
    """How many earlier keys the token at `position` sees. A window counts the token itself."""
    if window is None:
        return position
    if isinstance(position, int | Size):
        return min(position, window - 1)
    if position.high < window:
        return position
    # A `Variable` cannot be compared, so the lesser of the two is found by division.
    is_past = 1 + (position - window) // (position.high + 1)
    # The remainder changes no value. It gives the compiler the bounds.
    return (position - is_past * (position + 1 - window)) % window


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    position: Index,
    cache: Cache | None,
    window: int | None = None,
) -> Tensor:
    """Causal attention from (..., heads, length, size) to (..., length, heads * size). Heads may share keys.

    With a sliding `window`, a token sees only that many keys, its own included, and no earlier key is read.
    """
    length, earlier = query.shape[-2], keys_before(position, window)
    if cache is not None:
        start, end = position - earlier, position + length
        cache.keys[:, position:end] = keys
        cache.values[:, position:end] = values
        keys, values = cache.keys[:, start:end], cache.values[:, start:end]
    groups = query.unflatten(-3, (keys.shape[-3], -1))
    scores = groups @ keys.unsqueeze(-3).transpose(-2, -1) * scale
    if length != 1:
        places = Tensor.arange(earlier + length, device=query.device)
        own = places[earlier:].unsqueeze(-1)
        is_seen = places <= own
        if window is not None:
            is_seen = is_seen & (places > own - window)
        scores = is_seen.where(scores, -math.inf)
    mixed = scores.softmax(-1) @ values.unsqueeze(-3)
    return mixed.flatten(-4, -3).transpose(-3, -2).flatten(-2)
