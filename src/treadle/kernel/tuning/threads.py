"""Sharing one stage out among the threads of a GPU block, so that neighbouring threads touch neighbouring memory."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.ir.index import stride
from treadle.ir.opt import AxisType
from treadle.kernel.ir.counts import power_above
from treadle.kernel.ir.expression import Load, Space
from treadle.kernel.ir.stages import SERIAL, TILE, Axis, Kernel, Stage, Store, of_type, volume
from treadle.kernel.tuning.costs import likely_stride
from treadle.kernel.tuning.tuner import Tuner
from treadle.targets.target import WARP

BLOCK_THREADS = 256
BUSY_THREADS = 1024
"""Threads for each processor. With fewer, the latency of memory shows."""
MOST_UNROLLED = 16


def free_axes(kernel: Kernel, stage: Stage) -> list[Axis]:
    return [axis for axis in kernel.own_axes(stage) if axis.type not in TILE and not axis.ordered and axis.size > 1]


def by_stride(access: Load | Store, axes: Sequence[Axis]) -> list[Axis]:
    """The fastest first, and of equals the inner."""
    return sorted(axes, key=lambda axis: (abs(likely_stride(access.address, axis) or 1 << 62), -axes.index(axis)))


def _leading(stage: Stage) -> list[Load | Store]:
    """The accesses that matter most first: those of the terms, of tensors, and of the most elements."""
    accesses: Sequence[Load | Store] = stage.term_loads or stage.accesses
    return sorted(accesses, key=lambda each: (each.storage.space is not Space.GLOBAL, -each.storage.size))


def _lanes(stage: Stage, axis: Axis, threads: int, tuner: Tuner) -> int:
    """As many as make one widest access, where every tensor is contiguous along `axis` and threads are not short."""
    steps = {each: stride(each.address, axis.symbol) for each in _leading(stage)}
    tensors = [step for each, step in steps.items() if each.storage.space is Space.GLOBAL] or list(steps.values())
    widest = max((each.storage.dtype.itemsize for each, step in steps.items() if step), default=0)
    lanes = tuner.target.vector_bytes // widest if widest and {*tensors} <= {0, 1} else 1
    while lanes > 1 and (axis.extent % lanes != 0 or volume(free_axes(tuner.kernel, stage)) < lanes * threads):
        lanes //= 2
    return lanes


def spread(tuner: Tuner, place: int, threads: int = BLOCK_THREADS) -> None:
    stage = tuner.kernel.stages[place]
    if not (own := free_axes(tuner.kernel, stage)):
        return
    orders = [by_stride(access, own) for access in _leading(stage)[:2]]
    is_busy = volume(stage.output_axes) >= BUSY_THREADS * tuner.target.threads and len(tuner.kernel.stages) == 1

    def is_spread(axis: Axis) -> bool:
        """Threads share a reduction that runs along memory, or for which there are too few outputs."""
        return not stage.reduces(axis) or (axis.size >= WARP // 2 and (axis == orders[0][0] or not is_busy))

    order = list(filter(is_spread, dict.fromkeys([*(each[0] for each in orders), *orders[0]])))
    if not order:
        return
    # Where two accesses run along different axes, or few outputs share a block, both directions get threads.
    is_crossed = orders[0][0] != orders[-1][0] or (not stage.reduces(order[0]) and any(map(stage.reduces, order)))
    if is_crossed:
        order[1:] = sorted(order[1:], key=lambda axis: not stage.reduces(axis))
    pieces: list[str] = []
    for axis in order:
        size = axis.size
        if axis == order[0] and not is_crossed and (lanes := _lanes(stage, axis, min(threads, WARP), tuner)) > 1:
            tuner.split(axis.name, lanes, AxisType.VECTOR)
            size //= lanes
        amount = min(threads, WARP) if is_crossed and axis == order[0] else threads
        amount = min(amount, power_above(size) if stage.reduces(axis) or not isinstance(axis.extent, int) else size)
        if amount > 1:
            pieces += tuner.split(axis.name, amount, AxisType.GROUP_REDUCE if stage.reduces(axis) else AxisType.LOCAL)
            threads //= amount
    tuner.reorder(pieces[::-1])


def spread_unrolled(tuner: Tuner, place: int, threads: int) -> None:
    """What is left for each thread is unrolled, so that all its loads are under way at once."""
    spread(tuner, place, threads)
    stage = tuner.kernel.stages[place]
    rest = [axis for axis in of_type(tuner.kernel.own_axes(stage), *SERIAL) if not axis.ordered]
    if volume(rest) <= MOST_UNROLLED and all(isinstance(axis.extent, int) for axis in rest):
        for axis in rest:
            tuner.convert(axis.name, AxisType.UNROLL if stage.reduces(axis) else AxisType.UPCAST)
