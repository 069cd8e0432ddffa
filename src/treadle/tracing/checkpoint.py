"""`checkpoint`: a function whose inner values are computed again for a gradient, instead of being kept."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from treadle.ir.annotations import Checkpoint
from treadle.ir.ops import Op
from treadle.lazy.autograd import restore_sources
from treadle.lazy.value import Value, serials
from treadle.support.errors import DTypeError
from treadle.support.settings import settings
from treadle.support.traversal import postorder
from treadle.support.tree import flatten_tree, unflatten_tree
from treadle.tensor.base import TensorBase
from treadle.tensor.tensor import Tensor

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def _operands(results: Sequence[Value], start: int) -> list[Value]:
    """What `results` were made from since the serial number `start`: arguments, captured tensors and data alike."""
    operands = []

    def sources(value: Value) -> Sequence[Value]:
        # A broadcast is looked through, so that no gradient is stored at its size.
        is_inside = (value.serial > start or value.op is Op.EXPAND) and not value.slot
        if is_inside:
            restore_sources(value)
        if is_inside and (value.sources or value.op in (Op.CONSTANT, Op.IOTA, Op.SIZE)):
            return value.sources
        operands.append(value)
        return ()

    postorder(results, sources)
    return operands


def checkpoint(fn: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """The same function, of which a gradient keeps only the inputs, and computes the rest again when it needs it.

    `fn` itself runs once, so its writes are made once, and the gradient sees the same random numbers. That serves
    `backward` too, and the tensors that `fn` captures.
    """
    if not callable(fn):
        raise DTypeError(f"checkpoint needs a function, got {type(fn).__name__}.")

    @functools.wraps(fn, updated=())
    def checkpointed(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        start = next(serials)
        returned = fn(*args, **kwargs)
        leaves: list[Any] = []
        structure = flatten_tree(returned, leaves)
        floats = (place for place, leaf in enumerate(leaves) if isinstance(leaf, TensorBase) and leaf.dtype.is_inexact)
        places = [place for place in floats if leaves[place]._value.serial > start]
        if not places or settings().NO_GRAD:
            return returned
        results = [leaves[place]._value for place in places]
        annotation = Checkpoint(tuple(each.type for each in results))
        annotated = Value.call_results(Op.CHECKPOINT, [*results, *_operands(results, start)], annotation)
        for place, value in zip(places, annotated):
            leaves[place] = Tensor._of(value)
        result: Result = unflatten_tree(structure, iter(leaves))
        return result

    return checkpointed
