"""Memory in WGSL: arrays of words. Narrower elements are packed, and stored atomically, since threads share words."""

from __future__ import annotations

from collections.abc import Mapping

from treadle.backends.gpu.access import Location, ThreadMemory, is_in_memory
from treadle.backends.gpu.wgsl.arithmetic import bitcast
from treadle.backends.gpu.wgsl.indices import WgslIndices
from treadle.backends.gpu.wgsl.types import WgslWriter, converted, held
from treadle.backends.gpu.writer import stored_type, value_type
from treadle.kernel.ir.counts import pieces
from treadle.kernel.ir.expression import Space, Storage


def word_type(storage: Storage) -> str:
    return "u64" if storage.dtype.itemsize == 8 else "u32"


def _elements_per_word(storage: Storage) -> int:
    return max(4 // storage.dtype.itemsize, 1)


def word_count(storage: Storage) -> int:
    return max(pieces(storage.size, _elements_per_word(storage)), 1)


class WgslMemory(ThreadMemory):
    """A tensor's first element is `{name}_start` in its array, since only a binding must be aligned."""

    indices: WgslIndices

    def __init__(self, names: Mapping[Storage, str], written: frozenset[Storage]) -> None:
        super().__init__(WgslIndices(WgslWriter()), names)
        self.atomic = {each for each in written if is_in_memory(each) and _elements_per_word(each) > 1}

    def declare(self, storage: Storage) -> None:
        kind = held(value_type(storage.dtype))
        self.writer.line(f"var {self.names[storage]}: array<{kind}, {max(storage.size, 1)}>;")

    def _position(self, access: Location) -> str:
        """WGSL keeps an access that is out of range within its array, so a read needs no branch."""
        storage = access.storage
        if access.base == 0 and storage.space is not Space.GLOBAL:
            # A constant that is out of range would not compile.
            return f"{min(max(access.step, 0), max(storage.size - 1, 0))}u"
        start = f"{self.names[storage]}_start + " if storage.space is Space.GLOBAL else ""
        return self.writer.let("u32", start + self.indices.as_type(access.base + access.step, "u32"))

    def _word_and_bit(self, access: Location) -> tuple[str, str]:
        count, position, let = _elements_per_word(access.storage), self._position(access), self.writer.let
        return let("u32", f"{position} / {count}u"), let("u32", f"{position} % {count}u * {32 // count}u")

    def _word(self, storage: Storage, number: str) -> str:
        element = f"{self.names[storage]}[{number}]"
        return f"atomicLoad(&{element})" if storage in self.atomic else element

    def _packed(self, run: list[Location]) -> list[str]:
        """For each narrow element of `run`, a word that has it in its lowest bits."""
        storage, count = run[0].storage, _elements_per_word(run[0].storage)
        found = []
        for first in run[::count]:
            number, bit = self._word_and_bit(first)
            text = f"{self._word(storage, number)} >> {bit}"
            if len(run) > 1 and storage.space is Space.GLOBAL:
                text = f"straddling({self._word(storage, number)}, {self._word(storage, f'{number} + 1u')}, {bit})"
            word = self.writer.read("u32", text)
            found += [f"({word} >> {32 // count * place}u)" for place in range(min(count, len(run)))]
        return found

    def _read(self, run: list[Location], condition: str) -> list[str]:
        storage = run[0].storage
        kind, stored = value_type(storage.dtype), stored_type(storage.dtype)
        if not is_in_memory(storage):
            values = [self._word(storage, self._position(each)) for each in run]
        elif _elements_per_word(storage) == 1:
            values = [bitcast(self._word(storage, self._position(each)), word_type(storage), kind) for each in run]
        else:
            values = [converted(converted(each, "u32", stored), stored, kind) for each in self._packed(run)]
        return [
            self.writer.read(kind, f"select({held(kind)}(), {each}, {condition})" if condition else each)
            for each in values
        ]

    def _write_bits(self, access: Location, bits: str) -> None:
        number, bit = self._word_and_bit(access)
        mask = (1 << (8 * access.storage.dtype.itemsize)) - 1
        word = f"&{self.names[access.storage]}[{number}]"
        self.writer.line(f"atomicAnd({word}, ~({mask}u << {bit})); atomicOr({word}, {bits} << {bit});")

    def _write_packed(self, run: list[Location], values: list[str]) -> None:
        """Whole words are stored at once, if the tensor starts at a word. Otherwise each element is merged in."""
        storage, count = run[0].storage, _elements_per_word(run[0].storage)
        parts = [converted(value, value_type(storage.dtype), f"u{32 // count}") for value in values]
        if len(run) < count:
            for access, bits in zip(run, parts):
                self._write_bits(access, bits)
            return
        is_aligned = f"{self.names[storage]}_start % {count}u == 0u" if storage.space is Space.GLOBAL else ""
        with self.writer.provided(is_aligned):
            for first in range(0, len(run), count):
                word = " | ".join(f"({parts[first + place]} << {32 // count * place}u)" for place in range(count))
                number, _ = self._word_and_bit(run[first])
                self.writer.line(f"atomicStore(&{self.names[storage]}[{number}], {word});")
        if is_aligned:
            with self.writer.scope("else"):
                for access, bits in zip(run, parts):
                    self._write_bits(access, bits)

    def _write(self, run: list[Location], values: list[str], condition: str) -> None:
        storage = run[0].storage
        with self.writer.provided(condition):
            if storage in self.atomic:
                return self._write_packed(run, values)
            for access, value in zip(run, values):
                word = bitcast(value, value_type(storage.dtype), word_type(storage)) if is_in_memory(storage) else value
                self.writer.line(f"{self.names[storage]}[{self._position(access)}] = {word};")
