"""A sum over quantised weights as nested sums, so that a block's scale and minimum are applied once.

sum(x * (s * q + t)) = s * sum(x * q) + t * sum(x), over the inner loops along which `s` and `t` do not vary.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from treadle.ir.index import Symbol
from treadle.ir.ops import Op
from treadle.ir.opt import AxisType
from treadle.kernel.ir.expression import Expr, Load, Space, Storage, const, operands_of
from treadle.kernel.ir.nest import Assign, Block
from treadle.kernel.ir.stages import THREADS, Axis, Store, of_type, offset_in, volume
from treadle.kernel.lower.guards import bounded_loops

SHORTEST_BLOCK = 8
"""The fewest terms with one scale for which a sum of their own pays."""


class ScaledCodes(NamedTuple):
    """The term `x * (scale * codes + minimum)`. The scale and the minimum are the same throughout `loops`."""

    x: Expr
    codes: Expr
    scale: Expr
    minimum: Expr | None
    loops: Sequence[Axis]

    def partial_axes(self, tile: Sequence[Axis]) -> list[Axis]:
        """Those that index the sums of `x * codes`. Unrolled terms share a sum if they share a scale."""
        varying = self.scale.symbols | (self.minimum or self.scale).symbols
        return [axis for axis in tile if axis.type is not AxisType.UNROLL or axis.symbol in varying]

    def row_axes(self, tile: Sequence[Axis]) -> list[Axis]:
        """Those that index the sums of `x`."""
        return [axis for axis in self.partial_axes(tile) if axis.symbol in self.x.symbols]

    def suits(self, tile: Sequence[Axis]) -> bool:
        """Whether the tile is one thread's, and its unrolled terms each have an `x` of their own."""
        is_own = all(axis.symbol in self.x.symbols for axis in of_type(tile, AxisType.UNROLL))
        return is_own and not of_type(tile, *THREADS)


def _loops_outside(symbols: Collection[Symbol], run: Sequence[Axis]) -> Sequence[Axis]:
    """The innermost loops of `run` that are none of `symbols`."""
    return [*itertools.takewhile(lambda axis: axis.symbol not in symbols, reversed(run))][::-1]


def as_scaled_codes(term: Expr, run: Sequence[Axis]) -> ScaledCodes | None:
    """The parts of `term`, if it has that form. `run` are the serial loops over the terms."""
    for x, weight in itertools.permutations(operands_of(term, Op.MUL), 2):
        parts = operands_of(weight, Op.FMA) or operands_of(weight, Op.MUL)
        minimum = parts[2] if len(parts) == 3 else None
        for codes, scale in itertools.permutations(parts[:2], 2):
            loops = _loops_outside(scale.symbols | (minimum or scale).symbols, run)
            if any(each.dtype.is_integer for each in operands_of(codes, Op.CAST)) and volume(loops) >= SHORTEST_BLOCK:
                return ScaledCodes(x, codes, scale, minimum, loops)
    return None


def nested_sums(term: ScaledCodes, sums: Load, tile: Sequence[Axis]) -> Block:
    """Adds all the terms of one block to `sums`."""

    def register(name: str, axes: Sequence[Axis]) -> Load:
        storage = Storage(f"{name}_{sums.storage.name}", sums.dtype, volume(axes), Space.REGISTER)
        return Load(storage, offset_in(axes), ())

    def assign(place: Load, value: Expr, axes: Sequence[Axis]) -> Assign:
        return Assign(tuple(axes), (Store(place.storage, place.address, value),))

    zero, held = const(0, sums.dtype), term.partial_axes(tile)
    partial = register("partial", held)
    opening, steps = [assign(partial, zero, held)], [assign(partial, term.x.apply(Op.FMA, term.codes, partial), tile)]
    total = term.scale.apply(Op.FMA, partial, sums)
    if term.minimum is not None:
        rows = term.row_axes(tile)
        row = register("row", rows)
        opening.append(assign(row, zero, rows))
        steps.append(assign(row, row + term.x, [axis for axis in tile if axis.symbol in term.x.symbols]))
        total = term.minimum.apply(Op.FMA, row, total)
    return (*opening, *bounded_loops(term.loops, (), (), lambda _: tuple(steps)), assign(sums, total, held))
