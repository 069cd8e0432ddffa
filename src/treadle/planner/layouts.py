"""Which temporaries are stored in blocks: one vector's worth of an axis innermost, and the rest of that axis outside.

A convolution has its lanes along the channels, so it would transpose every tile to store it in the usual order. The
next one takes its elements one at a time, in any order. So between them, through pooling and padding, channels stay in
blocks.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from treadle.ir.index import Index, Shape, flatten
from treadle.ir.node import Node
from treadle.ir.ops import Op
from treadle.ir.opt import AxisType
from treadle.planner.fusion.decisions import Fusion
from treadle.planner.fusion.groups import FusionGroup, Use, Write
from treadle.planner.fusion.views import Position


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


def _channel(fusion: Fusion, kernel: FusionGroup) -> Index | None:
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


def _blocking(fusion: Fusion, write: Write, channel: Index) -> Blocking | None:
    """How `write` could be stored in blocks along `channel`."""
    node, lanes = write.node, fusion.target.vector_bytes // write.node.dtype.arithmetic.itemsize
    if node is not write.source or fusion.is_required(node) or channel not in write.place[:-1]:
        return None
    axis = write.place.index(channel)
    is_whole = node.shape[axis] % lanes == 0 and all(type(size) is int for size in node.shape)
    return Blocking(axis, lanes) if is_whole else None


class _Layouts:
    """Blocks are proposed from the convolutions onwards, and then withdrawn wherever they would slow a kernel."""

    def __init__(self, fusion: Fusion, channels: dict[FusionGroup, Index]) -> None:
        self._fusion, self._channels, self._convolutions = fusion, channels, set(channels)
        self._reads = _reads(fusion)
        self._loads: dict[FusionGroup, list[tuple[Node, Use]]] = defaultdict(list)
        for node, uses in self._reads.items():
            for use in uses:
                self._loads[use.stage.kernel].append((node, use))
        self._writes = {
            kernel: [write for stage in kernel.stages for write in stage.writes] for kernel in fusion.kernels
        }
        self._writers = {write.node: kernel for kernel, writes in self._writes.items() for write in writes}
        self.found: dict[Node, Blocking] = {}

    def propose(self) -> None:
        """A kernel without contractions takes its channel from the blocks that it reads, if they agree."""
        for kernel in sorted(self._fusion.kernels, key=lambda each: each.rank):
            if kernel not in self._convolutions and not any(stage.has_contraction for stage in kernel.stages):
                indices = {
                    use.position[self.found[node].axis] for node, use in self._loads[kernel] if node in self.found
                }
                if len(indices) == 1:
                    self._channels[kernel] = indices.pop()
            for write in self._writes[kernel] if kernel in self._channels else ():
                if blocking := _blocking(self._fusion, write, self._channels[kernel]):
                    self.found[write.node] = blocking

    def withdraw(self) -> None:
        while dropped := [node for node in self.found if not self._suits_all(node)]:
            for node in dropped:
                del self.found[node]

    def _suits_all(self, node: Node) -> bool:
        return all(self._is_welcome(node, use) for use in self._reads[node]) and self._works_in_blocks(
            self._writers[node]
        )

    def _is_welcome(self, node: Node, use: Use) -> bool:
        """Whether a read of blocks is as quick as any."""
        kernel, index = use.stage.kernel, use.position[self.found[node].axis]
        if kernel in self._convolutions and use.in_term:
            return any(index == axis.index for axis in use.stage.axes if axis.type is AxisType.REDUCE)
        return index == self._channels.get(kernel) and self._works_in_blocks(kernel)

    def _works_in_blocks(self, kernel: FusionGroup) -> bool:
        """Whether it is a convolution, or all that it touches along the channels and other axes too is in blocks."""
        if kernel in self._convolutions:
            return True
        channel = self._channels[kernel]
        wide = (node for node, use in self._loads[kernel] if channel in use.position and len(use.symbols) > 1)
        return all(node in self.found for node in (*wide, *(write.node for write in self._writes[kernel])))


def blockings(fusion: Fusion) -> dict[Node, Blocking]:
    channels = {kernel: index for kernel in fusion.kernels if (index := _channel(fusion, kernel)) is not None}
    if not channels or fusion.target.has_work_groups:
        return {}
    layouts = _Layouts(fusion, channels)
    layouts.propose()
    layouts.withdraw()
    return layouts.found
