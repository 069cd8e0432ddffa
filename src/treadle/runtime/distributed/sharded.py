"""Running a graph on groups of devices. Its partition depends on how its inputs lie, which their memory says."""

from __future__ import annotations

import functools
import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple, TypeAlias

from treadle.ir.graph import Graph, map_sizes, record
from treadle.ir.index import evaluate
from treadle.ir.loop import Loop
from treadle.ir.node import Node, topological_order
from treadle.ir.ops import Kind, Op
from treadle.ir.sharding import Placement, Split, is_distributed, is_group
from treadle.passes.partition.partition import Partition, Setup
from treadle.passes.simplify import simplify
from treadle.runtime.distributed.world import joined, own_rank
from treadle.runtime.executable import Donations, Executable
from treadle.support.caching import made_once
from treadle.support.errors import DistributedError, verify
from treadle.support.memory import Array, Memory
from treadle.support.settings import Settings

CACHED_PARTITIONS = 16

Compile: TypeAlias = Callable[[Graph, Donations, Settings], Executable]


class Shards(Memory):
    """The memory of a value on a group: a block for each member that this process computes for.

    Data that was made on the host for a group is one plain block instead, which counts as replicated.
    """

    __slots__ = ("lineage", "parts", "placement")

    def __init__(self, parts: list[Memory], placement: Placement, lineage: int) -> None:
        self.parts, self.placement, self.lineage = parts, placement, lineage
        """`lineage` is a hash of how the value came to be. Ranks that mean the same value have the same one."""

    def __del__(self) -> None:
        """The parts free themselves."""

    @property
    def bytes(self) -> Array:  # type: ignore[override]
        verify(self.placement is None, "a split value is gathered before it is read")
        return self.parts[0].bytes

    def copy(self) -> Memory:
        return Shards([part.copy() for part in self.parts], self.placement, self.lineage)


def placement_of(memory: Memory) -> Placement:
    return memory.placement if isinstance(memory, Shards) else None


class _Even(NamedTuple):
    """An even split at any size, so that one partition serves an axis whose size varies."""

    axis: int
    members: int


@functools.lru_cache(4096)
def _general(placement: Placement) -> Placement | _Even:
    if placement is None:
        return None
    axis, size, count = placement.axis, placement.bounds[-1], len(placement.sizes)
    return _Even(axis, count) if placement == Split.even(axis, size, count) else placement


def _loops(graph: Graph) -> list[Loop]:
    return [arg for op, _, arg, _, _, _ in graph.steps if op is Op.LOOP]


def _graphs(graph: Graph) -> Iterator[Graph]:
    """`graph`, and the bodies of all its loops."""
    found = [graph]
    for each in found:
        found += [loop.body.graph for loop in _loops(each)]
        yield each


def _devices(graph: Graph) -> set[str]:
    return {device for each in _graphs(graph) for device in each.devices}


def is_sharded(graph: Graph) -> bool:
    return any(map(is_group, _devices(graph)))


def _digest(graph: Graph) -> int:
    """A hash that is the same in every process. A call's results stand for its arg, which may hold addresses.

    Single devices are left out, since each rank has a name of its own for its GPU.
    """
    steps = (
        (op, sources, None if op.kind is Kind.CALL or op is Op.COPY else arg, shape, dtype, is_group(device))
        for each in _graphs(graph)
        for op, sources, arg, shape, dtype, device in each.steps
    )
    trips = ((loop.trips, loop.sizes) for each in _graphs(graph) for loop in _loops(each))
    return int.from_bytes(hashlib.blake2b(repr([*steps, *trips, graph.outputs]).encode(), digest_size=7).digest())


class _Output(NamedTuple):
    """An output of the whole graph."""

    placement: Placement
    parts: range
    """Among the outputs of the partitioned graph."""
    is_on_group: bool


class Partitioned(NamedTuple):
    graph: Graph
    donations: Donations
    inputs: list[tuple[int, int]]
    """For each of the graph's inputs, the number of the whole input and of the part."""
    variables: list[int]
    """Where each of the graph's variables stands among those of the whole graph."""
    outputs: list[_Output]
    crosses_ranks: bool


def partitioned(
    graph: Graph, donations: Donations, placements: Sequence[Placement | _Even], settings: Settings
) -> Partitioned:
    partition, wholes = Partition(Setup(own_rank(), bool(settings.ALLREDUCE_16_BIT))), simplify(graph.rebuild())
    places: dict[Node, tuple[int, int]] = {}
    for node in topological_order(wholes):
        if node.op is Op.PARAMETER:
            if isinstance(given := placements[node.arg], _Even):
                given = Split.even(given.axis, node.shape[given.axis], given.members)
            places |= {part: (node.arg, at) for at, part in enumerate(partition.enter(node, given))}
    partition.add(wholes)
    results: list[Node] = []
    outputs = []
    for whole in wholes:
        placement = partition.placement(whole)
        parts = partition.parts(whole, placement)
        outputs.append(_Output(placement, range(len(results), len(results) + len(parts)), is_group(whole.device)))
        results += parts
    results = partition.finish(results)
    own, parameters, variables = record(topological_order(results), results)
    inputs = [places[node] for node in parameters]
    numbers = {place: number for number, place in enumerate(inputs)}
    pairs = [(part, (old, at)) for new, old in donations for at, part in enumerate(outputs[new].parts)]
    given = tuple((part, numbers[place]) for part, place in pairs if place in numbers)
    order = [*map(graph.variables.index, variables)]
    return Partitioned(own, given, inputs, order, outputs, partition.exchange.crosses_ranks)


def _input_parts(own: Partitioned, executable: Executable, inputs: Sequence[Memory]) -> list[Memory]:
    """The memory of each input of the partitioned graph, on its own device."""
    memories = []
    for number, part in own.inputs:
        whole = inputs[number]
        memories.append(whole.parts[part] if isinstance(whole, Shards) else whole)
    for number, home in enumerate(executable.homes):
        memories[number] = home.adopt(memories[number])
    readers = Counter(memories)
    for number in executable.overwritten:
        if readers[memories[number]] > 1:  # One block from the host serves all members.
            memories[number] = memories[number].copy()
    return memories


def _give_own_memory(results: list[Memory], taken: set[Memory]) -> None:
    """A block has one owner, so a result that lies in `taken` memory, or in another result's, is copied."""
    for number, memory in enumerate(results):
        if memory in taken:
            results[number] = memory.copy()
        taken.add(memory)


class ShardedExecutable(Executable):
    def __init__(self, graph: Graph, donations: Donations, settings: Settings, compile_parts: Compile) -> None:
        self.overwritten = tuple(sorted({number for _, number in donations}))
        self._settings, self._variables = settings, graph.variables
        self._digest = _digest(graph) if any(map(is_distributed, _devices(graph))) else None

        @made_once(CACHED_PARTITIONS)
        def executable_for(placements: tuple[Placement | _Even, ...]) -> tuple[Partitioned, Executable]:
            own = partitioned(graph, donations, placements, settings)
            has_replicas = any(each.is_on_group and not each.placement for each in own.outputs)
            # Ranks that do not meet cannot share a search's result, and replicas must be computed alike.
            is_searched = self._digest is None or own.crosses_ranks or not has_replicas
            return own, compile_parts(own.graph, own.donations, settings if is_searched else settings._replace(BEAM=0))

        self._executable_for = executable_for

    def run(self, inputs: list[Memory], sizes: Sequence[int], results: list[Memory]) -> None:
        own, executable = self._executable_for(tuple([_general(placement_of(each)) for each in inputs]))
        with joined().lock if own.crosses_ranks else nullcontext():
            results += self._run_parts(own, executable, inputs, sizes)

    def _run_parts(
        self, own: Partitioned, executable: Executable, inputs: list[Memory], sizes: Sequence[int]
    ) -> list[Memory]:
        lineage = 0
        if self._digest is not None:
            lineage = hash((self._digest, *sizes, *(each.lineage for each in inputs if isinstance(each, Shards))))
        if own.crosses_ranks:
            joined().agree(lineage, self._settings.TIMEOUT)
        memories = _input_parts(own, executable, inputs)
        results: list[Memory] = []
        try:
            executable.run(memories, [sizes[place] for place in own.variables], results)
        except BaseException as error:
            if own.crosses_ranks and not isinstance(error, DistributedError):
                joined().fail(f"a computation on rank {own_rank()} ended with {error!r}.")
            raise
        _give_own_memory(results, {*memories} - {memories[number] for number in executable.overwritten})
        actual = functools.partial(evaluate, values=dict(zip(self._variables, sizes)))
        return [
            Shards(results[parts.start : parts.stop], map_sizes(placement, actual), hash((lineage, number)))
            if is_on_group
            else results[parts.start]
            for number, (placement, parts, is_on_group) in enumerate(own.outputs)
        ]
