"""The parts of a stage's term that a tile of outputs shares, whatever the term computes with them."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from treadle.ir.index import Symbol
from treadle.ir.ops import Op
from treadle.kernel.ir.expression import Apply, Dot, Expr, cost, loads, operands_of
from treadle.kernel.ir.stages import Stage
from treadle.support.traversal import postorder


class _Body(NamedTuple):
    own: list[Expr]
    """The ops that are computed anew for each term."""
    shared: list[Expr]
    """The largest expressions under those that read memory, and are loads or lack one of the term's axes."""


def _body(stage: Stage) -> _Body:
    assert stage.reduction is not None
    term = stage.reduction.term
    counters = term.symbols & {axis.symbol for axis in stage.axes}

    def is_own(expr: Expr) -> bool:
        return isinstance(expr, Apply) and counters <= expr.symbols

    order = postorder([term], lambda expr: expr.operands if is_own(expr) else ())
    return _Body(list(filter(is_own, order)), [expr for expr in order if not is_own(expr) and loads([expr])])


def _plain_factors(stage: Stage) -> tuple[Expr, ...]:
    """The two factors of a term that is just one product, and otherwise none."""
    assert stage.reduction is not None
    if isinstance(stage.reduction.term, Dot):
        return stage.reduction.term.operands[:2]
    factors = operands_of(stage.reduction.term, Op.MUL)
    return factors if factors and (len(_body(stage).own) == 1 or not loads(factors[:1])) else ()


def term_operands(stage: Stage) -> list[Expr]:
    """The values that the stage's term combines."""
    if stage.reduction is None:
        return []
    return list(_plain_factors(stage) or _body(stage).shared)


def is_sum_of_products(stage: Stage) -> bool:
    return stage.reduction is not None and stage.reduction.combine is Op.ADD and bool(_plain_factors(stage))


def term_instructions(stage: Stage) -> int:
    """The instructions for each term, with its operands in registers. A last product fuses with a sum's addition."""
    assert stage.reduction is not None
    if is_sum_of_products(stage):
        return 1
    combine, term = stage.reduction.combine, stage.reduction.term
    own = sum(expr.op.cost for expr in _body(stage).own if isinstance(expr, Apply))
    return own if combine is Op.ADD and operands_of(term, Op.MUL) else own + combine.cost


def crossed_operands(stage: Stage, outputs: Collection[Symbol]) -> tuple[Expr, Expr] | None:
    """Two operands that each lack one of `outputs` that the other has, as the factors of a matrix product do.

    Every other operand must vary no more than one of the two does, or be the same for all terms.
    """
    summed = {axis.symbol for axis in stage.reduced_axes}
    operands = term_operands(stage)
    if not _plain_factors(stage):
        operands = sorted((each for each in operands if each.symbols & summed), key=lambda each: -cost([each]))
    own = [each.symbols.intersection(outputs) for each in operands]
    for first, left in zip(operands, own):
        for second, right in zip(operands, own):
            if left - right and right - left and all(each <= left or each <= right for each in own):
                return first, second
    return None
