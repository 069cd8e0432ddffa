"""Computing values: record what is pending as a graph, compile that, and run it in a transaction."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from typing import NamedTuple

from treadle.ir.annotations import without_annotations
from treadle.ir.graph import Recording, record
from treadle.ir.index import evaluate
from treadle.ir.ops import ANNOTATIONS, Kind, Op
from treadle.lazy.cell import Cell
from treadle.lazy.history import history
from treadle.lazy.ownership import Hold, hold
from treadle.lazy.transaction import Transaction, bookkeeping, rival_of
from treadle.lazy.undo import LASTING_ERRORS, companions, undo_failed
from treadle.lazy.value import (
    Value,
    has_stand_ins,
    live_results,
    pending_order,
    trace_error,
    unshared,
    written_with_checks,
)
from treadle.runtime.diagnosis import diagnosed, name_refused_opts
from treadle.runtime.executable import Donations
from treadle.runtime.families import executable_for
from treadle.support.buffers import Buffer
from treadle.support.errors import KernelOptError, TraceError
from treadle.support.settings import Context, settings
from treadle.support.traversal import postorder

_buffer_of, _replaces = map(operator.attrgetter, ("buffer", "replaces"))


class Work(NamedTuple):
    """All that computing some values takes."""

    outputs: list[Value]
    recording: Recording[Value]
    donations: Donations
    order: Hold
    pending: list[Value]
    incidental: list[int]
    """The outputs that are stored only because their call runs. A NaN in one may yet be masked."""


def gather_work(values: Sequence[Value]) -> Work:
    """The work of computing `values`, and all that is computed with them.

    That is the pending writes that they depend on, tensors that grow, and the other results of their calls, all of
    which every later read would otherwise repeat. A write brings the others of its group, which fail with it.
    """
    wanted = dict.fromkeys(itertools.filterfalse(_buffer_of, values))
    order = postorder(wanted, _settled_sources)
    while more := _belonging_to(order, wanted):
        wanted.update(dict.fromkeys(more))
        order = postorder(wanted, _settled_sources)
    held = hold(order)
    stored: dict[Value, Buffer] = {}
    pending: list[Value] = []
    for value in order:
        if (buffer := value.buffer) is not None:
            stored[value] = buffer
            wanted.pop(value, None)  # Another thread has just computed it.
        else:
            pending.append(value)
            if value.is_kept:
                wanted[value] = None
    outputs = list(wanted)
    recording = record(order, outputs, stored)
    if (graph := without_annotations(recording.graph)) is not recording.graph:
        recording = recording._replace(graph=graph)
    donations = _donations(outputs, recording.inputs, stored) if any(map(_replaces, outputs)) else ()
    incidental = [number for number, value in enumerate(outputs) if value.op is Op.OUTPUT and value not in values]
    return Work(outputs, recording, donations, held, pending, incidental)


def _donations(outputs: Sequence[Value], inputs: Sequence[Value], stored: Mapping[Value, Buffer]) -> Donations:
    numbers = {stored[value]: number for number, value in enumerate(inputs) if value in stored}
    olds = [replaces() if (replaces := value.replaces) else None for value in outputs]
    return tuple((output, numbers[old]) for output, old in enumerate(olds) if old in numbers)


def _settled_sources(value: Value) -> tuple[Value, ...]:
    """As `pending_sources`, but waits for a jitted call's write, which gets a source if the call fails."""
    if rival := value.transaction:
        rival.wait()
    return value.sources if value.buffer is None else ()


def _belonging_to(order: Sequence[Value], wanted: Container[Value]) -> list[Value]:
    """The pending values that are computed with those in `order`, and are not `wanted` yet."""
    found, writes = [], []
    for value in order:
        if value.op.kind is Kind.CALL and value.op not in ANNOTATIONS:
            found += live_results(value)
        elif value.op is Op.CONCATENATE and _is_growing(value):
            found.append(value)
        if value.undo:
            writes.append(value)
    if writes:
        found += companions(writes)
    return [value for value in found if value.buffer is None and value not in wanted]


def _is_growing(value: Value) -> bool:
    """Whether a tensor holds this concatenation of an earlier one, as after `cache = cache.cat(row)`."""
    if not any(source.op is Op.CONCATENATE for source in value.sources):
        return False
    return any(isinstance(cell := reader(), Cell) and cell.value is value for reader in value.readers[:])


def _without_value(value: Value) -> TraceError:
    return trace_error(
        "this tensor depends on an input of a jitted function, a loop's body or a vmap, so it has no value to read, "
        "nor to count as a mask. Return it from the function, or assign it to a tensor made outside. To see it, use "
        "td.debug.print, and in place of `if`, use where().",
        value,
    )


def buffers_of(values: Sequence[Value]) -> list[Buffer]:
    buffers = [value.buffer for value in values if value.buffer is not None]
    if len(buffers) != len(values):
        raise _without_value(next(value for value in values if value.buffer is None))
    return buffers


def _attempt(work: Work, views: Collection[Value], transaction: Transaction) -> Transaction | None:
    """Does `work`, unless another thread has come first to a part of it. Gives its transaction, if that is open."""
    outputs, (graph, inputs, variables), donations, order, pending, incidental = work
    with bookkeeping:
        if (rival := rival_of(order)) or any(map(_buffer_of, pending)):
            return rival
        written = {}
        for value in outputs:
            if value.undo and (cell := value.undo.cell()) and cell.value is value:
                written[cell] = value
        transaction.mark(outputs, written, views)
    for value in order:
        if value.buffer and value.sources and not value.made_from:
            history.remember([value])
    history.note(order)
    if not all(buffers := [*map(_buffer_of, inputs)]):
        raise _without_value(next(value for value in outputs if has_stand_ins(value)))
    given = [evaluate(variable.index) for variable in variables] if variables else ()
    chosen = settings()
    try:
        executable, sizes = executable_for(graph, donations, chosen, given)
    except KernelOptError as error:
        name_refused_opts(error, graph, given, chosen)
        raise
    transaction.run(diagnosed(executable, graph, given, chosen, incidental), buffers, sizes, order)
    return None


def _has_outlived_checks(values: Sequence[Value]) -> bool:
    """Whether some of the work was written under CHECK_NANS, which is now off."""
    if not written_with_checks or settings().CHECK_NANS:
        return False
    return any(value.buffer is None and value in written_with_checks for value in pending_order(values))


def _compute(values: Sequence[Value], views: Collection[Value] = ()) -> None:
    if _has_outlived_checks(values):
        with Context(CHECK_NANS=1):
            return _compute(values, views)
    while (rival := rival_of(values)) or not all(map(_buffer_of, values)):
        if rival is None and (work := gather_work(values)).outputs:
            rival = Transaction().perform(functools.partial(_attempt, work, views))
            del work  # Its hold would make the rival copy.
        if rival:
            rival.wait()


def _fails(values: Sequence[Value]) -> bool:
    try:
        _compute(values)
    except LASTING_ERRORS:
        return True
    return False


def compute(values: Sequence[Value], views: Collection[Value] = ()) -> Hold:
    """Gives each value its buffer, which may be read for as long as the result is kept.

    Only `views` may be left in memory that another library shares.
    """
    held = hold(values)
    try:
        _compute(values, views)
    except LASTING_ERRORS as error:
        undo_failed(error, gather_work(values).order[:], values, _fails)
        raise
    return held


def compute_apart(values: Sequence[Value]) -> Hold:
    """As `compute`. A value whose work came to nothing is left in its source's memory, which must not be shared."""
    held = compute(values)
    for value in values:
        if (buffer := value.buffer) is not None and buffer.sharer and buffer.sharer() is not value:
            value.fill(unshared(buffer))
    return held


def settled(find: Callable[[], list[Value]]) -> Hold:
    """The values that `find` gives, once no other thread is computing or overwriting any of them."""
    while rival := rival_of(held := hold(find())):
        del held
        rival.wait()
    return held
