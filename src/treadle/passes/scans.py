"""Dividing a scan into blocks, so that it has work for every lane and core.

Each block starts from the total of those before it. Those totals are a shorter scan, which is divided in turn. Sizes
alone decide the blocks, so a result does not depend on the number of threads.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from treadle.analysis.policy import Policy
from treadle.ir.dtype import DType, dtypes
from treadle.ir.index import ceil_divide, high, likely, product
from treadle.ir.node import Node, with_size
from treadle.ir.ops import BlockedScan, Op, Reduction, Span, Window, identity_of
from treadle.passes.rewriting import mapped_where, split_axis
from treadle.targets.target import Target

CPU_BLOCK = 1040
"""Elements: enough for the prefetcher. Blocks a multiple of a page apart would compete for the same cache sets."""
FEWEST_BLOCKS = 8
"""With fewer, the pass that finds their totals costs more than the lanes save."""
ENOUGH_CHAINS = 64
"""A scan with this many independent runs of memory keeps the cores busy as it is."""
LINE_BYTES = 64
GPU_BLOCK = 8
"""Every thread reads its whole block, from the cache. Longer blocks cost more reads, and shorter ones more kernels."""


def running_type(combine: Op, dtype: DType, target: Target) -> DType:
    """What a chain of `dtype` is carried in.

    On a CPU a chain is long. Compensated sums in float32 take more time than float64, and lose more.
    """
    is_rounded = dtype.is_float and combine in (Op.ADD, Op.MUL)
    return dtypes.float64 if is_rounded and not target.has_work_groups else dtype


def _block_totals(x: Node, combine: Op, axis: int, length: int) -> Node:
    """The totals of the whole blocks. A shorter last one needs none, since no block starts after it."""
    count = x.shape[axis] // length
    blocks = split_axis(x.slice(axis, Span(0, count * length)), axis, count, length)
    return blocks.reduce(combine, [axis + 1]).reshape(with_size(x.shape, axis, count))


def _in_chains(x: Node, combine: Op, axis: int, target: Target) -> Node:
    """For a CPU: each lane walks along a block of its own."""
    lines = math.ceil(likely(product(x.shape[axis + 1 :])) * x.dtype.itemsize / LINE_BYTES)
    chains = likely(product(x.shape[:axis])) * lines
    if chains >= ENOUGH_CHAINS or likely(x.shape[axis]) < FEWEST_BLOCKS * CPU_BLOCK:
        return x.apply(Op.PREFIX, arg=Reduction(combine, (axis,)))
    totals = _block_totals(x.cast(running_type(combine, x.dtype, target)), combine, axis, CPU_BLOCK)
    starts = _in_chains(totals, combine, axis, target).pad(axis, 1, 0, identity_of(combine, totals.dtype).value)
    return x.apply(Op.BLOCK_PREFIX, starts, arg=BlockedScan(combine, (axis,), CPU_BLOCK))


def _up_to_each(x: Node, combine: Op, axis: int) -> Node:
    """The scan along a short axis: each element is the total of a window that ends at it."""
    taps = high(x.shape[axis])
    padded = x.pad(axis, taps - 1, 0, identity_of(combine, x.dtype).value)
    return padded.apply(Op.WINDOW, arg=(Window(axis, taps, 1),)).reduce(combine, [len(x.shape)]).reshape(x.shape)


def _as_tree(x: Node, combine: Op, axis: int) -> Node:
    """For a GPU: each thread finds one element. Every chain is short, so float32 is accurate enough."""
    size, identity = x.shape[axis], identity_of(combine, x.dtype).value
    if high(size) < 2 * GPU_BLOCK:
        return _up_to_each(x, combine, axis)
    count = ceil_divide(size, GPU_BLOCK)
    padded = x.pad(axis, 0, count * GPU_BLOCK - size, identity)
    blocks = split_axis(padded, axis, count, GPU_BLOCK)
    totals = blocks.reduce(combine, [axis + 1]).apply(Op.CONTIGUOUS)
    ends = _as_tree(totals, combine, axis).apply(Op.CONTIGUOUS)
    starts = ends.pad(axis, 1, 0, identity).slice(axis, Span(0, count)).expand(blocks.shape)
    scanned = starts.apply(combine, _up_to_each(blocks, combine, axis + 1))
    return scanned.reshape(padded.shape).slice(axis, Span(0, size))


def _is_divisible(node: Node) -> bool:
    """The product of a block of floats may overflow where the running product, which has met a zero, does not."""
    return node.op is Op.PREFIX and not (node.arg.combine is Op.MUL and node.dtype.is_float)


def split_scans(outputs: Sequence[Node], policy: Policy) -> list[Node]:
    def divided(node: Node) -> Node:
        (x,), combine, (axis,) = node.sources, node.arg.combine, node.arg.axes
        if policy.target.has_work_groups:
            return _as_tree(x.apply(Op.CONTIGUOUS), combine, axis).apply(Op.CONTIGUOUS)
        blocked = _in_chains(x, combine, axis, policy.target)
        return blocked if blocked.op is Op.BLOCK_PREFIX else node

    return mapped_where(outputs, _is_divisible, divided)
