"""Internal: which page of the cache holds which tokens.

The pages form a tree. A path from its root spells a sequence, so conversations that start alike share their first
pages. Nothing counts references, and a page is outside the tree while it is written. So an error or a Ctrl-C at any
line costs at most a few cached tokens.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

PAGE = 64
"""The tokens in a page. Attention reads whole pages: smaller ones waste less, and larger ones stream faster."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


@dataclass(eq=False)
class Page:
    """The keys and values of some tokens, followed by zeros. Only a full page has children."""

    number: int
    parent: "Page | None" = None
    tokens: tuple[int, ...] = ()
    children: dict[tuple[int, ...], "Page"] = field(default_factory=dict)
    last_used: int = 0

    @property
    def is_in_tree(self) -> bool:
        return self.parent is not None and self.parent.children.get(self.tokens) is self

    def leave_tree(self) -> None:
        if self.parent is not None and self.is_in_tree:
            del self.parent.children[self.tokens]


@dataclass(eq=False)
class Prefix:
    """A sequence, whose first `cached` tokens are in `pages`. The last token is always run again, for its logits."""

    tokens: list[int]
    cached: int
    pages: list[Page] = field(default_factory=list)

    @property
    def missing(self) -> int:
        return len(self.tokens) - self.cached


CopyPage = Callable[[int, int, int], None]
"""`copy(source, target, count)` gives one page the first `count` tokens of another, and zeros after them."""


class PageTable:
    """Shares out `capacity` pages, which start as zeros. One is a spare, for copying a page that is partly shared."""

    def __init__(self, capacity: int, short_context: int | None = None) -> None:
        self._capacity, self._short_context = capacity, short_context
        self._root, self._long_root = Page(-1), Page(-1)
        self._pages: list[Page] = []
        """The pages that have been written, by number."""
        self._admitted: list[Prefix] = []
        self._clock = 0

    def clear(self) -> None:
        self._root, self._long_root, self._admitted = Page(-1), Page(-1), []
        self._pages = [Page(page.number) for page in self._pages]

    def admit(self, sequences: Sequence[list[int]]) -> list[Prefix]:
        """What is cached of the first sequences, as many as fit together. Their pages are safe until the next call."""
        self._clock += 1
        totals = itertools.accumulate(pages_for(len(tokens)) for tokens in sequences)
        self._admitted = [self._find(tokens) for tokens, total in zip(sequences, totals) if total < self._capacity]
        return self._admitted

    def _root_of(self, tokens: list[int]) -> Page:
        """Sequences beyond a decoder's `short_context` have other keys, and so a tree of their own."""
        is_long = self._short_context is not None and len(tokens) > self._short_context
        return self._long_root if is_long else self._root

    def _find(self, tokens: list[int]) -> Prefix:
        prefix, parent = Prefix(tokens, 0), self._root_of(tokens)
        while prefix.cached == PAGE * len(prefix.pages) and prefix.missing > 1:
            wanted = tuple(tokens[prefix.cached : min(prefix.cached + PAGE, len(tokens) - 1)])
            page, count = _closest_child(parent, wanted)
            if count == 0:
                break
            page.last_used = self._clock
            prefix.pages.append(page)
            prefix.cached += count
            parent = page
        return prefix

    def open(self, prefix: Prefix, count: int, copy: CopyPage) -> None:
        """Gives `prefix` pages of its own, outside the tree, for its next `count` tokens."""
        if used := prefix.cached % PAGE:
            last = prefix.pages[-1]
            if last.is_in_tree and len(last.tokens) == used:
                last.leave_tree()
            else:  # Another sequence goes on differently within this page, or is about to.
                prefix.pages[-1] = self._allocate()
                copy(last.number, prefix.pages[-1].number, used)
        while len(prefix.pages) < pages_for(prefix.cached + count):
            written = len(self._pages)
            page = self._allocate()
            prefix.pages.append(page)
            if page.number < written:
                # A used page is zeroed, since an attention weight of 0 would not hide a NaN that was left in it.
                copy(page.number, page.number, 0)

    def _allocate(self) -> Page:
        """A page that holds nothing, or else an untouched one, or else the least recently used leaf."""
        held = {page for prefix in self._admitted for page in prefix.pages}
        leaves = [page for page in self._pages if not page.children and page not in held]
        for page in leaves:
            if not page.is_in_tree:
                return page
        if len(self._pages) < self._capacity:
            self._pages.append(Page(len(self._pages)))
            return self._pages[-1]
        oldest = min(leaves, key=lambda page: page.last_used)
        oldest.leave_tree()
        return oldest

    def commit(self, prefix: Prefix, count: int) -> None:
        """Enters the pages that were opened, now that `count` more tokens have been written to them."""
        first, end = prefix.cached // PAGE, prefix.cached + count
        parent = prefix.pages[first - 1] if first else self._root_of(prefix.tokens)
        for start, page in zip(range(first * PAGE, end, PAGE), prefix.pages[first:]):
            page.parent, page.tokens = parent, tuple(prefix.tokens[start : min(start + PAGE, end)])
            # If the tree has a page with these tokens already, that one serves, and this one is free again.
            parent = parent.children.setdefault(page.tokens, page)
            parent.last_used = self._clock


def _closest_child(parent: Page, wanted: tuple[int, ...]) -> tuple[Page, int]:
    """The child whose start agrees longest with `wanted`, and for how many tokens."""
    if wanted in parent.children:
        return parent.children[wanted], len(wanted)
    closest, longest = parent, 0
    for tokens, child in parent.children.items():
        count = shared_length(tokens, wanted)
        # Of equals, one that ends there can be continued without a copy.
        if count > longest or count == longest == len(tokens):
            closest, longest = child, count
    return closest, longest


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """For how many tokens two sequences start alike."""
    differences = (place for place, (one, other) in enumerate(zip(first, second)) if one != other)
    return next(differences, min(len(first), len(second)))
