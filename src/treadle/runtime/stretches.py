"""Steps that follow each other on a device with a queue. Python starts them together, and waits as little as it can.

A check that fails gives position 0 and fills its own fault record, so the kernels after it stay within their buffers.
The records are read once, after the last check. Only kernels that overwrite an input are held back until then.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from treadle.backends.interface import FAULT, Accelerator, Backend, Batch, Dispatch, DispatchLoop
from treadle.backends.llvm.pool import PAUSE_NANOSECONDS, Frame
from treadle.ir.index import Symbol, high, low, symbols
from treadle.ir.ops import checked_size
from treadle.planner.tasks import FAULT_WORDS
from treadle.runtime.devices import backend_for, backend_of
from treadle.runtime.features.names import GRAPHS, LOOPS
from treadle.runtime.features.trust import trust_in
from treadle.runtime.interrupts import raise_held_interrupt
from treadle.runtime.program import Launch, Repeat, Step, launches, loops
from treadle.runtime.watch import watcher
from treadle.support.buffers import Buffer
from treadle.support.memory import Memory

UNWATCHED_LAUNCHES = 1 << 10
"""A loop of no more launches is queued and left to run, as a driver would queue so many kernels one by one."""
MOST_INNER_LAUNCHES = 1 << 16
"""Nothing interrupts an iteration on the device, so its inner loops must be short: this is some tenths of a second."""
SLICE_SECONDS = PAUSE_NANOSECONDS / 1e9
SLICE_GROWTH = 8
"""A slice of a loop has at most this many times the iterations of the last, whose time may have been a fluke."""
RECORD_BYTES = 8 * FAULT_WORDS

Queued: TypeAlias = Launch | Repeat


def is_native(launch: Launch) -> bool:
    return backend_of(launch.device) == "CPU"


def _is_read_at_once(step: Step) -> bool:
    """Whether `step` checks an axis that may be empty, where position 0 is out of range too."""
    return isinstance(step, Launch) and step.fault is not None and low(checked_size(step.check)) < 1


def _launch_count(steps: Sequence[Step]) -> int:
    """The most kernels that `steps` launch, with one for each test of a loop's condition."""
    count = 0
    for step in steps:
        if isinstance(step, Repeat):
            count += (max(high(step.trips), 0) + 1) * (_launch_count(step.steps) + 1)
        else:
            count += 1
    return count


def _is_sound(backend: Backend, feature: str) -> bool:
    return not isinstance(backend, Accelerator) or trust_in(backend).is_sound(feature)


def _is_left_to_device(loop: Repeat, integers: Sequence[Symbol]) -> bool:
    """Whether the device can repeat `loop` by itself. The host would then not know the counters for an error."""
    inner = loops([loop])
    counters = {integers[each.counter] for each in inner}
    for step in itertools.chain.from_iterable(each.steps for each in inner):
        if not isinstance(step, Launch | Repeat) or step.device != loop.device or _is_read_at_once(step):
            return False
        if isinstance(step, Launch) and not counters.isdisjoint(symbols(checked_size(step.check))):
            return False
    nested, backend = [step for step in loop.steps if isinstance(step, Repeat)], backend_for(loop.device)
    return _launch_count(nested) <= MOST_INNER_LAUNCHES and backend.runs_loops and _is_sound(backend, LOOPS)


def grouped(steps: Sequence[Step], integers: Sequence[Symbol], is_timed: bool) -> list[Step | list[Queued]]:
    """The steps of each stretch as a list, and the others as they are. A timed run starts each kernel by itself."""
    groups: list[Step | list[Queued]] = []
    for step in steps:
        is_queued_launch = isinstance(step, Launch) and not is_native(step)
        is_queued_loop = isinstance(step, Repeat) and not is_timed and _is_left_to_device(step, integers)
        if not is_queued_launch and not is_queued_loop:
            groups.append(step)
            continue
        assert isinstance(step, Launch | Repeat)
        last = groups[-1] if groups and not is_timed else None
        if isinstance(last, list) and last[-1].device == step.device and not _is_read_at_once(last[-1]):
            last.append(step)
        else:
            groups.append([step])
    return groups


def _checks_in(steps: Sequence[Step]) -> list[Launch]:
    return [each for each in launches(steps) if each.fault is not None]


def _phases(steps: Sequence[Queued]) -> tuple[Sequence[Queued], Sequence[Queued], Sequence[Queued]]:
    """The steps up to the last check; those that may run while the records are read; and the rest."""
    checked = max((count for count, step in enumerate(steps, 1) if _checks_in([step])), default=0)
    if not checked:
        return (), (), steps
    harmless = [*itertools.takewhile(lambda step: isinstance(step, Launch) and not step.overwrites, steps[checked:])]
    return steps[:checked], harmless, steps[checked + len(harmless) :]


class _SlicedLoop:
    """A loop that its device repeats in slices. Between them Python has a turn, for progress, Ctrl-C and threads."""

    def __init__(self, backend: Backend, loop: DispatchLoop, launched: int, records: int, is_watched: bool) -> None:
        self._backend, self._bound, self._is_watched = backend, loop.bound, is_watched
        self._first_length = max(UNWATCHED_LAUNCHES // max(launched, 1), 1)
        self._queue = backend.loop(loop, records)

    def __call__(self, blocks: Sequence[Memory], values: Sequence[int]) -> None:
        backend, bound = self._backend, values[self._bound]
        watching = watcher.get() if self._is_watched else None
        length = 1 if watching else self._first_length
        finished = 0
        while finished < bound:
            stop, began = min(finished + length, bound), time.perf_counter()
            with backend.lock:
                counter = self._queue(blocks, values, finished, stop)
                if stop == bound and not finished and not watching:
                    return  # One slice is the whole loop, so there is nothing to wait for.
                finished = int(backend.download(counter, 8).view(np.int64)[0])
            seconds = time.perf_counter() - began
            raise_held_interrupt()
            if watching:
                watching.note(finished)
            if finished < stop or (watching and watching.is_interrupted):
                return
            length = max(int(length * SLICE_SECONDS / max(seconds, SLICE_SECONDS / SLICE_GROWTH)), 1)


class Stretch:
    """Starts some steps on one device. It is called with the blocks and the slots of a run."""

    def __init__(
        self, steps: Sequence[Queued], code: Mapping[tuple[str, str], Any], slot_of: Callable[[int], int],
        failure: Callable[[Launch, int, Frame], Exception], watched: Repeat | None,
    ) -> None:  # fmt: skip
        """`slot_of` gives the slot of an integer, and `failure` the error of a check that found some index."""
        self._backend, self._code, self._slot_of = backend_for(steps[0].device), code, slot_of
        self._failure, self._watched = failure, watched
        self._checks = _checks_in(steps)
        self._record_offsets = itertools.count(0, RECORD_BYTES)
        self._clean_records: list[Memory] = []
        """A run that passes its checks leaves the records clear, so they serve the next without an upload."""
        self._checking, self._harmless, self._rest = map(self._batches, _phases(steps))

    def _dispatch(self, launch: Launch) -> Dispatch:
        record = 0 if launch.fault is None else next(self._record_offsets)
        buffers = tuple((block, offset + record if block == FAULT else offset) for block, offset in launch.buffers)
        return Dispatch(self._code[launch.device, launch.kernel], buffers, tuple(map(self._slot_of, launch.integers)))

    def _dispatch_loop(self, loop: Repeat) -> DispatchLoop:
        steps = [self._dispatch(each) if isinstance(each, Launch) else self._dispatch_loop(each) for each in loop.steps]  # type: ignore[arg-type]
        counter = self._slot_of(loop.counter)
        return DispatchLoop(counter, counter + 1, loop.condition, steps)

    def _locked(self, batch: Batch) -> Batch:
        lock = self._backend.lock

        def run(blocks: Sequence[Memory], values: Sequence[int]) -> None:
            with lock:
                batch(blocks, values)

        return run

    def _batches(self, steps: Sequence[Any]) -> list[Batch]:
        backend, batches = self._backend, list[Batch]()
        for kind, alike in itertools.groupby(steps, type):
            if kind is Launch:
                dispatches = [*map(self._dispatch, alike)]
                is_distrusted = backend.has_graphs and len(dispatches) > 1 and not _is_sound(backend, GRAPHS)
                batches.append(self._locked((backend.one_by_one if is_distrusted else backend.batch)(dispatches)))
                continue
            for loop in alike:
                launched, is_watched = _launch_count(loop.steps), loop is self._watched
                batches.append(_SlicedLoop(backend, self._dispatch_loop(loop), launched, len(self._checks), is_watched))
        return batches

    def __call__(self, blocks: list[Memory], slots: Frame) -> None:
        values = slots[:]
        if not self._checks:
            return _start(self._rest, blocks, values)
        backend, nbytes = self._backend, RECORD_BYTES * len(self._checks)
        try:
            records = self._clean_records.pop()
        except IndexError:
            records = backend.adopt(Buffer.of(np.zeros(nbytes, np.uint8), np.dtype(np.uint8)).memory)
        blocks = [*blocks, records]
        _start(self._checking, blocks, values)
        with backend.lock:
            found = backend.download_before((records, 0), nbytes, lambda: _start(self._harmless, blocks, values))
        words = found.view(np.int64).tolist()
        for check, has_failed, index in zip(self._checks, words[::FAULT_WORDS], words[1::FAULT_WORDS]):
            if has_failed:  # Later checks may have failed only because this one did.
                raise self._failure(check, index, slots)
        _start(self._rest, blocks, values)
        self._clean_records.append(records)


def _start(batches: Sequence[Batch], blocks: Sequence[Memory], values: Sequence[int]) -> None:
    for batch in batches:
        batch(blocks, values)
