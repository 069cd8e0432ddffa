"""Running a decoder step by step, with a cache of keys and values."""

import math
import operator
from collections.abc import Sequence
from typing import Any

from treadle import ArgumentError, DType, dtypes
from treadle.models.decoder import Decoder
from treadle.models.errors import PromptTooLongError
from treadle.models.pages import PAGE, pages_for
from treadle.models.runners import MAX_ROWS
from treadle.models.sampling import Logits
from treadle.models.scheduler import Request, Scheduler

DEFAULT_CONTEXT = 8192
"""The cache is reserved for a whole context, which at some models' full length would be tens of gigabytes."""
DEFAULT_CACHE_BYTES = 1 << 30
CACHE_DTYPES = {dtype.name: dtype for dtype in (dtypes.float32, dtypes.float16, dtypes.bfloat16)}


def choose_context(decoder: Decoder, context: int | None) -> int:
    if context is None:
        return min(decoder.max_context, DEFAULT_CONTEXT)
    if not 1 <= context <= decoder.max_context:
        raise ArgumentError(
            f"the model takes a context of 1 to {decoder.max_context} tokens ({decoder.context_limit}), got {context}."
        )
    return context


def _choose_dtype(cache_dtype: DType | str) -> DType:
    name = cache_dtype.name if isinstance(cache_dtype, DType) else cache_dtype
    if name not in CACHE_DTYPES:
        raise ArgumentError(f"cache_dtype must be one of {', '.join(CACHE_DTYPES)}, got {name!r}.")
    return CACHE_DTYPES[name]


def _page_bytes(decoder: Decoder, cache_dtype: DType | str) -> int:
    return 2 * PAGE * math.prod(decoder.cache_shape) * _choose_dtype(cache_dtype).itemsize


def choose_cache_bytes(decoder: Decoder, context: int, cache_bytes: int | None, cache_dtype: DType | str) -> int:
    """The budget in whole pages, of which one is the page table's spare."""
    page = _page_bytes(decoder, cache_dtype)
    least = (pages_for(context) + 1) * page
    if cache_bytes is None:
        full_batch = (MAX_ROWS * pages_for(context) + 1) * page
        cache_bytes = max(least, min(DEFAULT_CACHE_BYTES, full_batch))
    if not least <= cache_bytes < math.inf:
        raise ArgumentError(
            f"a context of {context} tokens needs a cache of {least:,} bytes, got {cache_bytes:,}. "
            f"Give --cache-mib {math.ceil(least / 2**20)} or cache_bytes={least}, or more, or lower the context."
        )
    return int(cache_bytes // page) * page


class Session:
    """Predicts what follows sequences of up to `context` tokens, and keeps their keys and values in `cache_bytes`.

    Threads may share a session: what they ask for is computed in batches.
    """

    def __init__(
        self,
        decoder: Decoder,
        context: int | None = None,
        cache_bytes: int | None = None,
        cache_dtype: DType | str = "float32",
    ) -> None:
        self.decoder, self.context = decoder, choose_context(decoder, context)
        self.cache_bytes = choose_cache_bytes(decoder, self.context, cache_bytes, cache_dtype)
        self.cache_dtype = _choose_dtype(cache_dtype)
        pages = self.cache_bytes // _page_bytes(decoder, cache_dtype)
        self.scheduler = Scheduler(decoder, self.context, self.cache_dtype, pages)

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts with an empty cache and no requests."""
        return {name: value for name, value in vars(self).items() if name != "scheduler"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        older_cache = ("_lock", "_cached", "_caches", "_device", "_position", "_step")
        vars(self).update({name: value for name, value in state.items() if name not in older_cache})
        cache_bytes, cache_dtype = state.get("cache_bytes"), state.get("cache_dtype", "float32")
        Session.__init__(self, self.decoder, self.context, cache_bytes, cache_dtype)

    @property
    def steps(self) -> int:
        """How often the decoder has run: once for each batch, and once for each piece of a prompt."""
        return self.scheduler.steps

    @property
    def tokens_run(self) -> int:
        """How many tokens have gone through the decoder, as opposed to being found in the cache."""
        return self.scheduler.tokens_run

    def reset(self) -> None:
        """Forgets the cached tokens. Call it after changing the weights."""
        self.scheduler.clear()

    def check_length(self, count: int) -> None:
        """Raises unless a prompt of `count` tokens fits the context."""
        if count == 0:
            raise ArgumentError("the prompt is empty.")
        if count > self.context:
            limit = self.decoder.max_context
            why = self.decoder.context_limit if self.context == limit else f"it can be raised to {limit}"
            raise PromptTooLongError(f"the prompt has {count} tokens, more than the context of {self.context} ({why}).")

    def next_logits(self, tokens: Sequence[int]) -> Logits:
        """The logits after the whole sequence `tokens`. A start that is in the cache is not run again."""
        try:
            request = _Prediction(list(map(operator.index, tokens)))
        except TypeError as error:
            raise ArgumentError(f"tokens must be a sequence of integers: {error}.") from None
        self.check_length(len(request.tokens))
        self.scheduler.serve([request])
        if request.error is not None:
            raise request.error
        return request.result


class _Prediction(Request):
    """A request for one row of logits."""

    def __init__(self, tokens: list[int]) -> None:
        super().__init__(tokens)
        self.is_streamed = True

    def accept(self, logits: Logits) -> None:
        self.result = logits
        self.is_done = True
