"""A plan as plain data, with kernels by name and no addresses. The same value is run, and saved to disk as JSON.

A program's blocks of memory are numbered: the graph's inputs, then those that each run allocates. So are its integers:
the graph's variables, then each loop's counter and each number that a kernel is given.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from treadle.backends.interface import FAULT
from treadle.ir.dtype import DType, to_dtype
from treadle.ir.graph import Graph
from treadle.ir.index import Affine, Index, Product, Quotient, Remainder, Symbol, high
from treadle.ir.ops import Failure, Op
from treadle.ir.sharding import Collective
from treadle.planner.plan import Call, Plan, Region, expanded
from treadle.runtime.devices import backend_of, is_on_host
from treadle.runtime.distributed.world import joined
from treadle.support.errors import verify

Location: TypeAlias = tuple[int, int]
"""The number of a block, and a byte offset in it."""


class Launch(NamedTuple):
    kernel: str
    """The name of its code."""
    device: str
    buffers: tuple[Location, ...]
    integers: tuple[int, ...]
    fault: int | None
    """For a kernel that checks indices, which of its buffers is the fault record."""
    check: Index | Failure
    overwrites: bool = False
    """Whether it writes to an input."""


class Transfer(NamedTuple):
    device: str
    to: Location
    source_device: str
    source: Location
    nbytes: Index


class RankExchange(NamedTuple):
    """A collective across MPI ranks."""

    collective: Collective
    device: str
    to: Location
    source: Location


class Repeat(NamedTuple):
    counter: int
    trips: Index
    device: str
    condition: Location | None
    steps: tuple[Step, ...]


Step: TypeAlias = Launch | Transfer | RankExchange | Repeat


class Program(NamedTuple):
    steps: tuple[Step, ...]
    input_devices: tuple[str, ...]
    blocks: tuple[tuple[str, tuple[Index, ...]], ...]
    """The device of each block that a run allocates, and the sizes that it must have room for."""
    integers: tuple[Symbol, ...]
    outputs: tuple[int, ...]
    overwritten: tuple[int, ...]
    unchanged: tuple[tuple[int, int], ...]
    transfers: Index
    """How many copies between devices a run makes, if no loop ends early."""


def launches(steps: Sequence[Step]) -> list[Launch]:
    found = []
    for step in steps:
        if isinstance(step, Repeat):
            found += launches(step.steps)
        elif isinstance(step, Launch):
            found.append(step)
    return found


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
        home, number = "CPU" if is_on_host(device) else device, region.number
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
        total += call.loop.trips * _transfers(call.loop.calls) if call.loop else call.kind != "kernel"
    return total


_RECORDS: dict[str, Any] = {
    record.__name__: record
    for record in (
        Program,
        Launch,
        Transfer,
        RankExchange,
        Repeat,
        Collective,
        Failure,
        Affine,
        Symbol,
        Quotient,
        Remainder,
        Product,
    )
} | {"Op": Op.__getitem__, "DType": to_dtype}


def _fields(record: Any) -> Iterable[Any]:
    match record:
        case tuple():
            return record
        case Affine():
            return record.terms, record.constant
        case Symbol():
            return record.name, record.low, record.high, record.serial
        case Op() | DType():
            return (record.name,)
        case Product():
            return record.factors
        case Quotient() | Remainder():
            return record.operands
    raise AssertionError(f"a program cannot hold {record!r}")


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, (int, str)):
        return value
    if type(value) is tuple:
        return [each if type(each) is int else _plain(each) for each in value]
    # A loop's index is saved as a plain symbol, since a program needs only its range.
    return {"Symbol" if isinstance(value, Symbol) else type(value).__name__: [*map(_plain, _fields(value))]}


def _restored(value: Any) -> Any:
    if isinstance(value, dict):
        ((name, fields),) = value.items()
        return _RECORDS[name](*map(_restored, fields))
    return tuple(map(_restored, value)) if isinstance(value, list) else value


def to_json(program: Program) -> str:
    return json.dumps(_plain(program), separators=(",", ":"))


def from_json(text: str | bytes) -> Program:
    program: Program = _restored(json.loads(text))
    return program
