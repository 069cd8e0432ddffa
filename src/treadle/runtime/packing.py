"""Weights that a jitted function captures are packed for their products once, and again only when they change."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Collection, Sequence

from treadle.ir.dtype import dtypes
from treadle.ir.graph import Graph, record
from treadle.ir.loop import substituted
from treadle.ir.node import Node, parameter, topological_order
from treadle.ir.ops import Op
from treadle.passes.pack import packed_inputs
from treadle.runtime.compiling import compile_graph
from treadle.runtime.devices import backend_of, target_of
from treadle.support.forks import fork_delay
from treadle.support.memory import Buffer, Memory
from treadle.support.settings import Settings


class Packing:
    """The packed copies of some inputs of a graph. They serve for as long as those hold the same values."""

    def __init__(self, copies: list[Node], settings: Settings) -> None:
        graph, inputs, _ = record(topological_order(copies), copies)
        self._executable, self._numbers = compile_graph(graph, (), settings), [node.arg for node in inputs]
        self._packed: tuple[list[tuple[weakref.ref[Buffer], int]], list[Buffer]] = [], []
        """Each buffer that was packed with its version, and the copies."""
        self._lock = threading.RLock()

    def _current(self, weights: Sequence[Buffer]) -> list[Buffer] | None:
        versions, copies = self._packed
        for (packed, version), weight in zip(versions, weights):
            # Another library may write to a buffer that it shares at any time.
            if packed() is not weight or version != weight.version or weight.sharer:
                return None
        return copies

    def _pack(self, weights: Sequence[Buffer]) -> list[Buffer]:
        self._packed = [], []  # The old copies' memory can then serve for the new.
        results: list[Memory] = []
        self._executable.run([weight.memory for weight in weights], (), results)
        self._packed = [(weakref.ref(weight), weight.version) for weight in weights], [*map(Buffer, results)]
        return self._packed[1]

    def copies(self, inputs: Sequence[Buffer]) -> list[Buffer]:
        weights = [inputs[number] for number in self._numbers]
        if copies := self._current(weights):
            return copies
        with fork_delay.lock, self._lock:
            return self._current(weights) or self._pack(weights)


def with_packing(graph: Graph, steady: Collection[int], settings: Settings) -> tuple[Graph, Packing | None]:
    """A graph that takes the copies after its own inputs. The inputs `steady` are likely to be the same on each run."""
    matrices = [
        device
        for op, _, arg, shape, dtype, device in graph.steps
        if op is Op.PARAMETER and arg in steady and len(shape) > 1 and dtype in (dtypes.float32, dtypes.float64)
    ]
    if not settings.PACK or settings.NOOPT or {*map(backend_of, matrices)} != {"CPU"}:
        return graph, None
    if any(op is Op.CONTIGUOUS and arg is not None for op, _, arg, *_ in graph.steps):
        return graph, None  # Explicit opts name the axes of the kernel as it was written.
    inputs, written = graph.opened()
    outputs, copies = packed_inputs(written, steady, target_of("CPU", settings))
    if not copies:
        return graph, None
    first = max(node.arg for node in inputs) + 1
    stand_ins = {copy: parameter(*copy.type, number) for number, copy in enumerate(copies, first)}
    return graph.changed(inputs, substituted(outputs, stand_ins)), Packing(copies, settings)
