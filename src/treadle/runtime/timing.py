"""What becomes of a timed run: DEBUG=2 prints it, and VIZ keeps it for the page."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence

from treadle.backends.llvm.stopwatch import Log, Times
from treadle.ir.index import Symbol
from treadle.kernel.ir.work import bytes_touched, operations
from treadle.planner.plan import Call, Plan, expanded, innermost
from treadle.runtime.attribution import running
from treadle.runtime.kernels import Request, optimised
from treadle.runtime.terminal import shown_name
from treadle.support.counters import counters
from treadle.support.origins import users_lines
from treadle.support.platform import now
from treadle.support.recorder import Profile, Run, Use, recorder
from treadle.support.settings import Settings

NAME_COLUMNS = 48


def is_timed(settings: Settings) -> bool:
    return settings.DEBUG >= 2 or bool(settings.VIZ)


def own_values(call: Call, values: Mapping[Symbol, int]) -> dict[Symbol, int]:
    """The values of a kernel's variables. One that is not given, such as a loop's index, stands at its middle."""
    pairs = zip(call.kernel.variables, call.variables)
    return {inner: values.get(outer, (outer.low + outer.high) // 2) for inner, outer in pairs}


class Timing:
    """One run of `plan`, from now until `report`."""

    def __init__(self, plan: Plan, settings: Settings, values: Mapping[Symbol, int], calls: int) -> None:
        self._plan, self._settings, self._values = plan, settings, values
        self._use = Use(running.get(), users_lines())
        self._profile = recorder.profile if settings.VIZ else None
        self.log = Log(calls, self._profile.room if self._profile else 0)
        self._live_bytes, self._start = counters.live_bytes, now()

    def _keep(self, profile: Profile, times: Times) -> None:
        """Adds the run to its plan's totals. It is kept as a run of its own only while the profile has room."""
        tally, values = profile.tally(self._plan, self._settings, self._use), tuple(self._values.items())
        tally.runs += 1
        tally.nanoseconds = tally.nanoseconds + times.nanoseconds
        tally.counts[values] = tally.counts.get(values, 0) + times.counts
        profile.peak_bytes = max(profile.peak_bytes, self._live_bytes)
        profile.end = now()
        if profile.room:
            profile.runs.append(Run(tally, self._start, profile.end, self._live_bytes, times.laps))
            profile.room = max(profile.room - max(len(times.laps), 1), 0)

    def report(self, times: Times) -> None:
        if self._profile:
            with self._profile.lock:
                self._keep(self._profile, times)
        if self._settings.DEBUG >= 2:
            for line in self._lines(self._plan.calls, times, 0, ""):
                print(line, file=sys.stderr)

    def _lines(self, calls: Sequence[Call], times: Times, first: int, indent: str) -> Iterator[str]:
        """`first` is the place in `times` of the first call. A line in a loop gives the sum over all iterations."""
        for call in expanded(calls):
            end = first + len(innermost([call]))
            nanoseconds = max(int(times.nanoseconds[first:end].sum()), 1)
            where = self._use.origin(call.origin).label
            if call.loop:
                yield f"{_line(call, indent + call.name, 0, nanoseconds)}  {where}".rstrip()
                yield from self._lines(call.loop.calls, times, first, indent + "  ")
            elif count := int(times.counts[first]):
                yield f"{self._kernel_line(call, count, nanoseconds, indent)}  {where}".rstrip()
            first = end

    def _kernel_line(self, call: Call, count: int, nanoseconds: int, indent: str) -> str:
        kernel, values = optimised(Request.of(call, self._settings)), own_values(call, self._values)
        name = shown_name(call.name, kernel, sys.stderr)
        unseen = len(name) - len(shown_name(call.name, kernel))
        flops = count * operations(call.kernel, values) / nanoseconds
        bandwidth = count * bytes_touched(call.kernel, values) / nanoseconds
        repeats = f"  {count:,} calls" if indent else ""
        return f"{_line(call, indent + name, unseen, nanoseconds)} {flops:8.1f} GFLOP/s {bandwidth:7.1f} GB/s{repeats}"


def _line(call: Call, name: str, unseen: int, nanoseconds: int) -> str:
    """`unseen` characters of the name are colour codes."""
    return f"{call.device:6} {name:{NAME_COLUMNS + unseen}} {nanoseconds / 1e3:10.1f} us"
