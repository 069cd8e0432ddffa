"""A transaction makes some writes all together, or none of them. Plain code, `jit` and `atomic` all write through one.

Threads meet here alone. A transaction marks the values that it is computing and the buffers that it overwrites, and
only a thread that needs one of those waits for it.
"""

from __future__ import annotations

import functools
import inspect
import operator
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextvars import ContextVar, copy_context
from itertools import zip_longest
from types import NoneType
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from treadle.lazy.ownership import Hold, Ownership
from treadle.lazy.value import Value, unshared
from treadle.runtime.executable import Executable
from treadle.runtime.interrupts import uninterrupted
from treadle.support.buffers import Buffer, note_reader
from treadle.support.errors import ArgumentError, WriteError
from treadle.support.forks import fork_delay, hold_across_forks
from treadle.support.memory import Memory

if TYPE_CHECKING:
    from treadle.lazy.cell import Cell, GradientSlot

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
_memory_of = operator.attrgetter("memory")

bookkeeping = threading.RLock()
"""Held to change cells, so that a call sees its operands at one moment. Nothing compiles or runs under it."""
hold_across_forks(bookkeeping)

active_transaction: ContextVar[Callable[[], Transaction | None]] = ContextVar("transaction", default=NoneType)
"""A weak reference, since an interrupt can skip the end of a `with` block. Calling the default gives None."""


class WriteGroup:
    """The cells that a transaction has written. Their pending writes are computed together, or taken back together."""

    def __init__(self) -> None:
        self.cells: list[weakref.ref[Cell]] = []


class Transaction:
    """`atomic` uses `record` and `roll_back`. A computation uses `perform`, and inside that `mark` and `run`."""

    _group: WriteGroup | None = None
    _outputs: Sequence[Value] = ()
    _written: Mapping[Cell, Value] = {}
    _views: Collection[Value] = ()
    _claimed: Sequence[Buffer] = ()
    """The buffers that it may have marked as their writer."""
    _superseded: Sequence[tuple[Value, Cell]] = ()
    """The written cells' pending versions, which may have read a buffer that is overwritten."""
    _run: tuple[Executable, Sequence[Buffer]]
    buffers: Sequence[Buffer] = ()
    """Those of the executable's outputs, once the transaction has been committed."""

    def __init__(self) -> None:
        self.outer_reference = active_transaction.get()
        self._outer = self.outer_reference()
        self._lock, self._thread = threading.Lock(), threading.get_ident()
        self._restores: list[Callable[[], None]] = []
        self._heirs: dict[Buffer, Value] = {}
        """For each buffer that is overwritten in place, the value that replaces the one in it."""
        self._results: list[Memory] = []

    def perform(self, work: Callable[[Transaction], Result]) -> Result:
        """Calls `work`, which marks values and runs an executable. Commits if that run came to its end."""
        with fork_delay.lock, self._lock:
            try:
                return work(self)
            finally:
                self._end()

    def wait(self) -> None:
        """Returns once this has ended. An interrupt may have stopped its own thread from ending it."""
        if self._thread == threading.get_ident() and self._lock.locked():
            raise WriteError("a signal handler cannot read a tensor that its own thread is still computing.")
        with fork_delay.lock, self._lock:
            self._end()

    # Writing to cells.

    @property
    def group(self) -> WriteGroup:
        if self._group is None:
            self._group = self._outer.group if self._outer else WriteGroup()
        return self._group

    def record(self, write: Callable[[], Result]) -> Result:
        """Calls `write`, whose writes to cells become part of this transaction."""
        context = copy_context()  # No interrupt can leave the variable set in a copy.
        context.run(active_transaction.set, weakref.ref(self))
        return context.run(write)

    def note(self, old: Value | None, restore: Callable[[], None]) -> None:
        """`restore` takes back a write that replaced `old`."""
        if old is not None and not self._outputs:  # A transaction with a run takes nothing back once that overwrites.
            note_reader(old.readers, self)
        self._restores.append(restore)
        if self._outer is not None:
            self._outer.note(old, restore)

    def roll_back(self) -> None:
        with bookkeeping:
            for restore in reversed(self._restores):
                restore()

    # Computing.

    def mark(self, outputs: Sequence[Value], written: Mapping[Cell, Value], views: Collection[Value] = ()) -> None:
        """The first outputs of the run will fill the pending `outputs`, some of which are the values of the cells
        `written`. Only `views` may be left in memory that another library shares."""
        self._outputs, self._written, self._views = outputs, written, views
        for value in outputs:
            value.transaction = self

    def replace(self, olds: Sequence[Value | None], gradients: Mapping[GradientSlot, Cell | None]) -> None:
        """Gives the cells that are written their marked values now, and sets some gradients.

        `olds` is what each marked value replaces. Other threads may build on those values before the run has ended, so
        if it fails they come to stand for the old ones, or for zeros.
        """
        self._restores.append(functools.partial(self._restore_values, olds))
        for cell, new in self._written.items():
            cell.set(new)
        for slot, gradient in gradients.items():
            self._restores.append(functools.partial(slot.restore, slot.cell, gradient))
            slot.set(gradient)

    def _restore_values(self, olds: Sequence[Value | None]) -> None:
        for new, old in zip(self._outputs, olds):
            new.become(old if old and old.type == new.type else new.filled(0))
        for cell, new in self._written.items():
            if cell.value is new:
                cell.set(new.sources[0])

    def run(self, executable: Executable, inputs: Sequence[Buffer], sizes: Sequence[int], held: Hold) -> None:
        """Runs `executable`, on a copy of each input that it overwrites and that someone else may need."""
        memories = _memories(executable, inputs)
        self._run = executable, inputs
        if not executable.overwritten:
            return executable.run(memories, sizes, self._results)
        self._claim([*map(inputs.__getitem__, executable.overwritten)], held)
        for number in executable.overwritten:
            if inputs[number] not in self._heirs:
                memories[number] = memories[number].copy()
        if executable.is_indivisible:
            return executable.run(memories, sizes, self._results)
        with uninterrupted():
            return executable.run(memories, sizes, self._results)

    def _claim(self, buffers: Sequence[Buffer], held: Hold) -> None:
        """A buffer is marked before its readers are looked at, so a thread that comes later sees the mark."""
        self._claimed = buffers
        for buffer in buffers:
            buffer.writer = self
        ownership = Ownership(held, self, self._written)
        for buffer in buffers:
            if not buffer.sharer and (cell := ownership.sole_cell(buffer)):
                self._heirs[buffer] = self._written[cell]
            else:
                buffer.writer = None
        if self._heirs:
            self._superseded = ownership.pending_versions

    def _end(self) -> None:
        """Each step may be repeated, and the marks go last. So whoever meets a mark can finish an interrupted end."""
        if self._results:
            self._commit()
        else:
            self.roll_back()
        for buffer in self._claimed:
            if buffer.writer is self:
                buffer.writer = None
        for value in self._outputs:
            if value.transaction is self:
                value.transaction = None
        self._results, self._restores = [], []

    def _commit(self) -> None:
        """Another thread may have read a cell just before it was written, and not yet have noted that it did. It must
        find the new value and not overwritten memory. So an overwritten buffer passes to the value that replaces it,
        and the cell's pending versions in between become that value too."""
        self._restores = []
        if not self.buffers:
            heirs = dict(zip(self._heirs.values(), self._heirs))
            inherited = [*map(heirs.get, self._outputs)] if heirs else ()
            self.buffers = _result_buffers(*self._run, self._results, inherited)
        for value, buffer in zip(self._outputs, self.buffers):
            value.fill(unshared(buffer) if buffer.sharer and value not in self._views else buffer)
        for value, cell in self._superseded:
            if (latest := self._written[cell].buffer) is not None:
                value.fill(latest)


def rival_of(values: Iterable[Value]) -> Transaction | None:
    """A transaction that is computing one of `values`, or overwriting its buffer."""
    for value in values:
        if rival := value.transaction or ((buffer := value.buffer) and buffer.writer):
            return rival
    return None


def execute(executable: Executable, inputs: Sequence[Buffer], sizes: Sequence[int]) -> list[Buffer]:
    """The outputs of an executable that overwrites nothing, and so needs no transaction."""
    results: list[Memory] = []
    executable.run(_memories(executable, inputs), sizes, results)
    return _result_buffers(executable, inputs, results, ())


def _memories(executable: Executable, inputs: Sequence[Buffer]) -> list[Memory]:
    """Data starts on the host, whatever its tensor's device, and moves when an executable first needs it."""
    if executable.homes:
        for buffer, home in zip(inputs, executable.homes):
            if not home.holds(memory := buffer.memory):
                buffer.memory = home.adopt(memory)
    return [*map(_memory_of, inputs)]


def _result_buffers(
    executable: Executable, inputs: Sequence[Buffer], results: Sequence[Memory], heirs: Sequence[Buffer | None]
) -> list[Buffer]:
    """A buffer for each result of a run, such that no two have the same memory.

    `heirs` are the overwritten buffers that the first results take over, with None for a result that takes none.
    """
    owners: dict[Memory, Buffer] = {}
    for output, number in executable.unchanged:
        owners[results[output]] = inputs[number]
    for heir, memory in zip(heirs, results):
        if heir is not None:
            heir.memory = memory if owners.setdefault(memory, heir) is heir else memory.copy()
            heir.version += 1
    buffers = []
    for heir, memory in zip_longest(heirs, results):
        buffers.append(heir or owners.get(memory) or owners.setdefault(memory, Buffer(memory)))
    return buffers


class atomic:
    """A context or decorator whose writes to tensors are kept or taken back all together.

    They are taken back if the block raises, Ctrl-C included. Those that are still pending when it ends are computed
    together, and taken back together if one cannot be. Other threads may see the writes as they are made.
    """

    def __init__(self) -> None:
        self._open: list[Transaction] = []

    def __enter__(self) -> None:
        self._open.append(transaction := Transaction())
        active_transaction.set(weakref.ref(transaction))

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        active_transaction.set((transaction := self._open.pop()).outer_reference)
        if kind is not None:
            transaction.roll_back()

    def __call__(self, function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        suspending = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
        if any(is_kind(function) for is_kind in suspending):
            raise ArgumentError(
                "atomic cannot decorate a generator or an async function, whose body runs after the call has returned. "
                "Put `with atomic():` around the writes inside it."
            )

        @functools.wraps(function)
        def wrapped(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            transaction = Transaction()
            try:
                return transaction.record(lambda: function(*args, **kwargs))
            except BaseException:
                transaction.roll_back()
                raise

        return wrapped
