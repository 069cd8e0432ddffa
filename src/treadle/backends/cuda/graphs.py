"""Kernels as a CUDA graph, which one call launches. A loop is a conditional node, so the device repeats it alone."""

from __future__ import annotations

import array
import ctypes
import itertools
import operator
import re
from collections.abc import Sequence
from importlib import resources
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from treadle.backends.cuda import driver
from treadle.backends.gpu.dialect import SYMBOL
from treadle.backends.interface import FAULT, Dispatch, DispatchLoop, Place
from treadle.planner.tasks import FAULT_WORDS
from treadle.support.errors import verify
from treadle.support.memory import Memory
from treadle.targets.target import ARGUMENT_BYTES

if TYPE_CHECKING:
    from treadle.backends.cuda.device import CudaDevice, CudaFunction

LOOP_SOURCE = resources.files(__package__).joinpath("loop.cu").read_text()
_START, _STOP = -2, -1
"""The numbers of the two integers that a loop's run appends to the others, to say which iterations to make."""

_address_of = operator.attrgetter("address")


class _Argument(NamedTuple):
    """`addend` plus the address of the block `number`, the integer `number`, or nothing."""

    kind: Literal["block", "integer", "constant"]
    number: int
    addend: int = 0


def _constant(value: int) -> _Argument:
    return _Argument("constant", 0, value)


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
    """A kernel in a graph. `launch` points at `arguments`, which can be changed in place."""

    def __init__(self, code: CudaFunction, count: int) -> None:
        self.code, self.arguments = code, array.array("q", bytes(ARGUMENT_BYTES * count))
        self._pointers = pointers_to(self.arguments)
        self.launch = launch = driver.bindings().CUDA_KERNEL_NODE_PARAMS()
        launch.func, launch.sharedMemBytes = code.handle, code.shared_bytes
        launch.gridDimX, launch.gridDimY, launch.gridDimZ = code.blocks, 1, 1
        launch.blockDimX, launch.blockDimY, launch.blockDimZ = code.block_size, 1, 1
        launch.kernelParams = self._pointers.buffer_info()[0]
        self.handle: Any = None


class _Use(NamedTuple):
    """Where a block's address or an integer goes: plus `addend`, into argument `place` of `node`."""

    node: _Node
    place: int
    addend: int


class Graph:
    """A chain of nodes. Before each launch, the nodes whose arguments have changed are updated."""

    def __init__(
        self, device: CudaDevice, steps: Sequence[Dispatch | DispatchLoop], blocks: Sequence[Memory],
        values: Sequence[int], fault_records: int = 0,
    ) -> None:  # fmt: skip
        """`blocks` and `values` are those of the first run."""
        self._device, self._fault_records = device, fault_records
        self.counters: list[Memory] = []
        """For each loop, outermost first, its counter and its bound."""
        self._uses: dict[str, dict[int, list[_Use]]] = {"block": {}, "integer": {}}
        self._first_values = {"block": [*map(_address_of, blocks)], "integer": values, "constant": [0]}
        self._nodes: list[_Node] = []
        """Keeps every kernel loaded, also one that has only constants."""
        graph = device.call("cuGraphCreate", 0)
        device.release_with(self, "cuGraphDestroy", graph)  # The executable's nodes are updated by this one's handles.
        self._add_steps(graph, [], steps, {})
        self._executable = device.call("cuGraphInstantiate", graph, 0)
        device.release_with(self, "cuGraphExecDestroy", self._executable)
        self._blocks, self._integers = [*self._uses["block"]], [*self._uses["integer"]]
        self._uses_in_order = [*self._uses["block"].values(), *self._uses["integer"].values()]
        self._given: Sequence[int | None] = self._arguments(blocks, values)
        self._stale: dict[_Node, None] = {}
        """The nodes whose arguments the executable has not been told."""

    # Building. Each method appends to a chain. It takes and gives the chain's last node, in a list that may be empty.

    def _add_steps(
        self, graph: Any, last: list[Any], steps: Sequence[Dispatch | DispatchLoop], counters: dict[int, int]
    ) -> list[Any]:
        """`counters` has the address of each integer that is the counter of a loop around `steps`."""
        for step in steps:
            if isinstance(step, DispatchLoop):
                last = self._add_loop(graph, last, step, counters)
            elif step.code.blocks:
                in_memory = tuple(place for place, number in enumerate(step.variables) if number in counters)
                arguments = [_Argument("block", *buffer) for buffer in step.buffers]
                for number in step.variables:
                    is_counter = number in counters
                    arguments.append(_constant(counters[number]) if is_counter else _Argument("integer", number))
                last = self._add_kernel(graph, last, self._device.reading_variables(step.code, in_memory), arguments)
        return last

    def _add_kernel(self, graph: Any, last: list[Any], code: CudaFunction, arguments: Sequence[_Argument]) -> list[Any]:
        node = _Node(code, len(arguments))
        self._nodes.append(node)
        for place, (kind, number, addend) in enumerate(arguments):
            node.arguments[place] = self._first_values[kind][number] + addend
            if kind != "constant":
                self._uses[kind].setdefault(number, []).append(_Use(node, place, addend))
        node.handle = self._device.call("cuGraphAddKernelNode", graph, last, len(last), node.launch)
        return [node.handle]

    def _add_loop(self, graph: Any, last: list[Any], loop: DispatchLoop, counters: dict[int, int]) -> list[Any]:
        """A WHILE node. The kernel of `loop.cu` sets its condition, before the node and at the end of its body."""
        device, bindings = self._device, driver.bindings()
        counter = device.allocate(2 * ARGUMENT_BYTES)
        self.counters.append(counter)
        handle = device.call("cuGraphConditionalHandleCreate", graph, device.context, 0, 0)
        common = [
            _constant(counter.address),
            _Argument("block", *loop.condition) if loop.condition else _constant(0),
            _Argument("block", FAULT) if self._fault_records else _constant(0),
            _constant(self._fault_records),
            _constant(FAULT_WORDS),
            _constant(ctypes.c_int64(int(handle)).value),
        ]
        if counters:  # An inner loop makes all its iterations, and the outermost only those that a run asks for.
            start, stop = _constant(0), _Argument("integer", loop.bound)
        else:
            start, stop = _Argument("integer", _START), _Argument("integer", _STOP)
        entering = [*common, _constant(True), start, stop]
        continuing = [*common, _constant(False), _constant(0), _constant(0)]
        last = self._add_kernel(graph, last, device.loop_step, entering)

        node = bindings.CUgraphNodeParams()
        node.type = bindings.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        node.conditional.type = bindings.CUgraphConditionalNodeType.CU_GRAPH_COND_TYPE_WHILE
        node.conditional.handle, node.conditional.size, node.conditional.ctx = handle, 1, device.context
        added = device.call("cuGraphAddNode", graph, last, None, len(last), node)

        body = node.conditional.phGraph_out[0]
        last_in_body = self._add_steps(body, [], loop.steps, counters | {loop.counter: counter.address})
        self._add_kernel(body, last_in_body, device.loop_step, continuing)
        return [added]

    # Running. A graph may have thousands of arguments, so they are gathered and compared with no loop in Python.

    def _arguments(self, blocks: Sequence[Memory], values: Sequence[int]) -> list[int]:
        return [*map(_address_of, map(blocks.__getitem__, self._blocks)), *map(values.__getitem__, self._integers)]

    def run(self, blocks: Sequence[Memory], values: Sequence[int]) -> None:
        given, stale, executable = self._arguments(blocks, values), self._stale, self._executable
        if given != self._given:
            changed = itertools.compress(zip(given, self._uses_in_order), map(operator.ne, given, self._given))
            self._given = [None] * len(given)  # If an interrupt comes now, the next run sets every argument.
            for value, uses in changed:
                for node, place, addend in uses:
                    stale[node] = None
                    node.arguments[place] = value + addend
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
