"""Weights that a jitted function captures are packed for their products once, and again only when they change."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Collection, Sequence

from treadle.ir.graph import Graph, record
from treadle.ir.node import Node, substituted, topological_order
from treadle.ir.ops import Op
from treadle.ir.turns import prints
from treadle.passes.complex_numbers import without_complex
from treadle.passes.pack import packed_inputs
from treadle.runtime.compiling import executable_of
from treadle.runtime.devices import backend_of, target_of
from treadle.support.buffers import Buffer
from treadle.support.forks import fork_delay
from treadle.support.memory import Memory
from treadle.support.origins import Origin, users_lines
from treadle.support.settings import Settings
from treadle.targets.target import Target

PACKED = "pack"
"""Stands for the method that made a packed copy, in the origin of its parameter."""


class _Copies:
    """The packed copies of some buffers, in one layout."""

    def __init__(self, weights: Sequence[Buffer]) -> None:
        self._weights = [weakref.ref(weight) for weight in weights]
        self.packed: tuple[list[int], list[Buffer]] = [], []
        """The version of each buffer when it was packed, and the copies."""
        self.lock = threading.RLock()

    def are_of(self, weights: Sequence[Buffer]) -> bool:
        return all(own() is weight for own, weight in zip(self._weights, weights))

    def current(self, weights: Sequence[Buffer]) -> list[Buffer] | None:
        """The copies, if they have been made from `weights` as those are now."""
        versions, copies = self.packed
        for own, version, weight in zip(self._weights, versions, weights):
            # Another library may write to a buffer that it shares at any time.
            if own() is not weight or version != weight.version or (weight.sharer and not weight.is_constant):
                return None
        return copies


_shared: weakref.WeakValueDictionary[tuple[object, ...], _Copies] = weakref.WeakValueDictionary()
"""By layout and buffers. The traces of a function for other sizes pack alike, and need only one set of copies."""


class Packing:
    """The packed copies of some inputs of a graph. They serve for as long as those hold the same values."""

    def __init__(self, copies: list[Node], settings: Settings) -> None:
        self._graph, inputs, _ = record(topological_order(copies), copies)
        self._executable = executable_of(self._graph, (), settings, users_lines())
        self._numbers = [node.arg for node in inputs]
        self._copies = _Copies(())
        """Those of the latest weights that may change."""
        self._kept: dict[object, tuple[_Copies, list[weakref.ref[Buffer]]]] = {}
        """Those of constant weights, by their identities. The references drop the entry when a weight goes."""

    def _keep(self, key: object, copies: _Copies, weights: Sequence[Buffer]) -> None:
        """Several sets of constants may take turns, as those of equal layers do, so each set's copies are kept."""
        packing = weakref.ref(self)

        def drop(_: object) -> None:
            if alive := packing():
                alive._kept.pop(key, None)

        self._kept[key] = copies, [weakref.ref(weight, drop) for weight in weights]

    def copies(self, inputs: Sequence[Buffer]) -> list[Buffer]:
        weights = [inputs[number] for number in self._numbers]
        if copies := self._copies.current(weights):
            return copies
        identities = tuple(map(id, weights))
        if identities in self._kept and (copies := self._kept[identities][0].current(weights)):
            return copies
        key = (self._graph.steps, self._graph.outputs, identities)
        if (own := _shared.get(key)) is None or not own.are_of(weights):
            own = _shared[key] = _Copies(weights)
        if all(weight.is_constant for weight in weights):
            self._keep(identities, own, weights)
        else:
            self._copies = own
        with fork_delay.lock, own.lock:
            if not (copies := own.current(weights)):
                own.packed = [], []  # The old copies' memory can then serve for the new.
                results: list[Memory] = []
                self._executable.run([weight.memory for weight in weights], (), results)
                copies = [*map(Buffer, results)]
                own.packed = [weight.version for weight in weights], copies
            return copies


def with_packing(
    graph: Graph, steady: Collection[int], settings: Settings, target: Target | None = None
) -> tuple[Graph, Packing | None]:
    """A graph that takes the copies after its own inputs. The inputs `steady` are likely to be the same on each run.

    The copies are made here, even if they are laid out for another `target`.
    """
    backends_of_matrices = {
        backend_of(device)
        for op, _, arg, shape, _, device in graph.steps
        if op is Op.PARAMETER and arg in steady and len(shape) > 1
    }
    if not settings.PACK or settings.NOOPT or backends_of_matrices != {"CPU"} or prints(graph):
        return graph, None
    if any(op is Op.CONTIGUOUS and arg is not None for op, _, arg, *_ in graph.steps):
        return graph, None  # Explicit opts name the axes of the kernel as it was written.
    inputs, written = without_complex(graph).opened()
    outputs, copies = packed_inputs(written, steady, target or target_of("CPU", settings))
    if not copies:
        return graph, None
    first = max(node.arg for node in inputs) + 1
    stand_ins = {
        copy: Node(Op.PARAMETER, (), number, *copy.type, Origin(method=PACKED))
        for number, copy in enumerate(copies, first)
    }
    return graph.changed(inputs, substituted(outputs, stand_ins)), Packing(copies, settings)
