"""Asking for memory ahead of time, where the hardware's own prefetcher falls behind."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from treadle.ir.index import Index, flatten, stride
from treadle.ir.opt import AxisType
from treadle.kernel.ir.expression import Rewriter, Space, Storage, load, loads, lookups, open_guards
from treadle.kernel.ir.stages import THREADS, TILE, Axis, Kernel, Stage, Store

LARGE_BYTES = 128 << 10
"""A smaller tensor is probably in a core's own cache."""
STREAM_DISTANCE_BYTES = 1024
"""What arrives from memory while one request is under way. It carries a stream across the edge of a page."""


class Prefetch(NamedTuple):
    """A hint. It has no effect on values, and its address may be anywhere."""

    storage: Storage
    address: Index
    is_soon: bool = True
    """It is wanted in the first cache, not just the second."""


def is_large(storage: Storage) -> bool:
    return storage.space is Space.GLOBAL and storage.size * storage.dtype.itemsize >= LARGE_BYTES


def _streams(stage: Stage) -> list[Prefetch]:
    """Operands of a sum that are read once, along the lanes."""
    lane, everything = stage.axes[-1], {axis.symbol for axis in stage.axes if axis.size > 1}
    return [
        Prefetch(each.storage, each.address + STREAM_DISTANCE_BYTES // each.dtype.itemsize)
        for each in loads([stage.reduction] if stage.reduction else [])
        if is_large(each.storage) and everything <= each.symbols and stride(each.address, lane.symbol) == 1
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
    return tuple(_streams(stage)) if len(kernel.stages) == 1 else ()


def _fetched_ahead(kernel: Kernel, stage: Stage) -> Axis | None:
    """The reduction loop in each iteration of which a block's threads copy one tile from tensors to shared memory."""
    loops = [axis for axis in stage.axes if axis.type not in TILE]
    is_copy = stage.reduction is None and len(stage.stores) == 1 and stage.stores[0].storage.space is Space.LOCAL
    if not (is_copy and loops and any(axis.type in THREADS for axis in stage.axes)):
        return None
    is_shared = loops[-1].type is AxisType.REDUCE and len(kernel.inside(loops[-1])) > 1
    return (
        loops[-1]
        if is_shared and loops[-1].size > 1 and {each.storage for each in stage.loads} <= {*kernel.operands}
        else None
    )


def double_buffered(kernel: Kernel) -> Kernel:
    """Each tile is read into registers an iteration early, so that it arrives while the one before is being used."""
    for number, stage in enumerate(kernel.stages):
        if (axis := _fetched_ahead(kernel, stage)) is None:
            continue
        (storage, address, value), depth = stage.stores[0], stage.axes.index(axis)
        tile = stage.axes[depth + 1 :]
        own = [each for each in tile if each.type not in THREADS]
        held = Storage(f"ahead{number}", value.dtype, math.prod(each.size for each in own), Space.PRIVATE)
        place = flatten([each.index for each in own], [each.size for each in own])
        fetching = replace(stage, stores=(Store(held, place, value),))
        first = _moved(fetching, axis, 0, stage.axes[:depth], "first")
        later = _moved(fetching, axis, axis.index + 1, stage.axes[: depth + 1], "next")
        stages, inside = list(kernel.stages), kernel.inside(axis)
        start, position = stages.index(inside[0]), stages.index(stage)
        stages[position : position + 1] = [replace(stage, stores=(Store(storage, address, load(held, place)),)), later]
        kernel = kernel.with_stages([*stages[:start], first, *stages[start:]])
    return kernel


def _moved(stage: Stage, axis: Axis, step: Index, loops: Sequence[Axis], suffix: str) -> Stage:
    """`stage` as it is at `step` of `axis`, if there is such a step, inside `loops` and with a tile of its own."""
    tile = {each: replace(each, name=f"{each.name}_{suffix}") for each in stage.axes if each.type in TILE}
    moved = stage.rewritten(Rewriter({axis.symbol: step} | {old.symbol: new.index for old, new in tile.items()}))
    return replace(moved, axes=(*loops, *tile.values()), guards=open_guards([*moved.guards, axis.extent - 1 - step]))
