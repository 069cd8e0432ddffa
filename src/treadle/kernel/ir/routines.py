"""Routines: pure functions that a kernel's source defines once, however often its expressions call them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from treadle.ir.dtype import DType
from treadle.ir.index import Index
from treadle.kernel.ir.expression import Expr, Rewriter


class Parameter(Expr):
    def __init__(self, number: int, dtype: DType) -> None:
        super().__init__(dtype)
        self.number = number


class Routine(NamedTuple):
    """`result` is made of the parameters, constants, legal ops and calls. The name is only for people."""

    name: str
    parameters: tuple[Parameter, ...]
    result: Expr


class RoutineCall(Expr):
    """Only legalising makes these, and it leaves them only for a GPU."""

    def __init__(self, routine: Routine, operands: tuple[Expr, ...]) -> None:
        super().__init__(routine.result.dtype, operands)
        self.routine = routine

    def rebuild(self, operands: tuple[Expr, ...], indices: tuple[Index, ...]) -> Expr:
        return RoutineCall(self.routine, operands)


def routine(function: Callable[..., Expr]) -> Callable[..., Expr]:
    """Makes a function of expressions give a call, in place of its whole result."""

    @functools.cache
    def traced(*types: DType) -> Routine:
        parameters = tuple(Parameter(number, dtype) for number, dtype in enumerate(types))
        return Routine(function.__name__.lstrip("_"), parameters, function(*parameters))

    @functools.wraps(function)
    def call(*operands: Expr) -> Expr:
        return RoutineCall(traced(*(each.dtype for each in operands)), operands)

    return call


def inlined(expr: Expr) -> Expr:
    """A call as its routine's result, for a renderer that has no calls. Other expressions stay as they are."""
    if not isinstance(expr, RoutineCall):
        return expr
    arguments: dict[Expr, Expr] = dict(zip(expr.routine.parameters, expr.operands))
    return Rewriter(change=inlined, replaced=arguments)(expr.routine.result)
