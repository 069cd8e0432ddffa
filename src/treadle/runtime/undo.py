"""Taking back writes that cannot be computed. Otherwise every later read of their tensors would fail too."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

from treadle.ir.graph import Node, Type, pending_order, stored
from treadle.ir.index import capacity
from treadle.ir.ops import STORED, Kind, Op
from treadle.ir.sharding import is_distributed
from treadle.support.errors import KernelOptError, OutOfRangeError

LASTING_ERRORS = (OutOfRangeError, KernelOptError, MemoryError)
"""Those that come from the graph itself."""

clock = itertools.count()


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
        new.undo = Undo(weakref.ref(holder), versions)


def _go_back(write: Node, is_sound: Callable[[Version, Node], bool]) -> None:
    if write.undo is None or (holder := write.undo.holder()) is None or holder.node is not write:
        return
    for place, version in reversed(list(enumerate(versions := write.undo.versions))):
        if (node := version.node()) is not None and is_sound(version, node):
            holder.set(node)
            holder.keep()
            node.undo = Undo(write.undo.holder, versions[:place]) if node.result is None else None
            write.undo = write.replaces = None
            return


def undo_since(time: int, values: Iterable[Node]) -> None:
    """Takes back the pending writes, made after `time` by the `clock`, that led to these values."""
    for value in values:
        if value.undo and (later := [each for each in value.undo.versions if each.time > time and each.node()]):
            _go_back(value, lambda version, _: version is later[0])


class PendingWrites:
    """The writes that one computation includes."""

    def __init__(self) -> None:
        self._writes: list[weakref.ref[Node]] = []
        self._recorded: dict[Version, tuple[int, Type]] = {}

    def find(self, order: Sequence[Node]) -> None:
        """`order` is that of the computation's tape."""
        writes = [node for node in order if node.undo]
        self._writes = [*map(weakref.ref, writes)]
        places = {node.result or node: place for place, node in enumerate(order)} if writes else {}
        for version in _versions(writes):
            if (node := version.node()) is not None and (place := places.get(node.result or node)) is not None:
                self._recorded[version] = place, node.type

    def let_go(self, outputs: Sequence[Node]) -> None:
        """Of the old values that the tape can give back, so that their memory may be overwritten."""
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

    def undo_failed(self, wanted: Sequence[Node], error: Exception, fails: Callable[[list[Node]], bool]) -> None:
        """After computing `wanted` raised `error`. `fails` computes some nodes, and says whether that raised."""
        writes = [node for each in self._writes if (node := each()) and node.undo]
        if any(is_distributed(node.device) for node in pending_order(writes)):
            return  # The other ranks would not take part in finding the cause.
        is_memory = isinstance(error, MemoryError)
        if is_memory and not all(node.result or node.undo for node in wanted) and not fails(writes):
            return
        order = pending_order([*writes, *(node for version in _versions(writes) if (node := version.node()))])
        if is_memory:
            failed = _following(order, _largest(order).__contains__)
        else:
            failed = _following(order, lambda node: _may_raise(node) and fails([node]))
        for write in failed.intersection(writes):
            _go_back(write, lambda _, node: node not in failed)


def _versions(nodes: Iterable[Node]) -> list[Version]:
    return [version for node in nodes if node.undo for version in node.undo.versions]


def _largest(order: Sequence[Node]) -> set[Node]:
    """Of the pending nodes that are likely to take memory of their own."""
    likely = (node for node in order if node.undo or node.op.kind is Kind.REDUCTION or node.op.kind in STORED)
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
