"""Who may still read a buffer. Its memory is overwritten or lent out only if the record shows no one else.

A buffer lists the values that lie in it, and a value lists its readers: the values that have it as a source, each cell
that has held it, and whatever else keeps it for later. Code that uses a buffer for a moment takes a `Hold`.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterable

from treadle.lazy.value import Value
from treadle.support.memory import Buffer
from treadle.support.traversal import postorder


class Hold(list[Value]):
    """For as long as this list lasts, no run begins to overwrite the buffers of its values."""

    __slots__ = ("__weakref__",)
    __hash__, __eq__ = object.__hash__, object.__eq__  # type: ignore[assignment]


_holds: set[weakref.ref[Hold]] = set()
_forget = _holds.discard


def hold(values: Iterable[Value]) -> Hold:
    held = Hold(values)
    _holds.add(weakref.ref(held, _forget))
    return held


def values_in(buffer: Buffer) -> list[Value]:
    return [each for each in buffer.readers.alive() if isinstance(each, Value) and each.buffer is buffer]


def _readers_of(value: Value) -> list[object]:
    """A value that has let go of its sources is still listed by them, but reads them no more."""
    return [reader for reader in value.readers.alive() if not isinstance(reader, Value) or reader.sources]


class Ownership:
    """Which of some buffers are needed by no one but the asker.

    The values `finishing` are about to let go of their sources. `is_own(reader, value)` says whether a reader that is
    no value belongs to the asker, as `held` and the `cached` values do.
    """

    def __init__(
        self, buffers: Iterable[Buffer], finishing: Collection[Value], is_own: Callable[[object, Value], bool],
        held: Hold, cached: Collection[Value] = (),
    ) -> None:  # fmt: skip
        others = (each() for each in _holds.copy())
        self._held = {value.buffer for other in others if other and other is not held for value in other}
        self._values = {buffer: values_in(buffer) for buffer in buffers}
        self.unneeded: dict[Value, list[object]] = {}
        """The values that only the asker can reach, each with its readers."""
        readers: dict[Value, list[object]] = {}

        def later(value: Value) -> list[Value]:
            readers[value] = _readers_of(value)
            return [each for each in readers[value] if isinstance(each, Value) and each not in finishing]

        for value in postorder((value for own in self._values.values() for value in own), later):
            # A value that lives with no reader at all is in the hands of code that is about to give it one.
            if (readers[value] or value in cached) and all(
                reader in finishing or reader in self.unneeded if isinstance(reader, Value) else is_own(reader, value)
                for reader in readers[value]
            ):
                self.unneeded[value] = readers[value]

    def is_sole(self, buffer: Buffer) -> bool:
        is_kept = any(not isinstance(reader, Value) for reader in buffer.readers.alive())
        return not is_kept and buffer not in self._held and all(each in self.unneeded for each in self._values[buffer])
