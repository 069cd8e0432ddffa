"""The integers that differ between the calls of one trace: its `Variable`s, its tensors' sizes, and sizes from data."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

from treadle.ir.annotations import without_annotations
from treadle.ir.dimensions import Assumptions
from treadle.ir.graph import Recording, map_sizes, record
from treadle.ir.index import UNBOUNDED, Index, Shape, Symbol, evaluate, fresh_symbol, product, substitute
from treadle.ir.ops import Kind
from treadle.lazy.evaluation import buffers_of, compute
from treadle.lazy.trace import Trace
from treadle.lazy.transaction import execute
from treadle.lazy.value import Value, pending_sources, trace_error
from treadle.runtime.diagnosis import diagnosed
from treadle.runtime.versions import Versions
from treadle.support.buffers import Buffer
from treadle.support.settings import settings
from treadle.support.traversal import postorder

LEAST_DYNAMIC = 2
"""Sizes of 0 and 1 have traces of their own, since they broadcast and squeeze as no other size does."""


def is_constant(argument: Value) -> bool:
    return argument.buffer is not None and argument.buffer.is_constant


def dynamic_axes(argument: Value) -> list[int]:
    """The axes whose sizes `dynamic=True` makes run-time integers."""
    if is_constant(argument):
        return []
    return [axis for axis, size in enumerate(argument.shape) if type(size) is int and size >= LEAST_DYNAMIC]


def with_values(traced: Any, values: Mapping[Symbol, Index]) -> Any:
    return map_sizes(traced, lambda size: substitute(size, values)) if values else traced


def integer_in(count: Buffer) -> int:
    """The one signed integer that `count` holds."""
    return int.from_bytes(count.memory.bytes.tobytes(), sys.byteorder, signed=True)


def _left_behind(order: Sequence[Value], strays: set[Value], operands: Container[Value]) -> Value:
    """The last value that the other trace made from its inputs `strays`: it is older than this trace's own."""
    start = min((value.serial for value in order if value in operands), default=math.inf)
    for value in order:
        if value.serial < start and not strays.isdisjoint(value.sources):
            strays.add(value)
    return max(strays, key=lambda value: value.serial)


def recorded(
    outputs: Sequence[Value], operands: Container[Value], known: Mapping[Value, Buffer] = {}
) -> Recording[Value]:
    """The graph of `outputs`, whose inputs are computed values and `operands`. `known` values count as computed."""
    order = postorder(outputs, lambda value: () if value in known else pending_sources(value))
    stored = {value: buffer for value in order if (buffer := value.buffer or known.get(value))}
    recording = record(order, outputs, stored)
    if strays := {value for value in recording.inputs if value not in stored and value not in operands}:
        raise trace_error(
            "a jitted function used a tensor that was left behind by another trace. Return that tensor from the "
            "function that made it, and pass it on as an argument.",
            _left_behind(order, strays, operands),
        )
    return recording


class TracedIntegers:
    """A trace's symbols. A call supplies their values in the order of `variables`, `dimensions` and `counts`."""

    def __init__(self, given: Sequence[Symbol], is_dynamic: bool) -> None:
        self.assumptions, self._is_dynamic = Assumptions(), is_dynamic
        self.variables = [self._variable(each) for each in given]
        self._own = {theirs: own.index for theirs, own in zip(given, self.variables)}
        self._values = {own: theirs.read() for theirs, own in zip(given, self.variables)}
        self._known: dict[Value, Buffer] = {}
        self.dimensions: list[Symbol] = []
        self.counts: list[Value] = []
        """What each size from data is read from."""
        self.requirements_before: list[int] = []
        """How many requirements the trace had made by each of those. A call may never come to the later ones."""

    def _variable(self, given: Symbol) -> Symbol:
        if given.high == UNBOUNDED:
            return self.assumptions.symbol(given.name, given.low, given.read(), is_dimension=False)
        return fresh_symbol(given.name, given.low, given.high)

    def own(self, index: Index) -> Index:
        """`index`, with the trace's own `Variable`s for the caller's."""
        return substitute(index, self._own)

    def shape(self, argument: Value) -> Shape:
        """The shape of the stand-in for `argument`. Each dynamic axis gets a new symbol."""
        given = argument.shape
        shape = [*map(self.own, given)]
        for axis in dynamic_axes(argument) if self._is_dynamic else ():
            name = f"n{len(self.dimensions)}"
            self.dimensions.append(self.assumptions.symbol(name, LEAST_DYNAMIC, int(given[axis])))
            shape[axis] = self.dimensions[-1].index
        return tuple(shape)

    def measure(
        self, trace: Trace, operands: Callable[[], Mapping[Value, Value]], hints: Sequence[int], count: Value
    ) -> Index:
        """A new size, which each call reads from `count`. `operands` gives the actual value behind each parameter."""
        number, measured = len(self.counts), self.assumptions.measured
        hint = hints[number] if number < len(hints) else self._read_now(trace, operands(), count)
        self.counts.append(count)
        self.requirements_before.append(len(trace.requirements))
        if abs(hint) > UNBOUNDED:  # No index holds it, so the trace takes it as a constant.
            measured.append(fresh_symbol(f"m{number}", hint, hint))
            return hint
        measured.append(self.assumptions.symbol(f"m{number}", 0 if hint >= 0 else -UNBOUNDED, hint))
        return measured[-1].index

    def _read_now(self, trace: Trace, operands: Mapping[Value, Value], count: Value) -> int:
        """What `count` is in the call that is being traced."""
        if count in self._known:
            return integer_in(self._known[count])
        values = self.assumptions.hints | self._values

        def single_numbers(value: Value) -> list[Value]:
            sources = (each for each in pending_sources(value) if each.sources and each not in self._known)
            return [
                each for each in sources if each.op.kind is not Kind.CALL and evaluate(product(each.shape), values) == 1
            ]

        # The next size often comes from the same numbers, and should not compute all that is behind them again.
        outputs = postorder([count], single_numbers)
        graph, inputs, variables = recorded(outputs, operands, self._known)
        for requirement in trace.requirements.values():
            requirement.check(values)
        sizes = [evaluate(each.index, values) for each in variables]
        held = compute([operands.get(value, value) for value in inputs if value not in self._known])
        computed = iter(buffers_of(held))
        buffers = [self._known.get(value) or next(computed) for value in inputs]
        graph = without_annotations(graph)
        executable = diagnosed(Versions(graph, (), settings()).executable(sizes), graph, sizes, settings())
        self._known.update(zip(outputs, execute(executable, buffers, sizes)))
        return integer_in(self._known[count])
