"""Moving staged values from a GPU's shared memory into registers, where each thread reads only what it wrote itself.

That is so when, in every access, the thread's number gives the same bits of the address, and register copies the rest.
Several threads may own one element, as those that share a reduction do. Each of them then keeps a copy.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from treadle.ir.index import Index, substitute
from treadle.ir.opt import AxisType
from treadle.kernel.ir.counts import pieces
from treadle.kernel.ir.expression import Expr, Load, Reduce, Rewriter, Space, Storage, load, loads, lookups
from treadle.kernel.ir.footprints import on_arrays
from treadle.kernel.ir.stages import (
    THREADS,
    TILE,
    Axis,
    Kernel,
    Stage,
    Store,
    by_depth,
    expressions_of,
    of_type,
    volume,
)
from treadle.kernel.ir.words import unit_factors
from treadle.support.traversal import postorder
from treadle.targets.matrix_units import Layout

THREAD_BYTES, BLOCK_BYTES = 512, 128 << 10
"""What one buffer may take of a thread's registers, and of a block's: half of each."""

_Parts = tuple[int, ...]
"""For each thread of the block, the bits of an address that its number gives."""


def _counters(stage: Stage, block: int, layout: Layout | None) -> dict[Any, Any]:
    """The tile's counters, with threads down and copies across. A matrix unit's operand follows its `layout`."""
    threads = of_type(stage.axes, *THREADS)
    copies = [axis for axis in of_type(stage.axes, *TILE) if axis not in threads]
    if layout:
        copies = [*(axis for axis in copies if axis.name not in stage.covered), Axis("register", layout.elements)]
    numbers = np.arange(block)[:, None] // (block // volume(threads))
    counters: dict[Any, Any] = {axis.symbol: 0 for axis in stage.axes if axis.size == 1}
    for axes, points in ((threads, numbers), (copies, np.arange(volume(copies)))):
        counters |= zip((axis.symbol for axis in axes), np.unravel_index(points, [axis.size for axis in axes] or [1]))
    if layout and stage.unit:
        covered = stage.unit.counters(layout, numbers, counters[copies[-1].symbol])
        counters |= {axis.symbol: covered[axis.name] for axis in stage.axes if axis.name in covered}
    return counters


def _accesses(stage: Stage) -> Iterator[tuple[Load | Store, Layout | None]]:
    """Each access, and if a matrix unit makes it for an operand, that operand's layout."""
    if stage.unit is None or stage.reduction is None:
        yield from ((access, None) for access in stage.accesses)
        return
    outside = postorder(expressions_of(stage.stores), lambda expr: () if isinstance(expr, Reduce) else expr.operands)
    yield from ((each, None) for each in (*stage.stores, *outside) if isinstance(each, Load | Store))
    for factor, layout in zip(unit_factors(stage.reduction.term), stage.unit.layouts):
        yield from ((each, layout) for each in loads([factor]))


def _thread_parts(stage: Stage, access: Load | Store, layout: Layout | None, block: int) -> _Parts | None:
    """None, unless each address is a thread's part plus a constant of the register copy, with no bits in common."""
    threads = of_type(stage.axes, *THREADS)
    # A stage with fewer threads can be repeated by their neighbours, if its threads do not work together.
    if block % volume(threads) or (volume(threads) < block and stage.reduction) or lookups([access.address]):
        return None
    try:
        addresses = np.zeros((block, 1), np.int64) + on_arrays(access.address, _counters(stage, block, layout))
    except KeyError:  # The address depends on a loop's counter or a variable.
        return None
    parts, rest = addresses[:, :1] - addresses[0, 0], addresses[0]
    is_inside = parts.min() >= 0 and addresses.min() >= 0 and addresses.max() < access.storage.size
    if not is_inside or (addresses != parts + rest).any() or (rest & np.bitwise_or.reduce(parts)).any():
        return None
    writers = volume(axis for axis in threads if axis.type is not AxisType.GROUP_REDUCE)
    if isinstance(access, Store) and len(np.unique(parts)) != writers:
        return None
    return tuple(parts.ravel().tolist())


def _without_bits(address: Index, mask: int) -> Index:
    """`address` with the bits of `mask` taken out, and the others moved down to close the gaps."""
    kept: Index = 0
    place = 1
    for digit, run in itertools.groupby(reversed(f"{mask:b}")):
        span = 1 << len(list(run))
        if digit == "0":
            kept, place = kept + address % span * place, place * span
        address //= span
    return kept + address * place


def _in_registers(storage: Storage, mask: int) -> Storage:
    """One thread's share of `storage`, whose addresses lack the bits of `mask`."""
    span = 1 << mask.bit_length()
    size = (pieces(storage.size, span) * span) >> mask.bit_count()
    return Storage(storage.name, storage.dtype, size, Space.REGISTER)


def _owned(kernel: Kernel, block: int) -> dict[Storage, int]:
    """The buffers that can move, each with a mask of the bits that threads give."""
    seen: dict[Storage, set[_Parts | None]] = {each: set() for each in kernel.written if each.space is Space.LOCAL}
    for stage in kernel.stages:
        for access, layout in _accesses(stage):
            if access.storage in seen and None not in seen[access.storage]:
                seen[access.storage].add(_thread_parts(stage, access, layout, block))
    masks = {}
    for storage, (parts, *others) in seen.items():
        if parts is not None and not others:
            mask = int(np.bitwise_or.reduce(parts))
            if _in_registers(storage, mask).nbytes <= min(THREAD_BYTES, BLOCK_BYTES // block):
                masks[storage] = mask
    # Of threads that compute the same values, either all store them or only the first. So such a stage moves all its
    # buffers or none. A buffer that stays can hold back those of another stage, so the walk is repeated.
    for stage in kernel.stages * len(kernel.stages):
        is_repeated = volume(of_type(stage.axes, AxisType.LOCAL, AxisType.WARP)) < block
        if is_repeated and any(store.storage not in masks for store in stage.stores):
            for store in stage.stores:
                masks.pop(store.storage, None)
    return masks


def _moved(stage: Stage, masks: Mapping[Storage, int]) -> Stage:
    """`stage`, with each access to a buffer in `masks` going to the thread's own registers."""
    fixed = [axis for axis in stage.axes if axis.type in THREADS or axis.size == 1]

    def place(access: Load | Store, axes: list[Axis]) -> tuple[Storage, Index]:
        mask, address = masks[access.storage], substitute(access.address, {axis.symbol: 0 for axis in axes})
        return _in_registers(access.storage, mask), _without_bits(address, mask)

    def moving(axes: list[Axis], replaced: Mapping[Expr, Expr]) -> Rewriter:
        def move(expr: Expr) -> Expr:
            return load(*place(expr, axes), expr.guards) if isinstance(expr, Load) and expr.storage in masks else expr

        return Rewriter(change=move, replaced=replaced)

    replaced: dict[Expr, Expr] = {}
    if stage.unit and stage.reduction:  # The unit's own axes mean other threads in its operands than in its sums.
        uncovered = [axis for axis in fixed if axis.name not in stage.covered]
        replaced[stage.reduction] = moving(uncovered, {})(stage.reduction)
    stage = stage.rewritten(moving(fixed, replaced))
    stores = (Store(*place(each, fixed), each.value) if each.storage in masks else each for each in stage.stores)
    return replace(stage, stores=tuple(stores))


def _on_all_threads(stage: Stage, name: str, block: int) -> Stage:
    """Each of the stage's threads becomes several neighbours."""
    if (count := block // volume(of_type(stage.axes, *THREADS))) == 1:
        return stage
    replica = Axis(name, count, AxisType.LOCAL)
    stage = replace(stage, axes=by_depth([*stage.axes, replica]))
    if all(store.storage.space is Space.REGISTER for store in stage.stores):
        return stage
    return replace(stage.guarded(-replica.index, is_on_terms=False), is_only_padded=False)


def with_values_in_registers(kernel: Kernel) -> Kernel:
    """A custom kernel, which has a title, is left as it is: its author has said where each buffer lies."""
    block = max((volume(of_type(stage.axes, *THREADS)) for stage in kernel.stages), default=1)
    if block == 1 or kernel.title or not (masks := _owned(kernel, block)):
        return kernel
    stages = []
    for stage, name in zip(kernel.stages, kernel.fresh_names("replica")):
        if any(access.storage in masks for access in stage.accesses):
            stage = _on_all_threads(_moved(stage, masks), name, block)
        stages.append(stage)
    return kernel.with_stages(stages)
