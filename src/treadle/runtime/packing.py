"""Weights that a jitted function captures are packed for their products once, and again only when they change."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Sequence

from treadle.ir.dtype import dtypes
from treadle.ir.graph import Graph, record
from treadle.ir.loop import substituted
from treadle.ir.node import Node, parameter, pending_order
from treadle.ir.ops import Op
from treadle.lazy.evaluation import Inputs
from treadle.passes.pack import packed_inputs
from treadle.runtime.devices import backend_of, target_of
from treadle.runtime.program import prepare
from treadle.support.memory import Buffer
from treadle.support.settings import Settings


class Packing:
    """The packed copies of some inputs of a graph. They serve for as long as those are the same buffers."""

    def __init__(self, copies: list[Node], settings: Settings) -> None:
        graph, inputs, _ = record(pending_order(copies), copies)
        self._program, self._numbers = prepare(graph, (), settings), [node.arg for node in inputs]
        self._watchers: list[weakref.ref[Buffer]] = []
        self._copies: list[Buffer] = []

    def copies(self, inputs: Sequence[Buffer]) -> list[Buffer]:
        own = [inputs[number] for number in self._numbers]
        # A buffer's value changes only if another library shares it.
        if [watcher() for watcher in self._watchers] != own or any(buffer.sharer for buffer in own):
            self._watchers, self._copies = [], []
            self._copies = Inputs(own).run(self._program, ())
            self._watchers = [*map(weakref.ref, own)]
        return self._copies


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
    order = pending_order(written := graph.rebuild())
    outputs, copies = packed_inputs(written, steady, target_of("CPU", settings))
    if not copies:
        return graph, None
    inputs = [node for node in order if node.op is Op.PARAMETER]
    first = max(node.arg for node in inputs) + 1
    stand_ins = {copy: parameter(*copy.type, number) for number, copy in enumerate(copies, first)}
    return graph.changed(inputs, substituted(outputs, stand_ins)), Packing(copies, settings)
