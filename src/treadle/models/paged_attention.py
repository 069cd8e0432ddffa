"""Internal: the positions and caches that a session gives a decoder, when its conversations share a pool of pages.

They support no arithmetic and no slicing. So a decoder that looks inside them fails when it is traced, and cannot
mistake a batch for one sequence.
"""

import math
from dataclasses import dataclass

from treadle import Index, Tensor
from treadle.models.pages import PAGE


@dataclass(frozen=True, eq=False)
class PagedCache:
    """One layer's keys and values for every conversation, each (key heads, slots, head size). A slot holds a token."""

    key_pool: Tensor
    value_pool: Tensor
    context: int
    """The most tokens that one conversation may have."""

    def write(self, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        self.key_pool[:, slots] = keys
        self.value_pool[:, slots] = values

    def read(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        return self.key_pool[:, slots].contiguous(), self.value_pool[:, slots].contiguous()

    def read_pages(self, pages: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and the values, each (key heads, pages, PAGE, head size)."""
        return self.key_pool.unflatten(1, (-1, PAGE))[:, pages], self.value_pool.unflatten(1, (-1, PAGE))[:, pages]


@dataclass(frozen=True, eq=False)
class Piece:
    """The position of consecutive tokens of one sequence."""

    start: Index
    slots: Tensor
    """The slot of each position, from 0 on."""


@dataclass(frozen=True, eq=False)
class Batch:
    """The positions of tokens that each continue a sequence of their own, which is called a row."""

    positions: Tensor
    slots: Tensor
    reads: Tensor
    """For each page of each row: the page, the row, and how far the row's position is past the page's first."""
    read_counts: dict[int, Index]
    """The rows' last pages come first in `reads`. For some windows, this says how many entries cover them."""

    def attend(self, query: Tensor, cache: PagedCache, scale: float, window: int | None) -> Tensor:
        """From (key heads, queries for each, rows, size) to the same shape.

        The work is a list of pages, not a rectangle, so a short row costs little beside a long one.
        """
        wide_enough = [size for size in self.read_counts if window is not None and size >= window]
        count = self.read_counts[min(wide_enough, default=max(self.read_counts))]
        pages, rows, distances = (self.reads[:count, column] for column in range(3))
        keys, values = cache.read_pages(pages)

        ages = distances.reshape(-1, 1, 1) - Tensor.arange(PAGE, device=query.device)
        is_seen = ages >= 0
        if window is not None:
            is_seen = is_seen & (ages < window)
        scores = query.transpose(1, 2)[:, rows] @ keys.transpose(-2, -1) * scale  # (key heads, pages, queries, PAGE)
        scores = is_seen.where(scores, -math.inf)

        # Rows are told apart by `where`, since a product with 0 would pass one row's NaN to the others.
        is_own = (Tensor.arange(query.shape[2], device=query.device).unsqueeze(1) == rows).reshape(-1, count, 1, 1)
        highest = is_own.where(scores.max(-1, keepdim=True).unsqueeze(1), -math.inf).max(2)
        weights = (scores - highest[:, rows]).exp()
        totals = is_own.where(weights.sum(-1, keepdim=True).unsqueeze(1), 0).sum(2)
        mixed = is_own.where((weights @ values).unsqueeze(1), 0).sum(2)
        return (mixed / totals).transpose(1, 2)
