"""Computing nodes: find the program, work out which memory may be overwritten, run, and fill in the results."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Sequence
from contextlib import nullcontext

from treadle.backends.interface import Backend, Donations, Program
from treadle.ir.graph import Recording, record
from treadle.ir.index import evaluate
from treadle.ir.node import Node, live_results, pending_order, stored
from treadle.ir.ops import Kind, Op
from treadle.lazy.history import history
from treadle.lazy.undo import LASTING_ERRORS, PendingWrites
from treadle.runtime.compiled import CompiledProgram
from treadle.runtime.program import lock, prepare
from treadle.runtime.timing import is_timed
from treadle.runtime.watch import uninterrupted
from treadle.support.errors import TraceError
from treadle.support.forks import hold_across_forks
from treadle.support.memory import Buffer, Memory
from treadle.support.settings import settings

# A fork waits for other threads to finish computing: the child would inherit their lock and half-written tensors.
hold_across_forks(lock)


class Inputs:
    """The memory of a program's inputs, held without keeping their buffers alive."""

    def __init__(self, buffers: Sequence[Buffer]) -> None:
        self.memories = [buffer.memory for buffer in buffers]
        self._watchers = list(map(weakref.ref, buffers))
        self._results: list[Memory] | None = None

    def buffer(self, number: int) -> Buffer:
        """The buffer of an input that has not been overwritten, made anew if it is gone."""
        if (buffer := self._watchers[number]()) is None:
            buffer = Buffer(self.memories[number])
            self._watchers[number] = weakref.ref(buffer)
        return buffer

    def _move(self, homes: Sequence[Backend]) -> None:
        """Data starts on the host, whatever its tensor's device, and moves when a program first needs it."""
        moved: dict[Memory, Memory] = {}
        for number, (memory, home) in enumerate(zip(self.memories, homes)):
            if not home.holds(memory):
                self.memories[number] = moved.get(memory) or moved.setdefault(memory, home.adopt(memory))
                if (buffer := self._watchers[number]()) is not None:
                    buffer.memory = moved[memory]

    def run(self, program: Program, values: Sequence[int]) -> list[Buffer]:
        """Runs `program`, on a copy of any input that it overwrites and that something still needs."""
        if program.homes:
            self._move(program.homes)
        memories = self.memories.copy()
        taken: set[Memory] = set()
        for number in program.overwritten:
            if self._watchers[number]() is not None or memories[number] in taken:
                memories[number] = memories[number].copy()
            taken.add(memories[number])
        self._results = program.run(memories, values)
        return self._buffers(program, self._results)

    def salvage(self, program: Program) -> list[Buffer] | None:
        """After an exception, the results of a run that came to its end all the same.

        Python sees a signal only once native code has returned, and by then the old values are overwritten.
        """
        if self._results is None and isinstance(program, CompiledProgram):
            self._results = program.salvage()
        return None if self._results is None else self._buffers(program, self._results)

    def _buffers(self, program: Program, results: list[Memory]) -> list[Buffer]:
        buffers: dict[Memory, Buffer] = {}
        for output, number in program.unchanged:
            buffers[results[output]] = self.buffer(number)
        return [buffers.get(memory) or buffers.setdefault(memory, Buffer(memory)) for memory in results]


def gather_work(nodes: Sequence[Node], writes: PendingWrites | None = None) -> tuple[list[Node], Recording, Donations]:
    """The nodes to fill, their recording, and the memory that they may take over.

    Pending writes that the nodes depend on are computed with them, and so are the other results of their calls.
    Otherwise every later read would repeat them. `writes` is given if the work is to be done, and not only planned.
    """
    wanted = [node for node in nodes if node.result is None]
    order = pending_order(wanted)
    calls = (node for node in order if node.op.kind is Kind.CALL)
    if siblings := [each for call in calls for each in live_results(call).values() if each.result is None]:
        wanted += siblings
        order = pending_order(wanted)
    if writes is not None:
        writes.find(order)
        if computed := [node for node in order if node.result is not None and node.sources]:
            history.remember(computed)
        history.note(order)
    outputs = list(dict.fromkeys([*wanted, *(node for node in order if node.replaces and node.result is None)]))
    recording = record(order, outputs)
    numbers = {node.result: number for number, node in enumerate(recording.inputs) if node.result}
    olds = [node.replaces and node.replaces() for node in outputs]
    return outputs, recording, tuple((output, numbers[old]) for output, old in enumerate(olds) if old in numbers)


def results_of(nodes: Sequence[Node]) -> list[Buffer]:
    buffers = [node.result for node in nodes if node.result is not None]
    if len(buffers) != len(nodes):
        raise TraceError(
            "this tensor depends on an input of a jitted function, a loop's body or a vmap, so it has no value to "
            "read, nor to count as a mask. Return it from the function, or assign it to a tensor made outside."
        )
    return buffers


def unshared(buffer: Buffer) -> Buffer:
    """`buffer`, or a copy of it if another library can write to its memory."""
    return Buffer(buffer.memory.copy()) if buffer.sharer else buffer


def compute(nodes: Sequence[Node], views: Collection[Node] = ()) -> None:
    """Gives each node its result. Only `views` may be left in memory that another library shares."""
    with lock:
        writes = PendingWrites()
        try:
            _compute(nodes, views, writes)
        except LASTING_ERRORS as error:
            writes.undo_failed(error, nodes, _fails)
            raise


def _fails(nodes: Sequence[Node]) -> bool:
    try:
        _compute(nodes, (), PendingWrites())
    except LASTING_ERRORS:
        return True
    return False


def _compute(nodes: Sequence[Node], views: Collection[Node], writes: PendingWrites) -> None:
    if all(node.result is not None for node in nodes):
        return
    outputs, (graph, input_nodes, variables), donations = gather_work(nodes, writes)
    inputs = Inputs(results_of(input_nodes))
    values = [evaluate(variable.index) for variable in variables]
    program = prepare(graph, donations, settings())
    can_salvage = isinstance(program, CompiledProgram) and not is_timed(settings())

    def fill(buffers: Sequence[Buffer]) -> None:
        for node, buffer in zip(outputs, buffers):
            node.result, node.replaces, node.undo = buffer if node in views else unshared(buffer), None, None

    try:
        # With the outputs' history gone, an input's buffer lives on only if something else needs it.
        del input_nodes
        writes.let_go(outputs)
        for node in outputs:
            node.sources = node.sources if node.leads_to_leaf else ()
        with uninterrupted() if program.overwritten and not can_salvage else nullcontext():
            fill(inputs.run(program, values))
    except BaseException:
        if (buffers := inputs.salvage(program)) is not None:
            fill(buffers)
            raise

        def restore(node: Node) -> Node:
            assert node.op is Op.PARAMETER
            return stored(inputs.buffer(node.arg), node.shape, node.dtype, node.device)

        whole = graph._replace(outputs=(*graph.outputs, *writes.places))
        twins = whole.rebuild(restore, [each.index for each in variables])
        for node, twin in zip(outputs, twins):
            node.sources = node.sources or twin.sources
        writes.hold(twins[len(outputs) :])
        raise


def compute_apart(nodes: Sequence[Node]) -> None:
    """Computes `nodes`. One whose work came to nothing is left in its source's memory, which must not be shared."""
    compute(nodes)
    for node in nodes:
        if (buffer := node.result) is not None and buffer.sharer and buffer.sharer() is not node:
            node.result = unshared(buffer)
