"""What a call must meet for a trace to serve it, as C and in words.

`given` holds a call's integers: input by input, the sizes of a tensor or the value of a variable.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from treadle.exporting import c_text
from treadle.exporting.capture import Capture
from treadle.exporting.interface import LARGEST_SIZE, Port
from treadle.ir.dimensions import Assumption
from treadle.ir.index import UNBOUNDED, Index, Symbol, substitute, symbols


class Condition(NamedTuple):
    test: str
    """A C expression."""
    words: str
    """The same for a message, with the inputs' names."""


def names_in_call(trace: Capture) -> dict[Symbol, str]:
    """Each symbol of a trace, as C."""
    names = {symbol: f"given[{at}]" for at, each in enumerate(trace.integers) for symbol in symbols(each)}
    return {symbol: c_text.size(value, names) for symbol, value in trace.defined.items()}


def _integers(inputs: Sequence[Port]) -> Iterator[tuple[Symbol, bool]]:
    """Each of a call's integers, under the name that messages give it, and whether it varies."""
    for port in inputs:
        if port.is_variable:
            yield Symbol(port.name, -UNBOUNDED, UNBOUNDED), True
        for axis, size in enumerate(port.shape):
            yield Symbol(f"{port.name}.shape[{axis}]", 0, LARGEST_SIZE), size is None


def conditions_of(trace: Capture, inputs: Sequence[Port]) -> list[Condition]:
    """Each integer's range is tested before any arithmetic on it. Sizes that the ports fix are checked earlier."""
    found: list[Condition] = []
    shown: dict[Symbol, Index] = {}
    for at, ((symbol, varies), traced) in enumerate(zip(_integers(inputs), trace.integers)):
        shown |= dict.fromkeys(symbols(traced), symbol.index if varies else trace.example(traced))
        if not varies:
            continue
        if isinstance(traced, int):
            found.append(Condition(f"given[{at}] == {traced}", f"{symbol} == {traced}"))
        else:
            words = f"{symbol} >= {traced.low}"
            if traced.high < UNBOUNDED:
                words += f" and <= {traced.high}"
            found.append(Condition(f"given[{at}] >= {traced.low} && given[{at}] <= {traced.high}", words))
    names = names_in_call(trace)
    for condition in (*trace.assumptions, *(Assumption(each, operator.ge) for each in trace.margins)):
        own = condition._replace(value=substitute(substitute(condition.value, trace.defined), shown))
        if not own.is_proven:
            found.append(Condition(c_text.holds(condition, names), c_text.condition_text(own)))
    return [*dict.fromkeys(found)]
