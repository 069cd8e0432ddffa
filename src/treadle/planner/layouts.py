"""Which temporaries are stored in blocks: one vector's worth of an axis innermost, and the rest of that axis outside.

A convolution has its lanes along the channels, so it would transpose every tile to store it in the usual order. The
next one takes its elements one at a time, in any order. So between them, through pooling and padding, channels stay in
blocks.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from treadle.ir.index import Index, Shape
from treadle.ir.node import Node, with_size
from treadle.ir.ops import Op
from treadle.ir.opt import AxisType
from treadle.ir.shape import flatten
from treadle.planner.fusion.groups import FusionGroup, Use, Write
from treadle.planner.fusion.views import Position
from treadle.planner.fusion.walk import Fusion


class Blocking(NamedTuple):
    """A layout in which `axis` is cut into blocks of `lanes`, and each block is innermost."""

    axis: int
    lanes: int

    def address(self, position: Position, shape: Shape) -> Index:
        axis, lanes = self
        outer = with_size(position, axis, position[axis] // lanes)
        return flatten([*outer, position[axis] % lanes], [*with_size(shape, axis, shape[axis] // lanes), lanes])


def _reads(fusion: Fusion) -> dict[Node, list[Use]]:
    """Where each node is loaded from memory."""
    staged = {(write.node, group) for group in fusion.groups for write in group.staged}
    needs = [(write.source, write.use) for group in fusion.groups for write in group.writes]
    for node, uses in fusion.computed.items():
        needs += [pair for source_uses in uses.values() for pair in zip(node.sources, source_uses)]
    found = defaultdict(list)
    for node, use in needs:
        if use not in fusion.computed.get(node, ()) and (node, use.group) not in staged:
            found[node].append(use)
    return found


def _channel(fusion: Fusion, group: FusionGroup) -> Index | None:
    """If the kernel sums windows times weights, the index of the one output axis that only the weights vary along."""
    reduction = fusion.estimates[group.node].reduction
    if reduction is None or not fusion.estimates.is_tiled(reduction):
        return None
    uses = [use for use in fusion.computed.get(reduction, ()) if use.group is group]
    for factor in fusion.estimates.operands(reduction):
        if uses and factor.op is Op.EXPAND and (windows := factor.sources[0]).op is Op.WINDOW:
            own = [at for at, size, whole in zip(uses[0].position, windows.shape, factor.shape) if size != whole]
            return own[0] if len(own) == 1 else None
    return None


def _blocking(fusion: Fusion, write: Write, channel: Index) -> Blocking | None:
    """How `write` could be stored in blocks along `channel`."""
    node, lanes = write.node, fusion.target.vector_bytes // write.node.dtype.arithmetic.itemsize
    if node is not write.source or fusion.is_required(node) or channel not in write.place[:-1]:
        return None
    axis = write.place.index(channel)
    is_whole = node.shape[axis] % lanes == 0
    return Blocking(axis, lanes) if is_whole else None


class _Layouts:
    """Blocks are proposed from the convolutions onwards, and then withdrawn wherever they would slow a kernel."""

    def __init__(self, fusion: Fusion, channels: dict[FusionGroup, Index]) -> None:
        self._fusion, self._channels, self._convolutions = fusion, channels, set(channels)
        self._reads = _reads(fusion)
        self._loads: dict[FusionGroup, list[tuple[Node, Use]]] = defaultdict(list)
        for node, uses in self._reads.items():
            for use in uses:
                self._loads[use.group].append((node, use))
        self._writers = {write.node: group for group in fusion.groups for write in group.writes}
        self.found: dict[Node, Blocking] = {}

    def propose(self) -> None:
        """A kernel without contractions takes its channel from the blocks that it reads, if they agree."""
        for group in sorted(self._fusion.groups, key=lambda each: each.rank):
            if group not in self._convolutions and not any(stage.has_contraction for stage in group.stages):
                blocked = [(node, use) for node, use in self._loads[group] if node in self.found]
                indices = {use.position[self.found[node].axis] for node, use in blocked}
                if len(indices) == 1:
                    self._channels[group] = indices.pop()
            for write in group.writes:
                if group in self._channels and (blocking := _blocking(self._fusion, write, self._channels[group])):
                    self.found[write.node] = blocking

    def withdraw(self) -> None:
        while dropped := [node for node in self.found if not self._suits_all(node)]:
            for node in dropped:
                del self.found[node]

    def _suits_all(self, node: Node) -> bool:
        suits_readers = all(self._suits_read(node, use) for use in self._reads[node])
        return suits_readers and self._works_in_blocks(self._writers[node])

    def _suits_read(self, node: Node, use: Use) -> bool:
        """Whether `use` reads `node` in blocks as quickly as it would in the usual order."""
        group, index = use.group, use.position[self.found[node].axis]
        if group in self._convolutions and use.in_term:
            return any(index == axis.index for axis in use.stage.axes if axis.type is AxisType.REDUCE)
        return index == self._channels.get(group) and self._works_in_blocks(group)

    def _works_in_blocks(self, group: FusionGroup) -> bool:
        """Whether the kernel is a convolution, or all that it touches along channels and other axes is in blocks."""
        if group in self._convolutions:
            return True
        channel = self._channels[group]
        wide = (node for node, use in self._loads[group] if channel in use.position and len(use.symbols) > 1)
        return all(node in self.found for node in (*wide, *(write.node for write in group.writes)))


def blockings(fusion: Fusion) -> dict[Node, Blocking]:
    channels = {group: index for group in fusion.groups if (index := _channel(fusion, group)) is not None}
    if not channels or fusion.target.has_work_groups:
        return {}
    layouts = _Layouts(fusion, channels)
    layouts.propose()
    layouts.withdraw()
    return layouts.found
