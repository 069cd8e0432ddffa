"""The run-time sizes of a custom kernel, and the checks that must wait for their values.

A check that involves no such size is made at once. Any other is made for each new set of sizes, before the kernel runs
with them, so a kernel is held to the same rules whether its sizes vary or not.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from treadle.ir.dimensions import number_of, resolved
from treadle.ir.graph import symbols_in
from treadle.ir.index import Index, Shape, Symbol, symbols
from treadle.ir.verdict import Verdict
from treadle.kernel.ir.resizing import Resizing
from treadle.kernel.ir.stages import Axis
from treadle.lazy.trace import require
from treadle.support.errors import KernelError, TraceError, TreadleError
from treadle.tensor.arguments import spread, to_index


def is_counter(symbol: Symbol) -> bool:
    """Whether `symbol` counts along an axis. The other symbols are run-time integers, which all have a serial."""
    return not symbol.serial


def has_axes(index: Index) -> bool:
    return any(map(is_counter, symbols(index)))


def to_size(name: str, given: Any) -> Index:
    if has_axes(size := to_index(name, given)):
        raise KernelError(f"{name} needs sizes that do not depend on an axis, got {size}.")
    return resolved(size)


def to_sizes(name: str, arguments: tuple[Any, ...]) -> Shape:
    return tuple(to_size(name, size) for size in spread(arguments))


def to_constant(name: str, given: Any) -> int:
    """A size as an integer. If the size varies, its current value is taken, and the kernel serves that alone."""
    size = to_size(name, given)
    try:
        return number_of(size)
    except TraceError:
        raise KernelError(f"{name} needs constant sizes, got {size}, which changes from call to call.") from None


class Checks:
    """The checks of one kernel. `axes` is the builder's own list, which grows as axes are declared."""

    def __init__(self, axes: Sequence[Axis]) -> None:
        self._axes = axes
        self._waiting: dict[tuple[Callable[..., None], tuple[Any, ...]], None] = {}
        """Each check that waits and its arguments, as an ordered set."""

    def sizes_in(self, value: Any) -> frozenset[Symbol]:
        """The run-time sizes that an index, an axis or tuples of these depend on, through the axes' extents too."""
        if isinstance(value, Axis):
            return symbols(value.extent)
        if type(value) is tuple:
            return frozenset().union(*map(self.sizes_in, value))
        found = symbols_in(value)
        extents = (symbols(axis.extent) for axis in self._axes if axis.symbol in found)
        return frozenset(each for each in found if not is_counter(each)).union(*extents)

    def add(self, check: Callable[..., None], *arguments: Any) -> None:
        """`check` raises if something is wrong with `arguments`. It gets them with constant sizes."""
        if self.sizes_in(arguments):
            self._waiting[check, arguments] = None
        else:
            check(*arguments)

    def _fault(self, values: Mapping[Symbol, int]) -> Exception | None:
        at_sizes = Resizing(self._axes, values)
        try:
            for check, arguments in self._waiting:
                check(*at_sizes(arguments))
        except TreadleError as error:
            return error
        return None

    def require(self) -> None:
        """Makes the checks that wait: now if the sizes are known, and on each new call of a function being traced."""
        if self._waiting:
            verdict = Verdict.of(self._fault, self.sizes_in(tuple(arguments for _, arguments in self._waiting)))
            require(verdict.margin, verdict.error)
