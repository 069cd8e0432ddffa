"""What `td.plan` gives: a plan with its opts chosen, to read."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

from treadle.ir.opt import AxisType, Opt
from treadle.ir.sharding import members
from treadle.kernel.ir.nest import nest_text
from treadle.kernel.ir.stages import Axis
from treadle.kernel.lower.lowering import lower
from treadle.planner.plan import Call, Plan, innermost
from treadle.runtime.kernels import Request, optimised, source_of
from treadle.runtime.terminal import shown_name, shown_text
from treadle.support.recorder import recorder
from treadle.support.settings import Settings


class CallReport:
    """One call of a plan. It prints as its kernel's loops and stages."""

    def __init__(self, call: Call, settings: Settings) -> None:
        self._call, self._request = call, Request.of(call, settings)
        self._kernel = kernel = optimised(self._request)
        self.kind: str = call.kind
        self.device: str = call.device
        self.origin: str = call.source or call.device
        """For a copy, the device that it reads."""
        self.name: str = kernel.name
        self.axes: list[Axis] = list(kernel.axes)
        self.operands: list[str] = [storage.name for storage in kernel.operands]
        self.outputs: list[str] = [storage.name for storage in kernel.buffers if storage in kernel.written]
        self.opts: list[Opt] = list(kernel.opts)

    @property
    def nest(self) -> str:
        """The kernel as statements, with its accumulators, bounds and masks."""
        return nest_text(lower(self._kernel))

    @property
    def source(self) -> str:
        """The generated code."""
        is_interpreted = self.device.startswith("SIM") and self._request.target.has_work_groups
        return self.nest if is_interpreted else source_of(self._request)

    def __str__(self) -> str:
        return shown_text(self._kernel, sys.stdout)

    def __repr__(self) -> str:
        places = dict(zip((storage.name for storage in self._kernel.buffers), map(str, self._call.regions)))
        outputs, operands = (", ".join(places[name] for name in names) for names in (self.outputs, self.operands))
        return f"{outputs} = {self.kind} {shown_name(self._kernel, sys.stdout)}({operands})"


class LoopReport:
    """A loop of a plan. `calls` are those of its body."""

    kind = "loop"

    def __init__(self, call: Call, settings: Settings) -> None:
        assert call.loop is not None
        self.device, self.name = call.device, f"loop_{call.loop.trips}"
        self.axes = [Axis(call.loop.index.name, call.loop.trips, AxisType.OUTER)]
        self.calls = _reports(call.loop.calls, settings)

    def __repr__(self) -> str:
        return "\n".join([self.name, *map(repr, self.calls)]).replace("\n", "\n  ")


class CollectiveReport:
    """An allreduce, or a gather across ranks. It prints as its expansion, whose copies and kernels are its `calls`."""

    def __init__(self, call: Call, settings: Settings) -> None:
        assert call.expansion is not None
        collective, self.algorithm, _, _ = call.expansion
        self._call, self._results = call, len(collective.types)
        self.kind, self.device, self.name = call.kind, members(collective.group), f"{collective.name}_{collective.size}"
        self.calls = [] if call.crosses_ranks else _reports(call.steps, settings)

    def __str__(self) -> str:
        return "\n  ".join([repr(self), *(f"{call.device:6} {call!r}" for call in self.calls)])

    def __repr__(self) -> str:
        regions = self._call.regions
        ends = [[end] for end in self._call.ends] if self._call.crosses_ranks else None
        results, sources = (
            ", ".join(map(str, each)) for each in ends or (regions[: self._results], regions[self._results : -1])
        )
        return f"{results} = {self.name}({sources}) by {self.algorithm}"


def _reports(calls: Sequence[Call], settings: Settings) -> list[Any]:
    kinds = (LoopReport if call.loop else CollectiveReport if call.expansion else CallReport for call in calls)
    return [kind(call, settings) for kind, call in zip(kinds, calls)]


class PlanReport:
    """The calls that computing some tensors would make, and the bytes of temporary memory that they would need."""

    def __init__(self, plan: Plan, settings: Settings, plan_again: Callable[[Settings], Plan]) -> None:
        self._plan, self._settings, self._plan_again = plan, settings, plan_again
        if settings.VIZ:
            recorder.profile.tally(plan, settings)
        self.calls = _reports(plan.calls, settings)
        requests = (Request.of(call, settings) for call in innermost(plan.calls))
        # Each CPU thread has a block for its stages. A GPU keeps them in shared memory, which is not allocated.
        kernels = {optimised(request) for request in requests if not request.target.has_work_groups}
        private = max((lower(kernel).scratch_bytes for kernel in kernels), default=0)
        self.scratch_bytes = plan.scratch_bytes + private * settings.THREADS

    def __repr__(self) -> str:
        heading = (
            f"plan of {len(self.calls)} call{'s' * (len(self.calls) != 1)}, {self.scratch_bytes:,} bytes of scratch"
        )
        lines = [*map(repr, self.calls), f"return {', '.join(map(str, self._plan.outputs))}"]
        return "\n".join([heading, *lines]).replace("\n", "\n  ")

    def _repr_html_(self) -> str:
        """Its picture, for a notebook. Without VIZ the passes were not recorded, so they run again."""
        plan = self._plan if self._plan.story else self._plan_again(self._settings._replace(VIZ=1))
        return str(recorder.load_viewer().picture(plan, self._settings))
