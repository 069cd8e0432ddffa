"""Memory in C: pointers to elements."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from treadle.backends.gpu.access import Location, ThreadMemory, is_in_memory
from treadle.backends.gpu.indices import Indices, common_factor
from treadle.backends.gpu.writer import stored_type, value_type
from treadle.ir.index import combination, terms
from treadle.kernel.ir.counts import pieces
from treadle.kernel.ir.expression import Storage
from treadle.targets.banks import NARROWEST_COPY_BYTES, Swizzle

if TYPE_CHECKING:
    from treadle.backends.gpu.c.dialects import CDialect


def _is_paired(storage: Storage) -> bool:
    """Two 16-bit elements share a register. Parting them after a load would make the thread wait for that load."""
    return not is_in_memory(storage) and storage.dtype.itemsize == 2


class CMemory(ThreadMemory):
    def __init__(self, indices: Indices, dialect: CDialect, names: Mapping[Storage, str]) -> None:
        super().__init__(indices, names)
        self.dialect = dialect
        self.widest: dict[Storage, int] = {}
        """The bytes of the widest access, for each buffer with an access of several elements."""

    def declare(self, storage: Storage) -> None:
        name, size = self.names[storage], max(storage.size, 1)
        if _is_paired(storage):
            self.writer.line(f"u32 {name}[{pieces(size, 2)}] = {{0}};")
        else:
            self.writer.line(f"{stored_type(storage.dtype)} {name}[{size}];")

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
        """Runs that are wide enough, and aligned at both ends, are copied asynchronously, and the rest at once."""
        remaining = dict(sources)
        for place, source in sources.items():
            if place not in remaining:
                continue
            shift = source.step - place.step
            run = place.run_among([each for each in remaining if remaining[each] == source.at(each.step + shift)])
            is_source_aligned = common_factor(source.base) % len(run) == 0 and shift % len(run) == 0
            if is_source_aligned and len(run) * place.storage.dtype.itemsize >= NARROWEST_COPY_BYTES:
                self._start_copy(run, [remaining.pop(each) for each in run])
        super().copy(remaining)

    def _start_copy(self, run: list[Location], sources: list[Location]) -> None:
        origin = self._pointer(sources)
        is_read = self.indices.condition(sources[0].guards) or self.dialect.always
        with self.writer.provided(self.indices.condition(run[0].guards)):
            self.writer.line(f"copy_async<ALIGNED, {len(run)}>({self._pointer(run)}, {origin}, {is_read});")

    def _pointer(self, run: list[Location]) -> str:
        """The address for one access to all of `run`, whose width is noted."""
        storage = run[0].storage
        self.widest[storage] = max(self.widest.get(storage, 0), len(run) * storage.dtype.itemsize)
        return f"&{self.element(run[0])}"

    def _read(self, run: list[Location], condition: str) -> list[str]:
        first = run[0]
        storage, kind = first.storage, value_type(first.storage.dtype)
        if len(run) == 1:
            element = "(u16)({} >> {})".format(*self._half(first)) if _is_paired(storage) else self.element(first)
            return [self.writer.read(kind, f"{condition} ? {element} : 0" if condition else element)]
        values = self.dialect.load(self.writer, storage, self._pointer(run), len(run), condition)
        return [self.writer.let(kind, value) for value in values]

    def _write(self, run: list[Location], values: list[str], condition: str) -> None:
        storage = run[0].storage
        if len(run) == 1:
            text = self._assignment(run[0], values[0])
        else:
            parts = [f"({stored_type(storage.dtype)}){value}" for value in values]
            text = self.dialect.store(storage, self._pointer(run), parts)
        self.writer.line(f"if ({condition}) {text}" if condition else text)
