"""Laying temporaries out, so that those which are never live together share bytes."""

from __future__ import annotations

import bisect
from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

from treadle.ir.index import Index, high
from treadle.support.memory import aligned

Key = TypeVar("Key", bound=Hashable)

SMALL_BYTES = 16 << 10
"""A value that is never larger takes that much at a fixed offset, which costs less than a block of its own."""


def has_own_block(nbytes: Index) -> bool:
    return not isinstance(nbytes, int) and high(nbytes) > SMALL_BYTES


class Lifetime(NamedTuple):
    """The size of a temporary, and the numbers of the first and the last call that touch it."""

    nbytes: int
    first: int
    last: int


def lay_out(lifetimes: Mapping[Key, Lifetime]) -> tuple[dict[Key, int], int]:
    """An offset for each, and the size of the block. Each takes the tightest gap that is free when it starts."""
    offsets: dict[Key, int] = {}
    gaps: list[tuple[int, int]] = []
    top = 0
    # At one time, starts sort before ends, so a call's result never takes the bytes of its operand.
    events = [(each.first, False, key) for key, each in lifetimes.items()]
    events += [(each.last, True, key) for key, each in lifetimes.items()]
    for _, is_end, key in sorted(events, key=lambda event: event[:2]):
        nbytes = aligned(lifetimes[key].nbytes)
        if is_end:
            _release(gaps, offsets[key], offsets[key] + nbytes)
        else:
            offsets[key] = _take(gaps, nbytes, top)
            top = max(top, offsets[key] + nbytes)
    return offsets, top


def share_blocks(lifetimes: Mapping[Key, Lifetime]) -> list[list[Key]]:
    """For temporaries whose sizes vary, and so have no fixed offsets: which of them take turns in each block.

    Each takes the free block that is nearest to it in size.
    """
    blocks: list[list[Key]] = []
    sizes: list[int] = []
    for key, (nbytes, first, _) in sorted(lifetimes.items(), key=lambda item: item[1].first):
        free = [number for number, keys in enumerate(blocks) if lifetimes[keys[-1]].last < first]
        if not free:
            blocks.append([key])
            sizes.append(nbytes)
            continue
        nearest = min(free, key=lambda number: abs(sizes[number] - nbytes))
        blocks[nearest].append(key)
        sizes[nearest] = max(sizes[nearest], nbytes)
    return blocks


def _take(gaps: list[tuple[int, int]], nbytes: int, top: int) -> int:
    """Takes the tightest of `gaps`. If none is large enough, one at the `top` will do, since the block can grow."""
    if fitting := [(stop - start, start, stop) for start, stop in gaps if stop - start >= nbytes]:
        _, start, stop = min(fitting)
    elif gaps and gaps[-1][1] == top:
        start, stop = gaps[-1]
    else:
        return top
    gaps.remove((start, stop))
    if start + nbytes < stop:
        bisect.insort(gaps, (start + nbytes, stop))
    return start


def _release(gaps: list[tuple[int, int]], start: int, stop: int) -> None:
    """Adds a gap, merged with its neighbours."""
    place = bisect.bisect(gaps, (start, stop))
    if place < len(gaps) and gaps[place][0] == stop:
        stop = gaps.pop(place)[1]
    if place and gaps[place - 1][1] == start:
        place -= 1
        start = gaps.pop(place)[0]
    gaps.insert(place, (start, stop))
