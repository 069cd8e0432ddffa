"""Taking back writes that cannot be computed. Otherwise every later read of their tensors would fail too."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple, Protocol

from treadle.ir.index import capacity
from treadle.ir.node import Node, Type, pending_order, stored
from treadle.ir.ops import STORED, Kind, Op
from treadle.ir.sharding import is_distributed
from treadle.support.errors import KernelOptError, OutOfRangeError

LASTING_ERRORS = (OutOfRangeError, KernelOptError, MemoryError)
"""Those that come from the graph itself."""

clock = itertools.count()
_holders: set[weakref.ref[Holder]] = set()
"""All that have been written."""


class Holder(Protocol):
    node: Node

    def set(self, node: Node) -> None: ...

    def keep(self) -> None: ...


class Version:
    """What a tensor held until a write at `time`. Unless it is `held`, it lasts as long as later values need it."""

    __slots__ = ("held", "node", "time")

    def __init__(self, node: Node) -> None:
        self.time = next(clock)
        self.node = weakref.ref(node)
        self.held: Node | None = node


class Undo(NamedTuple):
    """Belongs to the pending value of `holder`. The `versions` are those since it was last computed, oldest first."""

    holder: weakref.ref[Holder]
    versions: list[Version]


def note_write(holder: Holder, new: Node) -> None:
    """Only the first and last versions are held, so a tensor that is assigned again and again takes no more memory."""
    old = holder.node
    versions = old.undo.versions if old.undo and old.result is None else []
    old.undo = None
    if len(versions) > 1:
        versions[-1].held = None
    while versions and versions[-1].node() is None:
        versions.pop()
    if new.result is None:
        versions.append(Version(old))
        new.undo = Undo(weakref.ref(holder, _holders.discard), versions)
        _holders.add(new.undo.holder)


def tie_writes(start: int, values: Iterable[Node]) -> None:
    """The writes that led to `values`, since `start` by the `clock`, will be taken back all together or not at all."""
    for version in _versions(values):
        version.time = min(version.time, start)


def _take_back(write: Node, times: Collection[int]) -> bool:
    """Returns the holder of `write` to what it held before its first write at one of `times`, if there was one."""
    holder, versions = write.undo.holder(), write.undo.versions
    for place, version in enumerate(versions if holder and holder.node is write else ()):
        if version.time in times and (node := version.node()) is not None:
            holder.set(node)
            holder.keep()
            node.undo = Undo(write.undo.holder, versions[:place]) if node.result is None else None
            write.undo = write.replaces = None
            return True
    return False


class PendingWrites:
    """The writes that one computation includes."""

    def __init__(self) -> None:
        self._included: list[weakref.ref[Node]] = []
        self._recorded: dict[Version, tuple[int, Type]] = {}

    def find(self, order: Sequence[Node]) -> None:
        """`order` is that of the computation's graph."""
        writes = [node for node in order if node.undo]
        self._included = [*map(weakref.ref, order)]
        places = {node.result or node: place for place, node in enumerate(order)} if writes else {}
        for version in _versions(writes):
            if (node := version.node()) is not None and (place := places.get(node.result or node)) is not None:
                self._recorded[version] = place, node.type

    def let_go(self, outputs: Sequence[Node]) -> None:
        """Of the old values that the graph can give back, so that their memory may be overwritten."""
        for version in _versions(outputs):
            if version in self._recorded:
                version.held = None

    @property
    def places(self) -> list[int]:
        return [place for place, _ in self._recorded.values()]

    def hold(self, twins: Sequence[Node]) -> None:
        """Holds the old values again, given the nodes that were rebuilt for `places`."""
        for (version, (_, node_type)), twin in zip(self._recorded.items(), twins):
            version.held = version.node() or (stored(twin.result, *node_type) if twin.result else twin)
            version.node = weakref.ref(version.held)

    def undo_failed(self, error: Exception, wanted: Sequence[Node], fails: Callable[[list[Node]], bool]) -> None:
        """After computing `wanted` raised `error`. `fails` computes some nodes, and says whether that raised.

        Writes that the computation did not include go too, if they share its fault. Left pending, they would take
        along the good writes that the program makes once it has caught the error.
        """
        included = set(_with_versions([node for each in self._included if (node := each())]))
        pending = [holder.node for each in _holders.copy() if (holder := each()) and holder.node.undo]
        related = _following(pending_order(pending), included.__contains__)
        if any(is_distributed(node.device) for node in related):
            return  # Other ranks would not take part in finding the cause.
        order = _with_versions([node for node in pending if node in related])
        if isinstance(error, MemoryError):
            failed = _following(order, _largest(included, wanted).__contains__)
            is_proven = all(node.result or node.undo for node in wanted)
            if not is_proven and not fails([node for node in pending if node in failed]):
                return
        else:
            failed = _following(order, lambda node: node in included and _may_raise(node) and fails([node]))
        times = set()
        for write in failed.intersection(pending):
            sound = [each.time for each in _versions([write]) if (node := each.node()) and node not in failed]
            times.update(sound[-1:])
        if count := sum(_take_back(write, times) for write in pending if write.undo):
            error.add_note(f"The write that failed, and any after it, were taken back in {count} of your tensors.")


def _with_versions(nodes: Sequence[Node]) -> list[Node]:
    return pending_order([*nodes, *(node for version in _versions(nodes) if (node := version.node()))])


def _versions(nodes: Iterable[Node]) -> list[Version]:
    return [version for node in nodes if node.undo for version in node.undo.versions]


def _largest(nodes: Iterable[Node], wanted: Sequence[Node]) -> set[Node]:
    """Of the pending nodes that are likely to take memory of their own."""
    likely = [*wanted, *(node for node in nodes if node.undo or node.op.kind in {Kind.REDUCTION, *STORED})]
    sizes = {node: capacity(node.shape) for node in likely if node.result is None}
    most = max(sizes.values(), default=0)
    return {node for node, size in sizes.items() if size == most}


def _may_raise(node: Node) -> bool:
    return node.op in (Op.CHECK, Op.OUTPUT) or (node.op is Op.CONTIGUOUS and node.arg is not None)


def _following(order: Sequence[Node], is_cause: Callable[[Node], bool]) -> set[Node]:
    """The causes, and all that depends on them."""
    found: set[Node] = set()
    # A computation that fails gives its nodes new sources.
    for node, sources in [(node, node.sources) for node in order if node.result is None]:
        if not found.isdisjoint(sources) or is_cause(node):
            found.update([node, *sources] if node.op is Op.OUTPUT else [node])
    return found
