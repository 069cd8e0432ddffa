"""Ordering tasks, and proving when a new value may take over the memory of an old one."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from treadle.ir.index import Index, high
from treadle.ir.node import Node
from treadle.ir.ops import Kind, Op
from treadle.kernel.ir.expression import Load
from treadle.kernel.ir.stages import Store
from treadle.planner.standard import combining_kernel
from treadle.planner.tasks import StoredValue, Task

Takeovers = Sequence[tuple[StoredValue, StoredValue]]
"""Pairs of a result and the input whose memory it may take."""


def _ordered(tasks: Sequence[Task], needs: dict[Task, set[Task]], wishes: dict[Task, set[Task]]) -> list[Task]:
    """Every task after those that it needs, after those that it wishes for where that can be, and else as given."""
    number = {task: place for place, task in enumerate(tasks)}
    needs = {task: set(needs[task]) for task in tasks}
    awaited = {task: needs[task] | wishes[task] for task in tasks}
    followers: dict[Task, list[Task]] = defaultdict(list)
    for task in tasks:
        for earlier in awaited[task]:
            followers[earlier].append(task)
    # Two heaps: the tasks that can run, and those of them that wish for no other first.
    possible = [number[task] for task in tasks if not needs[task]]
    welcome = [number[task] for task in tasks if not awaited[task]]
    done: dict[Task, None] = {}
    while welcome or possible:
        if (task := tasks[heapq.heappop(welcome or possible)]) in done:
            continue
        done[task] = None
        for later in followers[task]:
            needs[later].discard(task)
            awaited[later].discard(task)
            if not needs[later]:
                heapq.heappush(possible if awaited[later] else welcome, number[later])
    return list(done)


def _reads_only_what_it_writes(task: Task, old: StoredValue, new: StoredValue) -> bool:
    """Whether each read of `old` is of the very element of `new` that is about to be written."""
    if task.node.op.kind is Kind.CALL:
        return False  # A call may come to an element more than once.

    def addresses(accesses: Iterable[Load | Store], value: StoredValue) -> set[Index]:
        starts = {buffer: start for buffer, (own, start) in zip(task.kernel.buffers, task.bindings) if own is value}
        return {each.address + starts[each.storage] for each in accesses if each.storage in starts}

    for stage in task.kernel.stages:
        reads, writes = addresses(stage.loads, old), addresses(stage.stores, new)
        if reads and (reads != writes or any(axis.ordered for axis in stage.axes)):
            return False
    return old.dtype.itemsize == new.dtype.itemsize


def _copying(old: StoredValue, new: StoredValue) -> Task:
    node = Node(Op.ALIAS, (), None, (new.size,), new.dtype, new.device)
    kernel, variables = combining_kernel(old.dtype, old.size)
    return Task(node, kernel, [(new, 0), (old, 0)], variables)


class Reuse:
    """Puts `tasks` in running order, and lets new values take over the memory of old ones where that is safe.

    A value that must continue another, and cannot take it over, starts from a copy.
    """

    def __init__(
        self, tasks: Sequence[Task], outputs: Collection[StoredValue], donations: Takeovers, is_atomic: bool
    ) -> None:
        self._outputs, self._donated = set(outputs), {old for _, old in donations}
        self._readers: dict[StoredValue, list[Task]] = defaultdict(list)
        self._writers: dict[StoredValue, list[Task]] = defaultdict(list)
        self._taken: set[StoredValue] = set()
        self._homes: dict[StoredValue, StoredValue] = {}
        """For each value that has taken over memory, an earlier value in that memory."""
        for task in tasks:
            for value in task.reads + [each.continues for each in task.writes if each.continues]:
                self._readers[value].append(task)
            for value in task.writes:
                self._writers[value].append(task)
        # A failed check, or an interrupted loop, must leave every input as it was.
        self._checks = [task for task in tasks if task.node.op in (Op.CHECK, Op.LOOP) and is_atomic]

        donations = [(self._first_version(new), old) for new, old in donations]
        order = self._running_order(tasks, donations)
        self._time = {task: time for time, task in enumerate(order)}

        self.tasks: list[Task] = []
        for task in order:
            for new in task.writes:
                if new.continues and high(new.size) > 0 and not self._take_over(new, new.continues):
                    self.tasks.append(_copying(new.continues, new))
            self.tasks.append(task)
        for new, old in donations:
            if new.input is None and new.nbytes == old.nbytes and new not in self._homes:
                self._take_over(new, old)

    def _running_order(self, tasks: Sequence[Task], donations: Takeovers) -> list[Task]:
        """Readers follow writers. Where it can, a task also follows its rivals for memory that it would take over."""
        needs: dict[Task, set[Task]] = defaultdict(set)
        for value, readers in self._readers.items():
            for task in readers:
                needs[task].update(self._writers[value])
        continued = [(value, value.continues) for task in tasks for value in task.writes if value.continues]
        wishes: dict[Task, set[Task]] = defaultdict(set)
        for new, old in [*continued, *donations]:
            if self._may_be_overwritten(old):
                for task in self._writers[new]:
                    wishes[task] |= {*self._rivals(old)} - {task}
        return _ordered(tasks, needs, wishes)

    def home(self, value: StoredValue) -> StoredValue:
        """The first value that lived in the memory of `value`."""
        if value not in self._homes:
            return value
        path = []
        while value in self._homes:
            path.append(value)
            value = self._homes[value]
        self._homes.update(dict.fromkeys(path, value))
        return value

    @staticmethod
    def _first_version(value: StoredValue) -> StoredValue:
        while value.continues:
            value = value.continues
        return value

    def _may_be_overwritten(self, value: StoredValue) -> bool:
        return value not in self._outputs and (value.input is None or value in self._donated)

    def _rivals(self, value: StoredValue) -> Iterable[Task]:
        """The tasks that must run before `value` is overwritten."""
        return self._readers[value] + (self._checks if self.home(value).input is not None else [])

    def _take_over(self, new: StoredValue, old: StoredValue) -> bool:
        """Gives `new` the memory of `old`, if nothing needs `old` once `new` is first written. Says whether it did."""
        writers = self._writers[new]
        if not writers or new.device != old.device or old in self._taken or not self._may_be_overwritten(old):
            return False
        first = min(writers, key=self._time.__getitem__)
        may_fail = first in self._checks and self.home(old).input is not None
        if may_fail or any(self._time[task] > self._time[first] for task in self._rivals(old)):
            return False
        if old in first.reads and not (len(writers) == 1 and _reads_only_what_it_writes(first, old, new)):
            return False
        self._taken.add(old)
        self._homes[new] = old
        return True
