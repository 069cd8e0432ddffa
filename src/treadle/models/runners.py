"""Internal: a decoder's compiled programs, and the cache that they fill."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

import treadle as td
from treadle import DType, Index, Tensor, Variable
from treadle.models.decoder import Cache, Decoder, Position
from treadle.models.paged_attention import Batch, PagedCache, Piece, page_shapes, slots_of
from treadle.models.pages import PAGE, PageTable, Prefix, pages_for, shared_length
from treadle.models.sampling import Logits

MAX_ROWS = 16
"""The most sequences in a batch. A class of sizes ends here, so one program serves every batch of two or more."""


class NeedsPlainCacheError(Exception):
    """The decoder does more with its position or its caches than to hand them on."""


def weights_device(decoder: Decoder) -> str | tuple[str, ...]:
    """Asked for every token, so it avoids `weight`, which would build the decoding of a quantised one."""
    return td.nn.state.get_parameters(decoder.lm_head)[0].device


class Runner(ABC):
    """One thread at a time may use it. Each `feed` or `decode` takes its prefixes from a new call of `admit`."""

    def __init__(self, decoder: Decoder, context: int, dtype: DType) -> None:
        self.decoder, self.context, self.device = decoder, context, weights_device(decoder)
        self._dtype = dtype
        self._position = Variable("position", 0, context - 1)

    @abstractmethod
    def admit(self, sequences: Sequence[list[int]]) -> list[Prefix]:
        """What is cached of the first sequences: at least one, and as many as can run together."""

    @abstractmethod
    def feed(self, prefix: Prefix, count: int) -> Logits:
        """Runs the next `count` tokens of a sequence, and gives the logits after them."""

    @abstractmethod
    def decode(self, prefixes: Sequence[Prefix]) -> Logits:
        """Runs the one token that each sequence is missing, and gives a row of logits for each."""

    @abstractmethod
    def clear(self) -> None:
        """Forgets the cached tokens."""

    def _context_of(self, tokens: list[int]) -> int:
        """The `context` of the caches that the decoder is given for a sequence."""
        short = self.decoder.short_context
        return min(short, self.context) if short is not None and len(tokens) <= short else self.context

    def _reserve(self, *shape: int) -> Tensor:
        """Zeros of `shape` for each key head. They lie beside the weights, and are split by head if the keys are."""
        zeros = td.reserve(self.decoder.cache_shape[1], *shape, dtype=self._dtype, device=self.device)
        return zeros.shard(self.device, 0) if isinstance(self.device, tuple) and self.decoder.splits_keys() else zeros

    def _integers(self, values: object) -> Tensor:
        return Tensor(np.asarray(values, np.int32), self.device)


class PagedRunner(Runner):
    """Keeps any number of sequences in `pages` pages, and decodes them together."""

    def __init__(self, decoder: Decoder, context: int, dtype: DType, pages: int) -> None:
        super().__init__(decoder, context, dtype)
        self._table, self._pages = PageTable(pages, decoder.short_context), pages
        layers, _, size = decoder.cache_shape
        keys, values = page_shapes(size)
        self.caches = [
            PagedCache(self._reserve(pages, *keys), self._reserve(pages, *values), context) for _ in range(layers)
        ]
        # A layer with a sliding window reads as far back as the first of these that is wide enough.
        windows = [PAGE << doublings for doublings in range(1 + (pages_for(context) - 1).bit_length())]
        self._read_counts = {window: Variable(f"pages_within_{window}", 1, pages) for window in windows}

    def admit(self, sequences: Sequence[list[int]]) -> list[Prefix]:
        return self._table.admit(sequences[:MAX_ROWS])

    def clear(self) -> None:
        self._table.clear()

    def feed(self, prefix: Prefix, count: int) -> Logits:
        self._table.open(prefix, count, self._copy_page)
        pages = np.zeros(pages_for(self.context), np.int32)
        pages[: len(prefix.pages)] = [page.number for page in prefix.pages]
        tokens = self._integers(prefix.tokens[prefix.cached : prefix.cached + count])
        position, context = self._position.bind(prefix.cached), self._context_of(prefix.tokens)
        logits = self._feed(tokens, position, self._integers(pages), context).numpy()
        self._commit(prefix, count, logits)
        return logits

    def decode(self, prefixes: Sequence[Prefix]) -> Logits:
        contexts = [self._context_of(prefix.tokens) for prefix in prefixes]
        if len(set(contexts)) > 1:  # Short and long sequences have programs of their own.
            found: dict[Prefix, Logits] = {}
            for context in sorted(set(contexts)):
                alike = [prefix for prefix, own in zip(prefixes, contexts) if own == context]
                found.update(zip(alike, self.decode(alike)))
            return np.stack([found[prefix] for prefix in prefixes])
        for prefix in prefixes:
            self._table.open(prefix, 1, self._copy_page)
        rows = [(each.tokens[-1], each.cached, each.pages[-1].number) for each in prefixes]
        logits = self._decode(self._integers(rows), *self._reads(prefixes), contexts[0]).numpy()
        for prefix, row in zip(prefixes, logits):
            self._commit(prefix, 1, row)
        return logits

    def _reads(self, prefixes: Sequence[Prefix]) -> tuple[Tensor, dict[int, Index]]:
        """The `reads` and the `read_counts` of a `Batch`."""
        entries = [
            (page.number, row, prefix.cached - place * PAGE)
            for row, prefix in enumerate(prefixes)
            for place, page in enumerate(prefix.pages)
        ]
        entries.sort(key=lambda entry: entry[2])
        reads = np.zeros((self._pages, 3), np.int32)  # Of a fixed size, which has one class.
        reads[: len(entries)] = entries
        distances = reads[: len(entries), 2]
        counts: dict[int, Index] = {
            window: count.bind(int(distances.searchsorted(window + PAGE - 1)))
            for window, count in self._read_counts.items()
        }
        return self._integers(reads), counts

    def _commit(self, prefix: Prefix, count: int, logits: Logits) -> None:
        # A NaN spreads to the earlier tokens that ran with it, which other sequences might share.
        if not is_ruined(logits):
            self._table.commit(prefix, count)

    def _hidden(self, tokens: Tensor, position: Position, context: int) -> Tensor:
        caches = [replace(cache, context=context) for cache in self.caches]
        try:
            return self.decoder.hidden(tokens, position, caches)
        except (TypeError, AttributeError, IndexError, td.TreadleError) as error:
            raise NeedsPlainCacheError from error

    @td.jit(dynamic=True)
    @td.no_grad()
    def _feed(self, tokens: Tensor, position: Index, pages: Tensor, context: int) -> Tensor:
        positions = Tensor.arange(tokens.shape[0], device=self.device) + position
        slots = slots_of(pages[positions // PAGE], positions, self.decoder.cache_shape[2])
        return self.decoder.lm_head(self._hidden(tokens, Piece(position, slots, pages), context)[-1])

    @td.jit(dynamic=True)
    @td.no_grad()
    def _decode(self, rows: Tensor, reads: Tensor, read_counts: dict[int, Index], context: int) -> Tensor:
        tokens, positions, last_pages = (rows[:, column] for column in range(3))
        slots = slots_of(last_pages, positions, self.decoder.cache_shape[2])
        batch = Batch(positions, slots, reads.reshape(self._pages, 3), read_counts)
        return self.decoder.lm_head(self._hidden(tokens, batch, context))

    def _copy_page(self, source: int, target: int, count: int) -> None:
        page = Variable("page", 0, self._pages - 1)
        self._copy(page.bind(source), page.bind(target), Variable("count", 0, PAGE).bind(count))

    @td.jit
    @td.no_grad()
    def _copy(self, source: Index, target: Index, count: Index) -> None:
        for cache in self.caches:
            cache.copy_page(source, target, count)


class PlainRunner(Runner):
    """Keeps one sequence, at its own positions. It is for a decoder that computes with those, or slices its caches."""

    def __init__(self, decoder: Decoder, context: int, dtype: DType) -> None:
        super().__init__(decoder, context, dtype)
        layers, _, size = decoder.cache_shape
        self.caches = [Cache(self._reserve(context, size), self._reserve(context, size)) for _ in range(layers)]
        self._cached: list[int] = []
        self._cached_context = context

    def admit(self, sequences: Sequence[list[int]]) -> list[Prefix]:
        if self._context_of(sequences[0]) != self._cached_context:
            self._cached, self._cached_context = [], self._context_of(sequences[0])
        return [Prefix(sequences[0], shared_length(self._cached, sequences[0][:-1]))]

    def clear(self) -> None:
        self._cached.clear()

    def feed(self, prefix: Prefix, count: int) -> Logits:
        del self._cached[prefix.cached :]
        tokens = prefix.tokens[prefix.cached : prefix.cached + count]
        logits = self._feed(self._integers(tokens), self._position.bind(prefix.cached), self._cached_context).numpy()
        if not is_ruined(logits):
            self._cached += tokens
        return logits

    def decode(self, prefixes: Sequence[Prefix]) -> Logits:
        (prefix,) = prefixes
        return self.feed(prefix, 1)[None]

    @td.jit(dynamic=True)
    @td.no_grad()
    def _feed(self, tokens: Tensor, position: Index, context: int) -> Tensor:
        caches = self.caches
        if context < self.context:
            caches = [Cache(keys[:, :context], values[:, :context]) for keys, values in caches]
        return self.decoder.lm_head(self.decoder.hidden(tokens, position, caches)[-1])


def is_ruined(logits: Logits) -> bool:
    """Whether a NaN has reached the hidden state, and so every logit."""
    return bool(np.isnan(logits).all())
