"""From a plan to a program: regions become numbered blocks, and kernels go by name."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from treadle.backends.interface import FAULT
from treadle.ir.graph import Graph
from treadle.ir.index import Index, high
from treadle.planner.plan import Call, Plan, Region, expanded
from treadle.runtime.devices import backend_of, is_on_host
from treadle.runtime.distributed.world import joined
from treadle.runtime.program import Launch, Location, Program, RankExchange, Repeat, Step, Transfer
from treadle.support.errors import verify


def is_launched(call: Call) -> bool:
    """Whether the call runs its kernel. A copy's kernel moves one dense range, which a device's driver does itself."""
    if call.kind == "copy":
        return backend_of(call.device) == backend_of(call.source or call.device) == "CPU"
    return call.kind == "kernel"


class _Linker:
    def __init__(self, plan: Plan, graph: Graph, name_of: Callable[[Call], str]) -> None:
        self._name_of, self._first = name_of, len(graph.input_devices)
        self.integers = {variable: number for number, variable in enumerate(graph.variables)}
        self.blocks: list[tuple[str, tuple[Index, ...]]] = [("CPU", (nbytes,)) for nbytes in plan.result_bytes]
        self._temporary_bytes, self._scratch_bytes = plan.temporary_bytes, plan.scratch_bytes
        self._numbers: dict[tuple[str, int, str], int] = {}

    def location(self, region: Region, device: str, nbytes: Index) -> Location:
        """Each accelerator has its own temporaries, which grow to hold every region in them."""
        if region.block == "input":
            return region.number, region.offset
        if region.block == "fault":
            return FAULT, region.offset
        home = "CPU" if is_on_host(device) else device
        number = region.number
        if region.block != "result":
            number = self._numbers.setdefault((region.block, region.number, home), len(self.blocks))
        if number == len(self.blocks):
            self.blocks.append((home, (0,)))
        sizes = self._temporary_bytes[region.number] if region.block == "temporary" else self.blocks[number][1]
        if region.block == "scratch":
            sizes = (min(max(high(sizes[0]), region.offset + high(nbytes)), self._scratch_bytes),)
        self.blocks[number] = home, sizes
        return self._first + number, region.offset

    def steps(self, calls: Sequence[Call]) -> tuple[Step, ...]:
        return tuple(map(self._step, expanded(calls)))

    def _step(self, call: Call) -> Step:
        device, regions = call.device, call.regions
        if loop := call.loop:
            counter = self.integers.setdefault(loop.index, len(self.integers))
            condition = loop.condition and self.location(loop.condition, device, 1)
            return Repeat(counter, loop.trips, device, condition, self.steps(loop.calls))
        if call.expansion:
            collective = call.expansion.collective
            to, source = map(self.location, call.ends, (device, device), joined().extents(collective))
            return RankExchange(collective, device, to, source)
        sizes = [buffer.size * buffer.dtype.itemsize for buffer in call.kernel.buffers]
        if not is_launched(call):
            source_device = call.source or device
            if len(regions) < 2:
                verify(high(call.nbytes) == 0, "a copy of some bytes lacks a buffer")
                return Transfer(device, (0, 0), source_device, (0, 0), 0)
            to, source = map(self.location, regions, (device, source_device), sizes)
            return Transfer(device, to, source_device, source, call.nbytes)
        buffers = tuple(self.location(region, device, nbytes) for region, nbytes in zip(regions, sizes))
        integers = tuple(self.integers.setdefault(each, len(self.integers)) for each in call.variables)
        fault = next((number for number, region in enumerate(regions) if region.block == "fault"), None)
        written = call.kernel.written
        overwrites = any(at.block == "input" and buffer in written for buffer, at in zip(call.kernel.buffers, regions))
        return Launch(self._name_of(call), device, buffers, integers, fault, call.check, overwrites)


def link(plan: Plan, graph: Graph, name_of: Callable[[Call], str]) -> Program:
    """`plan` is that of `graph`, and `name_of` names the code of a call that is launched."""
    linker, inputs = _Linker(plan, graph, name_of), graph.input_devices
    steps = linker.steps(plan.calls)
    outputs = tuple(each.number if each.block == "input" else len(inputs) + each.number for each in plan.outputs)
    return Program(
        steps, inputs, tuple(linker.blocks), tuple(linker.integers), outputs, plan.overwritten, plan.unchanged,
        _transfers(plan.calls),
    )  # fmt: skip


def _transfers(calls: Sequence[Call]) -> Index:
    total: Index = 0
    for call in expanded(calls):
        if call.loop:
            total += call.loop.trips * _transfers(call.loop.calls)
        elif call.kind != "kernel":
            total += 1
    return total
