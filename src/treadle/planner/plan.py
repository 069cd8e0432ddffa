"""The plan form: calls in order, and where in memory each of their buffers lies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from treadle.ir.index import Index, Symbol, high
from treadle.ir.ops import Failure
from treadle.ir.opt import Opt
from treadle.ir.sharding import Collective, is_distributed
from treadle.kernel.ir.stages import Kernel, verify_kernel
from treadle.support.caching import cached_property
from treadle.support.errors import verify
from treadle.support.origins import Origin
from treadle.support.recorder import Story

CallKind = Literal["kernel", "copy", "allreduce", "loop"]


class Region(NamedTuple):
    """Bytes from `offset` on, in a block of memory: an input, a new result, temporaries or the fault record.

    Temporaries of fixed sizes lie in the one scratch block, and those whose sizes vary in temporary blocks.
    """

    block: Literal["input", "result", "scratch", "temporary", "fault"]
    number: int
    offset: int = 0

    def shifted(self, nbytes: int) -> Region:
        return Region(self.block, self.number, self.offset + nbytes) if nbytes else self

    def __str__(self) -> str:
        name = f"{self.block}{self.number}" if self.block not in ("scratch", "fault") else self.block
        return f"{name}+{self.offset}" if self.offset else name


@dataclass(frozen=True)
class Call:
    """One entry of a plan. It has a region for each of its kernel's buffers, and a symbol for each variable."""

    kind: CallKind
    kernel: Kernel
    regions: tuple[Region, ...]
    variables: tuple[Symbol, ...]
    device: str
    opts: tuple[Opt, ...] | None = None
    """The opts that the user gave, if any."""
    check: Index | Failure = 0
    """For a call that checks indices, the size of the axis that they must lie in; or what else it raises."""
    loop: Repetition | None = None
    source: str = ""
    """For a copy, the device that it reads."""
    nbytes: Index = 0
    """For a copy, how much it moves."""
    expansion: CollectivePlan | None = None
    """For a collective. Its regions are the results, the sources, and then a workspace."""
    name: str = field(default="copy", compare=False)
    """What the call computes, in the user's words. It is distinct within a plan, and is only ever shown."""
    origin: Origin | None = field(default=None, compare=False)
    """Where that was written in the graph that was planned, if origins were recorded."""

    @property
    def line(self) -> str:
        """Where the call was written, as `mlp.py:12`, or else empty."""
        return self.origin.label if self.origin else ""

    @property
    def crosses_ranks(self) -> bool:
        return self.expansion is not None and is_distributed(self.expansion.collective.group)

    @property
    def ends(self) -> tuple[Region, Region]:
        """For a call that crosses ranks, its result and its source. A token follows each."""
        result, _, source, *_ = self.regions
        return result, source

    @property
    def steps(self) -> list[Call]:
        """The calls that run: for a collective within this process its expansion, and otherwise itself."""
        return [self] if self.expansion is None or self.crosses_ranks else self._expanded

    @cached_property
    def _expanded(self) -> list[Call]:
        assert self.expansion is not None

        def placed(region: Region) -> Region:
            return self.regions[region.number].shifted(region.offset)

        return [
            replace(call, regions=tuple(map(placed, call.regions)), name=f"{self.name}.{number}", origin=self.origin)
            for number, call in enumerate(self.expansion.calls, 1)
        ]


class CollectivePlan(NamedTuple):
    """How a collective is carried out. The inputs of its calls are the regions of the collective's own call."""

    collective: Collective
    algorithm: str
    calls: tuple[Call, ...]
    workspace_bytes: int


class Repetition(NamedTuple):
    """Makes `calls` for each value of `index` below `trips`, for as long as the bool at `condition` is true."""

    index: Symbol  # type: ignore[assignment]
    trips: Index
    condition: Region | None
    calls: tuple[Call, ...]


def expanded(calls: Sequence[Call]) -> list[Call]:
    return [step for call in calls for step in call.steps]


def innermost(calls: Sequence[Call]) -> list[Call]:
    """The calls, with each loop replaced by those of its body, and each collective by its steps."""
    return [each for call in calls for each in (innermost(call.loop.calls) if call.loop else call.steps)]


@dataclass(frozen=True)
class Plan:
    """`outputs` says where each output lies, and `result_bytes` has the size of each block that a run allocates."""

    calls: tuple[Call, ...]
    outputs: tuple[Region, ...]
    result_bytes: tuple[Index, ...]
    scratch_bytes: int
    temporary_bytes: tuple[tuple[Index, ...], ...]
    """For each temporary block, the sizes of the values that take turns in it."""
    overwritten: tuple[int, ...]
    """The inputs that the calls write to."""
    unchanged: tuple[tuple[int, int], ...]
    """Pairs (output, input) that are the same value."""
    story: Story | None = field(default=None, compare=False, repr=False)
    """How the plan was made, if it is to be shown."""


def _lines(calls: Sequence[Call]) -> list[str]:
    lines = []
    for call in calls:
        if call.loop:
            lines += [f"loop {call.loop.index} < {call.loop.trips}", *(f"  {line}" for line in _lines(call.loop.calls))]
        else:
            lines.append(f"{call.kind} {call.kernel.name}({', '.join(map(str, call.regions + call.variables))})")
    return lines


def plan_text(plan: Plan) -> str:
    return "\n".join([*_lines(plan.calls), f"return {', '.join(map(str, plan.outputs))}"])


def verify_plan(plan: Plan) -> None:
    filled = {("fault", 0)}  # The blocks, by kind and number, that some call has written to.
    for kernel in {call.kernel for call in innermost(plan.calls)}:
        verify_kernel(kernel)
    for call in innermost(plan.calls):
        kernel, written = call.kernel, call.kernel.written
        if call.crosses_ranks:
            filled.update(region[:2] for region in call.regions)
            continue
        verify(len(call.regions) == len(kernel.buffers), f"{kernel.name} gets the wrong number of buffers")
        verify(len(call.variables) == len(kernel.variables), f"{kernel.name} gets the wrong number of variables")
        for buffer, region in zip(kernel.buffers, call.regions):
            block, number, offset = region
            end = offset + (buffer.size - buffer.shortfall) * buffer.dtype.itemsize
            if block in ("scratch", "result"):
                room = plan.scratch_bytes if block == "scratch" else high(plan.result_bytes[number])
                verify(end <= room, f"{kernel.name} reaches past the end of {region}")
            if buffer in written:
                verify(block != "input" or number in plan.overwritten, f"{kernel.name} overwrites {region} unannounced")
            else:
                verify(block == "input" or (block, number) in filled, f"{kernel.name} reads {region} too early")
        filled.update(region[:2] for buffer, region in zip(kernel.buffers, call.regions) if buffer in written)
