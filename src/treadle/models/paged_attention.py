"""Internal: the positions and caches that a session gives a decoder, when its conversations share a pool of pages.

They support no arithmetic and no slicing. So a decoder that looks inside them fails when it is traced, and cannot
mistake a batch for one sequence. What all layers have in common is worked out once, which shortens tracing.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from treadle import Index, Tensor
from treadle.models.pages import PAGE

PANEL = 16
"""The columns of a panel: a cache line of float32. A product holds a panel's sums in registers, so it reads each
panel once from start to end, which is the order that the processor prefetches best."""


def page_shapes(head_size: int) -> tuple[tuple[int, int, int], tuple[int, int, int]]:
    """For one head, a page's keys and its values, each as (panels, rows, columns of a panel).

    Each is the right factor of its product: the keys are (head size, PAGE), and the values (PAGE, head size).
    """
    columns = math.gcd(head_size, PANEL)
    return (PAGE // PANEL, head_size, PANEL), (head_size // columns, PAGE, columns)


class Slots(NamedTuple):
    """Where some tokens are stored, among all the pages of one head. Each has a row for each token."""

    key_elements: Tensor
    value_rows: Tensor


def slots_of(pages: Tensor, positions: Tensor, head_size: int) -> Slots:
    """The slots of tokens at `positions` of their sequences, which fall in `pages`."""
    pages, places = pages.unsqueeze(1), positions.unsqueeze(1) % PAGE
    (key_panels, _, _), (value_panels, _, _) = page_shapes(head_size)
    key_rows = (pages * key_panels + places // PANEL) * head_size + Tensor.arange(head_size, device=pages.device)
    panels = pages * value_panels + Tensor.arange(value_panels, device=pages.device)
    return Slots(key_rows * PANEL + places % PANEL, panels * PAGE + places)


@dataclass(frozen=True, eq=False)
class PagedCache:
    """One layer's keys and values for every conversation, each (key heads, pages, *its shape from `page_shapes`)."""

    key_pages: Tensor
    value_pages: Tensor
    context: int
    """The most tokens that one conversation may have."""

    def write(self, slots: Slots, keys: Tensor, values: Tensor) -> None:
        """Stores (key heads, tokens, head size)."""
        dtype, panels = self.key_pages.dtype, self.value_pages.shape[2]
        self.key_pages.flatten(1)[:, slots.key_elements] = keys.cast(dtype)
        self.value_pages.flatten(1, 3)[:, slots.value_rows] = values.cast(dtype).unflatten(-1, (panels, -1))

    def read(self, pages: Tensor) -> tuple[Tensor, Tensor]:
        return self.key_pages[:, pages].float(), self.value_pages[:, pages].float()

    def copy_page(self, source: Index, target: Index, count: Index) -> None:
        """Gives one page the first `count` tokens of another, and zeros after them."""
        is_kept = Tensor.arange(PAGE, device=self.key_pages.device) < count
        self.key_pages[:, target] = is_kept.reshape(-1, 1, PANEL).where(self.key_pages[:, source], 0).contiguous()
        self.value_pages[:, target] = is_kept.unsqueeze(1).where(self.value_pages[:, source], 0).contiguous()


@dataclass(frozen=True, eq=False)
class Piece:
    """The position of consecutive tokens of one sequence."""

    start: Index
    slots: Slots
    pages: Tensor
    """The pages of the whole sequence, in order."""

    def read(self, cache: PagedCache, start: Index, count: Index) -> tuple[Tensor, Tensor]:
        """The keys and values of `count` positions from `start`, copied side by side, since many queries read each."""
        first, skipped = start // PAGE, start % PAGE
        keys, values = cache.read(self.pages[first : first + (skipped + count + PAGE - 1) // PAGE])
        keys = keys.permute(0, 3, 1, 2, 4).contiguous().flatten(2).transpose(1, 2)
        values = values.transpose(2, 3).contiguous().flatten(3).flatten(1, 2)
        return keys[:, skipped : skipped + count], values[:, skipped : skipped + count]


class _Reads(NamedTuple):
    """The pages that a layer reads, and the row that each belongs to."""

    pages: Tensor
    rows: Tensor
    is_seen: Tensor
    """(pages, 1, PAGE): whether the page's row attends to the token."""
    is_own: Tensor
    """(rows, pages, 1, 1): whether the page belongs to the row."""


@dataclass(frozen=True, eq=False)
class Batch:
    """The positions of tokens that each continue a sequence of their own, which is called a row."""

    positions: Tensor
    slots: Slots
    reads: Tensor
    """For each page of each row: the page, the row, and how far the row's position is past the page's first."""
    read_counts: dict[int, Index]
    """The rows' last pages come first in `reads`. For some windows, this says how many entries cover them."""
    _reads_by_window: dict[int | None, _Reads] = field(default_factory=dict)

    def _reads_within(self, window: int | None) -> _Reads:
        if window not in self._reads_by_window:
            wide_enough = [size for size in self.read_counts if window is not None and size >= window]
            count = self.read_counts[min(wide_enough, default=max(self.read_counts))]
            pages, rows, distances = (self.reads[:count, column] for column in range(3))
            ages = distances.reshape(-1, 1, 1) - Tensor.arange(PAGE, device=rows.device)
            is_seen = ages >= 0
            if window is not None:
                is_seen = is_seen & (ages < window)
            is_own = Tensor.arange(self.positions.shape[0], device=rows.device).unsqueeze(1) == rows
            self._reads_by_window[window] = _Reads(pages, rows, is_seen, is_own.reshape(-1, count, 1, 1))
        return self._reads_by_window[window]

    def attend(self, query: Tensor, cache: PagedCache, scale: float, window: int | None) -> Tensor:
        """From (key heads, queries for each, rows, size) to the same shape.

        The work is a list of pages, not a rectangle, so a short row costs little beside a long one.
        """
        pages, rows, is_seen, is_own = self._reads_within(window)
        keys, values = cache.read(pages)
        scores = _times_panels(query.transpose(1, 2)[:, rows], keys) * scale  # (key heads, pages, queries, PAGE)
        scores = is_seen.where(scores, -math.inf)

        # Rows are told apart by `where`, since a product with 0 would pass one row's NaN to the others.
        highest = is_own.where(scores.max(-1, keepdim=True).unsqueeze(1), -math.inf).max(2)
        weights = (scores - highest[:, rows]).exp().contiguous()
        totals = is_own.where(weights.sum(-1, keepdim=True).unsqueeze(1), 0).sum(2)
        mixed = is_own.where(_times_panels(weights, values).unsqueeze(1), 0).sum(2)
        return (mixed / totals).transpose(1, 2)


def _times_panels(left: Tensor, panels: Tensor) -> Tensor:
    """The product of (..., rows, terms) and a matrix that is stored as (..., panels, terms, columns of a panel)."""
    return (left.unsqueeze(-3) @ panels).contiguous().transpose(-3, -2).flatten(-2)
