"""Fusion groups. A group is the nodes that will become one kernel, while fusion is still adding to them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from treadle.analysis.rematerialisation import Rows
from treadle.ir.index import REMEMBERED_RESULTS, Index, Shape, Symbol, high, symbols
from treadle.ir.node import Node
from treadle.ir.opt import AxisType
from treadle.kernel.ir.expression import Guards
from treadle.kernel.ir.stages import Axis
from treadle.planner.fusion.views import Position

Rank: TypeAlias = tuple[float, int]
"""Where a kernel comes in the running order: its root's place in the graph, and then the number of its group."""


@functools.lru_cache(REMEMBERED_RESULTS)
def _symbols_at(position: Position) -> frozenset[Symbol]:
    return frozenset().union(*map(symbols, position))


class Use(NamedTuple):
    """A stage needs a node's element at `position`, wherever `guards` hold."""

    stage: GroupStage
    position: Position
    guards: Guards = ()
    in_term: bool = False
    """Whether the element is needed inside the stage's reduction."""
    is_whole: bool = True
    """Whether the stage's loops reach every element exactly once."""

    @property
    def group(self) -> FusionGroup:
        return self.stage.group

    @property
    def symbols(self) -> frozenset[Symbol]:
        return _symbols_at(self.position)

    @property
    def is_factor(self) -> bool:
        """Whether the element is needed inside a contraction."""
        return self.in_term and self.stage.has_contraction

    @property
    def is_gathered(self) -> bool:
        """Whether the position is read from a tensor."""
        unknowns = self.stage.group.unknowns
        return bool(unknowns) and not self.symbols.isdisjoint(unknowns)

    def evaluations(self, hoisted: bool = True) -> int:
        """How often the element is needed. Work is `hoisted` out of the inner loops that it does not vary with."""
        axes = list(self.stage.axes) if self.in_term else self.stage.output_axes
        if hoisted and not self.is_gathered:
            varying = self.symbols
            while axes and axes[-1].symbol not in varying:
                axes.pop()
        return math.prod([axis.size for axis in axes])


class Write(NamedTuple):
    """The element of `source` that `use` names becomes the element of `node` at `place`."""

    node: Node
    place: Position
    source: Node
    use: Use


@dataclass(eq=False)
class GroupStage:
    """What will become one stage of the group's kernel."""

    group: FusionGroup
    axes: list[Axis] = field(default_factory=list)
    writes: list[Write] = field(default_factory=list)
    staged: Write | None = None
    """What the stage leaves in a local buffer for later stages. Its `place` is the shape of that buffer."""
    takes_reduction: bool = True
    """Whether a reduction may still be fused into the stage."""
    has_contraction: bool = False
    ops: int = 0
    """How many nodes the stage computes, other than those that are only addresses."""

    @property
    def output_axes(self) -> list[Axis]:
        return [axis for axis in self.axes if axis.type is AxisType.LOOP]

    def loops(self, shape: Shape, role: AxisType = AxisType.LOOP, ordered: Collection[int] = ()) -> Position:
        """Opens a loop for each axis of `shape`, and gives the position that they visit."""
        position: list[Index] = []
        for number, size in enumerate(shape):
            if size == 1:
                position.append(0)
            else:
                self.axes.append(Axis(f"a{next(self.group.numbers):02}", size, role, number in ordered))
                position.append(self.axes[-1].index)
        return tuple(position)


class FusionGroup:
    """The kernel that is opened to store `node`. The first of `stages` is the root, which runs last."""

    def __init__(self, node: Node, rank: tuple[int, int], takes_stages: bool) -> None:
        self.node, self.rank, self.takes_stages = node, rank, takes_stages
        self.takes_outputs = True
        """Whether the kernel may store other nodes too."""
        self.takes_tiles = True
        """Whether the kernel can stage a rematerialised value, as a contraction can though it takes no other stages."""
        self.stages = [GroupStage(self)]
        self.shared: list[Axis] | None = None
        """The root's loops that enclose all stages, once there are several."""
        self.members: dict[Node, None] = {}
        """The nodes that the group computes or stores, readers first."""
        self.loads: set[Node] = set()
        """The nodes that the group needs, and does not compute so far."""
        self.staged_bytes = 0
        self.rematerialised: set[Node] = set()
        """The large contractions that the group stages."""
        self.rows: set[Rows] = set()
        """The rows of rematerialised values that the group reduces."""
        self.unknowns: list[Symbol] = []
        self.numbers = itertools.count()

    @property
    def writes(self) -> list[Write]:
        return [write for stage in self.stages for write in stage.writes]

    @property
    def staged(self) -> list[Write]:
        """What the stages leave in local buffers, in running order."""
        return [stage.staged for stage in reversed(self.stages) if stage.staged]

    @property
    def buffers(self) -> int:
        """How many buffers the kernel would have if nothing more were fused into it."""
        return len(self.loads) + sum([len(stage.writes) for stage in self.stages])

    def dissolve(self) -> None:
        """Breaks the group's cycles, so that it and its graph are freed without the cycle collector's slow search."""
        while self.stages:
            stage = self.stages.pop()
            stage.writes, stage.staged = [], None

    def unknown(self, size: Index) -> Symbol:
        """A symbol for a position that is read from a tensor, until that tensor's expression is built."""
        self.unknowns.append(Symbol(f"g{len(self.unknowns)}", 0, max(high(size) - 1, 1)))
        return self.unknowns[-1]
