"""A plan run from Python, for devices other than the CPU. Each stretch of kernels on one device is started together."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from treadle.backends.interface import Backend, Place, Step
from treadle.ir.index import Symbol, evaluate
from treadle.ir.sharding import Collective
from treadle.planner.emit import FAULT_WORDS
from treadle.planner.plan import Call, Plan, Region, expanded, innermost
from treadle.runtime.devices import HOST, backend_for
from treadle.runtime.distributed.world import joined
from treadle.runtime.kernels import Request, describe, loaded_on
from treadle.runtime.timing import Laps, Timing, is_timed
from treadle.runtime.watch import Watcher, watcher
from treadle.support.counters import counters
from treadle.support.errors import index_out_of_range, verify
from treadle.support.memory import Memory
from treadle.support.recorder import now
from treadle.support.settings import Settings

STEPS_BETWEEN_REPORTS = 16
"""A watched loop waits for its device this often, so that progress and Ctrl-C are not far from the work."""


@dataclass
class _Run:
    blocks: list[Memory]
    values: list[int]
    watching: Watcher | None = None
    laps: Laps | None = None


Action: TypeAlias = Callable[[_Run], object]


def _checks_indices(call: Call) -> bool:
    return any(region.block == "fault" for region in call.regions)


class SteppedProgram:
    """Its blocks are the inputs, the results, and then each device's temporaries and fault record, if needed."""

    def __init__(self, plan: Plan, variables: Sequence[Symbol], settings: Settings, homes: Sequence[str]) -> None:
        """`homes` is the device of each input."""
        self.overwritten, self.unchanged = plan.overwritten, plan.unchanged
        self.homes = tuple(map(backend_for, homes))
        self._plan, self._settings = plan, settings
        self._slots = {variable: slot for slot, variable in enumerate(variables)}
        self._backends = {backend_for(call.device) for call in innermost(plan.calls)}
        self._fresh: list[tuple[Backend, int]] = [(HOST, nbytes) for nbytes in plan.result_bytes]
        self._numbers: dict[tuple[str, Backend], int] = {}
        if settings.DEBUG >= 1:
            count = len(innermost(plan.calls))
            print(f"treadle: {count} calls, {plan.scratch_bytes:,} bytes of temporaries", file=sys.stderr)
        self._described: set[Request] = set()
        self._is_timed, self._timed_calls = is_timed(settings), 0
        self._actions = self._actions_for(plan.calls, is_outermost=True)
        self._outputs = [each.number + len(homes) * (each.block == "result") for each in plan.outputs]

    def _place(self, region: Region, backend: Backend, nbytes: int) -> tuple[int, int]:
        """The number of the block that holds `region` on `backend`, which is made large enough, and the offset."""
        if region.block == "input":
            verify(self.homes[region.number] is backend, f"{region} is used on another device")
            return region.number, region.offset
        if region.block == "result":
            number, size = region.number, self._fresh[region.number][1]
        else:
            if (number := self._numbers.setdefault((region.block, backend), len(self._fresh))) == len(self._fresh):
                self._fresh.append((backend, 8 * FAULT_WORDS if region.block == "fault" else 0))
            size = max(self._fresh[number][1], region.offset + nbytes)
        self._fresh[number] = backend, size
        return len(self.homes) + number, region.offset

    def _actions_for(self, calls: Sequence[Call], is_outermost: bool = False) -> list[Action]:
        stretches: list[list[Call]] = []
        for before, call in itertools.pairwise([None, *expanded(calls)]):
            assert call is not None
            is_alike = before and (before.kind, before.device) == ("kernel", call.device) and call.kind == "kernel"
            if before and is_alike and not self._is_timed and not _checks_indices(before):
                stretches[-1].append(call)
            else:
                stretches.append([call])
        actions = []
        for stretch in stretches:
            call = stretch[-1]
            if call.loop:
                action = self._loop(call, is_outermost and call is [each for each in calls if each.loop][-1])
            elif call.expansion:
                action = self._collective(call, call.expansion.collective)
            else:
                action = self._copy(call) if call.kind == "copy" else self._kernels(stretch)
            actions.append(self._timed(call, action) if self._is_timed and not call.loop else action)
        return actions

    def _step(self, call: Call, backend: Backend) -> Step:
        request = Request.of(call, self._settings)
        if self._settings.DEBUG >= 3 and request not in self._described:
            self._described.add(request)
            describe(request, self._settings.DEBUG)
        sizes = (buffer.size * buffer.dtype.itemsize for buffer in call.kernel.buffers)
        return Step(
            loaded_on(call.device, request, self._settings.THREADS),
            tuple(self._place(region, backend, nbytes) for region, nbytes in zip(call.regions, sizes)),
            tuple(self._slots[variable] for variable in call.variables),
        )

    def _kernels(self, calls: Sequence[Call]) -> Action:
        backend = backend_for(calls[0].device)
        batch = backend.batch([self._step(call, backend) for call in calls])
        if not _checks_indices(calls[-1]):
            return lambda run: batch(run.blocks, run.values)
        number, _ = self._place(Region("fault", 0), backend, 0)

        def checked(run: _Run) -> None:
            record = run.blocks[number], 0
            backend.upload(record, np.zeros(8 * FAULT_WORDS, np.uint8))
            batch(run.blocks, run.values)
            has_failed, index = backend.download(record, 16).view(np.int64).tolist()
            if has_failed:
                raise index_out_of_range(index, evaluate(calls[-1].checked_size, dict(zip(self._slots, run.values))))

        return checked

    def _copy(self, call: Call) -> Action:
        """Its kernel would copy one dense range, so the bytes of that range are moved instead."""
        target, origin = backend_for(call.device), backend_for(call.source)
        nbytes = max((buffer.size * buffer.dtype.itemsize for buffer in call.kernel.buffers), default=0)
        ends = [self._place(region, each, nbytes) for region, each in zip(call.regions, (target, origin))]

        def copy(run: _Run) -> None:
            counters.transfers += 1
            if nbytes and len(ends) == 2:
                to, source = ((run.blocks[number], offset) for number, offset in ends)
                target.upload(to, origin.download(source, nbytes))

        return copy

    def _collective(self, call: Call, collective: Collective) -> Action:
        """Across ranks, by way of the host."""
        backend, world = backend_for(call.device), joined()
        extents = world.extents(collective)
        (to, to_offset), (source, offset) = map(self._place, call.ends, [backend] * 2, extents)

        def perform(run: _Run) -> None:
            counters.transfers += 1
            result = np.empty(extents[0], np.uint8)
            given = backend.download((run.blocks[source], offset), extents[1]) if extents[1] else result[:0]
            world.perform(collective, result, given, self._settings.TIMEOUT)
            if extents[0]:
                backend.upload((run.blocks[to], to_offset), result)

        return perform

    def _loop(self, call: Call, is_watched: bool) -> Action:
        assert call.loop is not None
        (index, trips, condition, calls), backend = call.loop, backend_for(call.device)
        slot = self._slots.setdefault(index, len(self._slots))
        body, flag = self._actions_for(calls), condition and self._place(condition, backend, 1)

        def repeat(run: _Run) -> None:
            place: Place | None = flag and (run.blocks[flag[0]], flag[1])
            for step in range(trips):
                if place and not backend.download(place, 1)[0]:
                    break
                run.values[slot] = step
                for action in body:
                    action(run)
                if is_watched and run.watching and self._should_stop(run, run.watching, step + 1):
                    break

        return repeat

    def _should_stop(self, run: _Run, watching: Watcher, finished: int) -> bool:
        for backend in self._backends if finished % STEPS_BETWEEN_REPORTS == 0 else ():
            backend.synchronize()
        watching.note(finished)
        return watching.is_interrupted

    def _timed(self, call: Call, action: Action) -> Action:
        number, backend = self._timed_calls, backend_for(call.device)
        self._timed_calls += 1

        def timed(run: _Run) -> None:
            assert run.laps is not None
            run.laps.add(number, now(), round(1e9 * backend.time(lambda: action(run))))

        return timed

    def run(self, inputs: list[Memory], values: Sequence[int]) -> list[Memory]:
        # All memory is taken first, so running out of it leaves the inputs as they were.
        blocks = [*inputs, *(backend.allocate(nbytes) for backend, nbytes in self._fresh)]
        run = _Run(blocks, [*values, *[0] * (len(self._slots) - len(values))], watcher.get())
        if self._is_timed:
            timing = Timing(self._plan, self._settings, dict(zip(self._slots, values)))
            run.laps = Laps(self._timed_calls, timing.room)
            self._perform(run)
            timing.report(run.laps.times())
        else:
            self._perform(run)
        return [blocks[number] for number in self._outputs]

    def _perform(self, run: _Run) -> None:
        for action in self._actions:
            action(run)
