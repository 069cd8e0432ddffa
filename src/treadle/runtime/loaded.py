"""A program with its kernels loaded. The native runner walks it, and stops for the steps that Python must start."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from treadle.backends.interface import FAULT, Place
from treadle.backends.llvm.pool import Frame, HostCall, Instruction, NativeCall, NativeLoop, Runner
from treadle.backends.llvm.stopwatch import Stopwatch
from treadle.ir.graph import map_sizes
from treadle.ir.index import Index, Symbol, evaluate, symbols
from treadle.ir.ops import Failure, check_error
from treadle.planner.plan import Plan
from treadle.planner.tasks import FAULT_WORDS
from treadle.runtime.devices import HOST, backend_for
from treadle.runtime.distributed.world import joined
from treadle.runtime.executable import Executable
from treadle.runtime.extents import extents_function, is_fixed
from treadle.runtime.interrupts import raise_held_interrupt
from treadle.runtime.kernels import Binary
from treadle.runtime.program import Launch, Location, Program, RankExchange, Repeat, Step, Transfer, launches, loops
from treadle.runtime.stretches import Queued, Stretch, grouped, is_native
from treadle.runtime.timing import Timing, is_timed
from treadle.runtime.watch import watcher
from treadle.support.counters import counters
from treadle.support.memory import Memory
from treadle.support.settings import Settings

BRIEF_ITERATIONS = 1 << 14
"""Kernels this short end within microseconds. Taking the GIL back from a busy thread would take five milliseconds."""
ITERATIONS_QUEUED = 16
"""A watched loop waits for its device this often, so that progress and Ctrl-C are not far from the work."""

CACHED_STARTS = 512

_SLOT_BYTES = 8
_FRAME, _FAULT_RECORD, _CONDITION = 0, 1, 1 + FAULT_WORDS
_FIRST_VARIABLE = _CONDITION + 1


class _Start(NamedTuple):
    """What a run with some sizes begins with."""

    allocations: list[tuple[Callable[[int], Memory], int]]
    new_frame: Callable[[], Frame]
    transfers: int


class LoadedProgram(Executable):
    """Each run has a frame of int64 slots. In order, they hold:

    - the address of the frame itself,
    - the fault record,
    - the last loop condition that was read from a device,
    - the graph's variables,
    - two for each other integer, which for a loop are its counter and its bound,
    - the address of the log, in a timed run,
    - the address of each block that the CPU uses.
    """

    def __init__(
        self, program: Program, code: Mapping[tuple[str, str], Any], variables: Sequence[Symbol], settings: Settings,
        plan: Plan | None = None,
    ) -> None:  # fmt: skip
        """`code` is what was loaded for each device and name of a kernel. A timed run needs the `plan`."""
        self.program, self.overwritten, self.unchanged = program, program.overwritten, program.unchanged
        self._code, self._variables, self._settings = code, variables, settings
        homes = tuple(map(backend_for, program.input_devices))
        self.homes = homes if any(home is not HOST for home in homes) else ()
        self._loops = loops(program.steps)
        self._stopwatch = Stopwatch() if is_timed(settings) else None
        self._plan = plan if self._stopwatch else None
        self._log_slot = self._integer_slot(len(program.integers))
        self._first_block_slot = self._log_slot + 1 if self._stopwatch else self._log_slot
        places = {symbol: self._integer_slot(number) for number, symbol in enumerate(program.integers)}
        self._evaluator = functools.partial(_evaluator, places)
        self._addressed: dict[int, int] = {}
        """The slot of each block that has one."""
        self._checks: dict[NativeCall | HostCall, Launch] = {}
        self._last_loop = next((step for step in reversed(program.steps) if isinstance(step, Repeat)), None)
        self._watched: NativeLoop | None = None
        """The last loop, unless a device repeats that by itself."""
        self._reports_each_iteration = not all(map(is_native, launches(program.steps)))
        self._runner = self._new_runner()

        self._first_slots = [0] * (self._first_block_slot + len(self._addressed))
        for symbol, place in places.items():
            self._first_slots[place] = symbol.low
        self._outputs, self._slots = program.outputs, list(self._addressed.items())
        self._extents = extents_function(program, len(variables))
        self._allocators = [*map(self._allocator, range(len(program.blocks)))]
        self._starts: dict[tuple[int, ...], _Start] = {}
        self._fixed = self._start([each.low for each in variables]) if is_fixed(program) else None
        new_blocks = {block for block in program.outputs if block >= len(homes)}
        self.has_own_results = len(new_blocks) == len(program.outputs)
        self.is_indivisible = not any(isinstance(call, HostCall) for call in self._runner.calls)
        self._may_stop = bool(self._loops) or not self.is_indivisible
        self._uses_frame = self._may_stop or any(each.fault is not None for each in self._checks.values())

    def _new_runner(self) -> Runner:
        steps, settings = self.program.steps, self._settings
        instructions = self._instructions(steps)
        if self._watched and self._reports_each_iteration:
            self._watched.calls.append(HostCall(self._end_iteration))
        binaries = [self._code[each.device, each.kernel] for each in launches(steps) if is_native(each)]
        scratch_bytes = max((binary.scratch_bytes for binary in binaries), default=0)
        is_brief = not self._loops and sum(binary.iterations for binary in binaries) <= BRIEF_ITERATIONS
        slots = self._first_block_slot + len(self._addressed)
        return Runner(instructions, scratch_bytes, settings.THREADS, slots, is_brief, bool(settings.OPENMP))

    def _allocator(self, number: int) -> Callable[[int], Memory]:
        device, sizes = self.program.blocks[number]
        backend = backend_for(device)
        if all(isinstance(size, int) for size in sizes):
            return backend.allocate
        is_result = number + len(self.program.input_devices) in self.program.outputs
        return backend.allocate_result if is_result else backend.allocate_temporary

    def _start(self, sizes: Sequence[int]) -> _Start:
        block_bytes, trips, transfers = self._extents(sizes)
        slots = self._first_slots.copy()
        slots[_FIRST_VARIABLE : _FIRST_VARIABLE + len(sizes)] = sizes
        for loop, count in zip(self._loops, trips):
            counter = self._integer_slot(loop.counter)
            slots[counter : counter + 2] = -1, count
        start = _Start([*zip(self._allocators, block_bytes)], self._runner.frames(slots), transfers)
        if len(self._starts) >= CACHED_STARTS:
            self._starts = {}
        return self._starts.setdefault(tuple(sizes), start)

    def _integer_slot(self, number: int) -> int:
        """A variable takes one slot, and each integer after those takes two."""
        return _FIRST_VARIABLE + number + max(number - len(self._variables), 0)

    def _address(self, location: Location) -> tuple[int, int]:
        """The slot and the addend that give a location's address. A block gets its slot on first use."""
        block, offset = location
        if block == FAULT:
            return _FRAME, _SLOT_BYTES * _FAULT_RECORD + offset
        return self._addressed.setdefault(block, self._first_block_slot + len(self._addressed)), offset

    # From steps to the runner's instructions.

    def _instructions(self, steps: Sequence[Step]) -> list[Instruction]:
        found: list[Instruction] = []
        for step in grouped(steps, self.program.integers, bool(self._stopwatch)):
            if isinstance(step, Repeat):
                *before, loop = self._loop(step)
                found += [*before, loop]
                if step is self._last_loop and isinstance(loop, NativeLoop):
                    self._watched = loop
                continue
            call = self._native(step) if isinstance(step, Launch) else self._host(step)
            found += self._stopwatch.around(call, self._log_slot) if self._stopwatch else [call]
        return found

    def _native(self, launch: Launch) -> NativeCall:
        binary: Binary = self._code[launch.device, launch.kernel]
        arguments = (*map(self._address, launch.buffers), *((self._integer_slot(each), 0) for each in launch.integers))
        call = NativeCall(binary.code.address, arguments, binary.is_threaded, launch.fault)
        self._checks[call] = launch
        return call

    def _loop(self, loop: Repeat) -> list[Instruction]:
        counter, body = self._integer_slot(loop.counter), self._instructions(loop.steps)
        backend = backend_for(loop.device)
        if loop.condition is None or backend is HOST:
            return [NativeLoop(body, counter, loop.condition and self._address(loop.condition))]
        block, offset = loop.condition

        def read_condition(blocks: list[Memory], slots: Frame) -> None:
            with backend.lock:
                slots[_CONDITION] = int(backend.download((blocks[block], offset), 1)[0])

        read = HostCall(read_condition)
        return [read, NativeLoop([*body, read], counter, (_FRAME, _SLOT_BYTES * _CONDITION))]

    def _host(self, step: Transfer | RankExchange | list[Queued]) -> HostCall:
        if isinstance(step, Transfer):
            return HostCall(functools.partial(_transfer, step, self._evaluator))
        if isinstance(step, RankExchange):
            return HostCall(functools.partial(_exchange, step, self._evaluator, self._settings.TIMEOUT))
        backend = backend_for(step[0].device)
        action = Stretch(step, self._code, self._integer_slot, self._failure, self._last_loop)
        if not self._stopwatch or backend is HOST:
            return HostCall(action)

        def timed(blocks: list[Memory], slots: Frame) -> None:
            with backend.lock:
                Stopwatch.correct(slots[self._log_slot], backend.time(lambda: action(blocks, slots)))

        return HostCall(timed)

    # Running.

    def run(self, inputs: list[Memory], sizes: Sequence[int], results: list[Memory]) -> None:
        # All memory is taken first, so running out of it leaves the inputs as they were.
        allocations, new_frame, transfers = self._fixed or self._starts.get(tuple(sizes)) or self._start(sizes)
        blocks = [*inputs]
        for allocate, nbytes in allocations:
            blocks.append(allocate(nbytes))
        frame, timing = new_frame(), None
        if self._uses_frame:
            frame[_FRAME] = ctypes.addressof(frame)
        for block, slot in self._slots:
            frame[slot] = blocks[block].address
        if sizes and self._fixed:
            frame[_FIRST_VARIABLE : _FIRST_VARIABLE + len(sizes)] = [*sizes]
        if self._stopwatch:
            assert self._plan is not None
            timing = Timing(self._plan, self._settings, dict(zip(self._variables, sizes)), self._stopwatch.count)
            frame[self._log_slot] = timing.log.address
        on_stop = functools.partial(self._on_stop, blocks) if self._may_stop else None
        try:
            faulted = self._runner.run_in(frame, on_stop)
            if faulted is None:
                for number in self._outputs:
                    results.append(blocks[number])
        except BaseException:
            if self._runner.has_finished(frame):
                results[:] = map(blocks.__getitem__, self._outputs)
            raise
        if timing:
            timing.report(timing.log.times())
        if faulted is not None:
            raise self._failure(self._checks[self._runner.calls[faulted]], frame[_FAULT_RECORD + 1], frame)
        if transfers:
            counters.transfers += transfers

    def _on_stop(self, blocks: list[Memory], slots: Frame, at: HostCall | NativeLoop) -> None:
        if isinstance(at, HostCall):
            at.action(blocks, slots)
            return
        raise_held_interrupt()
        if self._watched and not self._reports_each_iteration:
            self._report(slots, self._watched.counter, at is self._watched)

    def _end_iteration(self, _: list[Memory], slots: Frame) -> None:
        assert self._watched is not None
        if watcher.get() and (slots[self._watched.counter] + 1) % ITERATIONS_QUEUED == 0:
            for backend in self.homes:
                with backend.lock:
                    backend.synchronize()
        self._report(slots, self._watched.counter, has_ended_iteration=True)

    def _report(self, slots: Frame, counter: int, has_ended_iteration: bool) -> None:
        if watching := watcher.get():
            finished = slots[counter] + 1 if has_ended_iteration else slots[counter]
            watching.note(max(finished, 0))  # The counter is -1 before the loop begins.
            if watching.is_interrupted:
                slots[counter + 1] = 0  # The loop's bound.

    def _failure(self, launch: Launch, found: int, slots: Frame) -> Exception:
        check = launch.check
        return check_error(check if isinstance(check, Failure) else self._evaluator(slots)(check), found)


Evaluator: TypeAlias = Callable[[Frame], Callable[[Index], int]]


def _evaluator(places: Mapping[Symbol, int], slots: Frame) -> Callable[[Index], int]:
    """Gives the value of a size at this point of a run."""
    return lambda size: max(evaluate(size, {symbol: slots[places[symbol]] for symbol in symbols(size)}), 0)


def _place(blocks: list[Memory], location: Location) -> Place:
    block, offset = location
    return blocks[block], offset


def _download(device: str, blocks: list[Memory], source: Location, nbytes: int) -> Any:
    with (backend := backend_for(device)).lock:
        return backend.download(_place(blocks, source), nbytes) if nbytes else np.empty(0, np.uint8)


def _upload(device: str, blocks: list[Memory], to: Location, data: Any) -> None:
    with (backend := backend_for(device)).lock:
        if len(data):
            backend.upload(_place(blocks, to), data)


def _transfer(step: Transfer, evaluator: Evaluator, blocks: list[Memory], slots: Frame) -> None:
    nbytes = evaluator(slots)(step.nbytes)
    _upload(step.device, blocks, step.to, _download(step.source_device, blocks, step.source, nbytes))


def _exchange(step: RankExchange, evaluator: Evaluator, seconds: float, blocks: list[Memory], slots: Frame) -> None:
    """A collective that NCCL does not take goes through the host. Data that lies there already is used in place."""
    collective = map_sizes(step.collective, evaluator(slots))
    if (nccl := joined().nccl) and backend_for(step.device) is nccl.device and nccl.takes(collective):
        return nccl.perform(collective, _place(blocks, step.to), _place(blocks, step.source))
    result_bytes, source_bytes = map(int, joined().extents(collective))
    is_on_host = backend_for(step.device) is HOST
    result = _download(step.device, blocks, step.to, result_bytes) if is_on_host else np.empty(result_bytes, np.uint8)
    joined().perform(collective, result, _download(step.device, blocks, step.source, source_bytes), seconds)
    if not is_on_host:
        _upload(step.device, blocks, step.to, result)
