"""Takes float64 out of a nest: its buffers hold the same bits as uint64, and each op on them calls a routine.

Between those steps, every float64 is a constant or a BITCAST of a word. The op that reads it removes that BITCAST.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np

from treadle.ir.dtype import DType, dtypes
from treadle.ir.ops import Op
from treadle.kernel.ir.expression import Apply, Const, Expr, Load, Reduce, Rewriter, Shuffle, Storage, const
from treadle.kernel.ir.nest import Assign, Block, For, If, Nest, Statement
from treadle.kernel.ir.routines import routine
from treadle.kernel.ir.stages import Axis, Store, points
from treadle.kernel.lower.soft_float import arithmetic
from treadle.kernel.lower.soft_float.functions import FUNCTIONS
from treadle.kernel.lower.soft_float.running_sums import finished, packed, running_sums


def _as_words(storage: Storage) -> Storage:
    if storage.dtype is not dtypes.float64:
        return storage
    return Storage(storage.name, dtypes.uint64, storage.size, storage.space, storage.shortfall)


def _on_words(lane: Axis | None, expr: Expr) -> Expr:
    if expr.dtype is not dtypes.float64:
        return expr
    match expr:
        case Load(storage=storage, address=address, guards=guards):
            return Load(_as_words(storage), address, guards).bitcast(expr.dtype)
        case Shuffle(value=value, mask=mask):
            return Shuffle(value.bitcast(dtypes.uint64), mask).bitcast(expr.dtype)
        case Reduce(combine=combine, term=term):  # A renderer would combine the lanes by an instruction.
            terms = [Rewriter({**point})(term) for point in points([lane] if lane else [])]
            return functools.reduce(lambda a, b: a.apply(combine, b), terms)
    return expr


def _statement_on_words(statement: Statement, sums: Collection[Storage]) -> Statement:
    finish = Rewriter(change=functools.partial(finished, sums=sums))
    lane = statement.lane if isinstance(statement, Assign) else None
    rewriter = Rewriter(change=functools.partial(_on_words, lane))

    def on_words(store: Store) -> Store:
        store = store.rewritten(finish)
        if store.storage in sums:
            store = store._replace(value=packed(store.value))
        storage, address, value = store.rewritten(rewriter)
        words = _as_words(storage)
        return Store(words, address, value.bitcast(words.dtype))

    match statement:
        case Assign(stores=stores, guards=guards):
            return replace(statement, stores=tuple(map(on_words, stores)), guards=rewriter.guards(guards))
        case For(start=start, stop=stop, body=body):
            return replace(statement, start=rewriter(start), stop=rewriter(stop), body=_block_on_words(body, sums))
        case If(guards, then, otherwise):
            return If(rewriter.guards(guards), _block_on_words(then, sums), _block_on_words(otherwise, sums))
    return statement


def _block_on_words(block: Block, sums: Collection[Storage]) -> Block:
    return tuple(_statement_on_words(statement, sums) for statement in block)


def with_float64_as_words(nest: Nest) -> Nest:
    """The first step: float64 is stored and exchanged as uint64. Legalising, which may add float64, does the second."""
    body = _block_on_words(nest.body, running_sums(nest.body))
    return replace(nest, buffers=tuple(map(_as_words, nest.buffers)), body=body)


def _word(value: Expr) -> Expr:
    """The bits of a float64. Other values stay as they are."""
    if value.dtype is not dtypes.float64:
        return value
    if isinstance(value, Const):
        return const(int(np.float64(value.constant.value).view(np.uint64)), dtypes.uint64)
    return value.operands[0].bitcast(dtypes.uint64)


def _cast(value: Expr, source: DType, result: DType) -> Expr:
    if result is dtypes.float64:
        return arithmetic.from_float32(value) if source.is_float else arithmetic.from_integer(value)
    if result is dtypes.bool:
        return arithmetic.magnitude(value).apply(Op.NE, 0)
    return arithmetic.to_float32(value) if result.is_float else arithmetic.to_int64(value).cast(result)


def _routine_on_words(function: Callable[..., Expr]) -> Callable[..., Expr]:
    @routine
    @functools.wraps(function)
    def on_words(*words: Expr) -> Expr:
        return _word(Rewriter(change=softened)(function(*(each.bitcast(dtypes.float64) for each in words))))

    return on_words


_ON_WORDS: dict[Op, Callable[..., Expr]] = {
    Op.WHERE: Expr.where,
    Op.BITCAST: lambda x: x,
    Op.NEG: arithmetic.negated,
    Op.ABS: arithmetic.magnitude,
    Op.TRUNC: arithmetic.truncate,
    Op.SQRT: arithmetic.square_root,
    Op.ADD: arithmetic.add,
    Op.SUB: lambda x, y: arithmetic.add(x, arithmetic.negated(y)),
    Op.MUL: arithmetic.multiply,
    Op.DIV: arithmetic.divide,
    Op.FMA: lambda x, y, z: arithmetic.add(arithmetic.multiply(x, y), z),
    Op.LT: arithmetic.is_less,
    Op.LE: lambda x, y: arithmetic.is_less(x, y) | arithmetic.is_equal(x, y),
    Op.EQ: arithmetic.is_equal,
    Op.NE: lambda x, y: arithmetic.is_equal(x, y).apply(Op.EQ, False),
    **{op: _routine_on_words(function) for op, function in FUNCTIONS.items()},
}


def softened(expr: Expr) -> Expr:
    """The second step: a legal `expr`, whose operands have been softened, with no instruction on float64."""
    if not isinstance(expr, Apply) or all(each.dtype is not dtypes.float64 for each in (expr, *expr.operands)):
        return expr
    operands = [_word(each) for each in expr.operands]
    if expr.op is Op.CAST:
        return _cast(operands[0], expr.operands[0].dtype, expr.dtype).bitcast(expr.dtype)
    return _ON_WORDS[expr.op](*operands).bitcast(expr.dtype)
