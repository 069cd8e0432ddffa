"""Tracing a function for an export: its graph, what each of the graph's inputs is, and the calls that it serves."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from treadle.ir.annotations import without_annotations
from treadle.ir.graph import map_sizes
from treadle.ir.index import Affine, Index, Symbol, atoms, evaluate, high, low, stride, substitute, symbols
from treadle.ir.node import Type
from treadle.ir.turns import prints
from treadle.ir.verdict import Verdict
from treadle.lazy.cell import Cell
from treadle.support.errors import TraceError, TreadleError
from treadle.tensor.base import TensorBase
from treadle.tensor.tensor import Tensor
from treadle.tracing.binding import conditions_on
from treadle.tracing.integers import LEAST_DYNAMIC, TracedIntegers, dynamic_axes, recorded
from treadle.tracing.traced import TracedFunction

MOST_COMBINED = 3
"""With up to so many sizes that vary, any of them may be 1 together. Each combination takes a trace."""
MOST_NEIGHBOURS, FURTHEST_NEIGHBOUR = 8, 1 << 20
"""The most traces that are tried for sizes past a bound, and the greatest size that they are tried for."""


def is_input(leaf: Any) -> bool:
    return isinstance(leaf, TensorBase | Affine)


class Capture:
    """A trace that is not compiled. The graph's outputs are the new values of `written`, and then the results.

    A call's integers are, input by input, the sizes of a tensor or the value of a variable.
    """

    def __init__(self, function: Callable[..., Any], structure: Any, leaves: list[Any], is_dynamic: bool) -> None:
        self.leaves, self._inputs, self._is_dynamic = leaves, [*filter(is_input, leaves)], is_dynamic
        variables = [symbol for each in self._inputs if isinstance(each, Affine) for symbol in symbols(each)]
        traced = TracedFunction(function, (structure, None), leaves, variables, is_dynamic)
        integers = traced.integers
        self._variables, self._resolved = integers.variables, integers.assumptions.resolved
        self._record(traced)
        self.structure = traced.structure
        self.are_tensors = [kind is not None for kind, _ in traced.results]
        """Whether each leaf of what the function returns is a tensor. The other leaves are None."""
        self._note_integers(integers)
        self.defined, self.assumptions = conditions_on([*self.given], integers.assumptions)
        self.margins = [each.margin for each in traced.requirements]
        """Sizes that must not be negative. The function itself refuses a call in which one is."""
        if fault := self._fault(traced):
            raise TraceError(f"this function cannot be exported, because {fault}")

    def _record(self, traced: TracedFunction) -> None:
        tensors = [number for number, leaf in enumerate(self._inputs) if isinstance(leaf, TensorBase)]
        places: list[Any] = [*tensors, *traced.captured]
        self.written: list[Cell] = [places[operand] for operand in traced.written]
        # Gradients that the function leaves behind are dropped, since nothing could read them.
        outputs = [*traced.outputs[: len(self.written)], *traced.outputs[traced.first_result :]]
        graph, inputs, self.variables = recorded(outputs, traced.operands)
        self.graph = without_annotations(graph)
        self.sources: list[Any] = [value.buffer or places[traced.operands[value]] for value in inputs]
        """For each input of the graph: the number of the export's input, a captured cell, or a buffer."""
        self.types: tuple[Type, ...] = map_sizes(tuple(value.type for value in outputs), self._resolved)

    def _note_integers(self, integers: TracedIntegers) -> None:
        variables, dimensions = iter(integers.variables), iter(integers.dimensions)
        self.integers: list[Index] = []
        """For each of a call's integers, the trace's symbol or constant."""
        self.given: dict[Symbol, int] = {}
        """The value of each of those symbols in the example."""
        for leaf in self._inputs:
            if isinstance(leaf, Affine):
                symbol = next(variables)
                self.integers.append(symbol.index)
                self.given[symbol] = evaluate(leaf)
                continue
            varying = dynamic_axes(leaf._value) if self._is_dynamic else []
            for axis, size in enumerate(leaf._value.shape):
                if axis in varying:
                    symbol = next(dimensions)
                    self.integers.append(symbol.index)
                    self.given[symbol] = size
                else:
                    self.integers.append(size)

    def _fault(self, traced: TracedFunction) -> str | None:
        """Why the function cannot be exported, if it cannot."""
        if traced.integers.counts:
            return "a size or a Python number in it depends on data. Use where(), a mask or td.while_loop."
        if any(isinstance(each, int) for each in self.written):
            return "it writes to an argument. Return the new value, or capture that tensor, which makes it state."
        if any(slot in traced.found_gradients and slot not in traced.argument_slots for slot in traced.gradients):
            return "it adds to gradients from before the call. Call zero_grad() in it, before backward()."
        if any(each in traced.found_gradients for each in self.sources):
            return "it reads a gradient from before the call. Compute that gradient in it."
        if any(kind is None and result is not None for kind, result in traced.results):
            return "it returns something that is not a tensor."
        if prints(self.graph):
            return "it calls debug.print."
        if devices := self.graph.devices - {"CPU"}:
            return f"it uses a tensor on {min(devices)}. Move its tensors to the CPU."
        checked = [*self.margins, *(each.value for each in self.assumptions)]
        if any(isinstance(atom, Verdict) for each in checked for atom in atoms(each)):
            return "it checks sizes that vary in a way that needs Python. Export it with fixed sizes."
        return None

    def example(self, index: Index) -> int:
        """The value of a size in the call that was traced."""
        return evaluate(substitute(index, self.defined), self.given)

    def fixed_integers(self) -> list[int | None]:
        """Each of a call's integers, if it is the same in all the calls that the trace serves."""
        return [size if isinstance(size := self._resolved(each), int) else None for each in self.integers]

    def free_sizes(self) -> list[Symbol]:
        """The sizes that vary, and that the other sizes follow from."""
        return [each for each in self.given if each not in self._variables and self._resolved(each.index) == each.index]

    def integers_with(self, changed: Mapping[Symbol, int]) -> tuple[int, ...]:
        """The integers of a call like the example's, in which some free sizes have changed."""
        return tuple(self.example(substitute(self._resolved(each), changed)) for each in self.integers)

    def serves(self, integers: Sequence[int]) -> bool:
        if not all(low(own) <= given <= high(own) for own, given in zip(self.integers, integers)):
            return False
        values = {symbol: given for own, given in zip(self.integers, integers) for symbol in symbols(own)}
        return all(holds(evaluate(substitute(value, self.defined), values), 0) for value, holds in self.assumptions)

    def neighbours(self) -> Iterator[tuple[int, ...]]:
        """The integers of calls that lie just past a bound that the trace has assumed, as `x[:32]` does at 32."""
        for (value, relation), symbol in itertools.product(self.assumptions, self.free_sizes()):
            slope = stride(self._resolved(value), symbol)
            if relation is operator.eq or not slope:
                continue
            steps = self.example(value) // abs(slope)
            if relation is operator.ge:
                steps += 1  # A value of 0 still meets this bound.
            size = self.given[symbol] - (steps if slope > 0 else -steps)
            if LEAST_DYNAMIC <= size <= FURTHEST_NEIGHBOUR:
                yield self.integers_with({symbol: size})

    def leaves_for(self, integers: Sequence[int]) -> list[Any]:
        """The arguments of a call with these sizes."""
        sizes, leaves = iter(integers), []
        for leaf in self.leaves:
            if isinstance(leaf, Tensor):
                leaf = Tensor.empty(tuple(itertools.islice(sizes, leaf.ndim)), dtype=leaf.dtype)
            elif isinstance(leaf, Affine):
                next(sizes)
            leaves.append(leaf)
        return leaves


def captures(function: Callable[..., Any], structure: Any, leaves: list[Any], is_dynamic: bool) -> list[Capture]:
    """The example's trace; those for sizes of 1, which broadcast as no other size does; and those past their bounds."""
    first = Capture(function, structure, leaves, is_dynamic)
    found, free = [first], first.free_sizes()

    def attempt(integers: Sequence[int]) -> None:
        with suppress(TreadleError):  # Plain code would refuse such sizes too, as a convolution does a tiny image.
            new = Capture(function, structure, first.leaves_for(integers), is_dynamic)
            if _has_same_outputs(new, first):
                found.append(new)

    most_ones = len(free) if len(free) <= MOST_COMBINED else 1
    for count in range(1, most_ones + 1):
        for ones in itertools.combinations(free, count):
            attempt(first.integers_with(dict.fromkeys(ones, 1)))
    tried: set[tuple[int, ...]] = set()
    for integers in (each for trace in found for each in trace.neighbours()):  # New traces are reached in their turn.
        if len(tried) < MOST_NEIGHBOURS and integers not in tried and not any(each.serves(integers) for each in found):
            tried.add(integers)
            attempt(integers)
    return found


def _has_same_outputs(capture: Capture, first: Capture) -> bool:
    """Whether two traces return the same nest of tensors, with the same ranks and dtypes."""

    def forms(own: Capture) -> list[object]:
        return [own.structure, *((len(shape), dtype) for shape, dtype, _ in own.types[len(own.written) :])]

    return forms(capture) == forms(first)
