"""The statements of a custom kernel, and the loops that several of them share."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterable
from dataclasses import dataclass, field

from treadle.ir.index import Symbol
from treadle.kernel.ir.expression import Guards, Space, Storage, loads
from treadle.kernel.ir.footprints import Access
from treadle.kernel.ir.stages import GRID, THREADS, Axis, Store
from treadle.support.caching import cached_property
from treadle.support.errors import KernelError

OWNERS = {Space.GLOBAL: (), Space.LOCAL: GRID, Space.PRIVATE: (*GRID, *THREADS)}
"""For each memory space, the roles of the axes along which each value has a buffer of its own."""
IN_ORDER = "For steps in order, use `for ... in k.loop(n)`."


@dataclass(eq=False)
class LoopScope:
    """One loop over `axis`, around the statements from `first` to `last`."""

    axis: Axis
    first: int
    last: int
    is_explicit: bool = False
    """Whether the user wrote it as a `for` loop."""

    def __contains__(self, number: int) -> bool:
        return self.first <= number <= self.last


@dataclass(eq=False)
class Statement:
    """One store. `Nesting` fills in the last three fields."""

    store: Store
    guards: Guards
    reduced: frozenset[Axis]
    explicit: tuple[LoopScope, ...]
    """The `for` loops that it was written in."""
    varying: set[Axis] = field(default_factory=set)
    """The axes that its value varies along, through the buffers that it reads too."""
    inherited: set[Axis] = field(default_factory=set)
    """The varying axes that neither its address, its `for` loops nor its reduction account for."""
    threads: set[Axis] = field(default_factory=set)
    """The thread axes that it runs on, even if it does not use them."""

    @property
    def storage(self) -> Storage:
        return self.store.storage

    @property
    def write(self) -> Access:
        return Access(self.storage, self.store.address, self.guards)

    @cached_property
    def reads(self) -> list[Access]:
        return [Access(each.storage, each.address, each.guards + self.guards) for each in loads([self.store.value])]

    def touches(self, storage: Storage) -> bool:
        return any(each.storage is storage for each in (self.write, *self.reads))

    def refusal(self, reason: str) -> KernelError:
        return KernelError(f"the store to {self.storage.name} {reason}")


def axes_among(axes: Iterable[Axis], found: Container[Symbol]) -> set[Axis]:
    """Those of `axes` whose symbols are among `found`."""
    return {axis for axis in axes if axis.symbol in found}


def unused_name(stem: str, taken: Container[str]) -> str:
    candidates = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
    return next(name for name in candidates if name not in taken)
