"""Laying temporaries out in one block, so that those which are never live together share bytes."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

from treadle.support.memory import aligned

Key = TypeVar("Key", bound=Hashable)


class Lifetime(NamedTuple):
    nbytes: int
    first: int
    last: int


def lay_out(lifetimes: Mapping[Key, Lifetime]) -> tuple[dict[Key, int], int]:
    """An offset for each, and the size of the block. Each takes the tightest gap that is free when it starts."""
    offsets: dict[Key, int] = {}
    gaps: list[tuple[int, int]] = []
    top = 0
    events: dict[tuple[int, bool], list[Key]] = defaultdict(list)
    for key, lifetime in lifetimes.items():
        events[lifetime.first, False].append(key)
        events[lifetime.last, True].append(key)
    for (_, is_end), keys in sorted(events.items(), key=lambda event: event[0]):
        for key in keys:
            nbytes = aligned(lifetimes[key].nbytes)
            if is_end:
                _release(gaps, offsets[key], offsets[key] + nbytes)
                continue
            fitting = [gap for gap in gaps if gap[1] - gap[0] >= nbytes] or [gap for gap in gaps[-1:] if gap[1] == top]
            start, stop = min(fitting, key=lambda gap: gap[1] - gap[0], default=(top, top))
            if fitting:
                place = gaps.index((start, stop))
                gaps[place : place + 1] = [(start + nbytes, stop)] if start + nbytes < stop else []
            offsets[key], top = start, max(top, start + nbytes)
    return offsets, top


def _release(gaps: list[tuple[int, int]], start: int, stop: int) -> None:
    place = bisect.bisect(gaps, (start, stop))
    if place < len(gaps) and gaps[place][0] == stop:
        stop = gaps.pop(place)[1]
    if place and gaps[place - 1][1] == start:
        place -= 1
        start = gaps.pop(place)[0]
    gaps.insert(place, (start, stop))
