"""One statement's loads and stores. Neighbouring elements move together, whichever lanes or copies they belong to."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, NamedTuple

from treadle.backends.gpu.indices import Indices, unit_of
from treadle.backends.gpu.writer import stored_type, value_type
from treadle.ir.index import Index, combination, offset, terms
from treadle.kernel.ir.expression import Guards, Space, Storage
from treadle.targets.banks import NARROWEST_COPY_BYTES, Swizzle

if TYPE_CHECKING:
    from treadle.backends.gpu.dialects import CDialect

WIDEST_BYTES = 16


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
        """The longest aligned run that has this element, and otherwise only `others`."""
        count = WIDEST_BYTES // self.storage.dtype.itemsize if is_in_memory(self.storage) else 1
        while count > 1:
            first = self.step - self.step % count
            if unit_of(self.base) % count == 0:
                run = [self.at(step) for step in range(first, first + count)]
                if all(each in others for each in run):
                    return run
            count //= 2
        return [self]


def is_in_memory(storage: Storage) -> bool:
    return storage.space in (Space.GLOBAL, Space.LOCAL)


def _is_paired(storage: Storage) -> bool:
    """Two 16-bit elements share a register. Parting them after a load would make the thread wait for that load."""
    return not is_in_memory(storage) and storage.dtype.itemsize == 2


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
        """An array of the thread's own."""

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
        """Starts an asynchronous copy to each place from its source. It may as well arrive at once."""
        for place, source in sources.items():
            self.store(place, self.load(source))

    def store(self, access: Location, value: str) -> None:
        waiting = self._waiting.setdefault(access.storage, {})
        waiting.pop(access, None)
        waiting[access] = value
        if not is_in_memory(access.storage):
            self._flush(access.storage)

    def _flush(self, storage: Storage) -> None:
        """Stores past different bases may meet, so they keep their order. So do those with one step."""
        self._loaded.pop(storage, None)
        for _, group in itertools.groupby(self._waiting.pop(storage).items(), lambda pair: pair[0].base):
            values = dict(group)
            is_separate = len({each.step for each in values}) == len(values)
            while values:
                first = next(iter(values))
                run, condition = first.run_among(values if is_separate else ()), self.indices.condition(first.guards)
                self._write(run, [values.pop(each) for each in run], condition)

    def end_statement(self) -> None:
        for storage in list(self._waiting):
            self._flush(storage)
        self._loaded.clear()
        self.wanted.clear()


class CMemory(ThreadMemory):
    """Memory as C has it: pointers to elements."""

    def __init__(self, indices: Indices, dialect: CDialect, names: Mapping[Storage, str]) -> None:
        super().__init__(indices, names)
        self.dialect = dialect
        self.widest: dict[Storage, int] = {}
        """The bytes of the widest access, for each buffer with an access of several elements."""

    def declare(self, storage: Storage) -> None:
        name, size = self.names[storage], max(storage.size, 1)
        pairs = f"u32 {name}[{(size + 1) // 2}] = {{0}};"
        self.writer.line(pairs if _is_paired(storage) else f"{stored_type(storage.dtype)} {name}[{size}];")

    def _half(self, access: Location) -> tuple[str, str]:
        """The word that holds a paired element, and its first bit."""
        address, value = access.base + access.step, self.indices.value
        return f"{self.names[access.storage]}[{value(address // 2)}]", value(address % 2 * 16)

    def _assignment(self, access: Location, value: str) -> str:
        if not _is_paired(access.storage):
            return f"{self.element(access)} = {value};"
        word, bit = self._half(access)
        return f"{word} = ({word} & ~(0xFFFFu << {bit})) | (u32)(u16){value} << {bit};"

    def element(self, access: Location) -> str:
        name = self.names[access.storage]
        if swizzle := access.storage.swizzle:
            return self._swizzled(access, swizzle)
        start = name if access.base == 0 else f"({name} + {self.indices.value(access.base)})"
        return f"{start}[{access.step}]"

    def _swizzled(self, access: Location, swizzle: Swizzle) -> str:
        """Whole periods are added afterwards, so that few places are worked out, and none in a loop."""
        periods = combination((atom.index, step) for atom, step in terms(access.base) if step % swizzle.period == 0)
        within = access.step % swizzle.period
        address = self.indices.value(access.base - periods + within)
        place = self.writer.let("i32", f"{address} ^ ({address} >> {swizzle.shift} & {swizzle.mask})")
        return f"({self.names[access.storage]} + {place} + {self.indices.value(periods)})[{access.step - within}]"

    def copy(self, sources: Mapping[Location, Location]) -> None:
        left = dict(sources)
        for place, source in sources.items():
            if place not in left:
                continue
            shift = source.step - place.step
            run = place.run_among([each for each in left if left[each] == source.at(each.step + shift)])
            nbytes = len(run) * place.storage.dtype.itemsize
            if nbytes >= NARROWEST_COPY_BYTES and unit_of(source.base) % len(run) == shift % len(run) == 0:
                origin, is_read = self._place([left.pop(each) for each in run]), self.indices.condition(source.guards)
                with self.writer.provided(self.indices.condition(place.guards)):
                    self.writer.line(f"copy_async<ALIGNED, {len(run)}>({self._place(run)}, {origin}, {is_read or 1});")
        super().copy(left)

    def _place(self, run: list[Location]) -> str:
        storage = run[0].storage
        self.widest[storage] = max(self.widest.get(storage, 0), len(run) * storage.dtype.itemsize)
        return f"&{self.element(run[0])}"

    def _read(self, run: list[Location], condition: str) -> list[str]:
        first = run[0]
        storage, kind = first.storage, value_type(first.storage.dtype)
        if len(run) == 1:
            element = "(u16)({} >> {})".format(*self._half(first)) if _is_paired(storage) else self.element(first)
            return [self.writer.read(kind, f"{condition} ? {element} : 0" if condition else element)]
        values = self.dialect.load(self.writer, storage, self._place(run), len(run), condition)
        return [self.writer.let(kind, value) for value in values]

    def _write(self, run: list[Location], values: list[str], condition: str) -> None:
        storage = run[0].storage
        if len(run) == 1:
            text = self._assignment(run[0], values[0])
        else:
            parts = [f"({stored_type(storage.dtype)}){value}" for value in values]
            text = self.dialect.store(storage, self._place(run), parts)
        self.writer.line(f"if ({condition}) {text}" if condition else text)
