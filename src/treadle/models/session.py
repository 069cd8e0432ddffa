"""Running a decoder step by step, with a cache of keys and values."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import treadle as td
from treadle import ArgumentError, Index, Tensor, Variable
from treadle.models.decoder import Cache, Decoder

CHUNK = 256
"""A prompt goes in at most this many tokens at a time: enough to amortise reading the weights, with bounded scratch."""
DEFAULT_CONTEXT = 8192
"""The cache is reserved for the whole context, which at some models' full length would be tens of gigabytes."""


def choose_context(decoder: Decoder, context: int | None) -> int:
    if context is None:
        return min(decoder.max_context, DEFAULT_CONTEXT)
    if not 1 <= context <= decoder.max_context:
        raise ArgumentError(
            f"the model takes a context of 1 to {decoder.max_context} tokens ({decoder.context_limit}), got {context}."
        )
    return context


class Session:
    """Predicts what follows a sequence of up to `context` tokens.

    A program is compiled for a single token, and one for each class of lengths that a chunk of a prompt has.
    Threads may share a session: their calls take turns.
    """

    def __init__(self, decoder: Decoder, context: int | None = None) -> None:
        self.decoder, self.context = decoder, choose_context(decoder, context)
        self._lock = threading.RLock()
        self._cached: list[int] = []
        self._make_caches()
        self._position = Variable("position", 0, self.context - 1)

    def __getstate__(self) -> dict[str, Any]:
        """A lock cannot be copied, so a copy makes its own."""
        return vars(self) | {"_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    def _weights_device(self) -> str | tuple[str, ...]:
        """Asked for every token, so it avoids `weight`, which would build the decoding of a quantised one."""
        return td.nn.state.get_parameters(self.decoder.lm_head)[0].device

    def _make_caches(self) -> None:
        """The caches lie beside the weights, and are split by head if the keys are."""
        self._device = device = self._weights_device()
        layers, heads, head_size = self.decoder.cache_shape

        def empty() -> Tensor:
            cache = td.reserve(heads, self.context, head_size, device=device)
            return cache.shard(device, 0) if isinstance(device, tuple) and self.decoder.splits_keys() else cache

        self._caches = [Cache(empty(), empty()) for _ in range(layers)]

    def reset(self) -> None:
        """Forgets the cached tokens. Call it after changing the weights."""
        with self._lock:
            self._cached.clear()

    def check_length(self, count: int) -> None:
        """Raises unless a prompt of `count` tokens fits the context."""
        if count == 0:
            raise ArgumentError("the prompt is empty.")
        if count > self.context:
            limit = self.decoder.max_context
            why = self.decoder.context_limit if self.context == limit else f"it can be raised to {limit}"
            raise ArgumentError(f"the prompt has {count} tokens, more than the context of {self.context} ({why}).")

    def next_logits(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """The logits after the whole sequence `tokens`. The start that it shares with the last one is not run again."""
        tokens = list(tokens)
        self.check_length(len(tokens))
        # The lock is held for one call only: each names its whole sequence, so a paused generation holds nothing.
        with self._lock:
            return self._run(tokens)

    def _run(self, tokens: list[int]) -> NDArray[np.float32]:
        if self._device != self._weights_device():
            self._make_caches()
            self.reset()
            self._step.reset()  # type: ignore[attr-defined]
        del self._cached[len(tokens) - 1 :]  # The last token always runs, since logits are not kept.
        if self._cached != tokens[: len(self._cached)]:
            first_difference = next(place for place, token in enumerate(self._cached) if token != tokens[place])
            del self._cached[first_difference:]
        for position in range(len(self._cached), len(tokens), CHUNK):
            chunk = tokens[position : position + CHUNK]
            logits = self._step(Tensor(chunk, self._device), self._position.bind(position)).numpy()
            self._cached += chunk
        return logits

    @td.jit(dynamic=True)
    @td.no_grad()
    def _step(self, tokens: Tensor, position: Index) -> Tensor:
        return self.decoder.lm_head(self.decoder.hidden(tokens, position, self._caches)[-1])
