"""What emitting gives the rest of the planner: kernels, each bound to the stored values that it reads and writes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from treadle.ir.dtype import DType, dtypes
from treadle.ir.index import Index, Symbol
from treadle.ir.node import Node
from treadle.ir.ops import Op
from treadle.ir.shape import capacity
from treadle.kernel.ir.expression import Storage
from treadle.kernel.ir.stages import Kernel
from treadle.planner.fusion.groups import FusionGroup
from treadle.support.caching import cached_property

FAULT_WORDS = 4
"""Whether an index was out of range, and that index; then two words that take the stores of indices in range."""


def is_fault_record(buffer: Storage) -> bool:
    return buffer.name.startswith("fault")


@dataclass(eq=False)
class StoredValue:
    """A stored tensor. Several values may come to share memory, one after another."""

    dtype: DType
    size: Index
    input: int | None = None
    """The number of the plan's input that this is, if it is one."""
    continues: StoredValue | None = None
    """The value that this one's memory must hold before this one is written."""
    device: str = ""

    @property
    def nbytes(self) -> Index:
        return self.size * self.dtype.itemsize


@dataclass(eq=False)
class Task:
    """A kernel, with the value and first element of each of its buffers, and the meaning of each of its variables."""

    node: Node
    kernel: Kernel
    bindings: list[tuple[StoredValue, int]]
    variables: tuple[Symbol, ...]
    group: FusionGroup | None = None
    workspaces: int = 0
    """How many of the last bindings are memory that a loop or a collective works in."""

    def add_workspaces(self, sizes: Sequence[Index]) -> None:
        self.bindings += [(StoredValue(dtypes.uint8, nbytes), 0) for nbytes in sizes]
        self.workspaces += len(sizes)

    @property
    def members(self) -> list[Node]:
        """The nodes that the task computes, sources first."""
        return list(reversed(self.group.members)) if self.group else [self.node]

    @property
    def heaviest(self) -> Node:
        """The node that the task's time is put down to: its largest reduction, or else what it was opened for."""
        reductions = [node for node in self.members if node.op is Op.REDUCE]
        return max(reductions, key=lambda node: capacity(node.sources[0].shape), default=self.node)

    @cached_property
    def reads(self) -> list[StoredValue]:
        operands = self.kernel.operands
        return [value for buffer, (value, _) in zip(self.kernel.buffers, self.bindings) if buffer in operands]

    @cached_property
    def writes(self) -> list[StoredValue]:
        operands = self.kernel.operands
        return [value for buffer, (value, _) in zip(self.kernel.buffers, self.bindings) if buffer not in operands]


@dataclass(eq=False)
class NestedTask(Task):
    """A loop or a collective. Its bindings are the results, what it reads, and last the memory that it works in."""

    @cached_property
    def writes(self) -> list[StoredValue]:
        return [value for value, _ in self.bindings[: len(self.node.arg.types)]]

    @cached_property
    def reads(self) -> list[StoredValue]:
        return [value for value, _ in self.bindings[len(self.writes) : len(self.bindings) - self.workspaces]]
