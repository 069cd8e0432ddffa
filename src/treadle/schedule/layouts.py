"""Which temporaries are stored in blocks: one vector's worth of an axis innermost, and the rest of that axis outside.

A convolution has its lanes along the channels, so it would transpose every tile to store it in the usual order. The
next one takes its elements one at a time, in any order. So between them, through pooling and padding, channels stay in
blocks.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from treadle.ir.graph import Node
from treadle.ir.index import Index, Shape, flatten
from treadle.ir.ops import Op
from treadle.ir.opt import AxisType
from treadle.schedule.draft import KernelDraft, Use, Write
from treadle.schedule.fusion import Fusion
from treadle.schedule.views import Position


class Blocking(NamedTuple):
    axis: int
    lanes: int

    def address(self, position: Position, shape: Shape) -> Index:
        axis, lanes = self
        outer = (*position[:axis], position[axis] // lanes, *position[axis + 1 :])
        return flatten(
            [*outer, position[axis] % lanes], [*shape[:axis], shape[axis] // lanes, *shape[axis + 1 :], lanes]
        )


def _reads(fusion: Fusion) -> dict[Node, list[Use]]:
    """Where each node is loaded from memory."""
    stages = [stage for kernel in fusion.kernels for stage in kernel.stages]
    staged = {(stage.staged.node, stage.kernel) for stage in stages if stage.staged}
    needs = [(write.source, write.use) for stage in stages for write in stage.writes]
    needs += [
        pair for node, uses in fusion.computed.items() for each in uses.values() for pair in zip(node.sources, each)
    ]
    found = defaultdict(list)
    for node, use in needs:
        if use not in fusion.computed.get(node, ()) and (node, use.stage.kernel) not in staged:
            found[node].append(use)
    return found


def _channel(fusion: Fusion, kernel: KernelDraft) -> Index | None:
    """If the kernel sums windows times weights, the index of the one output axis that only the weights vary along."""
    reduction = fusion.estimates[kernel.node].reduction
    if reduction is None or not fusion.estimates.is_tiled(reduction):
        return None
    uses = [use for use in fusion.computed.get(reduction, ()) if use.stage.kernel is kernel]
    for factor in reduction.sources[0].sources if uses else ():
        if factor.op is Op.EXPAND and (windows := factor.sources[0]).op is Op.WINDOW:
            own = [at for at, size, whole in zip(uses[0].position, windows.shape, factor.shape) if size != whole]
            return own[0] if len(own) == 1 else None
    return None


def blockings(fusion: Fusion) -> dict[Node, Blocking]:
    channels = {kernel: index for kernel in fusion.kernels if (index := _channel(fusion, kernel)) is not None}
    if not channels or fusion.target.has_work_groups:
        return {}
    convolutions, reads = set(channels), _reads(fusion)
    loads: dict[KernelDraft, list[tuple[Node, Use]]] = defaultdict(list)
    for node, uses in reads.items():
        for use in uses:
            loads[use.stage.kernel].append((node, use))
    writes = {kernel: [write for stage in kernel.stages for write in stage.writes] for kernel in fusion.kernels}
    found: dict[Node, Blocking] = {}

    def blocking_of(write: Write, channel: Index) -> Blocking | None:
        node, lanes = write.node, fusion.target.vector_bytes // write.node.dtype.arithmetic.itemsize
        if node is not write.source or fusion.is_required(node) or channel not in write.place[:-1]:
            return None
        axis = write.place.index(channel)
        return (
            Blocking(axis, lanes)
            if node.shape[axis] % lanes == 0 and all(type(each) is int for each in node.shape)
            else None
        )

    for kernel in sorted(fusion.kernels, key=lambda each: each.rank):
        if kernel not in convolutions and not any(stage.has_contraction for stage in kernel.stages):
            indices = {use.position[found[node].axis] for node, use in loads[kernel] if node in found}
            channels |= {kernel: indices.pop()} if len(indices) == 1 else {}
        for write in writes[kernel] if kernel in channels else ():
            if blocking := blocking_of(write, channels[kernel]):
                found[write.node] = blocking

    def is_welcome(node: Node, use: Use) -> bool:
        """Whether a read of blocks is as quick as any."""
        kernel, index = use.stage.kernel, use.position[found[node].axis]
        if kernel in convolutions and use.in_term:
            return any(index == axis.index for axis in use.stage.axes if axis.type is AxisType.REDUCE)
        return index == channels.get(kernel) and (kernel in convolutions or is_uniform(kernel))

    def is_uniform(kernel: KernelDraft) -> bool:
        """Whether all that it touches along the channels, and along more than those, is in blocks."""
        wide = (node for node, use in loads[kernel] if channels[kernel] in use.position and len(use.symbols) > 1)
        return all(node in found for node in (*wide, *(write.node for write in writes[kernel])))

    writers = {write.node: kernel for kernel, own in writes.items() for write in own}
    while dropped := [
        node
        for node in found
        if not all(is_welcome(node, use) for use in reads[node])
        or not (writers[node] in convolutions or is_uniform(writers[node]))
    ]:
        for node in dropped:
            del found[node]
    return found
