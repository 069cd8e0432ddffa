"""Asking for memory ahead of time, where the hardware's own prefetcher falls behind."""

from __future__ import annotations

import math
from typing import NamedTuple

from treadle.ir.index import Index, flatten, high, low, stride, substitute
from treadle.ir.opt import AxisType
from treadle.kernel.expression import Space, Storage, cost, loads, lookups
from treadle.kernel.form import COPIES, THREADS, Kernel, Stage, expressions_of

LARGE_BYTES = 128 << 10
"""A smaller tensor is probably in a core's own cache."""
STREAM_DISTANCE_BYTES = 1024
"""What arrives from memory while one request is under way. It carries a stream across the edge of a page."""


class Prefetch(NamedTuple):
    """A hint. It has no effect on values, and its address may be anywhere."""

    storage: Storage
    address: Index


def _is_large(storage: Storage) -> bool:
    return storage.space is Space.GLOBAL and storage.size * storage.dtype.itemsize >= LARGE_BYTES


def _next_rows(kernel: Kernel, busiest: Stage) -> list[Prefetch]:
    """Stages take turns to wait for memory and to compute, so the busiest fetches what the next iteration touches."""
    shared = [axis for axis in busiest.axes if len(kernel.inside(axis)) > 1]
    own = busiest.axes[len(shared) :]
    if not shared or any(axis.type in COPIES for axis in own):
        return []
    place, count = (
        flatten([axis.index for axis in own], [axis.size for axis in own]),
        math.prod(axis.size for axis in own),
    )
    found = []
    for stage in kernel.stages:
        inner = stage.axes[len(shared) :]
        for access in (each for each in stage.accesses if _is_large(each.storage) and not lookups([each.address])):
            start = substitute(access.address, {axis.symbol: 0 for axis in inner})
            length = high(access.address - start) - low(access.address - start) + 1
            if (step := stride(start, shared[-1].symbol)) and count // 2 < length <= count:
                found.append(Prefetch(access.storage, start + step + place))
    return found


def _streams(stage: Stage) -> list[Prefetch]:
    """Operands of a sum that are read once, along the lanes."""
    lane, everything = stage.axes[-1], {axis.symbol for axis in stage.axes if axis.size > 1}
    return [
        Prefetch(each.storage, each.address + STREAM_DISTANCE_BYTES // each.dtype.itemsize)
        for each in loads([stage.total] if stage.total else [])
        if _is_large(each.storage) and everything <= each.symbols and stride(each.address, lane.symbol) == 1
        if stage.reduces(lane) and not lookups([each.address])
    ]


def prefetches(kernel: Kernel, stage: Stage) -> tuple[Prefetch, ...]:
    """What the innermost body of `stage` asks for."""
    if (
        not stage.axes
        or stage.axes[-1].type is not AxisType.VECTOR
        or any(axis.type in THREADS for axis in kernel.axes)
    ):
        return ()
    if len(kernel.stages) == 1:
        return tuple(_streams(stage))
    busiest = max(
        kernel.stages, key=lambda each: cost(expressions_of(each.stores)) * math.prod(axis.size for axis in each.axes)
    )
    return tuple(dict.fromkeys(_next_rows(kernel, stage))) if stage is busiest else ()
