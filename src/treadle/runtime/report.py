"""What `td.plan` gives: a plan with its opts chosen, to read."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from treadle.backends.reference.bank_conflicts import bank_conflicts
from treadle.ir.index import high
from treadle.ir.opt import AxisType, Opt
from treadle.ir.sharding import members
from treadle.kernel.ir.nest import nest_text
from treadle.kernel.ir.stages import Axis
from treadle.kernel.lower.lowering import lower
from treadle.planner.plan import Call, Plan, innermost
from treadle.runtime.kernels import Request, optimised, source_of
from treadle.runtime.terminal import shown_name, shown_text
from treadle.support.origins import users_lines
from treadle.support.recorder import Use, recorder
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
        self.name: str = call.name
        self.line: str = call.line
        self.axes: list[Axis] = list(kernel.axes)
        self.operands: list[str] = [storage.name for storage in kernel.operands]
        self.outputs: list[str] = [storage.name for storage in kernel.buffers if storage in kernel.written]
        self.opts: list[Opt] = list(kernel.opts)

    @property
    def nest(self) -> str:
        """The kernel as statements, with its accumulators, bounds and masks."""
        return nest_text(lower(self._kernel))

    @property
    def bank_conflicts(self) -> int:
        """On a GPU, the extra passes of shared memory for one warp, if each statement runs once."""
        return bank_conflicts(lower(self._kernel)) if self._request.target.has_work_groups else 0

    @property
    def source(self) -> str:
        """The generated code."""
        is_interpreted = self.device.startswith("SIM") and self._request.target.has_work_groups
        return self.nest if is_interpreted else source_of(self._request)

    def __str__(self) -> str:
        return shown_text(self.name, self._kernel, sys.stdout)

    def __repr__(self) -> str:
        places = dict(zip((storage.name for storage in self._kernel.buffers), map(str, self._call.regions)))
        outputs, operands = (", ".join(places[name] for name in names) for names in (self.outputs, self.operands))
        text = f"{outputs} = {self.kind} {shown_name(self.name, self._kernel, sys.stdout)}({operands})"
        return f"{text}  # {self.line}" if self.line else text


class LoopReport:
    """A loop of a plan. `calls` are those of its body."""

    kind = "loop"

    def __init__(self, call: Call, settings: Settings) -> None:
        assert call.loop is not None
        self.device, self.name, self.line = call.device, call.name, call.line
        self.axes = [Axis(call.loop.index.name, call.loop.trips, AxisType.OUTER)]
        self.calls = _reports(call.loop.calls, settings)

    def __repr__(self) -> str:
        return "\n".join([self.name, *map(repr, self.calls)]).replace("\n", "\n  ")


class CollectiveReport:
    """An allreduce, or a gather across ranks. It prints as its expansion, whose copies and kernels are its `calls`."""

    def __init__(self, call: Call, settings: Settings) -> None:
        assert call.expansion is not None
        collective, self.algorithm = call.expansion.collective, call.expansion.algorithm
        self._call, self._results = call, len(collective.types)
        self.kind, self.device, self.name, self.line = call.kind, members(collective.group), call.name, call.line
        self.calls = [] if call.crosses_ranks else _reports(call.steps, settings)

    def __str__(self) -> str:
        return "\n  ".join([repr(self), *(f"{call.device:6} {call!r}" for call in self.calls)])

    def __repr__(self) -> str:
        regions = self._call.regions
        if self._call.crosses_ranks:
            results, sources = map(str, self._call.ends)
        else:
            results = ", ".join(map(str, regions[: self._results]))
            sources = ", ".join(map(str, regions[self._results : -1]))  # The last is the workspace.
        return f"{results} = {self.name}({sources}) by {self.algorithm}"


def _report(call: Call, settings: Settings) -> Any:
    if call.loop:
        return LoopReport(call, settings)
    return CollectiveReport(call, settings) if call.expansion else CallReport(call, settings)


def _reports(calls: Sequence[Call], settings: Settings) -> list[Any]:
    return [_report(call, settings) for call in calls]


class PlanReport:
    """The calls that computing some tensors would make, and the bytes of temporary memory that they would need."""

    def __init__(self, plan: Plan, settings: Settings) -> None:
        self._plan, self._settings = plan, settings
        if settings.VIZ:
            recorder.profile.tally(plan, settings, Use(None, users_lines()))
        self.calls = _reports(plan.calls, settings)
        requests = (Request.of(call, settings) for call in innermost(plan.calls))
        # Each CPU thread has a block for its stages. A GPU keeps them in shared memory, which is not allocated.
        kernels = {optimised(request) for request in requests if not request.target.has_work_groups}
        private = max((lower(kernel).scratch_bytes for kernel in kernels), default=0)
        varying = sum(max(map(high, sizes)) for sizes in plan.temporary_bytes)
        self.scratch_bytes = plan.scratch_bytes + varying + private * settings.THREADS

    def __repr__(self) -> str:
        count = "1 call" if len(self.calls) == 1 else f"{len(self.calls)} calls"
        heading = f"plan of {count}, {self.scratch_bytes:,} bytes of scratch"
        lines = [*map(repr, self.calls), f"return {', '.join(map(str, self._plan.outputs))}"]
        return "\n".join([heading, *lines]).replace("\n", "\n  ")

    def _repr_html_(self) -> str:
        """Its picture, for a notebook."""
        return str(recorder.load_viewer().picture(self._plan, self._settings))
