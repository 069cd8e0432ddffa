"""A value is an operation that is pending or computed. What it stands for never changes, but its state does."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, final

from treadle.ir.dtype import DType
from treadle.ir.index import Shape
from treadle.ir.node import Operation
from treadle.ir.ops import Kind, Op
from treadle.ir.sharding import is_group
from treadle.runtime.distributed.sharded import placement_of
from treadle.support.blame import with_lines
from treadle.support.buffers import Buffer, Readers, note_reader
from treadle.support.errors import TraceError
from treadle.support.origins import Line, Origin, users_line
from treadle.support.recorder import recorder
from treadle.support.settings import settings
from treadle.support.traversal import postorder

if TYPE_CHECKING:
    from treadle.lazy.cell import GradientSlot
    from treadle.lazy.history import Provenance, Provenances
    from treadle.lazy.transaction import Transaction
    from treadle.lazy.undo import Undo

serials = itertools.count()
written_with_checks: weakref.WeakSet[Value] = weakref.WeakSet()
"""The values that were made under CHECK_NANS. They are checked even if they are computed after its block."""


@final
class Value(Operation):
    """Computing a value gives it a `buffer`. It then lets go of its sources, unless `backward` may need them.

    | Field | Is |
    |---|---|
    | `serial` | Greater than that of every value that was made earlier |
    | `line` | If it was made in a trace, the user's line that made it, for a `TraceError` to name |
    | `readers` | The values, cells and other holders that may read this one |
    | `transaction` | The one that is computing it now |
    | `is_kept` | Whether it is computed with whatever first needs it, and not again for each reader |
    | `replaces` | For a pending write, the buffer whose memory it may take over |
    | `undo` | For a pending write, what is needed to take it back |
    | `is_tracked` | Whether a gradient may flow through it to a tensor that wants one |
    | `slot` | For the value of such a tensor, a function that gives the slot of its `.grad` |
    | `redo` | For a result of `jit`, a function that gives an equal value with its sources |
    | `made_from`, `provenance` | Its place in the history, which outlasts its sources |
    """

    __slots__ = (
        "__weakref__", "arg", "buffer", "device", "dtype", "is_kept", "is_tracked", "line", "made_from", "op",
        "origin", "provenance", "readers", "redo", "replaces", "serial", "shape", "slot", "sources", "transaction",
        "undo",
    )  # fmt: skip
    sources: tuple[Value, ...]

    def __init__(
        self, op: Op, sources: tuple[Value, ...], arg: Any, shape: Shape, dtype: DType, device: str,
        buffer: Buffer | None = None,
    ) -> None:  # fmt: skip
        self.op, self.sources, self.arg = op, sources, arg
        self.shape, self.dtype, self.device = shape, dtype, device
        self.origin = recorder.origin() if recorder.askers else None
        if self.origin and settings().CHECK_NANS:
            written_with_checks.add(self)
        self.line: Line | None = None
        self.buffer, self.serial = buffer, next(serials)
        self.readers: Readers = []
        self.transaction: Transaction | None = None
        self.is_kept = self.is_tracked = False
        self.replaces: weakref.ref[Buffer] | None = None
        self.undo: Undo | None = None
        self.slot: Callable[[], GradientSlot | None] | None = None
        self.redo: Callable[[], Value] | None = None
        self.made_from: Provenances = ()
        self.provenance: Provenance | None = None
        if buffer is not None:
            note_reader(buffer.readers, self)
        for source in sources:
            note_reader(source.readers, self)
            if source.is_tracked and not self.is_tracked:
                self.is_tracked = bool(self.differentiable_sources)

    @staticmethod
    def stored(buffer: Buffer, shape: Shape, dtype: DType, device: str) -> Value:
        return Value(Op.BUFFER, (), None, shape, dtype, device, buffer)

    def alias(self, arg: Any = None) -> Value:
        """An equal value with an identity of its own. If this one is computed, then so is that."""
        if self.buffer is not None and not self.dtype.is_inexact:
            return Value.stored(self.buffer, *self.type)
        return Value(Op.ALIAS, (self,), arg, *self.type, self.buffer)

    def located(self) -> Value:
        """Notes the user's line even if no origins are wanted, for a new value that may fail when it is computed."""
        if self.origin is None and (line := users_line(may_be_stated=True)):
            self.origin = Origin((line,))
        return self

    def detached(self) -> Value:
        """An equal value, through which no gradient flows."""
        return self.apply(Op.DETACH) if self.buffer is None else Value.stored(self.buffer, *self.type)

    @property
    def leads_to_leaf(self) -> bool:
        """Whether `backward` needs this value's sources, which must then outlive its computation."""
        for source in self.sources:
            if source.is_tracked:
                return bool(self.differentiable_sources)
        return False

    def track(self, slot: Callable[[], GradientSlot | None] | None) -> None:
        """Makes this a leaf whose gradient goes to `slot`; or with None, a value like any other."""
        self.slot, self.is_tracked = slot, slot is not None or self.leads_to_leaf

    def fill(self, buffer: Buffer) -> None:
        """Makes this a computed value. Another thread that finds no sources must find the buffer, so that is first."""
        note_reader(buffer.readers, self)
        self.buffer, self.replaces, self.undo = buffer, None, None
        if self.sources and not self.leads_to_leaf:
            self.sources = ()

    def become(self, other: Value) -> None:
        """Makes an output that its run has not filled stand for `other`."""
        note_reader(other.readers, self)
        self.op, self.sources, self.redo = Op.DETACH, (other,), None


def pending_sources(value: Value) -> tuple[Value, ...]:
    return value.sources if value.buffer is None else ()


def pending_order(values: Iterable[Value]) -> list[Value]:
    """The values and all that computing them needs, sources first."""
    return postorder(values, pending_sources)


def has_stand_ins(value: Value) -> bool:
    """Whether `value` depends on an input of a trace, and so cannot be computed."""
    return any(each.op is Op.PARAMETER and each.buffer is None for each in pending_order([value]))


def trace_error(message: str, value: Value) -> TraceError:
    """An error about `value`, which names the last line that had a part in making it."""
    lines = (each.line for each in reversed(pending_order([value])) if each.line)
    return with_lines(TraceError(message), "The tensor was made at", [next(lines, None)])


def live_results(call: Value) -> list[Value]:
    """Those results of a call that something still holds, in order."""
    readers = [reference() for reference in call.readers[:]]
    results = [each for each in readers if isinstance(each, Value) and each.op is Op.OUTPUT]
    return sorted(results, key=lambda result: result.arg)


def all_results(call: Value) -> list[Value]:
    """Each result of a call. One that is still held is reused, so that it is not computed again."""
    live = {result.arg: result for result in live_results(call)}
    return [live.get(number) or Value(Op.OUTPUT, (call,), number, *each) for number, each in enumerate(call.arg.types)]


def unshared(buffer: Buffer) -> Buffer:
    """`buffer`, or a copy of it if another library can write to its memory."""
    return Buffer(buffer.memory.copy()) if buffer.sharer else buffer


def placed_like(value: Value, other: Value) -> Value:
    """`value`, lying on their group as `other` does. It holds on to `other` only if that is not yet known."""
    if not is_group(other.device):
        return value
    while (sources := pending_sources(other)) and (other.op.kind is Kind.IDENTITY or other.op is Op.SHARD_LIKE):
        other = sources[-1]
    if other.buffer is not None:
        placement = placement_of(other.buffer.memory)
    elif other.op is Op.SHARD:
        placement = other.arg
    else:
        return value.apply(Op.SHARD_LIKE, other.detached())
    is_there = value.buffer is not None and placement_of(value.buffer.memory) == placement
    return value if is_there else value.apply(Op.SHARD, arg=placement)
