"""One statement's loads and stores. Neighbouring elements move together, whichever lanes or copies they belong to."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from treadle.backends.gpu.indices import Indices, common_factor
from treadle.ir.index import Index, offset
from treadle.kernel.ir.expression import Guards, Space, Storage
from treadle.targets.banks import CHUNK_BYTES


class Location(NamedTuple):
    """The element `step` past `base`, which has no constant term."""

    storage: Storage
    base: Index
    guards: Guards
    step: int

    @staticmethod
    def of(storage: Storage, address: Index, guards: Guards) -> Location:
        return Location(storage, address - offset(address), guards, offset(address))

    def at(self, step: int) -> Location:
        return Location(self.storage, self.base, self.guards, step)

    def run_among(self, others: Collection[Location]) -> list[Location]:
        """The longest aligned run of neighbours that has this element, and of which all are among `others`."""
        count = CHUNK_BYTES // self.storage.dtype.itemsize if is_in_memory(self.storage) else 1
        while count > 1:
            first = self.step - self.step % count
            if common_factor(self.base) % count == 0:
                run = [self.at(step) for step in range(first, first + count)]
                if all(each in others for each in run):
                    return run
            count //= 2
        return [self]


def is_in_memory(storage: Storage) -> bool:
    return storage.space in (Space.GLOBAL, Space.LOCAL)


class ThreadMemory(ABC):
    """Stores wait for their neighbours until the statement ends, or until a load may need them."""

    def __init__(self, indices: Indices, names: Mapping[Storage, str]) -> None:
        self.indices, self.writer, self.names = indices, indices.writer, names
        self.wanted: set[Location] = set()
        """Elements that the statement is sure to read."""
        self._loaded: defaultdict[Storage, dict[Location, str]] = defaultdict(dict)
        self._waiting: dict[Storage, dict[Location, str]] = {}

    @abstractmethod
    def declare(self, storage: Storage) -> None:
        """Declares an array that is private to the thread."""

    @abstractmethod
    def _read(self, run: list[Location], condition: str) -> list[str]:
        """Names for neighbouring elements, which are zeros where `condition` fails."""

    @abstractmethod
    def _write(self, run: list[Location], values: list[str], condition: str) -> None: ...

    def load(self, access: Location) -> str:
        storage = access.storage
        if any(each.base != access.base or each.step == access.step for each in self._waiting.get(storage, ())):
            self._flush(storage)
        loaded = self._loaded[storage]
        if access not in loaded:
            run = access.run_among(self.wanted)
            loaded.update(zip(run, self._read(run, self.indices.condition(access.guards))))
        return loaded[access]

    def copy(self, sources: Mapping[Location, Location]) -> None:
        """Starts an asynchronous copy to each place from its source. A plain load and store will always do."""
        for place, source in sources.items():
            self.store(place, self.load(source))

    def store(self, access: Location, value: str) -> None:
        waiting = self._waiting.setdefault(access.storage, {})
        waiting.pop(access, None)
        waiting[access] = value
        if not is_in_memory(access.storage):
            self._flush(access.storage)

    def _flush(self, storage: Storage) -> None:
        """Writes the waiting stores. Two may hit one element if their bases differ, or if only their guards do.

        Such stores keep their order, and so are not merged into one wide access.
        """
        self._loaded.pop(storage, None)
        for _, group in itertools.groupby(self._waiting.pop(storage).items(), lambda pair: pair[0].base):
            values = dict(group)
            may_merge = len({each.step for each in values}) == len(values)
            while values:
                first = next(iter(values))
                run = first.run_among(values) if may_merge else [first]
                self._write(run, [values.pop(each) for each in run], self.indices.condition(first.guards))

    def end_statement(self) -> None:
        for storage in list(self._waiting):
            self._flush(storage)
        self._loaded.clear()
        self.wanted.clear()
