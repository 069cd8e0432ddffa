"""Mesa's software driver silently ends a thread's loops after some iterations in all, so longer kernels are refused."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Mapping
from typing import Any

from treadle.ir.dtype import dtypes
from treadle.ir.index import UNBOUNDED, Index, Symbol, ceil_divide, high, product, substitute, symbols
from treadle.kernel.ir.expression import IndexValue, const
from treadle.kernel.ir.nest import Block, For, If, Nest
from treadle.kernel.ir.stages import Axis

SOFTWARE_ITERATIONS = 65535


def _loops(block: Block) -> Iterator[For]:
    """The outermost loops. Threads run side by side, so both arms of a branch count."""
    for statement in block:
        if isinstance(statement, For):
            yield statement
        elif isinstance(statement, If):
            yield from _loops(statement.then + statement.otherwise)


def _loop_count(block: Block) -> int:
    return sum(1 + _loop_count(loop.body) for loop in _loops(block))


def _iterations(block: Block, values: Mapping[Any, Index]) -> int:
    """An upper bound on what the driver counts.

    The test that ends a loop counts too, and passes once through each loop inside.
    """
    return _loop_count(block) + sum(
        max(high(substitute(loop.axis.extent, values)), 0) * (1 + _iterations(loop.body, values))
        for loop in _loops(block)
    )


def _symbols_of_extents(block: Block) -> set[Symbol]:
    return set().union(*(symbols(loop.axis.extent) | _symbols_of_extents(loop.body) for loop in _loops(block)))


def safe_values(nest: Nest, blocks: int) -> dict[int, int] | None:
    """For each variable that bounds a loop, by its number, the value up to which no loop is cut short.

    None if a loop is cut at any values. `blocks` is how many blocks share the tasks.
    """
    tasks = Axis("task", ceil_divide(product(axis.extent for axis in nest.threads), blocks))
    body = (For(tasks, const(0, dtypes.int64), IndexValue(tasks.extent), nest.body),)
    bounding = _symbols_of_extents(body) & {*nest.variables}

    def is_cut(most: int) -> bool:
        values = {each: Symbol(each.name, each.low, max(min(each.high, most), each.low)).index for each in bounding}
        return _iterations(body, values) > SOFTWARE_ITERATIONS

    first_cut = bisect.bisect_left(range(UNBOUNDED), True, key=is_cut) if is_cut(UNBOUNDED) else UNBOUNDED
    if first_cut == 0:
        return None
    return {nest.variables.index(each): first_cut - 1 for each in bounding}
