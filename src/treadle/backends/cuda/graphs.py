"""Kernels as a CUDA graph, which one call launches. A loop is a conditional node, so the device repeats it alone."""

from __future__ import annotations

import array
import ctypes
import itertools
import operator
import re
from collections.abc import Sequence
from importlib import resources
from typing import TYPE_CHECKING, Any, TypeAlias

from treadle.backends.cuda import driver
from treadle.backends.gpu.dialects import SYMBOL
from treadle.backends.interface import FAULT, Dispatch, DispatchLoop, Place
from treadle.planner.tasks import FAULT_WORDS
from treadle.support.errors import verify
from treadle.support.memory import Memory
from treadle.targets.target import ARGUMENT_BYTES

if TYPE_CHECKING:
    from treadle.backends.cuda.device import CudaDevice, CudaFunction

LOOP_SOURCE = resources.files(__package__).joinpath("loop.cu").read_text()
_START, _STOP = -2, -1
"""Among the integers of a loop's run, those that say which iterations to make."""

Argument: TypeAlias = tuple[str, int, int]
"""Whether it is a "block", an "integer" or a "constant"; the number of that; and what to add to it."""

_address_of = operator.attrgetter("address")


def _constant(value: int) -> Argument:
    return "constant", 0, value


def pointers_to(arguments: array.array[int]) -> array.array[int]:
    """The driver takes a kernel's arguments as an array of their addresses."""
    first, count = arguments.buffer_info()
    return array.array("q", range(first, first + ARGUMENT_BYTES * count, ARGUMENT_BYTES))


def with_variables_in_memory(source: str, numbers: Sequence[int]) -> str:
    """The same kernel, given the addresses of some variables in place of their values."""
    definitions, name, entry = source.rpartition(f" {SYMBOL}(")
    parameters, brace, body = entry.partition("{")
    for number in numbers:
        parameters, count = re.subn(rf"\bi64 variable{number}\b", f"const i64* place{number}", parameters)
        verify(count == 1, f"a kernel has no parameter for its variable {number}")
        body = f"\n  const i64 variable{number} = *place{number};{body}"
    return "".join([definitions, name, parameters, brace, body])


class _Node:
    def __init__(self, code: CudaFunction, count: int) -> None:
        self.code, self.arguments = code, array.array("q", bytes(ARGUMENT_BYTES * count))
        self._pointers = pointers_to(self.arguments)
        self.launch = launch = driver.bindings().CUDA_KERNEL_NODE_PARAMS()
        launch.func, launch.sharedMemBytes = code.handle, code.shared_bytes
        launch.gridDimX, launch.gridDimY, launch.gridDimZ = code.blocks, 1, 1
        launch.blockDimX, launch.blockDimY, launch.blockDimZ = code.block_size, 1, 1
        launch.kernelParams = self._pointers.buffer_info()[0]
        self.handle: Any = None


class Graph:
    """A chain of nodes. Before each launch, those whose arguments have changed are given the new."""

    def __init__(
        self, device: CudaDevice, steps: Sequence[Dispatch | DispatchLoop], blocks: Sequence[Memory],
        values: Sequence[int], fault_records: int = 0,
    ) -> None:  # fmt: skip
        """`blocks` and `values` are those of the first run."""
        self._device, self._fault_records = device, fault_records
        self.counters: list[Memory] = []
        """For each loop, outermost first, its counter and its bound."""
        self._uses: dict[str, dict[int, list[tuple[_Node, int, int]]]] = {"block": {}, "integer": {}}
        self._first = {"block": [*map(_address_of, blocks)], "integer": values, "constant": [0]}
        graph = device.call("cuGraphCreate", 0)
        device.release_with(self, "cuGraphDestroy", graph)  # Its nodes are what names those of the executable.
        self._nodes: list[_Node] = []
        self._add(graph, [], steps, {})
        self._executable = device.call("cuGraphInstantiate", graph, 0)
        device.release_with(self, "cuGraphExecDestroy", self._executable)
        self._blocks, self._integers = [*self._uses["block"]], [*self._uses["integer"]]
        self._users = [*self._uses["block"].values(), *self._uses["integer"].values()]
        self._given = self._arguments(blocks, values)
        self._stale: dict[_Node, None] = {}

    # Building. Each method adds nodes after `last`, which holds the chain's last node if it has one, and updates that.

    def _add(
        self, graph: Any, last: list[Any], steps: Sequence[Dispatch | DispatchLoop], counters: dict[int, int]
    ) -> None:
        """`counters` has the address of each integer that is the counter of a loop around `steps`."""
        for step in steps:
            if isinstance(step, DispatchLoop):
                self._add_loop(graph, last, step, counters)
            elif step.code.blocks:
                in_memory = tuple(place for place, number in enumerate(step.variables) if number in counters)
                arguments: list[Argument] = [("block", *buffer) for buffer in step.buffers]
                for number in step.variables:
                    arguments.append(_constant(counters[number]) if number in counters else ("integer", number, 0))
                self._add_kernel(graph, last, self._device.reading_variables(step.code, in_memory), arguments)

    def _add_kernel(self, graph: Any, last: list[Any], code: CudaFunction, arguments: Sequence[Argument]) -> None:
        self._nodes.append(node := _Node(code, len(arguments)))
        for place, (kind, number, addend) in enumerate(arguments):
            node.arguments[place] = self._first[kind][number] + addend
            if kind in self._uses:
                self._uses[kind].setdefault(number, []).append((node, place, addend))
        node.handle = self._device.call("cuGraphAddKernelNode", graph, last, len(last), node.launch)
        last[:] = [node.handle]

    def _add_loop(self, graph: Any, last: list[Any], loop: DispatchLoop, counters: dict[int, int]) -> None:
        device, bindings = self._device, driver.bindings()
        self.counters.append(counter := device.allocate(2 * ARGUMENT_BYTES))
        handle = device.call("cuGraphConditionalHandleCreate", graph, device.context, 0, 0)
        common: list[Argument] = [
            _constant(counter.address),
            ("block", *loop.condition) if loop.condition else _constant(0),
            ("block", FAULT, 0) if self._fault_records else _constant(0),
            *map(_constant, (self._fault_records, FAULT_WORDS, ctypes.c_int64(int(handle)).value)),
        ]
        start = _constant(0) if counters else ("integer", _START, 0)
        stop = ("integer", loop.bound if counters else _STOP, 0)
        self._add_kernel(graph, last, device.loop_step, [*common, _constant(True), start, stop])

        node = bindings.CUgraphNodeParams()
        node.type = bindings.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        node.conditional.type = bindings.CUgraphConditionalNodeType.CU_GRAPH_COND_TYPE_WHILE
        node.conditional.handle, node.conditional.size, node.conditional.ctx = handle, 1, device.context
        last[:] = [device.call("cuGraphAddNode", graph, last, None, len(last), node)]

        body, last_in_body = node.conditional.phGraph_out[0], list[Any]()
        self._add(body, last_in_body, loop.steps, counters | {loop.counter: counter.address})
        self._add_kernel(body, last_in_body, device.loop_step, [*common, *map(_constant, (False, 0, 0))])

    # Running.

    def _arguments(self, blocks: Sequence[Memory], values: Sequence[int]) -> list[int]:
        return [*map(_address_of, map(blocks.__getitem__, self._blocks)), *map(values.__getitem__, self._integers)]

    def run(self, blocks: Sequence[Memory], values: Sequence[int]) -> None:
        given, stale, executable = self._arguments(blocks, values), self._stale, self._executable
        if given != self._given:
            changed = itertools.compress(zip(given, self._users), map(operator.ne, given, self._given))
            self._given = [None] * len(given)  # type: ignore[list-item]  # In case an interrupt comes now.
            for value, users in changed:
                for node, place, addend in users:
                    stale[node], node.arguments[place] = None, value + addend
            self._given = given
        updates = [("cuGraphExecKernelNodeSetParams", executable, node.handle, node.launch) for node in stale]
        self._device.calls(*updates, ("cuGraphLaunch", executable, self._device.stream))
        stale.clear()


class Loop:
    """A `Slices` for the back end's interface. Its graph is built by its first run, which has the arguments."""

    def __init__(self, device: CudaDevice, loop: DispatchLoop, fault_records: int) -> None:
        self._device, self._loop, self._fault_records = device, loop, fault_records
        self._graph: Graph | None = None

    def __call__(self, blocks: Sequence[Memory], values: Sequence[int], start: int, stop: int) -> Place:
        values = [*values, start, stop]
        if self._graph is None:
            self._graph = Graph(self._device, [self._loop], blocks, values, self._fault_records)
        self._graph.run(blocks, values)
        return self._graph.counters[0], 0
